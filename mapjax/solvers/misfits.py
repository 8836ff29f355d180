"""Least-squares misfits in coordinates X where ADMM's linear solve is cheap."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from ..transforms import AbstractBasis
from ..transforms.trigonometric import squared
from .method import dot, quotient, square_norm


class Report(NamedTuple):
    """What a solve tells of the point that it started from."""

    misfit: Scalar
    stiff_gap: Scalar
    """The excess in directions that the data fix, which one more step would remove."""
    soft_gap: Scalar | int = 0
    """The excess as a penalty measures it, which is one step's worth of progress."""


def above_rounding(move: Scalar, variable: Array) -> Scalar:
    """What is left of the squared length of a move, once the variable's rounding is taken off."""
    return jnp.maximum(move - 6 * jnp.finfo(move.dtype).eps ** 2 * square_norm(variable), 0)


def balance(
    penalty: Scalar, dual: Array, dual_move: Array, size: Scalar, move: Scalar, steps: Scalar
) -> Scalar:
    """A penalty nearer to the one at which the primal and dual variables move equally far.

    `size` and `move` are the squared lengths of the primal variable and of its change. Moves within
    its rounding say nothing. Rounding in dual / penalty grows as the penalty falls, which would
    pass for a primal move and lower it further, so that counts on the other side. The corrections
    fade with the steps, and the iteration settles.
    """
    rounding = jnp.finfo(size.dtype).eps ** 2
    pressure = square_norm(dual_move * (1 / penalty)) + rounding * square_norm(
        dual * (30 / penalty)
    )
    ratio = quotient(pressure + rounding * size, move + rounding * size, 1)
    return penalty * jnp.clip(ratio, 1 / 16, 16) ** (0.4 / (1 + steps / 50))


class AbstractMisfit(eqx.Module):
    """A quadratic F(X), whose `gain` multiplies X entry by entry. It may keep a state."""

    gain: eqx.AbstractVar[Array]

    def init(self, point: Array | None, penalty: Scalar) -> Any:
        """The state for a start at `point`, or at zero."""
        return None

    @abc.abstractmethod
    def force(self, point: Array, state: Any) -> Array:
        """−∇F(point), as far as the state knows it."""

    @abc.abstractmethod
    def solve(
        self, point: Array, multiplier: Array, penalty: Scalar, relaxation: Scalar, state: Any
    ) -> tuple[Array, Any]:
        """The move d that minimises F(point + d) + ⟨multiplier, d⟩ + ½ penalty ‖d‖²."""

    @abc.abstractmethod
    def report(self, point: Array, move: Array, state: Any) -> Report:
        """What the last solve has shown."""

    def retuned(self, state: Any, penalty: Scalar, steps: Scalar) -> Any:
        """The state, made ready for a new penalty."""
        return state


class Diagonal(AbstractMisfit):
    """F(X) = ½ ‖gain · X − target‖² + constant."""

    gain: Array
    target: Array
    constant: Scalar | float

    def force(self, point: Array, state: None) -> Array:
        return self.gain.conj() * (self.target - self.gain * point)

    def solve(
        self, point: Array, multiplier: Array, penalty: Scalar, relaxation: Scalar, state: None
    ) -> tuple[Array, None]:
        return (self.force(point, state) - multiplier) * (1 / (squared(self.gain) + penalty)), None

    def report(self, point: Array, move: Array, state: None) -> Report:
        misfit = square_norm(self.gain * point - self.target) / 2 + self.constant
        return Report(misfit, square_norm(self.gain * move) / 2)


class _Prediction(NamedTuple):
    errors: Array
    """v − data. Updates to v itself would be lost to rounding when the penalty is small."""
    mismatch: Array
    penalty: Scalar


class Weighted(AbstractMisfit):
    """F(X) = ½ Σ precision · (v − data)² + constant, where v = basis⁻¹(gain · X).

    v is split off as a variable with a penalty of its own, which keeps the solve diagonal under
    masks and noise that varies. Its multiplier is always precision · (v − data), so it is not
    stored. The precision is typically 1. A leading axis runs over the likelihoods in a sum.
    """

    gain: Array
    basis: AbstractBasis
    precision: Array
    data: Array
    constant: Scalar

    def init(self, point: Array | None, penalty: Scalar) -> _Prediction:
        if point is None:
            level = quotient(dot(self.precision, self.data), jnp.sum(self.precision))
            errors = jnp.where(self.precision > 0, 0, level)
        else:
            errors = self._errors(point)
        return _Prediction(errors, jnp.zeros_like(errors), jnp.full_like(penalty, 0.3))

    def force(self, point: Array, state: _Prediction) -> Array:
        errors, _, penalty = state
        wanted = jax.vmap(self.basis.forward)(
            penalty * (self.data + errors) - self.precision * errors
        )
        return jnp.sum(self.gain.conj() * (wanted - penalty * self.gain * point), axis=0)

    def solve(
        self,
        point: Array,
        multiplier: Array,
        penalty: Scalar,
        relaxation: Scalar,
        state: _Prediction,
    ) -> tuple[Array, _Prediction]:
        curvature = state.penalty * jnp.sum(squared(self.gain), axis=0)
        move = (self.force(point, state) - multiplier) * (1 / (curvature + penalty))
        state = state._replace(mismatch=self._errors(point + move) - state.errors)
        return move, state._replace(errors=state.errors + relaxation * self._change(state))

    def report(self, point: Array, move: Array, state: _Prediction) -> Report:
        return Report(
            dot(self.precision, state.errors**2) / 2 + self.constant,
            (square_norm(self.gain * move) + dot(self.precision, state.mismatch**2)) / 2,
            state.penalty * above_rounding(square_norm(state.mismatch), self.data) / 2,
        )

    def retuned(self, state: _Prediction, penalty: Scalar, steps: Scalar) -> _Prediction:
        change = self._change(state)
        dual, dual_move = self.precision * state.errors, 2 * self.precision * change
        size, move = square_norm(self.data), square_norm(change)
        return state._replace(penalty=balance(state.penalty, dual, dual_move, size, move, steps))

    def _errors(self, point: Array) -> Array:
        return jax.vmap(self.basis.inverse)(self.gain * point) - self.data

    def _change(self, state: _Prediction) -> Array:
        return state.mismatch * state.penalty / (self.precision + state.penalty)
