"""The masses of small balls, by Monte Carlo in the log domain."""

from .estimate import Estimate
from .masses import log_mass, log_ratio
from .norms import L2, BesovNorm, Lp, Sup

__all__ = ["L2", "BesovNorm", "Estimate", "Lp", "Sup", "log_mass", "log_ratio"]
