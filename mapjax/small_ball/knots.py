"""Where to put the knots of a table, given only the energy."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..capacity import require_room
from .factors import Factors

_CELLS = 32
_RISE = 40  # The table ends where the energy has risen so far above its least value.


class Warp(NamedTuple):
    """y = origin + scale · sinh(t), in which a power law is an exponential. Or y = origin + t."""

    origin: Array
    scale: Array | None = None

    def __call__(self, t: Array) -> Array:
        return self.origin + (t if self.scale is None else self.scale * jnp.sinh(t))

    def inverse(self, y: Array) -> Array:
        offset = y - self.origin
        return offset if self.scale is None else jnp.arcsinh(offset / self.scale)

    def log_stretch(self, t: Array) -> Array | int:
        """log dy/dt."""
        return 0 if self.scale is None else jnp.log(self.scale * jnp.cosh(t))

    def heights(self, factors: Factors, t: Array) -> Array:
        """The log-density of t."""
        return self.log_stretch(t) - factors.energy(self(t))


def bisect(holds: Callable[[Array], Array], low: Array, high: Array, steps: int) -> Array:
    """For each entry, the last point on the way from `low` to `high` at which `holds` is true."""

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        before = holds(middle)
        return jnp.where(before, middle, ends[0]), jnp.where(before, ends[1], middle)

    return lax.fori_loop(0, steps, halve, (low, high))[0]


def _crossing(rising: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Where each entry of `rising` turns positive, at any magnitude."""
    ends = jnp.arcsinh(low), jnp.arcsinh(high)
    return jnp.sinh(bisect(lambda t: ~(rising(jnp.sinh(t)) > 0), *ends, 36))


class Layout(NamedTuple):
    """Knots that follow an energy closely. Those of a piecewise linear energy need no search."""

    warp: Warp
    knots: Float[Array, "knots d"] | None = None
    extent: tuple[Array, Array] | None = None

    @staticmethod
    def of(factors: Factors) -> "Layout":
        warp = Warp(jnp.zeros((), factors.unit.dtype))
        if factors.law.sparse and factors.p in (1, None, jnp.inf) and factors.surrogate is None:
            return Layout(warp)
        require_room(
            (1200 if factors.is_tilted else 700) * len(factors.unit),  # As compiled for a CPU.
            f"A table for this ball in {len(factors.unit):,} dimensions",
            "Use a coarser grid, or a ball that needs none: in ℓ² under a Gaussian or Laplace law, "
            "or in a Besov prior's own norm if p = 1.",
        )
        low, high = _extent(factors)
        if factors.law.heavy_tailed:
            origin = jnp.clip(factors.peak, low, high)
            width = 1 / factors.unit + abs(origin - factors.peak)
            warp = Warp(origin, jnp.minimum(width, high - low))
        knots = jnp.linspace(warp.inverse(low), warp.inverse(high), _CELLS + 1)
        knots = lax.fori_loop(0, 3, lambda _, knots: _regrid(factors, warp, knots), knots)
        return Layout(warp, knots, (low, high))

    def pinned(self, factors: Factors) -> tuple[Float[Array, "knots d"], Warp]:
        """The knots, with one at each kink and edge of the energy."""
        (lower, upper), (warp, knots, extent) = factors.bounds(), self
        if knots is None or extent is None:
            peak = jnp.clip(factors.peak, lower, upper)
            kinks = jnp.where(peak > 0, 0, peak), jnp.where(peak > 0, peak, 0)
            return jnp.stack([lower, *kinks, upper]), warp
        (low, high), rows = extent, jnp.arange(_CELLS + 1)[:, None]
        # Where the prior is narrower than the ball, the whole table follows it.
        follows = (factors.unit == 1) & (low < factors.peak) & (factors.peak < high)
        peak = lax.stop_gradient(factors.peak)
        drift = jnp.where(follows, factors.peak - peak, 0)
        warp = warp._replace(origin=warp.origin + drift)
        for kink in (jnp.zeros_like(low), peak + drift):
            t = warp.inverse(jnp.clip(kink, low, high))
            nearest = 1 + jnp.argmin(abs(knots[1:-1] - t), 0)
            knots = jnp.where((rows == nearest) & (low < kink) & (kink < high), t, knots)
        knots = jnp.where((rows == 0) & (low <= lower), warp.inverse(lower), knots)
        knots = jnp.where((rows == _CELLS) & (high >= upper), warp.inverse(upper), knots)
        if len(low) <= 2048:
            return knots, warp
        # The errors of the columns add up, and halving the cells divides their variance by 16.
        halved = jnp.stack([knots[:-1], (knots[:-1] + knots[1:]) / 2], 1).reshape(2 * _CELLS, -1)
        return jnp.concatenate([halved, knots[-1:]]), warp


def _extent(factors: Factors) -> tuple[Array, Array]:
    """The interval outside which the density is negligible."""
    lower, upper = factors.bounds()

    def minimiser(prior_share: Array) -> Array:
        def total(y: Array) -> Array:
            rest = factors.stand_in(y) + factors.theta * factors.size(y)
            return jnp.sum(prior_share * factors.prior_energy(y) + rest)

        return _crossing(jax.grad(total), lower, upper)

    # With heavy tails there may be two modes: one near the prior's, and one near that of the rest.
    shares = jnp.array([1, 0] if factors.law.heavy_tailed else [1], lower.dtype)
    modes = jnp.clip(jnp.vstack([jax.vmap(minimiser)(shares), factors.peak]), lower, upper)
    energies = factors.energy(modes)
    ceiling = jnp.min(energies, 0) + _RISE
    inner = jnp.stack(
        [
            jnp.min(modes, 0, where=energies <= ceiling, initial=jnp.inf),
            jnp.max(modes, 0, where=energies <= ceiling, initial=-jnp.inf),
        ]
    )
    outer = jnp.stack([lower, upper])
    ends = _crossing(lambda y: factors.energy(y) - ceiling, inner, outer)
    low, high = jnp.where(factors.energy(outer) <= ceiling, outer, jnp.clip(ends, lower, upper))
    return low, high


def _regrid(factors: Factors, warp: Warp, knots: Array) -> Array:
    """Share out (mass · error²)^⅕ equally, which minimises the variance of the weights."""
    heights, middles = (warp.heights(factors, t) for t in (knots, (knots[1:] + knots[:-1]) / 2))
    error = jnp.minimum(abs(middles - (heights[1:] + heights[:-1]) / 2), 1)
    top = jnp.maximum(middles, jnp.maximum(heights[1:], heights[:-1]))
    widths = (knots[1:] - knots[:-1]) / (knots[-1] - knots[0])
    # A little curvature is assumed everywhere, so that rounding does not place the knots.
    need = (top - jnp.max(top, 0) + jnp.log(widths * (error + widths**2 / 4) ** 2)) / 5
    shares = jnp.cumsum(jax.nn.softmax(need, 0), 0)
    even = jnp.linspace(0, 1, _CELLS + 1, dtype=knots.dtype)[1:-1]
    shares = jnp.vstack([0 * shares[0], shares])
    inner = jax.vmap(jnp.interp, (None, 1, 1), 1)(even, shares, knots)
    return jnp.vstack([knots[0], inner, knots[-1]])
