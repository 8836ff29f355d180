"""What every method offers to the loop."""

import abc
from collections.abc import Callable
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Scalar

from ..draws import normals
from ..transforms.trigonometric import squared
from .parabolic import Parabolic

NEGLIGIBLE = 4e-6  # The share of the objective that rounding may cost, beside the tolerance.


class State(Protocol):
    """The part of a method's state that the loop reads."""

    @property
    def candidate(self) -> Array:
        """The best coefficients so far. x + (z − x) is not exactly z, so updates will not do."""

    @property
    def residual(self) -> Scalar:
        """The square root of the candidate's estimated relative excess over the minimum.

        It is inf while there is no estimate, and NaN once the method has broken down.
        """


class AbstractMethod[S: State](eqx.Module):
    """An iteration for one problem, which holds whatever it has precomputed."""

    @abc.abstractmethod
    def init(self, params: Array | None) -> S:
        """The state at these coefficients, or at zero."""

    @abc.abstractmethod
    def step(self, state: S) -> S:
        """The next state."""

    @property
    def is_dense(self) -> bool:
        """Whether the method works with a dense factorisation, and may stop on a plateau."""
        return False

    @property
    def has_few_data(self) -> bool:
        """Whether a matrix with a row for each datum is small."""
        return self.is_dense

    @property
    def linearises(self) -> bool:
        """Whether there is a `linearised` method."""
        return False

    def linearised(self, state: S, law: Parabolic, fit: Any) -> "AbstractMethod":
        """The method for the same problem with this law and target, as tuned in `state`."""
        raise NotImplementedError

    def preconditioner(self, state: S) -> Callable[[Array], Array] | None:
        """What the steps have taught about the inverse of the Hessian, as a pytree."""
        return None

    def known_misfit(self, state: S) -> Scalar | None:
        """f at the candidate, if the state is seen to hold it. Then Φ is not compiled again."""
        return None

    def multiplier(self, state: S, fit: Any) -> Array:
        """B ξ − target."""
        return fit(state.candidate) - fit.target

    def update(self, updates: Any, state: S, params: Array, **_: Any) -> tuple[Array, S]:
        """`step`, in optax's form. Methods compute what gradients they need."""
        state = self.step(state)
        return state.candidate - params, state

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        """The method as an optax transformation. Bound methods are pytrees, and so is this."""
        return optax.GradientTransformationExtraArgs(self.init, self.update)  # type: ignore[arg-type]


def residual_of(gap: Scalar, magnitude: Scalar) -> Scalar:
    """A state's residual, from an estimate of I − min I and what it is relative to."""
    ratio = jnp.where(gap == 0, 0, gap / magnitude)
    return jnp.where(jnp.isfinite(magnitude), jnp.sqrt(ratio), jnp.nan)


def off_ridge(point: Array, gradient: Array) -> Array:
    """Symmetry, as in Φ(u) = (u² − 1)², can put the mean on a ridge that no gradient leaves."""
    nudge = 1e-2 * normals(jax.random.key(0), point.shape, point.dtype)
    return jnp.where(gradient == 0, point + nudge, point)


def dot(a: Array, b: Array) -> Scalar:
    """The plain sum of products."""
    return jnp.sum(a * b)


def square_norm(x: Array) -> Scalar:
    """Σ abs(x)²."""
    return jnp.sum(squared(x))


def quotient(numerator: Array, denominator: Array, otherwise: Any = 0) -> Array:
    """numerator / denominator where the denominator is positive."""
    return jnp.where(denominator > 0, numerator / denominator, otherwise)
