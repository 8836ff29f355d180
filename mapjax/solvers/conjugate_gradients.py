"""Preconditioned conjugate gradients, for quadratic objectives."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Scalar

from .data_term import Jacobian
from .method import AbstractMethod, dot, quotient, residual_of, square_norm
from .parabolic import Parabolic
from .problem import LeastSquares


class _State(NamedTuple):
    candidate: Array
    residual: Scalar
    point: Array
    image: Array
    force: Array
    gradient: Array
    direction: Array
    slope: Scalar
    steps: Scalar


class ConjugateGradients(AbstractMethod[_State]):
    """Minimises ½ ‖K x − b‖² + ½ xᵀ C x − ⟨a, x⟩.

    The primal form has K = B, b = target, a = pull and ξ = x. The dual form, for few data, has
    K = Bᵀ, b = −pull, a = target and ξ = K x − b; it always starts from zero.

    The image K x − b is accumulated, and each gradient is computed from it afresh. So rounding in x
    is never multiplied by K Kᵀ, whose condition number is often beyond float32, and the residual is
    that of the candidate itself.
    """

    fit: LeastSquares | Jacobian
    precondition: Callable[[Array], Array]
    dual: bool = eqx.field(static=True, default=False)
    pull: Array | None = None
    """Only a linearised problem has one."""
    stiffness: Callable[[Array], Array] | None = None
    """C. A Gaussian prior has the identity, with which ½ ‖gradient‖² bounds the excess."""

    @property
    def linearises(self) -> bool:
        return True

    def linearised(self, state: _State, law: Parabolic, fit: LeastSquares) -> "ConjugateGradients":
        return ConjugateGradients(fit, self.precondition, self.dual, law.pull)

    def multiplier(self, state: _State, fit: LeastSquares | Jacobian) -> Array:
        return -state.point if self.dual else state.image

    def init(self, params: Array | None) -> _State:
        target = self.fit.target
        zeros = jnp.zeros(self.fit.size, target.dtype)
        if self.dual:
            point, image = jnp.zeros_like(target), zeros if self.pull is None else self.pull
        elif params is None:
            point, image = zeros, -target
        else:
            point, image = params, self.fit(params) - target
        zero, nothing = jnp.zeros((), point.dtype), jnp.zeros_like(point)
        start = zeros if params is None else params
        force = nothing if params is None else self._force(point)
        return _State(start, zero + jnp.inf, point, image, force, nothing, nothing, zero, zero)

    def step(self, state: _State) -> _State:
        fit, point, image, force = self.fit, state.point, state.image, state.force
        forward, adjoint = (fit.adjoint, fit) if self.dual else (fit, fit.adjoint)
        pull = fit.target if self.dual else self.pull
        gradient = adjoint(image) + (force if pull is None else force - pull)
        descent = -self.precondition(gradient)
        slope = -dot(gradient, descent)
        # Polak and Ribière's choice restarts by itself when rounding has spoilt conjugacy.
        turn = jnp.maximum(quotient(slope + dot(state.gradient, descent), state.slope), 0)
        direction = descent + turn * state.direction
        moved, pushed = forward(direction), self._force(direction)
        curvature = square_norm(moved) + dot(direction, pushed)
        length = quotient(-dot(gradient, direction), curvature)

        # A good preconditioner makes the slope twice the excess. The worse it is, the more steps
        # have been needed, so their number makes up for it.
        gap = abs(slope) * (2 + state.steps / 4 + (state.steps / 20) ** 2)
        if self.dual:
            gap, size = (
                square_norm(gradient) / 2,
                square_norm(image) + square_norm(gradient - point),
            )
        elif self.stiffness is None:
            gap = jnp.minimum(gap, square_norm(gradient) / 2)
            size = square_norm(image) + square_norm(point)
        else:
            size = abs(square_norm(image + fit.target) + dot(point, force))
            gap = jnp.where((curvature <= 0) & (slope > 0), jnp.nan, gap)  # There is no minimum.

        point, image = point + length * direction, image + length * moved
        # Over thousands of steps the rounding in the image would add up. Under a pull the image is
        # itself wanted, and may be smaller than the rounding in K x.
        if pull is None:
            due = state.steps % 128 == 127
            image = lax.cond(due, lambda: fit(point) - fit.target, lambda: image)
        return _State(
            # The primal objective falls at every step, so the new point inherits the estimate.
            candidate=state.image if self.dual else point,
            residual=residual_of(gap, size / 2),
            point=point,
            image=image,
            force=force + length * pushed,
            gradient=gradient,
            direction=direction,
            slope=slope,
            steps=state.steps + 1,
        )

    def _force(self, x: Array) -> Array:
        return x if self.stiffness is None else self.stiffness(x)
