"""How far a run of splitting is from the minimum, and which penalties it should go on with."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Scalar

from ..method import NEGLIGIBLE, dot, quotient, residual_of, square_norm
from .composite import Arrays
from .metrics import Metric
from .state import Form, Review, State, moves_from
from .tuning import Tuning, balanced

_EPOCH = 0.1  # The share of all steps so far after which the penalties are set anew.
_PATIENCE = 500  # The steps after which the data are suspected of fitting exactly.
_AVERAGED = 64  # The steps whose mean is free of jitter.
_NOTICEABLE = 1e-6  # The share of the objective that makes a clear fall.
_MAJORANTS_TO_COME = 300  # What they will gain, in units of the present one's error.
_MAJORANT_LIFE = 32  # The most steps under one.


class _Reading(NamedTuple):
    """What a review measures. Lengths are squared, in the method's own norm, and mostly by term."""

    candidate: Array
    proxes: Arrays
    moves: Arrays
    slopes: Arrays
    excess: Array
    blur: Scalar
    """What misses within the rounding of x add to the `excess`."""
    magnitude: Scalar
    step: Scalar
    drift: Scalar
    """What the steps have yet to gain."""
    sizes: Array
    travels: Array
    grains: Array
    """The rounding of x."""
    dual_grains: Array
    rounding: Scalar
    """That of a whole step."""


class Reviewer(eqx.Module):
    """The penalties stay within the factor `reach` of the `first` ones."""

    problem: Form
    metric: Metric
    first: Tuning
    reach: float = eqx.field(static=True)

    def __call__(
        self, state: State, tuning: Tuning, images: Arrays, primal_step: Scalar
    ) -> tuple[Review, Tuning, Array]:
        """The review, the next tuning, and whether the epoch ends."""
        last, now = state.review, self._reading(state, tuning, images, primal_step)
        # A run that is long has a pace that falls slowly, so that more is yet to come.
        gap = jnp.sum(now.excess) + now.drift * jnp.clip(state.steps / 700, 1, 5)
        magnitude, age = now.magnitude, state.age + 1
        averaged = last.jitters & (age >= _AVERAGED)
        ends = (age >= _EPOCH * (state.steps + 1)) & (averaged | ~last.jitters)
        if laws := self.problem.majorants(now.proxes):
            pairs = list(zip(last.laws, laws, strict=True))
            staleness = sum(old.distance(new) for old, new in pairs if old and new)
            ends |= gap + now.blur < 3 * staleness
            gap += _MAJORANTS_TO_COME * staleness
            laws = [old and new and old.followed_by(new) for old, new in pairs]
            renewed = ends | (age % _MAJORANT_LIFE == 0)
            laws = jax.tree.map(lambda *two: jnp.where(renewed, *two), laws, last.laws)

        # A high penalty may hide, in the rounding of x, a weak force along a level edge.
        grainy = now.step < 10 * now.rounding
        numb = now.grains > jnp.maximum(1e-9 * magnitude, 100 * now.dual_grains)
        numb &= grainy & (last.probes > 0)
        better = jnp.where(numb, tuning.penalties / 5, self._balanced(state, tuning, now))
        better = jnp.maximum(better, 4 * self.problem.under(last.laws).concavities())
        retuned = Tuning(
            jnp.where(ends, better, tuning.penalties),
            tuning.margin * (0.8 if self.problem.has_smooth else 1),
            jnp.sum(now.sizes),
            grainy | last.jitters,
        )

        late, blurred = state.steps > _PATIENCE, now.blur > NEGLIGIBLE * magnitude
        stuck = late & (now.step < 1e4 * now.rounding) & (30 * now.blur > jnp.sum(now.excess))
        jitters = last.jitters | (blurred & ((now.blur > gap) | stuck))
        blur = jnp.maximum(now.blur, last.blur)
        gap += jnp.maximum(blur - NEGLIGIBLE * magnitude, 0)
        perfect = lax.cond(
            ends & late,
            lambda: self.problem.is_perfect(now.candidate, jnp.sqrt(self.metric.means()[:-1])),
            lambda: jnp.array(False),
        )
        gap = jnp.where(perfect, 0, gap + jnp.any(numb) * 1e-4 * magnitude)
        gaining = magnitude + now.blur < (1 - _NOTICEABLE) * last.lowest
        review = Review(
            candidate=now.candidate,
            residual=residual_of(gap, magnitude),
            level=jnp.where(ends, magnitude, last.level),
            lowest=jnp.where(gaining, magnitude, last.lowest),
            gaining=gaining & self.problem.is_anchored,
            jitters=jitters,
            blur=jnp.where(ends & averaged, jnp.maximum(now.blur, last.blur / 10), last.blur),
            probes=last.probes - (jnp.any(numb) & ends),
            laws=laws,
        )
        return review, retuned, ends

    def _reading(
        self, state: State, tuning: Tuning, images: Arrays, primal_step: Scalar
    ) -> _Reading:
        """By convexity, I − min I ≤ Σ excess + ‖step‖ ‖x − minimiser‖, in the method's own norm.

        Only the last distance is a guess: the present pace, for as many steps as have been taken.
        """
        (x, duals), penalties, weights = state.point, tuning.penalties, tuning.weights(self.metric)
        problem, jitters = self.problem.under(state.review.laws), state.jitters
        proxes, moves = moves_from(problem, images, duals, penalties)
        slopes = [y + dy for y, dy in zip(duals, moves, strict=True)]
        # Rounding makes x jitter about a kink, at a cost. The duals hold its mean on the kink.
        mean = state.anchor.x + state.wandering / (state.age + 1)
        candidate = problem.settled(jnp.where(jitters, mean, x), proxes, jitters)
        means = self.metric.means()
        excess, blur, magnitude = problem.excess(candidate, proxes, slopes, jnp.sqrt(means[:-1]))

        sizes, travels = weights * lax.map(self.metric.norms, jnp.stack([x, x - state.anchor.x]))
        eps, laps = jnp.finfo(x.dtype).eps, state.steps / (state.age + 1)
        grains = jnp.where(jitters, 30, 1) * eps**2 * square_norm(x) * weights * means
        dual_grains = eps**2 * _lengths(slopes, penalties)
        rounding = jnp.sum(grains) + jnp.sum(dual_grains)
        # A wide margin makes any step look small.
        primal_step *= jnp.maximum(tuning.margin / 10, 1)
        step = jnp.maximum(primal_step + jnp.sum(_lengths(moves, penalties)) - rounding, 0)
        distance = jnp.sqrt(jnp.sum(travels)) * laps * self._braking(weights, travels)
        # High penalties make the steps small, but the objective still shows its pace.
        fall = jnp.maximum(state.review.level - (1 + 2 * eps) * magnitude - jitters * blur, 0)
        to_come = problem.is_anchored * fall * laps / 2
        drift = jnp.maximum(step + jnp.sqrt(step) * distance, to_come - jnp.sum(excess))
        return _Reading(
            *(candidate, proxes, moves, slopes, excess, blur, magnitude, step, drift),
            *(sizes, travels[:-1], grains[:-1], dual_grains, rounding),
        )

    def _braking(self, weights: Array, travels: Array) -> Scalar:
        """How much longer the way may be than the pace suggests.

        The penalty of bounds, which is leant on, can overshoot a thousandfold for a few cells.
        If no other term keeps M near its start along the way, that slows the pace as much.
        """
        growth, total = weights / self.first.weights(self.metric), jnp.sum(travels)
        by_bounds = dot(growth[:-1] * (self.problem.leanings() > 1), travels[:-1])
        overall = quotient(total, jnp.sum(travels / growth))
        return jnp.clip(jnp.minimum(quotient(by_bounds, total), overall) / 30, 1, 300)

    def _balanced(self, state: State, tuning: Tuning, now: _Reading) -> Array:
        """The penalties for the next epoch."""
        x, penalties = state.point.x, tuning.penalties
        eps = jnp.finfo(x.dtype).eps
        floor = 100 * (eps**2 * now.sizes[:-1] + now.dual_grains)
        changes = [y - old for y, old in zip(now.slopes, state.anchor.duals, strict=True)]
        # No penalty closes misses that are rounding.
        noisy = _lengths(now.moves, penalties) < 30 * now.grains
        better = balanced(
            penalties,
            self.problem.leanings() * _lengths(changes, penalties) + floor,
            now.travels + floor,
            jnp.where(noisy, 0, quotient(now.excess, now.drift, 1)),
        )
        # A real miss needs a penalty at which its step is not lost in the rounding of the dual.
        largest = _peaks(now.moves) / eps
        real = largest > 10 * penalties * jnp.sqrt(self.metric.means()[:-1]) * _peaks([x])
        better = jnp.where(real & (largest < 4 * _peaks(now.slopes)), 3 * penalties, better)
        # A penalty so high that steps vanish in the rounding of x would pass for convergence.
        first, frozen = self.first.penalties, now.grains > 1e-8 * now.magnitude
        return jnp.clip(
            better, first / self.reach, jnp.where(frozen, penalties, self.reach * first)
        )


def _lengths(duals: Arrays, penalties: Array) -> Array:
    pairs = zip(duals, penalties, strict=True)
    return jnp.stack([square_norm(y * lax.rsqrt(rho)) for y, rho in pairs])


def _peaks(arrays: Arrays) -> Array:
    return jnp.stack([jnp.max(abs(array)) for array in arrays])
