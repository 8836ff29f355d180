"""Choosing parameters from the data, and the uncertainty of the answer."""

from .credible import CredibleRegion, FeatureTest, credible_region
from .density import LogDensity, log_density
from .laplace import LaplaceApproximation, Spread, laplace_approximation
from .noise import estimate_noise
from .tune import tune

__all__ = [
    "CredibleRegion",
    "FeatureTest",
    "LaplaceApproximation",
    "LogDensity",
    "Spread",
    "credible_region",
    "estimate_noise",
    "laplace_approximation",
    "log_density",
    "tune",
]
