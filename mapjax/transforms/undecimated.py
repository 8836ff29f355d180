"""The wavelet transform at every shift."""

import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .axes import along
from .filters import taps
from .trigonometric import Trigonometric
from .wavelet import Wavelet


class Undecimated(eqx.Module):
    """The details of each level, finest first, and then the approximation.

    Each has a first axis of bands. With a periodic boundary the whole is a tight frame. Otherwise
    every band is mirrored at the edges, so that a constant still has no details.
    """

    wavelet: Wavelet

    def __call__(self, u: Array) -> list[Array]:
        return self._cascade(u, self._filtered)

    def bands(self) -> list[int]:
        """How many each part has."""
        return [*(2 ** len(self._axes(k)) - 1 for k in range(self.wavelet.levels)), 1]

    def shifts(self) -> list[int]:
        """For each part, how many of its entries stand for one of the orthonormal transform."""
        counts = np.cumprod([2 ** len(self._axes(k)) for k in range(self.wavelet.levels)]).tolist()
        return [*counts, counts[-1] if counts else 1]

    def symbols(self, basis: Trigonometric) -> list[Array]:
        """The squared gain of each part on each vector of `basis`."""

        def damped(powers: Array, axis: int, stride: int) -> Array:
            phases = np.outer(stride * np.arange(self._filters.shape[1]), basis.frequencies()[axis])
            gains = abs(self._filters @ np.exp(1j * phases)) ** 2
            return jnp.stack([powers * along(gain, 1 + axis, powers.ndim) for gain in gains], 1)

        return [bands.sum(0) for bands in self._cascade(jnp.ones(basis.shape), damped)]

    def _cascade(self, u: Array, step: Callable[[Array, int, int], Array]) -> list[Array]:
        """`step` takes bands, an axis and a stride, and gives both filters' on a second axis."""
        parts, low = [], u[None]
        for level in range(self.wavelet.levels):
            for axis in self._axes(level):
                low = step(low, axis, 2**level).reshape(-1, *u.shape)
            low, details = jnp.split(low, [1])
            parts.append(details)
        return [*parts, low]

    @property
    def _filters(self) -> np.ndarray:
        return taps(self.wavelet.name) / math.sqrt(2)

    def _axes(self, level: int) -> list[int]:
        return [axis for axis, n in enumerate(self.wavelet.shape) if n >> level > 1]

    def _filtered(self, x: Array, axis: int, stride: int) -> Array:
        """Each filter is centred on its energy, so that both edges are seen alike."""
        n, places = self.wavelet.shape[axis], stride * np.arange(self._filters.shape[1])
        lags = np.array([places - round(np.average(places, weights=f**2)) for f in self._filters])
        widths = np.zeros((x.ndim, 2), int)
        widths[1 + axis] = -lags.min(), lags.max()
        x = jnp.pad(x, widths, "wrap" if self.wavelet.boundary == "periodic" else "symmetric")
        # Without the barriers, XLA would pad anew for each tap, and each level repeat the others.
        x = lax.optimization_barrier(x)

        def total(weights: list[float], starts: list[int]) -> Array:
            shifted = (lax.slice_in_dim(x, k, k + n, axis=1 + axis) for k in starts)
            return functools.reduce(jnp.add, map(jnp.multiply, weights, shifted))

        both = map(total, self._filters.tolist(), (lags - lags.min()).tolist())
        return lax.optimization_barrier(jnp.stack(list(both), 1))
