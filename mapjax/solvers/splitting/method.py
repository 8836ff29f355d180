"""The primal–dual hybrid gradient method, in a metric that makes it nearly ADMM.

With penalties ρᵢ and M ⪰ Σ ρᵢ Kᵢᵀ Kᵢ + ∇²f, one step from (x, y) moves by

    dyᵢ = ρᵢ (Kᵢ x − zᵢ),  where zᵢ is the prox of gᵢ / ρᵢ at Kᵢ x + yᵢ / ρᵢ,
    dx = −M⁻¹ (∇f(x) + Σ Kᵢᵀ (yᵢ + 2 dyᵢ)).

That costs one product with each Kᵢ and its adjoint, and no inner iteration.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..method import AbstractMethod, dot
from .composite import Arrays
from .metrics import Metric
from .review import Reviewer
from .state import Form, Point, Review, State, moves_from
from .tuning import Tuning, Visit, tested

_CYCLE = 8  # The steps from one review of the residual to the next.
# A problem that lasts this long is nearly a linear programme, whose iterates spiral. From then on
# they are drawn towards the start of their epoch (Halpern's iteration), which stops that.
_SPIRALLING = 1000
_PROBES = 3  # How often the penalties may be lowered, to see what rounding hides.


class Splitting(AbstractMethod[State]):
    """Minimises f(x) + Σ gᵢ(Kᵢ x), with penalties that set themselves."""

    problem: Form
    metric: Metric
    tuning: Tuning
    """The first one."""
    reach: float = eqx.field(static=True, default=1e7)
    """The largest factor by which a penalty may change from that."""

    def init(self, params: Any, duals: Arrays | None = None) -> State:
        images, zero = self.problem.images(params), jnp.zeros((), params.dtype)
        # Unlike new zeros, these are split over a mesh as the images are.
        point = Point(params, duals or [0 * image for image in images])
        last = None if all(self.metric.bounding) else self._visit(params, images)
        candidate = self.problem.settled(params, images)
        factor = self.metric.factor(self.tuning.weights(self.metric))
        laws, unknown, no = self.problem.majorants(images), zero + jnp.inf, jnp.array(False)
        review = Review(candidate, unknown, zero, unknown, no, no, zero, zero + _PROBES, laws)
        return State(review, point, point, 0 * params, self.tuning, factor, last, zero, zero)

    def step(self, state: State) -> State:
        (x, duals), tuning, factor, last = state.point, state.tuning, state.factor, state.last
        problem = self.problem.under(state.review.laws)
        images, pull = jax.vjp(self.problem.images, x)
        visit, sound = self._visit(x, images), jnp.array(True)
        if last is not None:
            tuning, stands = tested(tuning, self.metric, last, visit)
            sound = stands if self.problem.has_smooth else sound
            factor = self._refactored(state.tuning, tuning, factor)

        moves = moves_from(problem, images, duals, tuning.penalties)[1]
        (force,) = pull([y + 2 * dy for y, dy in zip(duals, moves, strict=True)])
        force += visit.gradient
        dx = -self.metric.solve(factor, force)

        steps, age = state.steps + 1, state.age + 1
        due = (steps % _CYCLE == 0) & sound
        primal_step = -dot(force, dx)
        reviewer = Reviewer(self.problem, self.metric, self.tuning, self.reach)
        review, retuned, ends = lax.cond(
            due,
            lambda: reviewer(state, tuning, images, primal_step),
            lambda: (state.review._replace(gaining=due), tuning, due),
        )
        # Kept through the review, the duals' moves would add a third to the memory.
        images, duals, _ = lax.optimization_barrier((images, duals, review.residual))
        moves = moves_from(problem, images, duals, tuning.penalties)[1]
        point = self._advanced(state, Point(dx, moves), ends)
        if last is not None and self.problem.has_smooth:  # f may be huge or NaN where it stepped.
            back = Point(last.x + (x - last.x) / 4, duals), last
            point, visit = jax.tree.map(lambda *two: jnp.where(sound, *two), (point, visit), back)
        return State(
            review=review,
            point=point,
            anchor=jax.tree.map(lambda *two: jnp.where(ends, *two), point, state.anchor),
            wandering=jnp.where(ends, 0, state.wandering + (point.x - state.anchor.x)),
            tuning=retuned,
            factor=self._refactored(tuning, retuned, factor),
            last=last and visit,
            steps=steps,
            age=age * ~ends,
        )

    def _advanced(self, state: State, move: Point, ends: Array) -> Point:
        """Every fourth step is not relaxed, which removes the errors that relaxation only flips."""
        concavities = self.problem.under(state.review.laws).concavities()
        delicate = self.problem.has_smooth | jnp.any(concavities > 0)
        anchored = (state.steps > _SPIRALLING) & ~delicate & ~ends
        plain = (state.steps % 4 == 3) | state.tuning.grainy
        relaxation = jnp.where(plain, 1, jnp.where(delicate, 1.4, 1.95))
        share = jnp.where(anchored, 1 / (state.age + 2), 0)
        length = (1 - share) * relaxation
        return jax.tree.map(
            lambda w, dw, anchor: w + (length * dw + share * (anchor - w)),
            *(state.point, move, state.anchor),
        )

    def _refactored(self, old: Tuning, new: Tuning, factor: Any) -> Any:
        weights = new.weights(self.metric)
        changed = jnp.any(old.weights(self.metric) != weights)
        return lax.cond(changed, lambda: self.metric.factor(weights), lambda: factor)

    def _visit(self, x: Array, images: Arrays) -> Visit:
        pairs = zip(images, self.metric.bounding, strict=False)
        return Visit(x, [None if sure else k for k, sure in pairs], self.problem.gradient(x))
