"""From a measure and a norm, to the estimator that suits them."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from ..inputs import detached, is_traced
from ..likelihoods.base import Potential
from ..priors import AbstractPrior
from ..solvers.rules import without_derivative
from .dense import MOST_VALUES, principal
from .estimate import Estimate
from .looping import Watch
from .measure import Measure
from .sampling import annealed, sampled
from .tube import Tube, as_tube, is_markov

Ball = tuple[Float[Array, "arms *shape"], Scalar | None]

_FEW_VALUES = 1024  # Up to here a posterior is factored even where its prior needs no matrix.
_ONLY_THE_BALL = (
    "This measure is factored as a matrix, so its small-ball estimates have derivatives with "
    "respect to the centre and the radius only."
)
_NONE = "Small-ball estimates have derivatives only in a diagonal norm, or in ℓ² for a Gaussian."


class Estimator(eqx.Module):
    """The `measure` in its best coordinates, and a `tube` if that comes first."""

    parts: tuple[AbstractPrior, Potential | None, Any]
    measure: Measure
    tube: Tube | None
    is_factored: bool

    def __init__(self, prior: AbstractPrior, potential: Potential | None, norm: Any):
        self.parts = (prior, potential, norm)
        self.measure, self.tube = Measure.of(*self.parts), None
        n, diagonal = math.prod(prior.shape), self.measure.strengths is not None
        coupled = potential is not None and n <= _FEW_VALUES
        self.is_factored = False
        if not prior.law.quadratic or n == 1:
            return
        if self.measure.p == 2 and n <= MOST_VALUES and (coupled or not diagonal):
            self.measure = without_derivative(
                principal(*detached(self.parts)), self.parts, _ONLY_THE_BALL
            )
        elif self.measure.p == math.inf and not diagonal:
            markov = is_markov(prior, norm) and not coupled
            if markov or n <= MOST_VALUES:
                self.tube = as_tube(*detached(self.parts), markov)
                self.is_factored = not markov

    @property
    def is_differentiable(self) -> bool:
        return self.measure.strengths is not None

    def __call__(
        self, ball: Ball, key: PRNGKeyArray, samples: int | None, anneal: bool, watch: Watch
    ) -> Estimate:
        """The log-mass about one centre, or its difference between two."""
        inputs = (self.measure, ball)
        measure, ball = inputs if self.is_differentiable else detached(inputs)
        found = sampled(self.tube or measure, *ball, key, samples, watch)
        is_best = measure.potential is None and (self.is_differentiable or self.tube is not None)
        if anneal and not is_best:
            found = _repaired(found, measure, ball, key, samples, watch)
        return found if self.is_differentiable else without_derivative(found, inputs, _NONE)

    def normaliser(self, key: PRNGKeyArray, samples: int | None, watch: Watch) -> Estimate:
        """log ∫ exp(−Φ) dμ₀."""
        measure = principal(*detached(self.parts)) if self.is_factored else self.measure
        (space,) = watch.parts("normaliser", [(measure.mean[None], None)])
        found = sampled(measure, *space, key, samples, watch)
        return _repaired(found, measure, space, key, samples, watch)


def _repaired(
    found: Estimate,
    measure: Measure,
    ball: Ball,
    key: PRNGKeyArray,
    samples: int | None,
    watch: Watch,
) -> Estimate:
    """`found`, or annealing if it has degenerated. That is compiled only where it may be needed."""
    if is_traced(found.reliable):
        return _annealed_if_needed(found, measure, *ball, key, samples)
    if found.reliable:
        return found
    return _better(found, annealed(measure, *ball, key, samples, ~found.reliable, watch))


@eqx.filter_jit
def _annealed_if_needed(found: Estimate, *request: Any) -> Estimate:
    def again() -> Estimate:
        return _better(found, annealed(*request, ~found.reliable, Watch()))  # type: ignore[call-arg]

    return lax.cond(found.reliable, lambda: found, again)


@jax.jit
def _better(found: Estimate, annealed: Estimate) -> Estimate:
    return jax.tree.map(lambda a, b: jnp.where(annealed.ess > 0, a, b), annealed, found)
