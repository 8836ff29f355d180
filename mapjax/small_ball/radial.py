"""Moving a tilted draw into the ball, along the ray of its head.

Most of the variance of a tilted estimator comes from where S happens to fall. The head is the k
coordinates that the tilt, and not the prior, confines. Scaled by exp(x), it runs along a ray,
with the log-density f(x) = k x − energy. A new x is drawn from a table h of exp(f) inside the ball,
and the old one, x = 0, is accounted for by a table g of the tilted density along the whole ray:

    log weight += θ S + f(x) − f(0) + log g(0) − log h(x).

This is unbiased for any g and h that depend on the ray alone. With close tables, little varies
but the tail's part of S.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Scalar

from .factors import Factors
from .proposals import Draw, Tilt
from .table import Table

_SIDE = 4  # Knots lie one standard deviation apart, with this many on each side of the middle.
_FALL = 60  # How far the log-density falls across the two outer cells.


class Head(NamedTuple):
    """Which coordinates are scaled, and the mean and spread of log of their part of S."""

    member: Bool[Array, " d"]
    middle: Scalar
    spread: Scalar
    is_used: Bool[Array, ""]
    """False if the ball is so large that every draw is in it already."""

    @staticmethod
    def of(tilted: Tilt) -> "Head":
        """Scaling accounts for (Σ size)² / Σ stiffness of the variance of S. Make that large."""
        moments = tilted.moments
        stiffness = jnp.maximum(moments.stiffness, 0.5)
        worth = moments.size / stiffness

        def merit(least: Scalar) -> Scalar:
            size, total = (jnp.sum(x, where=worth >= least) for x in (moments.size, stiffness))
            return size**2 / total

        thresholds = jnp.max(worth) * 0.8 ** jnp.arange(1, 41, dtype=worth.dtype)
        member = worth >= thresholds[jnp.argmax(lax.map(merit, thresholds))]
        size, variance = (jnp.sum(x, where=member) for x in (moments.size, moments.size_variance))
        is_used = jnp.sum(moments.size) > 1e-8
        size, variance = jnp.where(is_used, size, 1e-8), jnp.where(is_used, variance, 1e-16)
        spread = jnp.log1p(variance / size**2)
        return Head(member & is_used, jnp.log(size) - spread / 2, jnp.sqrt(spread), is_used)


def into_ball(factors: Factors, head: Head, draw: Draw, u: Scalar) -> Draw:
    """A point of the ball, weighted for the untilted measure, given a uniform `u` in (0, 1)."""
    p: float = factors.p  # type: ignore[assignment]
    y, k, dtype = draw.y, jnp.sum(head.member).astype(u.dtype), u.dtype
    sizes, tiny = factors.size(y), jnp.finfo(dtype).tiny ** 0.5
    head_size = jnp.sum(sizes, where=head.member) + jnp.where(head.is_used, tiny, 1e-8)
    tail_size = jnp.sum(sizes, where=~head.member)
    edge = jnp.log(jnp.maximum(1 - tail_size, tiny) / head_size) / p

    def energy(y: Array) -> Array:
        return factors.prior_energy(y) + factors.stand_in(y)

    def along(x: Array) -> Array:
        """f(x) − f(0)."""
        if not factors.law.quadratic:
            change = energy(jnp.exp(x)[..., None] * y) - energy(y)
            return k * x - jnp.sum(change, -1, where=head.member)
        # A parabola in exp(x), which two sums fix for every x.
        pull, bend = jax.jvp(lambda z: jax.jvp(energy, (z,), (y,))[1], (y,), (y,))
        pull, bend = (jnp.sum(terms, where=head.member) for terms in (pull, bend))
        return k * x - jnp.expm1(x) * (pull + jnp.expm1(x) * bend / 2)

    step = head.spread / p
    middle = (head.middle - jnp.log(head_size)) / p
    nodes = middle + step * jnp.arange(-_SIDE, _SIDE + 1, dtype=dtype)
    heights = along(jnp.append(nodes, edge))
    heights, at_edge = heights[:-1], heights[-1]

    def run(rise: Scalar, least: Scalar | float) -> Scalar:
        return _FALL / jnp.maximum(rise / step, least)

    tilted = heights - factors.theta * head_size * jnp.expm1(p * nodes)
    left, right = run(tilted[1] - tilted[0], 0.5), run(tilted[-2] - tilted[-1], _SIDE / step)
    knots = jnp.hstack([nodes[0] - left, nodes, nodes[-1] + right])
    levels = jnp.hstack([tilted[0] - _FALL, tilted, tilted[-1] - _FALL])
    log_old = jnp.interp(0 * u, knots, levels) - Table.through(knots, levels).log_total

    left = run(heights[1] - heights[0], 0.5)
    nodes, heights = jnp.minimum(nodes, edge), jnp.where(nodes < edge, heights, at_edge)
    knots = jnp.hstack([nodes[0] - left, nodes, edge])
    levels = jnp.hstack([heights[0] - _FALL, heights, at_edge])
    x, log_new = Table.through(knots, levels).quantile(u)

    change = factors.theta * jnp.sum(sizes) + jnp.where(
        head.is_used, along(x) + log_old - log_new, 0
    )
    moved = y * lax.select(head.member, jnp.full_like(y, jnp.exp(x)), jnp.ones_like(y))
    return Draw(moved, jnp.where(tail_size < 1, draw.log_weight + change, -jnp.inf))
