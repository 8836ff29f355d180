"""Newton's method on the dual of a damped model, for few data and a convex law.

The minimiser of ⟨g, d⟩ + ½ ‖J d‖² + energy(x + d) + ‖d‖² / 2σ is

    x + d = prox of σ · energy, at x − σ (g + Jᵀ w),    where w = J d.

That is an equation in as many unknowns as there are data, whatever the grid, and half the square of
its error bounds the excess. With D the derivative of the prox, its Jacobian is I + σ J D Jᵀ.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Scalar

from ...roots import root_between
from ...transforms.axes import apply_matrix
from ..method import dot, square_norm
from ..preconditioners import cholesky
from .model import AbstractStep, Guidance, Model, Proposal, hidden_by
from .terms import Kinks

_FORCING = 0.01
_MOST_STEPS = 200


class _Search(NamedTuple):
    dual: Array
    argument: Array
    """Of the prox. It is accumulated, so that σ never multiplies the rounding of the dual."""
    proposal: Proposal
    gain: Scalar
    steps: Array


class Semismooth(AbstractStep[Array]):
    """Remembers errors + w, which tend to the errors at the minimiser."""

    def memory(self, point: Array, errors: Array, kinks: Kinks) -> Array:
        return errors

    def propose(self, model: Model, memory: Array, guidance: Guidance) -> tuple[Proposal, Array]:
        law, x, jacobian, matrix = model.law, model.point, model.jacobian, model.jacobian.matrix
        assert matrix is not None
        eps, stiffness = jnp.finfo(x.dtype).eps, jnp.sum(matrix * matrix, 0).reshape(x.shape)
        size = jnp.max(abs(x)) + jnp.max(abs(model.gradient)) / (jnp.max(stiffness) + eps) + eps**2
        # A longer reach would round the point away in the prox, or the identity in the Jacobian.
        damping = jnp.maximum(jnp.maximum(guidance.damping, 0.01 / size), 10 * eps * stiffness)
        reach = 1 / damping

        def search_at(dual: Array, argument: Array, steps: Array) -> _Search:
            point = law.prox(argument, reach)
            image = jacobian(point - x)
            gain = -dot(model.gradient, point - x) - square_norm(image) / 2 - law.rise(x, point)
            return _Search(
                dual, argument, Proposal(point, image, square_norm(dual - image) / 2), gain, steps
            )

        def going(now: _Search) -> Array:
            point, left = now.proposal.point, now.proposal.left
            grain = square_norm(eps * matrix * jnp.where(point == 0, 0, now.argument).ravel())
            wanted = left > jnp.maximum(_FORCING * now.gain, grain)
            return (
                wanted & (left + abs(now.gain) > guidance.enough / 100) & (now.steps < _MOST_STEPS)
            )

        def step(now: _Search) -> _Search:
            point, image = now.proposal.point, now.proposal.image
            curvature = law.curvature(point, law.slope(point, (now.argument - point) / reach))
            weighted = matrix * (1 / (damping + curvature)).ravel()
            change = cholesky(apply_matrix(weighted, matrix, 1))(image - now.dual)
            pulled = jacobian.adjoint(change)

            def slope(length: Scalar) -> Scalar:
                moved = law.prox(now.argument - length * reach * pulled, reach) - point
                return dot(now.dual + length * change - image, change) - dot(moved, pulled)

            zero = jnp.zeros_like(size)
            longest = dot(image - now.dual, change) / square_norm(change)
            length = root_between(slope, zero, longest, jnp.minimum(longest, 1))
            return search_at(
                now.dual + length * change, now.argument - length * reach * pulled, now.steps + 1
            )

        dual = memory - model.errors
        argument = x - reach * (model.gradient + jacobian.adjoint(dual))
        last = lax.while_loop(going, step, search_at(dual, argument, jnp.int32(0)))
        point, image, left, _ = last.proposal
        proposal = Proposal(point, image, left + hidden_by(damping, x, point))
        return proposal, model.errors + last.dual
