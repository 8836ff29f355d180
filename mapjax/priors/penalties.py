"""Sums over the entries of an array, with a cheap prox: what splitting works with."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Scalar

from ..inputs import detached
from ..pairs import as_pair
from ..roots import differentiable_root
from ..transforms import Trigonometric
from .laws import AbstractEnergy


class AbstractPenalty(eqx.Module):
    """g(z) = Σ energies(z)."""

    @abc.abstractmethod
    def energies(self, z: Array) -> Array:
        """The terms of the sum."""

    @abc.abstractmethod
    def prox(self, v: Array, step: Scalar) -> Array:
        """The z that minimises step · g(z) + ½ ‖z − v‖²."""

    def differentiable_prox(self, v: Array, step: Scalar) -> Array:
        """The same, for a `prox` that iterates and so must not be differentiated."""
        return self.prox(v, step)

    def decided(self, v: Array, step: Scalar, rounding: Scalar) -> Array:
        """`v`, moved clear of the edge of any kink, which holds all within `rounding` of it."""
        return v

    def stiffness(self, size: Scalar | None = None) -> Scalar:
        """The typical slope of g at a distance `size` from its minimum, over that distance.

        By default the distance is that at which an energy is about 1.
        """
        raise NotImplementedError

    def concavity(self) -> ArrayLike:
        """A bound on how negative the curvature is."""
        return 0


class Split(NamedTuple):
    """A functional Σ penalties[i](images(u)[i]). A complex image is taken as a pair."""

    images: Callable[[Array], Sequence[Array]]
    penalties: Sequence[AbstractPenalty]
    symbols: Callable[[Trigonometric], Sequence[ArrayLike] | None] | None = None
    """The squared gain of each image on each vector of a basis, where that is known."""
    bounding: Sequence[str] = ()
    """The boundaries of the bases in which the symbols are upper bounds, and not just close."""

    def __call__(self, u: Array) -> Scalar:
        terms = zip(self.penalties, self.images(u), strict=True)
        return sum(jnp.sum(g.energies(as_pair(z))) for g, z in terms)  # type: ignore[return-value]


EITHER_BOUNDARY = ("periodic", "neumann")


class Shrinkage(AbstractPenalty):
    """Σ factor · law(weights · z), over the last `ndim` axes.

    Any axes before those hold the components of a vector, and the law is applied to its length.
    """

    law: AbstractEnergy
    weights: Array
    ndim: int = eqx.field(static=True)
    factor: ArrayLike = 1

    def energies(self, z: Array) -> Array:
        return self.law.energies(self._sizes(self.weights * z)) * self.factor

    def prox(self, v: Array, step: Scalar) -> Array:
        return self._shrunk(self.law.prox, v, step)

    def differentiable_prox(self, v: Array, step: Scalar) -> Array:
        law = self.law

        def implicit(x: Array, step: Array) -> Array:
            z = detached(law).prox(*detached((x, step)))
            held = (z == 0) & jnp.isinf(detached(law).curvature(0 * z, 0 * z))
            z, x = jnp.where(held, 1, z), jnp.where(held, 1, x)
            slope = jax.grad(law.energy)
            return jnp.where(held, 0, differentiable_root(lambda z: z - x + step * slope(z), z))

        return self._shrunk(law.prox if law.quadratic or law.sparse else implicit, v, step)

    def decided(self, v: Array, step: Scalar, rounding: Scalar) -> Array:
        margin = 3 * jnp.finfo(v.dtype).eps ** 0.5
        more, fewer = (self.prox(v, step * (1 + change)) == 0 for change in (margin, -margin))
        free = abs(self._sizes(self.prox(v, step))) > rounding
        return jnp.where(more & ~fewer, v * (1 + jnp.where(free, 2, -2) * margin), v)

    def stiffness(self, size: Scalar | None = None) -> Scalar:
        seen = self.weights > 0
        weight = jnp.exp(jnp.mean(jnp.log(jnp.where(seen, self.weights, 1)), where=seen))
        x = jnp.ones_like(weight) if size is None else weight * size
        return self.factor * weight * (weight * self.law.slope(x, x) / x)

    def concavity(self) -> ArrayLike:
        return self.factor * self.law.concavity * jnp.max(self.weights) ** 2

    def _sizes(self, x: Array) -> Array:
        if x.ndim == self.ndim:
            return x
        parts = x.reshape(-1, *x.shape[x.ndim - self.ndim :])
        squares = sum(part * part for part in parts)
        return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)

    def _shrunk(self, prox: Callable[[Array, Array], Array], v: Array, step: Scalar) -> Array:
        seen = self.weights > 0
        weights = jnp.where(seen, self.weights, 1)
        step = step * weights * weights * self.factor
        if self.law.quadratic:
            return jnp.where(seen, v * (1 / (1 + step)), v)
        if v.ndim == self.ndim:
            return jnp.where(seen, prox(weights * v, step) * (1 / weights), v)
        # The share that is kept has a limit at length zero, which a tiny length stands for.
        size = jnp.maximum(self._sizes(weights * v), 1e-6 * jnp.minimum(lax.stop_gradient(step), 1))
        return v * jnp.where(seen, prox(size, step) / size, 1)


class Box(AbstractPenalty):
    """Zero between two bounds. It is only ever evaluated there."""

    low: Array
    high: Array

    def energies(self, z: Array) -> Array:
        return jnp.zeros((), z.dtype)

    def prox(self, v: Array, step: Scalar | None = None) -> Array:
        return jnp.where(v <= self.low, self.low, jnp.where(v >= self.high, self.high, v))
