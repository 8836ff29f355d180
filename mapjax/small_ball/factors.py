"""A product measure, tilted towards a ball, one coordinate at a time."""

import math
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Scalar

from ..priors.laws import AbstractLaw

_FARTHEST = 1e10  # In the prior's units. Even a Cauchy law has no mass to speak of beyond it.


class Surrogate(NamedTuple):
    """A parabola in each coordinate, whose sum stands in for Φ."""

    point: Array
    slope: Array
    curvature: Array

    def __call__(self, y: Array) -> Array:
        return (self.slope + self.curvature * (y - self.point) / 2) * (y - self.point)

    def about(self, point: Array) -> "Surrogate":
        """The same parabolas, less their values at `point`."""
        return Surrogate(point, self.slope + self.curvature * (point - self.point), self.curvature)


class Factors(eqx.Module):
    """The density exp(−Σ energy(y)) of offsets y, where the prior's ξ = centre + unit · y.

    The ball is ‖reach · y‖ₚ ≤ 1, and the tilt exp(−θ Σ abs(reach · y)ᵖ) draws the mass into it.
    Working with offsets, in units that shrink with the ball, keeps any radius within float32.
    """

    law: AbstractLaw
    centre: Float[Array, " d"]
    unit: Float[Array, " d"]
    reach: Float[Array, " d"]
    p: float | None = eqx.field(static=True)
    """None for the whole space."""
    theta: Scalar
    surrogate: Surrogate | None

    @staticmethod
    def for_ball(law: AbstractLaw, centre: Array, strengths: Array, p: float) -> "Factors":
        """For the ball ‖strengths · (ξ − centre)‖ₚ ≤ 1."""
        p = math.inf if centre.size == 1 else p
        unit = lax.stop_gradient(jnp.minimum(1, centre.size ** (-1 / p) / strengths))
        theta = jnp.array(0 if p == math.inf else centre.size**0.5, centre.dtype)
        return Factors(law, centre, unit, strengths * unit, p, theta, None)

    @staticmethod
    def for_space(law: AbstractLaw, zeros: Array) -> "Factors":
        """For no ball at all."""
        return Factors(law, zeros, zeros + 1, zeros, None, zeros[0], None)

    @property
    def is_tilted(self) -> bool:
        """Whether the ball couples the coordinates. A box only cuts each of them off."""
        return self.p not in (None, math.inf)

    @property
    def peak(self) -> Array:
        """The offset of the prior's mean."""
        return -self.centre / self.unit

    def bounds(self) -> tuple[Array, Array]:
        """An interval that holds all of each coordinate's mass, which a tilt lets past the ball."""
        spill = 128 ** (1 / self.p) if self.is_tilted else 1  # type: ignore[operator]
        edge = 1 / jnp.maximum(self.reach / spill, 1 / (_FARTHEST + abs(self.peak)))
        if self.law.bound == math.inf:
            return -edge, edge
        extent = self.law.bound / self.unit
        lower = jnp.maximum(-edge, self.peak - extent)
        return lower, jnp.maximum(lower, jnp.minimum(edge, self.peak + extent))

    def size(self, y: Array) -> Array:
        """Each coordinate's part of S, which is at most 1 in the ball."""
        if not self.is_tilted:
            return jnp.zeros_like(y)
        scaled = abs(self.reach * y)
        return scaled ** (int(self.p) if self.p in (1, 2) else self.p)  # type: ignore[arg-type,operator]

    def prior_energy(self, y: Array) -> Array:
        """The negative log-density of each ξ, within `bounds`."""
        xi = self.centre + self.unit * y
        if self.law.bound < math.inf:
            xi = jnp.clip(xi, -self.law.bound, self.law.bound)
        return self.law.energies(xi) + self.law.log_normaliser

    def stand_in(self, y: Array) -> Array:
        """Each coordinate's part of the surrogate."""
        return jnp.zeros_like(y) if self.surrogate is None else self.surrogate(y)

    def parabola(self) -> tuple[Array, Array]:
        """The surrogate and a tilt in ℓ² sum to ½ bend · y² − pull · y: this is (bend, pull)."""
        zeros = jnp.zeros_like(self.unit)
        point, slope, curvature = self.surrogate or (zeros, zeros, zeros)
        return curvature + 2 * self.theta * self.reach**2, curvature * point - slope

    def energy(self, y: Array) -> Array:
        """The prior's, the surrogate's and the tilt's, for each coordinate."""
        return self.prior_energy(y) + self.stand_in(y) + self.theta * self.size(y)

    def tilt_variance(self) -> Array:
        """The variance of each y under the tilt alone."""
        p: float = self.p  # type: ignore[assignment]
        if p == math.inf:
            return self.reach**-2 / 3
        return math.gamma(3 / p) / math.gamma(1 / p) / (self.theta ** (1 / p) * self.reach) ** 2
