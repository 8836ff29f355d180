"""Steady flow through a porous medium."""

from .operator import Darcy
from .paths import Paths

__all__ = ["Darcy", "Paths"]
