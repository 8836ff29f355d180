"""Particle paths, by Pollock's method on the boxes around the nodes.

The elements' flows balance in each such box, unlike −θ ∇p across the faces of the cells. Inside a
box each component of the velocity is linear in its own coordinate, so the path is known exactly.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ...grid import Grid
from ...summaries import summarised

_DETOUR = 4  # The most boxes that a path crosses, beside one that runs from corner to corner.


@summarised
class Paths(NamedTuple):
    """Where the water carries some particles. Once one has stopped, its last entries repeat.

    Attributes:
        positions: In the grid's coordinates, at the start and after each box that is crossed.
        times: When those are reached.
        travel_time: To the boundary, or to the box of a well that takes all the water there. It is
            inf in still water, and NaN if the path is over four times as long as all the sides.
        escaped: Whether the particle has reached the boundary.
    """

    positions: Float[Array, "particles steps d"]
    times: Float[Array, "particles steps"]
    travel_time: Float[Array, " particles"]
    escaped: Bool[Array, " particles"]


class _Particle(NamedTuple):
    node: Array
    share: Array
    """Of the way through its box, along each axis."""
    time: Array
    escaped: Array


def trace(grid: Grid, flows: list[Array], volumes: Array, start: Array) -> Paths:
    """One path, from a `start` in units of cells. `flows` include those through the boundary."""
    last, axes = np.array(grid.shape, np.int32), np.eye(grid.ndim, dtype=np.int32)

    def box(node: Array) -> tuple[Array, Array]:
        centre = node.astype(start.dtype)
        low = jnp.maximum(centre - 0.5, 0)
        return low, jnp.minimum(centre + 0.5, last.astype(start.dtype)) - low

    def faces(node: Array) -> tuple[Array, Array]:
        pairs = [
            (f[tuple(node)], f[tuple(node + axis)]) for f, axis in zip(flows, axes, strict=True)
        ]
        lower, upper = jnp.array(pairs).T / volumes[tuple(node)]
        return lower, upper

    def cross(now: _Particle, _: None) -> tuple[_Particle, tuple[Array, Array]]:
        lower, upper = faces(now.node)
        speed, rise = lower + (upper - lower) * now.share, upper - lower
        leaving = jnp.where(speed > 0, upper, lower)
        opened = (jnp.sign(speed) * jnp.sign(leaving) > 0) & ~now.escaped
        # The time is the distance over the logarithmic mean of the speeds at its two ends.
        first, final = jnp.where(opened, speed, 1), jnp.where(opened, leaving, 1)
        needed = ((speed > 0) - now.share) / first * _log_ratio(final / first)
        axis, moves = jnp.argmin(jnp.where(opened, needed, jnp.inf)), jnp.any(opened)
        time = jnp.where(moves, needed[axis], 0)

        stride = (jnp.arange(grid.ndim) == axis) * moves * jnp.sign(speed).astype(np.int32)
        share = jnp.clip(now.share + speed * time * _exp_ratio(jnp.minimum(rise * time, 30)), 0, 1)
        node = jnp.clip(now.node + stride, 0, last)
        escapes = moves & jnp.all(node == now.node)
        share = jnp.where(stride == 0, share, (stride < 0) ^ escapes)
        after = _Particle(node, share, now.time + time, now.escaped | escapes)
        low, width = box(node)
        return after, (low + share * width, after.time)

    node = jnp.round(start).astype(np.int32)
    low, width = box(node)
    first = _Particle(node, jnp.clip((start - low) / width, 0, 1), 0 * start[0], jnp.array(False))
    end, (positions, times) = lax.scan(cross, first, length=_DETOUR * int(sum(last + 1)))
    lower, upper = faces(end.node)
    captured = jnp.sum(lower - upper) > 1e-2 * jnp.sum(abs(lower) + abs(upper))
    stopped = jnp.all(cross(end, None)[0].node == end.node)
    travel_time = jnp.where(end.escaped | captured, end.time, jnp.inf)
    spacing, origin = np.array([grid.spacing, grid.origin], start.dtype)
    return Paths(
        origin + spacing * jnp.concatenate([start[None], positions]),
        jnp.append(first.time, times),
        jnp.where(stopped & jnp.all(jnp.isfinite(lower)), travel_time, jnp.nan),
        end.escaped,
    )


def _log_ratio(ratio: Array) -> Array:
    """log(ratio) / (ratio − 1), with its derivative near 1."""
    x = ratio - 1
    near = abs(x) < jnp.finfo(x.dtype).eps ** 0.25
    far = jnp.where(near, 2, ratio)
    return jnp.where(near, 1 - x * (1 / 2 - x * (1 / 3 - x / 4)), jnp.log(far) / (far - 1))


def _exp_ratio(x: Array) -> Array:
    """(exp(x) − 1) / x, with its derivative near 0."""
    near = abs(x) < jnp.finfo(x.dtype).eps ** 0.25
    far = jnp.where(near, 1, x)
    return jnp.where(near, 1 + x * (1 / 2 + x * (1 / 6 + x / 24)), jnp.expm1(far) / far)
