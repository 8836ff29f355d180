"""Noise models, as potentials Φ(u)."""

from .base import AbstractLikelihood
from .counts import Poisson, Transmission
from .gaussian import Gaussian
from .robust import Laplace, StudentT
from .white_noise import WhiteNoise

__all__ = [
    "AbstractLikelihood",
    "Gaussian",
    "Laplace",
    "Poisson",
    "StudentT",
    "Transmission",
    "WhiteNoise",
]
