"""Counted photons: emitted by the object, or sent through it."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Scalar

from ..array_conversion import ArrayInput
from ..inputs import Requirement, as_float, detached, positive
from ..priors.penalties import AbstractPenalty, Split
from ..roots import differentiable_root, root_between
from .base import AbstractLikelihood
from .observations import (
    Forward,
    Mask,
    finite_data,
    predict,
    prepare_observations,
    reweighted,
    seen,
    split_at,
    where_seen,
)


class Poisson(AbstractLikelihood):
    """Counts with the rate λ = forward(u) + background: Φ(u) = Σ λ − data + data · log(data / λ).

    A solve keeps the rates from being negative. Φ stays finite where rounding has made one so.

    Args:
        forward: An operator, or any JAX function of u.
        data: The counts, with the shape that `forward` returns. They need not be whole.
        background: The rate with no object, broadcast to the data's shape.
        mask: True where a datum counts, broadcast to the data's shape.
    """

    forward: Forward
    data: Array
    background: Array
    mask: Mask

    def __init__(
        self,
        forward: Forward,
        data: ArrayInput,
        background: ArrayInput = 0.0,
        *,
        mask: ArrayInput | None = None,
    ):
        self.forward, self.data, self.mask, (self.background,) = prepare_observations(
            forward, data, mask, {"background": background}, as_float
        )

    @property
    def is_smooth(self) -> bool:
        return not self.is_linear  # A function is trusted to keep its rates positive.

    @property
    def is_convex(self) -> bool:
        return self.is_linear

    def requirements(self) -> Iterator[Requirement]:
        return _requirements(self)

    def __call__(self, u: ArrayLike) -> Scalar:
        return self.split()(u)  # type: ignore[arg-type]

    def expected(self, u: Array) -> Array:
        return _predicted(self, u) + self.background

    def working_errors(self, u: Array) -> tuple[Array, Scalar]:
        least = 1e-6 * seen(self.mask, self.data) + jnp.finfo(u.dtype).tiny ** 0.25
        return reweighted(self.split(), u, lambda rates: 1 / jnp.maximum(rates, least))

    def split(self) -> Split:
        def rates(u: Array) -> Array:
            return seen(self.mask, self.expected(u))

        return split_at(self.forward, rates, _Emitted(seen(self.mask, self.data)))


class Transmission(AbstractLikelihood):
    """`Poisson` counts with the rate blank · exp(−forward(u)) + background.

    Without a background Φ is convex. With one, `solve` finds a local minimiser.

    Args:
        forward: The line integrals of the attenuation u: an operator, or any JAX function.
        data: The counts, with the shape that `forward` returns. They need not be whole.
        blank: The rate with no object, broadcast to the data's shape.
        background: Scatter or dark counts, broadcast to the data's shape.
        mask: True where a datum counts, broadcast to the data's shape.
    """

    forward: Forward
    data: Array
    blank: Array
    background: Array
    mask: Mask

    def __init__(
        self,
        forward: Forward,
        data: ArrayInput,
        blank: ArrayInput,
        background: ArrayInput = 0.0,
        *,
        mask: ArrayInput | None = None,
    ):
        self.forward, self.data, self.mask, (self.blank, self.background) = prepare_observations(
            forward, data, mask, {"blank": blank, "background": background}, as_float
        )

    @property
    def is_convex(self) -> Any:
        return self.is_linear & jnp.all(seen(self.mask, self.background) == 0)

    def requirements(self) -> Iterator[Requirement]:
        yield from _requirements(self)
        yield where_seen(self.mask, positive(self.blank, "blank"))

    def __call__(self, u: ArrayLike) -> Scalar:
        return self.split()(u)  # type: ignore[arg-type]

    def expected(self, u: Array) -> Array:
        return self.blank * jnp.exp(-_predicted(self, u)) + self.background

    def working_errors(self, u: Array) -> tuple[Array, Scalar]:
        def information(integrals: Array) -> Array:
            signal = seen(self.mask, self.blank, 1) * jnp.exp(-integrals)
            return signal * (signal / (signal + seen(self.mask, self.background)))

        return reweighted(self.split(), u, information)

    def split(self) -> Split:
        # What the mask hides becomes a perfect fit that u cannot change.
        fields = (self.data, 1), (self.blank, 1), (self.background, 0)
        penalty = _Transmitted(*(seen(self.mask, *field) for field in fields))
        return split_at(self.forward, lambda u: seen(self.mask, _predicted(self, u)), penalty)


class _Emitted(AbstractPenalty):
    counts: Array

    def energies(self, z: Array) -> Array:
        return _divergence(self.counts, z)

    def prox(self, v: Array, step: Scalar) -> Array:
        # The positive root of z² − 2 half z − pull, in the form where nothing cancels.
        half, pull = (v - step) / 2, step * self.counts
        large = abs(half) + jnp.sqrt(half * half + pull + (pull + half * half == 0))
        return jnp.where(half > 0, large, pull / large) - lax.stop_gradient(self._berth(v / step))

    def _berth(self, slopes: Array) -> Array:
        """How far below zero a rate without counts is held, if almost nothing pulls on it.

        Rounding would lift half of such rates above zero, at a cost that could exceed all of I.
        """
        rounding = 8 * jnp.finfo(slopes.dtype).eps * jnp.max(self.counts)
        return jnp.where(self.counts == 0, rounding * jnp.maximum(1 - 100 * abs(slopes), 0), 0)

    def stiffness(self, size: Scalar | None = None) -> Scalar:
        return 1 / (jnp.mean(self.counts) + 1 / self.counts.size)


class _Transmitted(AbstractPenalty):
    counts: Array
    blank: Array
    background: Array

    def energies(self, z: Array) -> Array:
        return _divergence(self.counts, self.blank * jnp.exp(-z) + self.background)

    def prox(self, v: Array, step: Scalar) -> Array:
        # The slope lies between −blank · exp(−z) and the count, and is positive past a perfect fit.
        low, high = v - step * self.counts, jnp.maximum(v + 1, jnp.log(step * self.blank))
        signal = jnp.maximum(self.counts - self.background, 0.1)
        start = (v + step * signal * jnp.log(self.blank / signal)) / (1 + step * signal)
        rise = jax.tree_util.Partial(self._rise, v, step)
        return root_between(rise, low, high, jnp.clip(start, low, high))

    def differentiable_prox(self, v: Array, step: Scalar) -> Array:
        root = _Transmitted.prox(*detached((self, v, step)))
        return differentiable_root(lambda z: self._rise(v, step, z), root)

    def stiffness(self, size: Scalar | None = None) -> Scalar:
        return jnp.exp(jnp.mean(jnp.log1p(self.counts)))

    def _rise(self, v: Array, step: Scalar, z: Array) -> Array:
        signal = self.blank * jnp.exp(-jnp.clip(z, -40, 60))
        return z - v + step * (self.counts * (signal / (signal + self.background)) - signal)


def _divergence(counts: Array, rates: Array) -> Array:
    """Kullback and Leibler's, which goes on along its tangent below a millionth of the count."""
    positive = jnp.where(counts > 0, counts, 1)
    ratio, excess = rates / positive, (rates - positive) / positive
    floor = jnp.maximum(ratio, 1e-6)
    near = abs(excess) < 0.5
    log = jnp.where(near, jnp.log1p(jnp.where(near, excess, 0)), jnp.log(floor))
    log += 1e6 * jnp.minimum(ratio - 1e-6, 0)
    return jnp.where(counts > 0, counts * (excess - log), jnp.maximum(rates, 0))


def _predicted(counted: Poisson | Transmission, u: Array) -> Array:
    return as_float(predict(counted.forward, u, counted.data), "forward(u)")


def _requirements(counted: Poisson | Transmission) -> Iterator[Requirement]:
    data, background, mask = counted.data, counted.background, counted.mask
    yield where_seen(mask, finite_data(data))
    advice = (
        "`data` must not be negative. Pass the raw counts, and what you took off as `background`."
    )
    yield where_seen(mask, (data >= 0, advice))
    advice = "`background` must be finite and not negative."
    yield where_seen(mask, ((background >= 0) & (background < np.inf), advice))
