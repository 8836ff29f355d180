"""Orthonormal wavelet and trigonometric transforms."""

from .basis import AbstractBasis, Cells
from .linear import linear_map
from .trigonometric import HalfSpectrum, Trigonometric
from .undecimated import Undecimated
from .wavelet import Wavelet

__all__ = [
    "AbstractBasis",
    "Cells",
    "HalfSpectrum",
    "Trigonometric",
    "Undecimated",
    "Wavelet",
    "linear_map",
]
