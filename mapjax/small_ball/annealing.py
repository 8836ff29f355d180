"""Annealed importance sampling, for weights that are too uneven to average.

The mean of exp(Σ terms(z)) over standard normal z is reached by raising the power of each term in
turn from 0 to 1, with a Hamiltonian move after each rise. A pilot run plans the path. The chains
that count then follow it independently, so each is unbiased and their spread is an honest check.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Scalar

from ..sharding import dealt, devices_of, evenly
from .averaging import Tally
from .looping import AbstractLoop, Watch

Terms = Callable[[Array], Float[Array, " terms"]]

LEAST_SHARE = 1 / 6
_PILOTS = 16
_MOST_STAGES = 512
_MOST_LEAPS = 48
_CHAINS = 128
_VARIANCE = 1.5  # What the variance of a chain's log-weight should come to.
_WORK = 5e8  # The most gradients that a batch of chains may take, times the dimension.


class Chain(NamedTuple):
    """A point with its terms, and the log-weight so far."""

    z: Array
    terms: Array
    log_weight: Scalar


class _Path(NamedTuple):
    powers: Float[Array, "stages terms"]
    steps: Float[Array, " stages"]
    stages: Array


def _leaps(step: Scalar) -> Array:
    """Enough for a quarter of a turn."""
    return jnp.minimum(jnp.ceil(1.4 / step), _MOST_LEAPS).astype(jnp.int32)


def _weighted(powers: Array, terms: Array) -> Scalar:
    return jnp.sum(jnp.where(powers > 0, powers * terms, 0))


def _advance(
    terms: Terms, old: Array, new: Array, step: Scalar, chain: Chain, key: PRNGKeyArray
) -> tuple[Chain, Scalar]:
    """Raise the powers and move. Rotations keep the normal law exactly, in any dimension."""
    keys, dtype = jax.random.split(key, 3), chain.z.dtype
    angle = step * jax.random.uniform(keys[0], (), dtype, 0.6, 1.2)
    force = jax.grad(lambda z: _weighted(new, terms(z)))

    def rotate(z: Array, v: Array) -> tuple[Array, Array]:
        cos, sin = jnp.cos(angle / 2), jnp.sin(angle / 2)
        return cos * z + sin * v, cos * v - sin * z

    def leap(_: Array, state: tuple[Array, Array, Scalar]) -> tuple[Array, Array, Scalar]:
        z, v = rotate(*state[:2])
        kick = angle * jnp.nan_to_num(force(z), posinf=0, neginf=0)
        return *rotate(z, v + kick), state[2] + jnp.sum(kick * (v + kick / 2))

    start = (chain.z, jax.random.normal(keys[1], chain.z.shape, dtype), 0 * angle)
    z, _, heat = lax.fori_loop(0, _leaps(step), leap, start)
    found = terms(z)
    gain = _weighted(new, found) - _weighted(new, chain.terms) - heat
    chance = jnp.nan_to_num(jnp.exp(jnp.minimum(gain, 0)))
    taken = jax.random.uniform(keys[2], (), dtype) < chance
    log_weight = chain.log_weight + _weighted(new - old, chain.terms)
    return Chain(
        jnp.where(taken, z, chain.z), jnp.where(taken, found, chain.terms), log_weight
    ), chance


def _start(terms: Terms, like: Array, key: PRNGKeyArray, count: int) -> Chain:
    z = dealt(jax.random.normal(key, (count, len(like)), like.dtype))
    return Chain(z, jax.vmap(terms)(z), 0 * z[:, 0])


def _spread(values: Array) -> Array:
    finite = jnp.isfinite(values)
    return jnp.nan_to_num(jnp.std(jnp.where(finite, values, 0), 0, where=finite))


class _Scouting(NamedTuple):
    path: _Path
    chains: Chain
    leaps: Scalar


class _Pilot(AbstractLoop[_Scouting]):
    """Plans a path with rises of equal effect, within a budget of leaps."""

    activity = "planning"
    terms: Terms
    key: PRNGKeyArray
    budget: Scalar

    def step(self, state: _Scouting) -> _Scouting:
        path, chains, leaps = state
        old, step = path.powers[path.stages], path.steps[path.stages]
        rising = jnp.arange(len(old)) == jnp.argmax(old < 1)
        new = jnp.where(rising, jnp.minimum(old + 0.5 / _spread(chains.terms), 1), old)
        keys = dealt(jax.random.split(jax.random.fold_in(self.key, path.stages), len(chains.z)))
        move = functools.partial(_advance, self.terms, old, new, step)
        chains, chances = jax.vmap(move)(chains, keys)
        tuned = jnp.minimum(step * jnp.exp(1.5 * (jnp.mean(chances) - 0.75)), 1.4)
        index = path.stages + 1
        path = _Path(path.powers.at[index].set(new), path.steps.at[index].set(tuned), index)
        return _Scouting(path, chains, leaps + _leaps(step) + 1)

    def unfinished(self, state: _Scouting) -> Array:
        path, _, leaps = state
        affordable = path.stages / 4 * leaps < 2 * _VARIANCE * self.budget  # A stage adds ≥ ¼.
        return (path.powers[path.stages, -1] < 1) & (path.stages < _MOST_STAGES) & affordable

    def share(self, state: _Scouting) -> Scalar:
        return jnp.zeros(())  # It is little beside what follows.


class _Journey(NamedTuple):
    tally: Tally
    chains: Chain
    stage: Array
    fineness: Scalar
    """How many stages stand for one of the pilot's."""
    spent: Scalar
    batches: Array


class _Batches(AbstractLoop[_Journey]):
    """Batches of chains follow the path, which cost the pilot so many `leaps`, a stage a step."""

    activity = "annealing"
    terms: Terms
    key: PRNGKeyArray
    budget: Scalar
    path: _Path
    leaps: Scalar
    feasible: Bool[Array, ""]

    def step(self, state: _Journey) -> _Journey:
        key, z = jax.random.fold_in(self.key, state.batches), state.chains.z
        like, stages = jnp.zeros(z.shape[1], z.dtype), self._stages(state)
        chains = lax.cond(
            state.stage == 0,
            lambda: _start(self.terms, like, jax.random.fold_in(key, 0), len(z)),
            lambda: state.chains,
        )
        stage = state.stage + 1
        chains = self._moved(chains, stage, stages, jax.random.fold_in(key, stage))
        going = state._replace(chains=chains, stage=stage)
        return jax.tree.map(functools.partial(jnp.where, stage < stages), going, self._ended(going))

    def unfinished(self, state: _Journey) -> Array:
        tally, cost = state.tally, state.spent + state.fineness * self.leaps
        cheap = (cost <= self.budget / 8) & (tally.trials < 16 * _CHAINS)
        return self.feasible & ((tally.trials == 0) | (cheap & (tally.std_error > 0.03)))

    def share(self, state: _Journey) -> Scalar:
        return state.stage / self._stages(state)

    def _stages(self, state: _Journey) -> Scalar:
        return jnp.ceil(state.fineness * self.path.stages)

    def _moved(self, chains: Chain, stage: Array, stages: Scalar, key: PRNGKeyArray) -> Chain:
        path, (count, length) = self.path, chains.z.shape
        knots = jnp.arange(_MOST_STAGES + 1, dtype=chains.z.dtype)

        def powers(index: Array) -> Array:
            place = jnp.where(index == stages, path.stages, index / stages * path.stages)
            return jax.vmap(jnp.interp, (None, None, 1))(place, knots, path.powers)

        step = jnp.interp(stage / stages * path.stages, knots, path.steps)
        move = functools.partial(_advance, self.terms, powers(stage - 1), powers(stage), step)
        pairs = chains, dealt(jax.random.split(key, count))
        # A loop over chains that lie on other devices would fetch them all.
        batch = count if devices_of(key) > 1 else min(count, 2 ** max(16 - length.bit_length(), 0))
        return lax.map(lambda pair: move(*pair)[0], pairs, batch_size=batch)

    def _ended(self, state: _Journey) -> _Journey:
        """With this batch counted."""
        tally, chains, stage, fineness, spent, batches = state
        spent, new = spent + fineness * self.leaps, tally.add(chains.log_weight[:, None])
        # The pilot underrates slow mixing. A first batch that shows it is dropped for a finer path.
        affordable = spent + 3 * fineness * self.leaps <= 2 * self.budget
        again = (tally.trials == 0) & ~new.is_even(LEAST_SHARE) & affordable
        tally = jax.tree.map(functools.partial(jnp.where, again), tally, new)
        fineness *= jnp.where(again, 3, 1)
        return _Journey(tally, chains, 0 * stage, fineness, spent, batches + 1)


def anneal(
    terms: Terms,
    like: Array,
    key: PRNGKeyArray,
    effort: float,
    wanted: Bool[Array, ""],
    watch: Watch,
) -> tuple[Tally, Chain]:
    """The tally, and the last batch of chains. Both are empty if the path is too long to follow."""
    key, pilot, scouting = _piloted(terms, like, key, effort, wanted)
    return watch.run(*_planned(pilot, watch.run(pilot, scouting), key))[:2]


@eqx.filter_jit
def _piloted(
    terms: Terms, like: Array, key: PRNGKeyArray, effort: float, wanted: Bool[Array, ""]
) -> tuple[PRNGKeyArray, _Pilot, _Scouting]:
    budget = jnp.where(wanted, effort * _WORK / _CHAINS / (len(like) + 100), 0).astype(like.dtype)
    key, own = jax.random.split(key)
    own, first = jax.random.split(own)
    chains = _start(terms, like, first, evenly(_PILOTS, key))
    powers = jnp.zeros((_MOST_STAGES + 1, chains.terms.shape[1]), like.dtype)
    blank = _Path(powers, powers[:, 0] + 0.7, jnp.int32(0))
    return key, _Pilot(terms, own, budget), _Scouting(blank, chains, 0 * like[0])


@eqx.filter_jit
def _planned(pilot: _Pilot, scouted: _Scouting, key: PRNGKeyArray) -> tuple[_Batches, _Journey]:
    (path, chains, leaps), budget = scouted, pilot.budget
    arrived = path.powers[path.stages, -1] == 1
    variance = jnp.where(arrived, _spread(chains.log_weight) ** 2, jnp.inf)
    feasible = variance * leaps < 2 * _VARIANCE * budget
    fineness = jnp.clip(variance / _VARIANCE, 2, budget / leaps)
    count, zero = evenly(_CHAINS, key), jnp.int32(0)
    blank = jax.tree.map(lambda x: dealt(jnp.zeros_like(x, shape=(count, *x.shape[1:]))), chains)
    journey = _Journey(Tally.empty(1, leaps.dtype), blank, zero, fineness, 0 * leaps, zero)
    return _Batches(pilot.terms, key, budget, path, leaps, feasible), journey
