"""Newton's method on the coefficients that no kink holds, until that set is verified."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, Scalar

from .data_term import DataTerm
from .loop import Limits
from .method import AbstractMethod, dot, quotient, square_norm
from .problem import Problem
from .tangent import Tangent

_NEAR = 3e-3  # A step that starts from this residual is the last, if it changes no zero.
_REDUCTION = 0.1  # Of the error, by one step.
_MOST_ROUNDS = 1000


class Polished(NamedTuple):
    """A point (ξ, w) with the means to linearise there."""

    coefficients: Array
    multiplier: Array
    curvature: Array
    tangent: Tangent
    verified: Bool[Array, ""]
    steps: Int[Array, ""]

    @property
    def point(self) -> tuple[Array, Array]:
        """(ξ, w)."""
        return self.coefficients, self.multiplier

    def solve(
        self, load: tuple[Array, Array], limits: Limits, wanted: Bool[Array, ""]
    ) -> tuple[tuple[Array, Array], Array]:
        """The change that the Hessian takes to `load`, and whether it was found."""
        change = self.tangent.solve(self.point, self.curvature, *load, limits, wanted)
        moved = jnp.where(self.curvature < jnp.inf, change.coefficients, load[0])
        return (moved, change.multiplier), change.found


class _Round(NamedTuple):
    point: Array
    multiplier: Array
    gradient: Array
    released: Bool[Array, "..."]
    """The zeros that may move in the next step."""
    slack: Scalar
    verified: Bool[Array, ""]
    rounds: Int[Array, ""]
    steps: Int[Array, ""]


def polish(
    problem: Problem, method: AbstractMethod, state: Any, wanted: Array, budget: Array
) -> Polished:
    """Go on from a method's last state to a point that meets the optimality conditions.

    Each round solves for the minimiser with the present zeros and signs. If that changes a sign,
    the step ends at the first new zero, or sets all such entries to zero, whichever gains more.
    Otherwise the zeros whose gradients exceed their kinks are released, and if there are none the
    point is verified. For least squares every round lowers the objective, so no set of zeros comes
    back, and w is never computed again, so its rounding acts as one fixed change in the data.
    """
    law, data, start = problem.law, DataTerm(problem), state.candidate
    precision = jnp.finfo(start.dtype)
    errors = data.errors(start)
    gradient = data.gradient(start, errors)
    tangent = Tangent(data, method, state, errors, law.slope(start, -gradient))
    magnitude = problem.magnitude(data(start, errors), law.energy(start))
    kinked = not law.quadratic and jnp.isinf(law.curvature(*jnp.zeros(2, start.dtype)))
    smooth = jnp.logical_not(kinked)
    reduction = jnp.where(kinked, _REDUCTION, _REDUCTION**2).astype(start.dtype)
    damping = kinked * tangent.rounding

    def straining(point: Array, gradient: Array, slack: Scalar) -> Array:
        return (point == 0) & (abs(gradient + law.slope(point, -gradient)) > slack) & kinked

    def going(now: _Round) -> Array:
        sound = wanted & jnp.all(jnp.isfinite(now.gradient))
        return sound & ~now.verified & (now.steps < budget) & (now.rounds < _MOST_ROUNDS)

    def improve(now: _Round) -> _Round:
        point = now.point
        slope = law.slope(point, jnp.where(now.released | smooth, -now.gradient, 0))
        curvature, pull = law.curvature(point, slope), -(now.gradient + slope)
        limits = Limits(reduction, 3 * reduction, jnp.minimum(budget - now.steps, 2000))
        at, lag = (point, now.multiplier), jnp.zeros_like(errors)
        if data.fit is None:
            lag = now.multiplier - data.errors(point)
        move, image, found, steps = tangent.solve(
            at, curvature + damping, pull, lag, limits, going(now)
        )
        decrement = dot(pull, move) + dot(lag, image + lag)
        # Where only the damping has held the step back, the objective is flat and still falling.
        flat = jnp.max(abs(damping * move)) > 30 * now.slack
        share = quotient(dot(damping * move, move), decrement)
        stretch = jnp.where(flat, 1 / jnp.clip(1 - share, 1e-3, 1), 1)
        move, image, decrement = stretch * move, stretch * image, stretch * decrement
        crossing = (slope * (point + move) < 0) & (not law.quadratic)
        clean = ~jnp.any(crossing)

        def shortened() -> tuple[Array, Array, Array]:
            reach = jnp.where(crossing, quotient(abs(point), abs(move)), 1)
            first, projected = jnp.min(reach), jnp.where(crossing, -point, move)
            fit, hessian = data.linearised(*at, lag)
            moved = fit(projected) - lag
            bending = square_norm(moved + lag) + dot(projected, hessian(projected))
            better = dot(pull, projected) - bending / 2 > first * (1 - first / 2) * decrement
            better |= smooth
            return (
                jnp.where(better, projected, first * move),
                jnp.where(better, moved, first * image),
                crossing & (better | (reach == first)),
            )

        blocked = crossing
        if not law.quadratic:
            move, image, blocked = lax.cond(clean, lambda: (move, image, crossing), shortened)
        point, multiplier = jnp.where(blocked, 0, point + move), now.multiplier + image
        gradient = data.gradient(point, multiplier)

        # A gradient that lies on its kink to rounding would release and block its entry for ever.
        slack = jnp.minimum(now.slack * jnp.where(clean, 1.4, 1), precision.eps**0.4)
        strained = straining(point, gradient, slack)
        # What the solve left undone could be as large, in one entry, as the step itself was.
        doubt = 2 * 0.6 ** now.rounds.astype(start.dtype)
        unsure = straining(point, gradient + doubt * (gradient - now.gradient), slack)
        unsure |= slope * (point + doubt * move) < 0
        settled = (clean & ~jnp.any(strained | unsure)) | smooth
        verified = settled & found & ~flat & (abs(decrement) <= 2 * _NEAR**2 * magnitude)
        # A solve that breaks down has met negative curvature, which another round would meet too.
        rounds = jnp.where(found | (steps == limits.max_steps), now.rounds + 1, _MOST_ROUNDS)
        released = jnp.where(clean, strained, now.released & ~blocked)
        return _Round(
            point, multiplier, gradient, released, slack, verified, rounds, now.steps + steps
        )

    slack, zero = jnp.array(precision.eps**0.75, start.dtype), jnp.zeros((), jnp.int32)
    released = jnp.zeros(start.shape, bool)
    first = _Round(start, errors, gradient, released, slack, jnp.array(False), zero, zero)
    last = lax.while_loop(going, improve, first)
    # w cannot see the rounding of ξ, which float32 can make larger than the tolerance.
    unseen = square_norm(data.errors(last.point) - last.multiplier) if method.is_dense else 0
    verified = last.verified & (unseen <= 4 * _NEAR**2 * magnitude)
    point = jnp.where(verified, last.point, start)
    curvature = law.curvature(point, law.slope(point, jnp.zeros_like(point)))
    return Polished(point, last.multiplier, curvature, tangent, verified, last.steps)
