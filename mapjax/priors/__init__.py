"""Priors: a linear synthesis map applied to independent coefficients."""

from .analysis import CauchyDifference, ShiftInvariant, TotalVariation
from .base import AbstractPrior
from .besov import Besov
from .brownian import Brownian, BrownianBridge
from .matern import Matern
from .sequence import Cauchy, Gaussian, Independent, Laplace
from .synthesis import AbstractSynthesis, Expansion

__all__ = [
    "AbstractPrior",
    "AbstractSynthesis",
    "Besov",
    "Brownian",
    "BrownianBridge",
    "Cauchy",
    "CauchyDifference",
    "Expansion",
    "Gaussian",
    "Independent",
    "Laplace",
    "Matern",
    "ShiftInvariant",
    "TotalVariation",
]
