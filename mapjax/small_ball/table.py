"""Densities on the line whose logarithm is piecewise linear."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

_FEW_CELLS = 12  # Selecting among so few is faster than gathering, and fuses.


def mean_height(drop: Array) -> Array:
    """∫₀¹ exp(−drop · t) dt, for drop ≥ 0."""
    safe = jnp.maximum(drop, 1e-3)
    return jnp.where(drop > 1e-3, -jnp.expm1(-safe) / safe, _series(jnp.minimum(drop, 1e-3)))


def _series(x: Array) -> Array:
    return 1 - x / 2 * (1 - x / 3 * (1 - x / 4 * (1 - x / 5)))


def descend(drop: Array, area: Array) -> Array:
    """The t in [0, 1] for which ∫₀ᵗ exp(−drop · s) ds = area."""
    drop = jnp.maximum(drop, 1e-12)
    share = jnp.minimum(drop * area, 1 - jnp.finfo(area.dtype).epsneg)
    return jnp.minimum(-jnp.log1p(-share) / drop, 1)


class Table(NamedTuple):
    """Independent densities, one for each column. Each cell is measured from its higher end."""

    start: Float[Array, "cells *n"]
    span: Float[Array, "cells *n"]
    """From the higher end to the lower, with its sign."""
    top: Float[Array, "cells *n"]
    """The log-density at the higher end."""
    drop: Float[Array, "cells *n"]
    below: Float[Array, "cells+1 *n"]
    """The mass to the left of each knot."""
    log_total: Float[Array, "*n"]
    """What the heights were lowered by, to make the mass 1."""

    @staticmethod
    def through(knots: Array, heights: Array) -> "Table":
        """The density ∝ exp(heights), interpolated between increasing `knots`."""
        rises = heights[1:] > heights[:-1]
        (start, end), (top, bottom) = (
            (jnp.where(rises, x[1:], x[:-1]), jnp.where(rises, x[:-1], x[1:]))
            for x in (knots, heights)
        )
        peak = lax.stop_gradient(jnp.max(top, 0))
        masses = (knots[1:] - knots[:-1]) * jnp.exp(top - peak) * mean_height(top - bottom)
        below = _running_sum(masses)
        log_total = peak + jnp.log(below[-1])
        return Table(
            start, end - start, top - log_total, top - bottom, below / below[-1], log_total
        )

    def quantile(self, u: Float[Array, "*n"]) -> tuple[Array, Array]:
        """The point with the mass 0 < `u` < 1 to its left, and the log-density there."""
        if len(self.start) > _FEW_CELLS:
            return self.packed().quantile(u)
        beyond = [u > edge for edge in self.below[-2:0:-1]]
        return _within(u, *(_select(beyond, list(rows[::-1])) for rows in self._numbers()))

    def packed(self) -> "Table | Packed":
        """In the form that is quickest to draw from."""
        if len(self.start) <= _FEW_CELLS:
            return self
        cells = jnp.moveaxis(jnp.stack(self._numbers(), -1), 0, -2)
        return Packed(self.below[1:-1], cells, self.log_total)

    def _numbers(self) -> tuple[Array, ...]:
        """With the mass to the left of each higher end, and that of a box as high as the cell."""
        mass = jnp.where(self.span > 0, self.below[:-1], self.below[1:])
        return *self[:4], mass, self.span * jnp.exp(self.top)

    def quadrature(self) -> tuple[Float[Array, "points *n"], Float[Array, "points *n"]]:
        """Points and weights, two for each cell, that give its exact mean and variance."""
        safe = jnp.maximum(self.drop, 0.3)
        tail = 1 / jnp.expm1(safe)
        mean = jnp.where(self.drop > 0.3, 1 / safe - tail, 0.5 - self.drop / 12)
        spread = jnp.sqrt(jnp.where(self.drop > 0.3, safe**-2 - tail * (1 + tail), 1 / 12))
        points = [self.start + (mean + sign * spread) * self.span for sign in (-1, 1)]
        masses = abs(self.span) * jnp.exp(self.top) * mean_height(self.drop) / 2
        return jnp.concatenate(points), jnp.concatenate([masses, masses])


class Packed(NamedTuple):
    """A table in which a cell's numbers lie together, so that a draw reads one line of memory."""

    edges: Float[Array, "cells-1 n"]
    cells: Float[Array, "n cells 6"]
    log_total: Float[Array, " n"]

    def quantile(self, u: Float[Array, " n"]) -> tuple[Array, Array]:
        """Counting the edges below `u` streams through memory, and so beats a bisection."""
        cell = sum((u > edge).astype(jnp.int32) for edge in self.edges)
        columns = jnp.arange(len(u), dtype=jnp.int32)
        return _within(u, *self.cells.at[columns, cell].get(mode="promise_in_bounds").T)


def _within(u: Array, *fields: Array) -> tuple[Array, Array]:
    start, span, top, drop, mass, box = fields
    t = descend(drop, (u - mass) / box)
    return start + t * span, top - t * drop


def _running_sum(masses: Array) -> Array:
    """0 and then the cumulative sums, which unlike those of a parallel scan never decrease."""
    zero = jnp.zeros_like(masses[0])
    unroll = len(masses) <= _FEW_CELLS
    _, sums = lax.scan(lambda total, x: (total + x,) * 2, zero, masses, unroll=unroll)
    return jnp.concatenate([zero[None], sums])


def _select(conditions: list[Array], choices: list[Array]) -> Array:
    if not conditions:
        return choices[0]
    return jnp.where(conditions[0], choices[0], _select(conditions[1:], choices[1:]))
