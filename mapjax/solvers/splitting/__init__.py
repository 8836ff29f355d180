"""One method for f(x) + Σ gᵢ(Kᵢ x): bounds, differences, frames, kinks and complex values."""
