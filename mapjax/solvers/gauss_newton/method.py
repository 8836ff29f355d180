"""The outer iteration: a line search along the step to each model's minimiser.

Precise data leave the objective a narrow, curved valley, and a good long step runs up its side. The
next model would lead down again, so such a step is taken on credit, and is only withdrawn if that
does not happen (Chamberlain's watchdog).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Scalar

from ...inputs import is_traced
from ..method import NEGLIGIBLE, AbstractMethod, dot, off_ridge, quotient, residual_of, square_norm
from .model import AbstractStep, Guidance, Model, Nonlinear, Proposal, unrounded
from .terms import Terms

_SUFFICIENT = 0.1  # The share of the fall that its slope promises which a step must achieve.
_CREDIT = 100  # How far a step may always rise instead, in the same unit.
_SHORT = 0.05  # The length below which a step is given up, if its model is not convex.
_CLEAR = 10  # How far above the grain of Φ a gain must be to say anything about the models.


class _Line(NamedTuple):
    """A point, and the way from it to a proposal."""

    point: Array
    value: Scalar
    magnitude: Scalar
    errors: Array
    gradient: Array
    proposal: Proposal
    promise: Scalar
    """The fall of the objective at the proposal, if f were linear."""
    gain: Scalar
    """The same, if f were the model."""
    length: Scalar
    """The share of the way that is tried. It is zero at the start, before any proposal."""

    @property
    def trial(self) -> Array:
        aim = self.proposal.point
        return jnp.where(self.length == 1, aim, self.point + self.length * (aim - self.point))

    def lowest(self, rise: Scalar) -> Scalar:
        """The length at which a parabola is lowest that has this rise at the trial point."""
        return self.length / jnp.maximum(2 + 2 * quotient(rise, self.length * self.promise), 0.1)


class _Outcome(NamedTuple):
    """What was found at a trial point."""

    rise: Scalar
    bend: Scalar
    """What the errors' departure from their forecast costs, beyond first order. For squares it is
    ½ ‖departure‖². That is the part of the rise that one more step can undo."""
    lacking: Scalar
    """The curvature that explains the rest of the model's mistake, or that would shorten it so."""
    drift: Scalar

    @staticmethod
    def of(line: _Line, model: Model) -> "_Outcome":
        move, image = model.point - line.point, line.length * line.proposal.image
        by_slopes = dot(model.gradient + line.gradient, move) / 2
        rise = unrounded(model.value - line.value, by_slopes, model.magnitude)
        forecast, kinks = line.errors + image, model.kinks
        surprise = kinks.rise(forecast, model.errors)
        bend, size = model.squares(model.errors - line.errors - image), square_norm(move) / 2
        if kinks.size:
            missed = (model.errors - forecast)[: kinks.size]
            bend += jnp.maximum(surprise - dot(line.proposal.slopes, missed), 0)  # type: ignore[arg-type]
        mistake = rise + surprise - dot(line.gradient, move) - model.squares(image)
        rise += kinks.rise(line.errors, model.errors) + model.rise(line.point, model.point)
        finite = jnp.isfinite(model.value + rise + by_slopes)
        spare = (line.length < 1) * (line.length * line.promise - 2 * model.squares(image)) / 4
        lacking = quotient(jnp.maximum(mistake - bend, jnp.maximum(spare, mistake / _CREDIT)), size)
        return _Outcome(
            jnp.where(finite, rise, jnp.inf), bend, lacking, 2 * jnp.sqrt(quotient(bend, size))
        )


class _State(NamedTuple):
    residual: Scalar
    gaining: Array
    best: _Line
    line: _Line
    """The one being searched: `best`, unless steps have been taken on credit."""
    debt: Scalar
    """How far the objective there lies above the best."""
    credit: Scalar
    """The most that it may, beside the promise. It follows the debts that were repaid, or not."""
    damping: Scalar
    crawl: Scalar
    """How many steps have gained since a gain last fell tenfold."""
    memory: Any
    from_mean: Array

    @property
    def candidate(self) -> Array:
        return self.best.point

    @property
    def stride(self) -> int:
        return 100


class GaussNewton(AbstractMethod[_State]):
    """Each step evaluates one trial point and, if that is accepted, minimises the model there."""

    problem: Nonlinear
    terms: Terms
    inner: AbstractStep
    tabulates: bool = eqx.field(static=True)
    in_turn: bool = eqx.field(static=True)
    """Whether the forward maps cannot be batched."""

    @property
    def has_few_data(self) -> bool:
        return self.tabulates

    def preconditioner(self, state: _State) -> Callable[[Array], Array] | None:
        return self.inner.preconditioner(state.memory)

    def known_misfit(self, state: _State) -> Scalar | None:
        known = not (self.terms.plain or is_traced(state)) and float(state.best.length) > 0
        return state.best.value if known else None

    def init(self, params: Array | None) -> _State:
        start = self.problem.zeros() if params is None else params
        u = eqx.filter_eval_shape(self.problem.value, start)
        like, (_, kinks) = eqx.filter_eval_shape(self.terms.rows, u)
        errors, zero = jnp.zeros_like(like), jnp.zeros((), start.dtype)
        proposal = Proposal(start, errors, zero, errors[: kinks.size] if kinks.size else None)
        line = _Line(start, zero, zero, errors, 0 * start, proposal, zero, zero, zero)
        return _State(
            residual=zero + jnp.inf,
            gaining=jnp.array(False),
            best=line,
            line=line,
            debt=zero,
            credit=zero + jnp.inf,
            damping=zero,
            crawl=zero,
            memory=self.inner.memory(start, errors, kinks),
            from_mean=jnp.array(params is None and self.problem.law.quadratic),
        )

    def update(self, updates: Any, state: _State, params: Array, **extra: Any) -> Any:
        state = self.step(state, extra.get("tol", 0))
        return state.candidate - params, state

    def step(self, state: _State, tol: Any = 0) -> _State:
        model = Model.at(self.problem, self.terms, state.line.trial)
        found, promise = _Outcome.of(state.line, model), state.best.length * state.best.promise
        debt, wanted = state.debt + found.rise, -_SUFFICIENT * promise
        accepted = (debt < jnp.inf) & ((state.line.length == 0) | (debt <= wanted))
        # A step that was to remove most of I, and multiplies it instead, has left the valley.
        credit = jnp.where(promise > state.best.magnitude / 2, 3, state.credit)
        curable = (debt - 2 * found.bend < wanted) & (debt < credit * promise)
        repaying = debt + promise < (state.debt + promise) / 4
        credited = jnp.where(state.debt == 0, curable, repaying)

        stuck = state.from_mean & jnp.any(model.gradient == 0) & (model.value > 0)
        branches = [
            lambda: self._back(state, found),
            lambda: self._onward(state, found, model, accepted, tol),
            lambda: state._replace(
                line=state.line._replace(point=off_ridge(model.point, model.gradient))
            ),
        ]
        after = lax.switch(jnp.where(accepted | credited, 1 + stuck, 0), branches)
        # Where the prior's mean fits the data, I is all rounding, and no gain is small beside it.
        rounded = (state.line.length > 0) & (model.magnitude < 10 * jnp.finfo(debt.dtype).eps)
        residual = jnp.where(rounded, 0, after.residual)
        return after._replace(residual=residual, from_mean=jnp.array(False))

    def _onward(
        self, state: _State, found: _Outcome, model: Model, accepted: Array, tol: Any
    ) -> _State:
        """To a new line from the trial point, which becomes the best if it is `accepted`."""
        best, debt = state.best, state.debt + found.rise
        # At a kink the bend is as large as the gain, so the next step would bring as much again.
        ideal = best.lowest(debt - (0 if self.terms.kinked else found.bend))
        grain = self.terms.grain()
        clear = best.length * best.promise >= _CLEAR * grain
        judged = accepted & clear & (best.length * best.promise > 0)
        poor = judged & (ideal < 0.7)
        shortened = clear & (state.line.length > 0) & (state.line.length < 1)
        damping = jnp.where(
            poor | shortened,
            jnp.fmax(2 * state.damping, found.lacking),
            state.damping / jnp.where(judged, 4, 1),
        )
        expected = jnp.where(best.gain > 0, best.gain + jnp.where(accepted, 0, debt), jnp.inf)
        guidance = Guidance(damping, found.drift, expected, tol**2 * model.magnitude + grain)
        # Models that overshoot time after time need shorter steps, unless damping gives them.
        length = jnp.where(poor & (not self.inner.damps), jnp.maximum(1.2 * ideal, 0.1), 1)
        line, memory = self._line_from(model, state.memory, guidance, length)

        # The gains of the models fall geometrically, and their sum is the excess.
        rate = jnp.minimum(quotient(line.gain, best.gain, 1), 0.99) * (best.gain >= _CLEAR * grain)
        # One ratio may be low by luck, but a long crawl shows that the rate is near 1.
        crawl = jnp.where(rate < 0.1, 0, state.crawl + judged)
        ahead = jnp.maximum(1 / (1 - rate), jnp.minimum(crawl**2 / 200, 50))
        forgiven = jnp.minimum(grain, NEGLIGIBLE * model.magnitude)
        gained, left = (
            jnp.maximum(part - forgiven, 0)
            for part in (line.gain - line.proposal.left, line.proposal.left)
        )
        residual = residual_of(gained * ahead + left, model.magnitude)
        asked = debt / (best.length * best.promise)
        repaid = jnp.where(state.debt == 0, state.credit, _CREDIT * jnp.maximum(state.credit, 1))
        return state._replace(
            residual=jnp.where(accepted, residual, state.residual),
            gaining=judged & (debt < -1e-4 * model.magnitude),
            best=jax.tree.map(lambda *two: jnp.where(accepted, *two), line, best),
            line=line,
            debt=jnp.where(accepted, 0, debt),
            credit=jnp.where(accepted, repaid, jnp.where(state.debt == 0, asked, state.credit)),
            damping=damping,
            crawl=crawl,
            memory=memory,
        )

    def _back(self, state: _State, found: _Outcome) -> _State:
        """To a shorter step from the best point.

        Unless the model is convex, the way to its minimiser may begin uphill. Then a short step is
        given up, for a new model with more damping.
        """
        best, cured = state.best, jnp.where(state.debt == 0, 0, found.bend)
        ideal = best.lowest(state.debt + found.rise - cured)
        length = jnp.fmin(jnp.fmax(ideal, best.length / 10), best.length / 2)
        convex = not (self.problem.law.heavy_tailed or self.terms.plain)
        given_up = (not convex) & (length < _SHORT) & (found.rise < jnp.inf)
        damping = jnp.where(given_up, jnp.fmax(4 * state.damping, found.lacking), state.damping)
        shorter = best._replace(length=jnp.where(given_up, 0, length))
        return state._replace(
            residual=jnp.where(best.length == 0, jnp.nan, state.residual),
            gaining=jnp.array(False),
            best=shorter,
            line=shorter,
            damping=damping,
            debt=jnp.zeros_like(state.debt),
            credit=jnp.where(state.debt == 0, state.credit, jnp.maximum(state.credit / 4, _CREDIT)),
        )

    def _line_from(
        self, model: Model, memory: Any, guidance: Guidance, length: Scalar
    ) -> tuple[_Line, Any]:
        linear = model.tabulated(self.in_turn) if self.tabulates else model
        proposal, memory = self.inner.propose(linear, memory, guidance)
        promise = model.promise(proposal)
        gain = abs(promise - model.squares(proposal.image)) + proposal.left
        start = model.point, model.value, model.magnitude, model.errors, model.gradient
        return _Line(*start, proposal, promise, gain, length), memory
