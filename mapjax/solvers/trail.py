"""Estimating the excess of the objective from the path that a first-order method has taken."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from .method import dot, quotient


class Mark(NamedTuple):
    """A point that was passed, with the objective's subgradient there."""

    point: Array
    slope: Array


class Trail(NamedTuple):
    """Two marks, the older of which lies a fifth to a third of the steps back.

    A gradient alone cannot tell a minimum from a long shallow valley. The path can: only gradients
    are used, so neither a constant added to Φ nor the rounding of its value has any effect.
    """

    older: Mark
    newer: Mark
    newer_step: Scalar
    steps: Scalar

    @staticmethod
    def at(mark: Mark) -> "Trail":
        """A trail that starts here."""
        zero = jnp.zeros((), mark.point.dtype)
        return Trail(mark, mark, zero, zero)

    def extended(self, mark: Mark) -> "Trail":
        """The trail after one more step."""
        steps = self.steps + 1
        due = steps >= 1.25 * self.newer_step + 2
        shifted = Trail(self.newer, mark, steps, steps)
        return jax.tree.map(lambda a, b: jnp.where(due, a, b), shifted, self._replace(steps=steps))

    def gap(self, mark: Mark, local: Scalar) -> Scalar:
        """An estimate of the excess at `mark`, given what one gradient step would gain there."""
        path = mark.point - self.older.point
        before, after = dot(self.older.slope, path), dot(mark.slope, path)
        gained = abs(before + after) / 2
        # What going further the same way would gain: this exposes steps that are merely small.
        ahead = quotient(after * after, 2 * abs(after - before), jnp.where(after == 0, 0, jnp.inf))
        youth = (30 / (self.steps + 3)) ** 2
        return (gained + local) * (1 + youth) + 2 * gained + ahead
