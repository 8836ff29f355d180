"""Samplers for tilted factors, and the tilt that puts their draws on the ball's edge."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtr
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from .factors import Factors
from .kinked import Kinked
from .knots import Layout, Warp
from .table import Packed, Table

_LAST_SCORE = 4.5  # Beyond it float32 cannot tell normal quantiles apart.


class Moments(NamedTuple):
    """Of each offset y, and of its part of S."""

    mean: Array
    variance: Array
    size: Array
    size_variance: Array
    stiffness: Array
    """The Fisher information of the scale of y: how much the density resists scaling."""


class Draw(NamedTuple):
    """Offsets, with the logarithm of their tilted density over that of the proposal."""

    y: Float[Array, " d"]
    log_weight: Scalar


class Normals(eqx.Module):
    """The exact sampler where every term of the energy is quadratic."""

    mean: Array
    deviation: Array
    log_total: Scalar

    def __init__(self, factors: Factors):
        others, pull = factors.parabola()
        precision = factors.unit**2 + others
        self.mean = (pull - factors.unit * factors.centre) / precision
        self.deviation = lax.rsqrt(precision)
        xi = (factors.centre * others + factors.unit * pull) / precision  # With no cancellation.
        least = xi**2 / 2 + factors.stand_in(self.mean) + factors.theta * factors.size(self.mean)
        self.log_total = -jnp.sum(least + jnp.log(precision) / 2)

    def moments(self, factors: Factors) -> Moments:
        offset, spread = (factors.reach * self.mean) ** 2, (factors.reach * self.deviation) ** 2
        size_variance, stiffness = (
            spread * (2 * spread + 4 * offset),
            2 + (self.mean / self.deviation) ** 2,
        )
        return Moments(self.mean, self.deviation**2, offset + spread, size_variance, stiffness)

    def noise(self, key: PRNGKeyArray) -> Array:
        """What `draw` takes. Its negative is as likely."""
        return jax.random.normal(key, self.mean.shape, self.mean.dtype)

    def draw(self, factors: Factors, noise: Array) -> Draw:
        return Draw(self.mean + self.deviation * noise, self.log_total)

    def transport(self, factors: Factors, z: Array) -> Draw:
        """The draw as a function of standard normal scores."""
        return self.draw(factors, z)


class Quantiles(eqx.Module):
    """The sampler for any energy. Its densities only approximate it, which the weights correct."""

    densities: Table | Packed | Kinked
    """A table is packed once it is only drawn from."""
    warp: Warp
    layout: Layout | None = None

    @staticmethod
    def tabulated(factors: Factors, layout: Layout, packed: bool) -> "Quantiles":
        knots, warp = layout.pinned(factors)
        table = Table.through(knots, warp.heights(factors, knots))
        return Quantiles(table.packed() if packed else table, warp, layout)

    @property
    def log_total(self) -> Scalar:
        return jnp.sum(self.densities.log_total)

    def moments(self, factors: Factors) -> Moments:
        assert not isinstance(self.densities, Packed)
        points, weights = self.densities.quadrature()

        def summary(values: Array) -> tuple[Array, Array]:
            mean = jnp.sum(weights * values, 0) / jnp.sum(weights, 0)
            return mean, jnp.sum(weights * (values - mean) ** 2, 0)

        y = self.warp(points)
        pull = jax.jvp(factors.energy, (y,), (y,))[1]
        return Moments(*summary(y), *summary(factors.size(y)), summary(pull)[1])

    def noise(self, key: PRNGKeyArray) -> Array:
        like = self.densities.log_total
        half_step = float(jnp.finfo(like.dtype).epsneg)
        return jax.random.uniform(key, like.shape, like.dtype) - (0.5 - half_step)

    def draw(self, factors: Factors, noise: Array) -> Draw:
        # Without the barrier, XLA would find the quantiles anew for each sum over them.
        t, log_density = lax.optimization_barrier(self.densities.quantile(noise + 0.5))
        return Draw(self.warp(t), jnp.sum(self.warp.heights(factors, t) - log_density))

    def transport(self, factors: Factors, z: Array) -> Draw:
        # The map goes on along its tangent, so that annealing can leave a table that is too narrow.
        inner = jnp.clip(z, -_LAST_SCORE, _LAST_SCORE)
        t, log_density = self.densities.quantile(ndtr(inner))
        log_density -= self.warp.log_stretch(t)
        slope = jnp.exp(-(inner**2) / 2 - math.log(2 * math.pi) / 2 - log_density)
        y = self.warp(t) + (z - inner) * slope
        return Draw(y, jnp.sum((z**2 - inner**2) / 2 - log_density - factors.energy(y)))


Proposal = Normals | Quantiles


def propose(factors: Factors, like: Proposal | None = None) -> Proposal:
    """The sampler for these factors. One `like` another has its knots, and is only for drawing."""
    if factors.law.quadratic and factors.p in (2, None):
        return Normals(factors)
    if factors.law.sparse and factors.p == 2:
        return Quantiles(Kinked.of(factors), Warp(jnp.zeros_like(factors.theta)))
    if isinstance(like, Quantiles) and like.layout is not None:
        return Quantiles.tabulated(factors, like.layout, packed=True)
    return Quantiles.tabulated(factors, Layout.of(factors), packed=False)


class Tilt(NamedTuple):
    """Factors with their sampler, and what it says of them."""

    factors: Factors
    moments: Moments
    proposal: Proposal


def tilt(factors: Factors) -> Tilt:
    """Solve E S + 1/θ = 1 for θ, by Newton's method in log θ, within a bracket.

    This is the saddle point of the inverse Laplace transform. Any θ would be unbiased.
    """

    def evaluate(log_theta: Scalar | None) -> Tilt:
        trial = factors
        if log_theta is not None:
            trial = eqx.tree_at(lambda f: f.theta, factors, jnp.exp(log_theta))
        proposal = propose(trial)
        return Tilt(trial, proposal.moments(trial), proposal)

    if not factors.is_tilted:
        return evaluate(None)

    def improve(state: tuple) -> tuple:
        _, x, low, high, _, steps = state
        now = evaluate(x)
        total = jnp.sum(now.moments.size) + jnp.exp(-x)
        variance = jnp.sum(now.moments.size_variance) + jnp.exp(-2 * x)
        low, high = jnp.where(total > 1, x, low), jnp.where(total > 1, high, x)
        ahead = x + jnp.clip(jnp.log(total) * total / variance / jnp.exp(x), -4, 4)
        ahead = jnp.where(abs(ahead - x) < 0.6 * (high - low), ahead, (low + high) / 2)
        settled = ~((total - 1) ** 2 > 1e-2 * variance) | (abs(ahead - x) < 1e-6)
        return now, ahead, low, high, settled, steps + 1

    x = jnp.log(factors.theta)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, x))
    start = (blank, x, 0 * x, 0 * x + 60, jnp.array(False), 0)
    return lax.while_loop(lambda state: ~state[4] & (state[5] < 60), improve, start)[0]
