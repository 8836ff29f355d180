"""A measure, in coordinates that suit a norm."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from ..likelihoods.base import Potential, evaluate
from ..priors import AbstractPrior
from ..priors.laws import AbstractLaw
from ..priors.synthesis import AbstractSynthesis
from .norms import AbstractNorm, Norm


class Measure(eqx.Module):
    """exp(−Φ(u)) times the law of u = mean + S ξ. Here ξ is a vector of independent entries."""

    law: AbstractLaw
    mean: Array
    synthesis: AbstractSynthesis
    potential: Potential | None
    norm: Norm
    strengths: Float[Array, " d"] | None
    """Where there are any: ‖S ξ‖ = ‖strengths · ξ‖ₚ."""

    @staticmethod
    @eqx.filter_jit
    def of(prior: AbstractPrior, potential: Potential | None, norm: Norm) -> "Measure":
        """In the prior's own coordinates."""
        synthesis = prior.synthesis()
        mean = jnp.broadcast_to(prior.mean, prior.shape)
        strengths = _strengths(synthesis, norm, prior.shape)
        return Measure(prior.law, mean, synthesis, potential, norm, strengths)

    @property
    def p(self) -> Any:
        """The norm's exponent, or None for a user's own norm."""
        return self.norm.p if isinstance(self.norm, AbstractNorm) else None

    def zeros(self) -> Float[Array, " d"]:
        """The coordinates of the mean."""
        return jnp.zeros(math.prod(self.synthesis.size), self.mean.dtype)

    def coordinates(self, u: Array) -> Float[Array, " d"]:
        """ξ."""
        return self.synthesis.invert(u - self.mean).ravel()

    def shifted(self, u: Array, offsets: Float[Array, " d"]) -> Array:
        """u + S offsets."""
        return u + self.synthesis(offsets.reshape(self.synthesis.size))

    def misfit(self, u: Array) -> Scalar:
        """Φ(u)."""
        if self.potential is None:
            return jnp.zeros((), u.dtype)
        return evaluate(self.potential, u).astype(u.dtype)


def _strengths(synthesis: AbstractSynthesis, norm: Norm, shape: tuple[int, ...]) -> Array | None:
    prior = synthesis.as_expansion()
    if not isinstance(norm, AbstractNorm):
        return None
    ball = norm.expansion(shape)
    if prior is None or not prior.square:
        return None
    round_ = norm.p == 2 and ball.scales.ndim == 0  # Then every orthonormal basis will do.
    return (prior.scales / ball.scales).ravel() if round_ or prior.basis == ball.basis else None
