"""Running the estimators: an average of trials, and annealing where that fails."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Scalar

from ..inputs import detached, is_traced
from ..solvers.dispatch import lean_jit
from ..solvers.rules import differentiated_as
from . import annealing
from .averaging import LEAST_ESS, STD_ERROR, AbstractAverage, Tally
from .dense import lost_to_rounding
from .estimate import Estimate
from .looping import Watch
from .measure import Measure
from .truncation import is_truncated
from .tube import Populations, Tube
from .weights import Weights

_PAIRS, _ROUNDS = 128, 32
_ENTRIES = 2**25  # Small problems may have more rounds, up to this much work.


def _finish(measure: Measure, arms: Weights, tally: Tally, reliable: Array) -> Estimate:
    """The estimate from the tally of these arms."""
    measure, arms = detached((measure, arms))

    def review(arm: Weights) -> tuple[Array, ...]:
        lost = lost_to_rounding(measure, arm.factors)
        return arm.magnitude(measure), arm.is_resolved() & ~lost, is_truncated(measure, arm)

    magnitude, sound, truncated = lax.map(review, arms)
    if len(sound) == 1:  # In a ratio the units cancel.
        log_unit = jnp.sum(jnp.log(arms.factors.unit))
        tally, magnitude = tally._replace(shift=tally.shift + log_unit), magnitude - log_unit
    estimate = tally.estimate(jnp.max(magnitude), reliable & jnp.all(sound), jnp.any(truncated))
    if arms.head is None and (arms.is_walled or arms.factors.is_tilted):
        # These draws are only counted, and all of them may have fallen inside by chance.
        error = jnp.maximum(estimate.std_error, 1 / tally.trials.astype(magnitude.dtype))
        return eqx.tree_at(lambda e: e.std_error, estimate, error)
    return estimate


class Importance(AbstractAverage):
    """Mirrored pairs of draws about one centre, or about two with common noise."""

    measure: Measure
    arms: Weights
    key: PRNGKeyArray
    size: int
    trials: int
    most: int | None

    def __init__(
        self,
        measure: Measure,
        centres: Float[Array, "arms *shape"],
        radius: Scalar | None,
        key: PRNGKeyArray,
        samples: int | None,
    ):
        self.measure, self.key = measure, key
        self.arms = lax.map(lambda centre: Weights(measure, centre, radius), centres)
        self.size = 4 * len(centres) * len(measure.zeros())
        rounds = min(max(_ENTRIES // (_PAIRS * self.size), _ROUNDS), 32 * _ROUNDS)
        self.trials = _PAIRS if samples is None else max(math.ceil(samples / 2), 4)
        self.most = _PAIRS * rounds if samples is None else None

    def trial(self, key: PRNGKeyArray) -> Array:
        return jax.vmap(lambda arm: arm.pair(self.measure, key))(self.arms)

    def has_enough(self, tally: Tally) -> Array:
        """Past the usual limit, sampling goes on only for as long as it takes to be reliable."""
        most = self.most or 0
        hopeless = ~(tally.ess / tally.trials * 8 * most > LEAST_ESS)
        # With very many coefficients rounding exceeds the usual error, and no draws lessen that.
        theta = jnp.max(self.arms.factors.theta)
        aim = jnp.maximum(STD_ERROR, 2 * jnp.finfo(theta.dtype).eps * theta)
        done = (tally.ess >= 2 * LEAST_ESS) & ((tally.std_error <= aim) | (tally.trials >= most))
        return (tally.trials >= 3 * _PAIRS) & (done | hopeless | (tally.trials >= 8 * most))

    def estimate(self, tally: Tally) -> Estimate:
        estimate = _finish(self.measure, self.arms, tally, _is_even(tally))
        value = differentiated_as(Importance.resampled, estimate.value, self)
        return eqx.tree_at(lambda e: e.value, estimate, value)

    def resampled(self) -> Scalar:
        """The value again, for its derivative."""
        tally = self.reversible(_ROUNDS)
        measure, arms, key = detached((self.measure, self.arms, self.key))
        cut = jnp.any(lax.map(lambda arm: arm.is_cut(measure, key), arms))
        return tally.value * jnp.where(_is_even(tally) & ~cut, 1, jnp.nan)


def sampled(
    measure: Measure | Tube,
    centres: Float[Array, "arms *shape"],
    radius: Scalar | None,
    key: PRNGKeyArray,
    samples: int | None,
    watch: Watch | None = None,
) -> Estimate:
    """The log-mass about one centre, or its difference between two."""
    average, tally = _begun(measure, centres, radius, key, samples)
    still = detached(average) if is_traced(average) else average
    return _ended(average, (watch or Watch()).run(still, tally))


@lean_jit
def _begun(measure: Measure | Tube, *request: Any) -> tuple[AbstractAverage, Tally]:
    kind: Any = Populations if isinstance(measure, Tube) else Importance
    average = kind(measure, *request)
    return average, detached(average).start()


@lean_jit
def _ended(average: AbstractAverage, tally: Tally) -> Estimate:
    return average.estimate(tally)


def _is_even(tally: Tally) -> Bool[Array, ""]:
    return tally.is_even(1 / 2) & (tally.ess >= 30)


def annealed(
    measure: Measure,
    centres: Float[Array, "arms *shape"],
    radius: Scalar | None,
    key: PRNGKeyArray,
    samples: int | None,
    wanted: Bool[Array, ""],
    watch: Watch,
) -> Estimate:
    """The same, with each arm annealed on its own. Nothing is sampled unless it is `wanted`."""
    effort = max(1, (samples or 0) / (2 * _PAIRS * _ROUNDS))

    def arm(centre_and_key: tuple[Array, PRNGKeyArray]) -> Estimate:
        weights, like = _narrow_weights(measure, centre_and_key[0], radius)
        terms = Partial(Weights.terms, *detached((weights, measure)))
        tally, chains = annealing.anneal(terms, like, centre_and_key[1], effort, wanted, watch)
        return _from_chains(measure, weights, tally, chains)

    arms = centres, jax.random.split(key, len(centres))
    if is_traced(arms):
        found = lax.map(arm, arms)
        first, *others = (jax.tree.map(lambda x, i=i: x[i], found) for i in range(len(centres)))
    else:
        first, *others = map(arm, zip(*arms, strict=True))
    return first - others[0] if others else first


@eqx.filter_jit
def _narrow_weights(measure: Measure, centre: Array, radius: Any) -> tuple[Weights, Array]:
    """With an array like the normal scores that they take."""
    return Weights(measure, centre, radius, wide=False), jnp.append(measure.zeros(), 0)


@eqx.filter_jit
def _from_chains(
    measure: Measure, weights: Weights, tally: Tally, chains: annealing.Chain
) -> Estimate:
    stacked = jax.tree.map(lambda x: x[None], weights)
    estimate = _finish(measure, stacked, tally, tally.is_even(annealing.LEAST_SHARE))
    value = differentiated_as(_mean_log_weight, estimate.value, (measure, weights, chains))
    return eqx.tree_at(lambda e: e.value, estimate, value)


def _mean_log_weight(inputs: tuple[Measure, Weights, annealing.Chain]) -> Scalar:
    """Over the final chains. Its derivative is that of the log of the mean weight."""
    measure, weights, chains = inputs
    shares = jax.nn.softmax(chains.log_weight)
    logs = lax.map(jax.checkpoint(lambda z: weights.terms(measure, z)[0]), chains.z)
    cut = Weights.is_cut(*detached((weights, measure)), jax.random.key(0))
    return jnp.sum(shares * jnp.where(shares > 0, logs, 0)) * jnp.where(cut, jnp.nan, 1)
