"""The half of an ADMM step that concerns the data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Scalar

from ..transforms.trigonometric import squared
from .method import square_norm
from .misfits import AbstractMisfit, Report, above_rounding, balance

# Steps come in cycles. The first of each is not relaxed, which removes the errors that relaxation
# only flips in sign, so that the others can be relaxed to the limit. Sums over whole arrays cost a
# fifth of a step, so only one step of each cycle reports and retunes the penalties.
_CYCLE, _REVIEW, _RELAXATION = 4, 2, 1.95


class Iterate(NamedTuple):
    """ADMM's variables in the frame's coordinates."""

    sought: Array
    """The point whose prox is the next candidate."""
    multiplier: Array
    inner: Any


class Quadratic(eqx.Module):
    """A misfit in the coordinates X = T u. The frame T never lengthens a vector."""

    frame: Callable[[Array], Array]
    frame_adjoint: Callable[[Array], Array]
    misfit: AbstractMisfit
    coverage: Array | int = 1
    """The diagonal of Tᵀ T, where the frame repeats some cells and so must shorten the others."""

    def mean_curvature(self) -> Scalar:
        """The typical eigenvalue of the Hessian."""
        return jnp.mean(squared(self.misfit.gain))

    def gradient(self, u: Array, penalty: Scalar) -> Array:
        """The gradient of the misfit with respect to `u`."""
        point = self.frame(u)
        return -self.frame_adjoint(self.misfit.force(point, self.misfit.init(point, penalty)))

    def cold(self, like: Array, penalty: Scalar) -> Iterate:
        """The variables for a start at zero."""
        zeros = jnp.zeros_like(eqx.filter_eval_shape(self.frame, like))
        return Iterate(zeros, zeros, self.misfit.init(None, penalty))

    def warm(self, u: Array, subgradient: Array, penalty: Scalar) -> Iterate:
        """The variables for a start at `u`, where the whole objective has this subgradient."""
        point = self.frame(u)
        inner = self.misfit.init(point, penalty)
        multiplier = self.misfit.force(point, inner) + self.frame(subgradient)
        return Iterate(point + multiplier / penalty, multiplier, inner)

    def step(
        self, u: Array, iterate: Iterate, penalty: Scalar, moved: Scalar, steps: Scalar
    ) -> tuple[Array, Iterate, Scalar, Report]:
        """From the candidate `u`: what to add to it before the next prox, and the new penalty."""
        point = self.frame(u)
        multiplier = penalty * (iterate.sought - point)
        phase = steps % _CYCLE

        def retune() -> tuple[Scalar, Any]:
            dual_move = 1.1 * (multiplier - iterate.multiplier)
            balanced = balance(penalty, multiplier, dual_move, square_norm(u), moved, steps)
            return balanced, self.misfit.retuned(iterate.inner, balanced, steps)

        penalty, inner = lax.cond(
            (phase == _REVIEW) & (steps > _CYCLE), retune, lambda: (penalty, iterate.inner)
        )
        relaxation = jnp.where(phase == 0, 1, _RELAXATION).astype(penalty.dtype)
        move, inner = self.misfit.solve(point, multiplier, penalty, relaxation, inner)
        shift = multiplier * (1 / penalty) + relaxation * move

        def review() -> Report:
            misfit, stiff_gap, soft_gap = self.misfit.report(point, move, inner)
            soft_gap += penalty * above_rounding(square_norm(move) + moved, u) / 2
            return Report(misfit, stiff_gap, soft_gap)

        unknown = jnp.full_like(penalty, jnp.inf)
        report = lax.cond(phase == _REVIEW, review, lambda: Report(0 * penalty, unknown, unknown))
        # Taking the first step at full length spares a slow spiral towards the data.
        pulled = self.frame_adjoint(shift) / jnp.where(steps == 0, self.coverage, 1)
        return pulled, Iterate(point + shift, multiplier, inner), penalty, report


class Either(eqx.Module):
    """The `first` form where a condition on the parameters' values holds, and otherwise `second`.

    Choosing as the program runs keeps the faster form under `jit`, and new values compile nothing.
    """

    condition: Bool[Array, ""]
    first: Quadratic
    second: Quadratic

    def mean_curvature(self) -> Scalar:
        return jnp.where(self.condition, self.first.mean_curvature(), self.second.mean_curvature())

    def gradient(self, *arguments: Array) -> Array:
        return jnp.where(
            self.condition, self.first.gradient(*arguments), self.second.gradient(*arguments)
        )

    def cold(self, *arguments: Array) -> tuple[Iterate, Iterate]:
        return self.first.cold(*arguments), self.second.cold(*arguments)

    def warm(self, *arguments: Array) -> tuple[Iterate, Iterate]:
        return self.first.warm(*arguments), self.second.warm(*arguments)

    def step(
        self, u: Array, iterates: tuple[Iterate, Iterate], *scalars: Scalar
    ) -> tuple[Array, tuple[Iterate, Iterate], Scalar, Report]:
        def first() -> Any:
            shift, iterate, *rest = self.first.step(u, iterates[0], *scalars)
            return shift, (iterate, iterates[1]), *rest

        def second() -> Any:
            shift, iterate, *rest = self.second.step(u, iterates[1], *scalars)
            return shift, (iterates[0], iterate), *rest

        return lax.cond(self.condition, first, second)
