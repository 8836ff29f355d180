"""The misfit of a convolution that is observed on only a corner of its torus."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Scalar

from ..transforms import HalfSpectrum
from ..transforms.axes import apply_matrix, corner, pad_to
from ..transforms.trigonometric import squared
from .method import square_norm
from .misfits import AbstractMisfit, Report


class _Completion(NamedTuple):
    target: Array
    """The spectrum of the data, with their present guesses in the bands."""
    factors: tuple[Array, ...]
    gained: Scalar
    """By how much the last pass over the bands lowered the misfit."""


class Cropped(AbstractMisfit):
    """F(X) = ½ ‖corner(basis⁻¹(gain · X)) − data‖².

    The data that are missing fill one narrow band along each axis. F is the diagonal misfit of the
    completed data, minimised over what fills the bands. With X eliminated, that filling minimises
    rᴴ G r, where r is the residual and G = penalty / (abs(gain)² + penalty). Along a band G is
    still diagonal, and across it G is a small Toeplitz matrix, so one band is solved exactly.
    Bands interact only where they cross, and one pass a step does as well as an exact solve.
    """

    gain: Array
    basis: HalfSpectrum
    data: Array

    @staticmethod
    def suits(period: tuple[int, ...], shape: tuple[int, ...]) -> bool:
        """Whether the bands are so narrow that their factors cost no more than the transforms."""
        return all(
            n - m <= min(max(48, (6 * n) ** 0.5), 128) for n, m in zip(period, shape, strict=True)
        )

    def init(self, point: Array | None, penalty: Scalar) -> _Completion:
        if point is None:
            guess = jnp.full(self.basis.shape, jnp.mean(self.data))
        else:
            guess = self.basis.inverse(self.gain * point)
        return _Completion(self._completed(guess), self._factors(penalty), 0 * penalty)

    def force(self, point: Array, state: _Completion) -> Array:
        return self.gain.conj() * (state.target - self.gain * point)

    def solve(
        self,
        point: Array,
        multiplier: Array,
        penalty: Scalar,
        relaxation: Scalar,
        state: _Completion,
    ) -> tuple[Array, _Completion]:
        weights, target, gained = self._weights(penalty), state.target, 0 * penalty
        predicted = self.gain * (point - multiplier * (1 / penalty))
        for band, factor in zip(self._bands, state.factors, strict=True):
            change, gain = band.solve(factor, weights * (predicted - target))
            target, gained = target + change, gained + gain
        state = state._replace(target=target, gained=gained)
        return (self.force(point, state) - multiplier) * (weights / penalty), state

    def report(self, point: Array, move: Array, state: _Completion) -> Report:
        observed = corner(self.basis.inverse(self.gain * move), self.data.shape)
        misfit = square_norm(self.gain * point - state.target) / 2
        return Report(misfit, square_norm(observed) / 2, state.gained)

    def retuned(self, state: _Completion, penalty: Scalar, steps: Scalar) -> _Completion:
        # Now and then, wipe out the rounding that the corrections have left on the data.
        target = lax.cond(
            steps % 32 > 28,
            lambda: self._completed(self.basis.inverse(state.target)),
            lambda: state.target,
        )
        return state._replace(target=target, factors=self._factors(penalty))

    def _completed(self, guess: Array) -> Array:
        return self.basis.forward(lax.dynamic_update_slice(guess, self.data, (0,) * guess.ndim))

    def _factors(self, penalty: Scalar) -> tuple[Array, ...]:
        return tuple(band.factor(self._weights(penalty)) for band in self._bands)

    def _weights(self, penalty: Scalar) -> Array:
        return penalty / (squared(self.gain) + penalty)

    @property
    def _bands(self) -> list["_Band"]:
        sizes = enumerate(zip(self.basis.shape, self.data.shape, strict=True))
        return [_Band(self.basis, axis, m) for axis, (n, m) in sizes if m < n]


class _Band(eqx.Module):
    """The cells from `start` to the end of one axis, seen from a half spectrum."""

    basis: HalfSpectrum
    axis: int = eqx.field(static=True)
    start: int = eqx.field(static=True)

    def factor(self, weights: Array) -> Complex[Array, "width width ..."]:
        """Vectors bₖ with Σ bₖ bₖᴴ = G⁻¹ on the band, by the Levinson–Durbin recursion."""
        spectrum = weights * self._root_copies(weights.dtype) / self._period**0.5
        lags = self._to_cells(spectrum + 0j, 0)
        floor = 8 * jnp.finfo(weights.dtype).eps  # Raising G only shortens a correction.
        variance = lags[0].real + floor
        unit = pad_to(jnp.ones_like(lags[:1]), lags.shape)

        def extend(state: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], Array]:
            backward, forward, error = state
            shifted = jnp.roll(backward, 1, axis=0)
            reflection = jnp.sum(lags.conj() * shifted, axis=0) / error
            remaining = jnp.maximum(error * (1 - squared(reflection)), floor)
            longer = (
                shifted - reflection * forward,
                forward - reflection.conj() * shifted,
                remaining,
            )
            return longer, backward * lax.rsqrt(error)

        start: tuple[Array, ...] = (unit, unit, variance)
        return lax.scan(extend, start, length=len(lags))[1]

    def solve(self, factor: Array, spectrum: Array) -> tuple[Array, Scalar]:
        """The spectrum of the δ with G δ = this spectrum's values on the band, and ½ δᴴ G δ."""
        values = self._to_cells(spectrum, self.start)
        # Sums of slices are ten times as fast here as a batched matrix product.
        inner = functools.reduce(jnp.add, (factor[:, i].conj() * v for i, v in enumerate(values)))
        inner = lax.optimization_barrier(inner)
        change = functools.reduce(jnp.add, map(jnp.multiply, factor, inner))
        waves = self._waves(self.start).conj().T
        return apply_matrix(waves, jnp.moveaxis(change, 0, self.axis), self.axis), square_norm(
            inner
        ) / 2

    def _to_cells(self, spectrum: Array, start: int) -> Array:
        """Undo the transform along the axis, for the band's width from `start`. That axis leads."""
        cells = jnp.moveaxis(apply_matrix(self._waves(start), spectrum, self.axis), self.axis, 0)
        if not self._halved:
            return cells
        others = tuple(range(1, cells.ndim))
        mirrored = jnp.roll(jnp.flip(cells, others), 1, others) if others else cells
        return (cells + mirrored.conj()) / 2

    def _waves(self, start: int) -> np.ndarray:
        n = self._period
        cells = start + np.arange(n - self.start)
        frequencies = np.arange(n // 2 + 1 if self._halved else n)
        waves = np.exp(2j * np.pi * (np.outer(cells, frequencies) % n) / n) / n**0.5
        return waves * self._root_copies(np.float64)

    def _root_copies(self, dtype: type | np.dtype) -> np.ndarray:
        return np.sqrt(self.basis.copies() if self._halved else np.ones(1)).astype(dtype)

    @property
    def _period(self) -> int:
        return self.basis.shape[self.axis]

    @property
    def _halved(self) -> bool:
        return self.axis == len(self.basis.shape) - 1
