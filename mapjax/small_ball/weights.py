"""Importance weights whose mean is the mass of a ball."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtr
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from ..inputs import detached
from .factors import Factors
from .measure import Measure
from .proposals import Draw, Moments, Proposal, propose, tilt
from .radial import Head, into_ball
from .surrogate import fit

_WALL = 1e6  # The log-weight that is lost for each radius by which a draw misses the ball.


class Weights(eqx.Module):
    """A proposal for one ball, or for the whole space if there is no radius.

    Where the norm is not diagonal, the proposal ignores the ball, and a steep wall stands for it.
    The weights leave out the volume of the offsets' unit, which is the same for every centre.
    """

    centre: Array
    radius: Scalar | None
    factors: Factors
    moments: Moments
    proposal: Proposal
    head: Head | None
    is_walled: bool = eqx.field(static=True)

    def __init__(self, measure: Measure, centre: Array, radius: Scalar | None, wide: bool = True):
        self.centre, self.radius = centre, radius
        self.is_walled = radius is not None and measure.strengths is None
        if radius is None or measure.strengths is None:
            factors = Factors.for_space(measure.law, measure.zeros())
        else:
            strengths = measure.strengths / radius
            factors = Factors.for_ball(
                measure.law, measure.coordinates(centre), strengths, measure.p
            )

        # Any tilt and any surrogate are unbiased, so neither needs a derivative.
        fixed, origin, unit = detached((measure, self._origin(measure), factors.unit))
        if measure.potential is None:
            tilted = tilt(detached(factors))
        else:
            tilted = fit(
                detached(factors), lambda y: fixed.misfit(fixed.shifted(origin, unit * y)), wide
            )
        self.factors = eqx.tree_at(
            lambda f: (f.law, f.centre, f.reach),
            tilted.factors,
            (factors.law, factors.centre, factors.reach),
        )
        self.moments, self.proposal = tilted.moments, propose(self.factors, tilted.proposal)
        # For a large p the tilt is nearly the ball itself, and the powers would underflow.
        scalable = factors.is_tilted and measure.p <= 4 and factors.law.bound == math.inf
        self.head = Head.of(tilted) if scalable else None

    def magnitude(self, measure: Measure) -> Scalar:
        """The size of the terms that a log-weight sums, which sets its rounding."""
        misfit = measure.misfit(self._value(measure, self.moments.mean))
        return (
            self.factors.theta + abs(jnp.nan_to_num(misfit, posinf=0)) + len(self.factors.unit) / 16
        )

    def is_resolved(self) -> Array:
        """Whether the offsets are not lost in the rounding of their means."""
        rounding = jnp.finfo(self.factors.unit.dtype).eps * abs(self.moments.mean)
        return jnp.all(rounding < 0.1 * jnp.sqrt(self.moments.variance))

    def is_cut(self, measure: Measure, key: PRNGKeyArray) -> Array:
        """Whether Φ is infinite for some draws. The weights' derivative misses that edge."""

        def misfit(key: PRNGKeyArray) -> Scalar:
            y = self.proposal.draw(self.factors, self.proposal.noise(key)).y
            return measure.misfit(self._value(measure, y))

        return jnp.any(jnp.isposinf(lax.map(misfit, jax.random.split(key, 256))))

    def pair(self, measure: Measure, key: PRNGKeyArray) -> Scalar:
        """The log of the mean weight of a draw and its mirror image."""
        key, other = jax.random.split(key)
        noise, u = self.proposal.noise(key), jax.random.uniform(other, dtype=self.centre.dtype)

        def weigh(sign: Scalar) -> Scalar:
            return jnp.sum(self._terms(measure, self.proposal.draw(self.factors, sign * noise), u))

        both = jax.vmap(weigh)(jnp.array([1, -1], u.dtype))
        seen = ~(jnp.max(both) == -jnp.inf)  # A pair of zeros must not have a NaN derivative.
        return jnp.where(seen, jax.nn.logsumexp(jnp.where(seen, both, 0)) - math.log(2), -jnp.inf)

    def terms(self, measure: Measure, z: Float[Array, " d+1"]) -> Array:
        """The log-weight of standard normal scores, and apart from it that of any wall."""
        return self._terms(measure, self.proposal.transport(self.factors, z[:-1]), ndtr(z[-1]))

    def _terms(self, measure: Measure, draw: Draw, u: Scalar) -> Array:
        factors, margin = self.factors, jnp.finfo(u.dtype).eps
        if self.head is not None:
            y, log_weight = into_ball(factors, self.head, draw, jnp.clip(u, margin, 1 - margin))
        else:
            (lower, upper), y, size = factors.bounds(), draw.y, jnp.sum(factors.size(draw.y))
            slack = 4 * margin * (abs(lower) + abs(upper))
            inside = (size <= 1) & jnp.all(
                (lower - slack <= y) & (y <= upper + slack) & (lower < upper)
            )
            log_weight = jnp.where(inside, draw.log_weight + factors.theta * size, -jnp.inf)
        if measure.potential is not None:
            log_weight += jnp.sum(factors.stand_in(y)) - measure.misfit(self._value(measure, y))
        if not self.is_walled or self.radius is None:
            return log_weight[None]
        excess = measure.norm(measure.shifted(measure.mean - self.centre, y)) / self.radius - 1
        return jnp.stack([log_weight, -_WALL * jnp.maximum(excess, 0).astype(u.dtype)])

    def _origin(self, measure: Measure) -> Array:
        return measure.mean if self.is_walled or self.radius is None else self.centre

    def _value(self, measure: Measure, y: Array) -> Array:
        return measure.shifted(self._origin(measure), self.factors.unit * y)
