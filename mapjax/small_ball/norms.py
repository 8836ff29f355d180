"""The norms that define a ball."""

import abc
import math
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Scalar

from ..grid import Grid, as_grid
from ..inputs import Part, Requirement, as_float, as_scalar, cast, positive, shaped
from ..priors import Besov
from ..priors.synthesis import Expansion
from ..transforms import Cells

Norm = Callable[[Array], Scalar]


class AbstractNorm(Part):
    """The ℓᵖ norm of a function's weighted coefficients in an orthonormal basis."""

    p: eqx.AbstractVar[float]

    def __call__(self, u: ArrayLike) -> Scalar:
        """‖u‖."""
        u = as_float(u, "u")
        return lp_norm(cast(self, u.dtype).expansion(u.shape).invert(u), self.p)

    @abc.abstractmethod
    def expansion(self, shape: tuple[int, ...]) -> Expansion:
        """The map from the weighted coefficients to u, once the norm is known to fit this shape."""


class Lp(AbstractNorm):
    """(Σ abs(weights · u)ᵖ)^(1/p), over the values of u.

    Args:
        p: From 1 to inf.
        weights: One positive number, or one for each value.
    """

    p: float = eqx.field(static=True)
    weights: Array

    def __init__(self, p: Any, weights: Any = 1.0):
        self.p, self.weights = _exponent(p), as_float(weights, "weights")

    def requirements(self) -> Iterator[Requirement]:
        yield positive(self.weights, "weights")

    def expansion(self, shape: tuple[int, ...]) -> Expansion:
        return Expansion(Cells(shape), 1 / shaped(self.weights, "weights", (), shape), shape)


def Sup(weights: Any = 1.0) -> Lp:  # noqa: N802
    """max abs(weights · u), over the values of u."""
    return Lp(math.inf, weights)


def L2(grid: Grid) -> Lp:  # noqa: N802
    """(∫ u²)^½ over the grid's domain, in the grid's units."""
    return Lp(2, math.sqrt(math.prod(as_grid(grid).spacing)))


class BesovNorm(AbstractNorm):
    """The norm of Bₚᵗ, as `priors.Besov` defines it: (Σ abs(w c)ᵖ)^(1/p).

    With p = inf and t = −d/2, it is the largest wavelet coefficient.

    Args:
        space: A Besov prior, whose wavelet, levels, boundary and kind of weights the norm shares.
            Or a grid, for the defaults.
        smoothness: t.
        p: From 1 to inf.
    """

    p: float = eqx.field(static=True)
    hilbert: Besov
    """The prior with p = 2 that has the same weights."""

    def __init__(self, space: Besov | Grid, smoothness: Any, p: Any = 1):
        self.p = _exponent(p)
        like = space if isinstance(space, Besov) else Besov(space, 1.0, 1.0)
        grid, wavelet = like.grid, like.transform
        d = sum(n > 1 for n in grid.shape)
        self.hilbert = Besov(
            grid,
            as_scalar(smoothness, "smoothness") + d / 2 - d / self.p,
            scale=1.0,
            p=2,
            wavelet=wavelet.name,
            levels=wavelet.levels,
            boundary=wavelet.boundary,
            weights=like.weighting,
        )

    def expansion(self, shape: tuple[int, ...]) -> Expansion:
        if shape != self.hilbert.shape:
            raise ValueError(f"`norm` is for shape {self.hilbert.shape}, but u has shape {shape}.")
        return self.hilbert.synthesis()


def lp_norm(x: Array, p: float) -> Scalar:
    """The ℓᵖ norm of all the entries, safe from overflow and with a gradient at zero."""
    largest = jnp.max(abs(x))
    if p == math.inf:
        return largest
    ratios = jnp.where(largest > 0, x / jnp.where(largest > 0, largest, 1), 1)
    return largest * jnp.sum(abs(ratios) ** p) ** (1 / p)


def _exponent(p: Any) -> float:
    if not float(p) >= 1:
        raise ValueError(f"`p` must be at least 1, or inf, but got {p}.")
    return float(p)
