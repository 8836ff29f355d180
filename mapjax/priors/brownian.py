"""Brownian motion and the Brownian bridge, at any increasing times."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from ..inputs import Requirement, as_float, as_scalar, finite, positive
from .base import AbstractPrior, as_mean
from .synthesis import AbstractSynthesis


class Brownian(AbstractPrior):
    """Brownian motion from 0 at time 0, with covariance std² min(s, t).

    Args:
        times: Increasing times, none below 0. At time 0 itself u equals the mean.
        std: The standard deviation at time 1.
        mean: One number, or one for each time.
    """

    times: Float[Array, " n"]
    std: Array
    mean: Array

    def __init__(self, times: Any, std: Any = 1.0, mean: Any = 0.0):
        self.times, self.std, self.mean = _parameters(times, std, mean)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.times.shape

    def requirements(self) -> Iterator[Requirement]:
        return _requirements(self.times, self.std, self.mean)

    def synthesis(self) -> AbstractSynthesis:
        gaps = jnp.diff(_held(self.times, self.times == 0), prepend=0)
        return _RunningSum(_root(gaps), jnp.full_like(gaps, self.std))


class BrownianBridge(AbstractPrior):
    """Brownian motion held to 0 at times 0 and 1, with covariance std² (min(s, t) − s t).

    Args:
        times: Increasing times in [0, 1]. At either end u equals the mean.
        std: The standard deviation of the free motion at time 1.
        mean: One number, or one for each time.
    """

    times: Float[Array, " n"]
    std: Array
    mean: Array

    def __init__(self, times: Any, std: Any = 1.0, mean: Any = 0.0):
        self.times, self.std, self.mean = _parameters(times, std, mean)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.times.shape

    def requirements(self) -> Iterator[Requirement]:
        yield from _requirements(self.times, self.std, self.mean)
        yield self.times <= 1, "`times` must lie in [0, 1]."

    def synthesis(self) -> AbstractSynthesis:
        # The bridge is (1 − t) B(t / (1 − t)) for a Brownian motion B.
        times = _held(self.times, (self.times == 0) | (self.times == 1))
        gaps, left = jnp.diff(times, prepend=0), 1 - times
        stretch = jnp.where(left > 0, left * (left + gaps), jnp.inf)
        return _RunningSum(_root(gaps / stretch), self.std * left)


def _parameters(times: Any, std: Any, mean: Any) -> tuple[Array, Array, Array]:
    times = as_float(times, "times")
    if times.ndim != 1 or times.size == 0:
        raise ValueError(f"`times` must be a vector with entries, but has shape {times.shape}.")
    return times, as_scalar(std, "std"), as_mean(mean, times.shape)


def _requirements(times: Array, std: Array, mean: Array) -> Iterator[Requirement]:
    yield finite(times, "times")
    yield times[0] >= 0, "`times` must not be negative."
    yield times[1:] > times[:-1], f"`times` must increase strictly, in {times.dtype}."
    yield positive(std, "std")
    yield finite(mean, "mean")


def _held(times: Array, pinned: Array) -> Array:
    """Pinned times count as constants, since the standard deviation has no derivative there."""
    return jnp.where(pinned, lax.stop_gradient(times), times)


def _root(x: Array) -> Array:
    """The square root, with a finite derivative at a time where the process is pinned."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)


class _RunningSum(AbstractSynthesis):
    """S ξ = outer · cumsum(inner · ξ). Where the process is pinned, `inner` is zero."""

    inner: Array
    outer: Array

    @property
    def size(self) -> tuple[int, ...]:
        return self.inner.shape

    def __call__(self, coefficients: Array) -> Array:
        return self.outer * jnp.cumsum(self.inner * coefficients)

    def adjoint(self, u: Array) -> Array:
        return self.inner * lax.cumsum(self.outer * u, reverse=True)

    def invert(self, u: Array) -> Array:
        free = self.inner > 0
        steps = jnp.diff(jnp.where(free, u, 0) / jnp.where(free, self.outer, 1), prepend=0)
        # A path that misses a pinned value has infinite energy. sin(π t) misses it by rounding.
        misses = abs(u) > 16 * jnp.finfo(u.dtype).eps * jnp.max(abs(u))
        return jnp.where(
            free, steps / jnp.where(free, self.inner, 1), jnp.where(misses, jnp.inf, 0)
        )

    def pinned(self) -> Array:
        return self.inner == 0

    def as_recurrence(self) -> tuple[Array, Array]:
        return self.outer / jnp.append(1, self.outer[:-1]), self.outer * self.inner

    def resolvent(self, density: Array) -> Callable[[Array], Array]:
        # A pinned start holds the first sum at zero; a pinned end leaves the last one free.
        pinned = jnp.where(self.outer > 0, 1e-3 * jnp.mean(self.inner), jnp.max(self.inner))
        inner = jnp.where(self.inner > 0, self.inner, pinned)
        return Partial(_solve_tridiagonal, inner, self.outer**2 * density)


def _solve_tridiagonal(inner: Array, density: Array, gradient: Array) -> Array:
    """In the running sums w, the prior's precision is tridiagonal and the density is diagonal."""
    coupling = 1 / inner**2
    above = jnp.append(coupling[1:], 0)
    load = -jnp.diff(gradient / inner, append=0)
    w = lax.linalg.tridiagonal_solve(
        -coupling.at[0].set(0), coupling + above + density, -above, load[:, None]
    )
    return jnp.diff(w[:, 0], prepend=0) / inner
