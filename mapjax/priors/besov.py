"""Besov priors: independent wavelet coefficients that shrink from level to level."""

import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Scalar

from ..grid import Grid, as_grid
from ..inputs import (
    Requirement,
    as_float,
    as_scalar,
    cast,
    finite,
    is_traced,
    one_of,
    positive,
    shaped,
)
from ..pairs import by_parts
from ..transforms import Wavelet
from .base import AbstractPrior, as_mean
from .laws import AbstractLaw, DoubleExponential, Normal, PowerExponential
from .synthesis import Expansion


class Besov(AbstractPrior):
    """The Besov prior Bₚˢ, with the functional Σ abs(w c / scale)ᵖ / p.

    With the domain rescaled so that its longest side is 1, the coefficients are
    c = √(cell volume) · DWT(u − mean), which converge as the grid is refined. In d dimensions a
    band at depth k (the finest is 1) has the weight w = 2^(j (s + d/2 − d/p)), where
    j = log₂(cells on the longest side) − k. The approximation counts as the coarsest details do,
    and axes of length 1 do not count in d.

    Args:
        grid: Where u lives.
        smoothness: s. With s = 1 and p = 1 the prior keeps edges, much as total variation does.
        scale: The size of a weighted coefficient. A smaller scale smooths more.
        p: From 1 (Laplace coefficients, exact zeros) to 2 (Gaussian ones).
        wavelet: "haar", or a Daubechies wavelet, symlet or coiflet under its PyWavelets name.
        levels: The depth of the transform. By default it goes down to a single coefficient.
        mean: One number, or an array with the grid's shape.
        boundary: "free" does not join opposite edges; "periodic" does.
        weights: "level" as above, or "index" for w = ℓ^(s/d + ½ − 1/p), where ℓ = 1, 2, … counts
            the coefficients from coarse to fine, in C order within a level.
        level_factors: Multiplies w on each level, from the finest details to the approximation:
            `levels + 1` positive numbers, for learning a prior from examples.
    """

    grid: Grid = eqx.field(static=True)
    smoothness: Scalar
    scale: Scalar
    mean: Array
    level_factors: Array | None
    coefficient_law: DoubleExponential | Normal | PowerExponential
    transform: Wavelet
    weighting: str = eqx.field(static=True)

    def __init__(
        self,
        grid: Grid,
        smoothness: Any,
        scale: Any,
        p: Any = 1,
        wavelet: str = "db4",
        levels: int | None = None,
        mean: Any = 0.0,
        boundary: str = "free",
        weights: str = "level",
        level_factors: Any = None,
    ):
        self.grid = as_grid(grid)
        self.smoothness = as_scalar(smoothness, "smoothness")
        self.scale = as_scalar(scale, "scale")
        self.mean = as_mean(mean, grid.shape)
        p = as_scalar(p, "p")
        if is_traced(p) or float(p) not in (1, 2):
            self.coefficient_law = PowerExponential(p)
        else:
            self.coefficient_law = DoubleExponential() if float(p) == 1 else Normal()
        self.transform = Wavelet(grid.shape, wavelet, levels, boundary)
        self.weighting = one_of(weights, "weights", ("level", "index"))
        if level_factors is not None:
            level_factors = as_float(level_factors, "level_factors")
            shaped(level_factors, "level_factors", (self.transform.levels + 1,))
        self.level_factors = level_factors

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grid.shape

    @property
    def law(self) -> AbstractLaw:
        return self.coefficient_law

    @property
    def p(self) -> Any:
        """The exponent. It is a leaf of the pytree unless it is 1 or 2."""
        return self.coefficient_law.p

    def requirements(self) -> Iterator[Requirement]:
        yield (self.p >= 1) & (self.p <= 2), "`p` must lie between 1 and 2."
        yield finite(self.smoothness, "smoothness")
        yield positive(self.scale, "scale")
        yield finite(self.mean, "mean")
        if self.level_factors is not None:
            yield positive(self.level_factors, "level_factors")

    def point_value_requirements(self) -> Iterator[Requirement]:
        yield (
            self.smoothness * self.p > self._dimension,
            f"point observations need `smoothness` > d/p, and here d = {self._dimension}. Below "
            "that, draws from a Besov prior are not functions, and the estimate is spikes that "
            "vanish as the grid is refined. Raise `smoothness`, or use a Matern prior.",
        )

    def weights(self) -> Float[Array, "*shape"]:
        """The weight w of each coefficient."""
        depth = self.transform.depth()
        if self.weighting == "level":
            return self._level_weights()[depth - 1]
        rank = jnp.argsort(jnp.argsort(-depth.ravel(), stable=True)).reshape(self.shape)
        weights = (rank + 1).astype(self.scale.dtype) ** (self._exponent / max(self._dimension, 1))
        return weights if self.level_factors is None else weights * self.level_factors[depth - 1]

    def level_scales(self) -> Float[Array, " levels+1"]:
        """The scale of DWT(u − mean), from the finest details to the approximation."""
        return self.scale / self._level_weights() / self._root_volume

    def besov_norm(self, u: ArrayLike) -> Scalar:
        """‖u‖ = (Σ abs(w c)ᵖ)^(1/p) in Bₚˢ. The scale and the mean play no part."""
        u = self._values(u)
        prior = cast(self, u.real.dtype)
        weighted = prior.weights() * self._root_volume * abs(by_parts(self.transform.forward, u))
        return (prior.p * prior.law.energy(weighted)) ** (1 / prior.p)

    def coefficient_scales(self) -> Array:
        return self.scale / self.weights()

    def synthesis(self) -> Expansion:
        return Expansion(self.transform, self.coefficient_scales() / self._root_volume, self.shape)

    def _level_weights(self) -> Float[Array, " levels+1"]:
        levels = self.transform.levels
        depths = jnp.minimum(jnp.arange(1, levels + 2, dtype=self._exponent.dtype), levels)
        weights = jnp.exp2((math.log2(self._longest[1]) - depths) * self._exponent)
        return weights if self.level_factors is None else weights * self.level_factors

    @property
    def _exponent(self) -> Scalar:
        return self.smoothness + self._dimension / 2 - self._dimension / self.p

    @property
    def _dimension(self) -> int:
        return sum(n > 1 for n in self.shape)

    @property
    def _longest(self) -> tuple[float, int]:
        """The length of the longest side, and its number of cells."""
        sides = zip(self.grid.extent, self.shape, strict=True)
        return max((side for side in sides if side[1] > 1), default=(1.0, 1))

    @property
    def _root_volume(self) -> float:
        cells = zip(self.grid.spacing, self.shape, strict=True)
        return math.sqrt(math.prod(h / self._longest[0] for h, n in cells if n > 1))
