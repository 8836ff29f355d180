"""The objective near a point, with the forward maps replaced by their tangents."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Scalar

from ...likelihoods.base import Potential, Sum
from ...priors.laws import AbstractLaw
from ...transforms.axes import apply_matrix
from ..data_term import Jacobian
from ..method import dot, square_norm
from ..problem import tabulate
from .terms import Kinks, Terms


class Nonlinear(Protocol):
    """What the method asks of a problem: see `Problem`."""

    @property
    def law(self) -> Any: ...
    @property
    def potential(self) -> Potential: ...
    def value(self, coefficients: Array, /) -> Array: ...
    def zeros(self) -> Array: ...


class Model(NamedTuple):
    """I(point + d) ≈ value + ⟨gradient, d⟩ + ½ ‖J d‖² + kinks + plain + the law's energy.

    The first rows of J and of the `errors` belong to the `kinks`, which act on errors + J d. The
    others give the sum of squares, and the gradient is Jᵀ errors over those.
    """

    law: AbstractLaw
    kinks: Kinks
    plain: Callable[[Array], Scalar] | None
    point: Array
    value: Scalar
    errors: Float[Array, " m"]
    gradient: Array
    jacobian: Jacobian
    magnitude: Scalar

    @staticmethod
    def at(problem: Nonlinear, terms: Terms, point: Array) -> "Model":
        """One evaluation of the forward maps, whose factorisations every product with J reuses."""
        errors, push, (value, kinks) = jax.linearize(
            lambda x: terms.rows(problem.value(x)), point, has_aux=True
        )
        pull = jax.linear_transpose(push, point)
        jacobian = Jacobian(push, lambda w: pull(w)[0], point.shape, -errors)
        gradient = jacobian.adjoint(errors.at[: kinks.size].set(0))
        magnitude = value + kinks.energy(errors) + problem.law.energy(point)

        def plain(x: Array) -> Scalar:
            return Sum(terms.plain)(problem.value(x)).astype(x.dtype)

        exact = problem.law, kinks, plain if terms.plain else None
        return Model(*exact, point, value, errors, gradient, jacobian, magnitude)

    def squares(self, rows: Float[Array, " m"]) -> Scalar:
        """Half the sum of squares of those that have no kink."""
        return square_norm(rows[self.kinks.size :]) / 2

    def rise(self, start: Array, end: Array) -> Scalar:
        """Of the terms that are kept as they are: the law's energy and any plain function."""
        rise = self.law.rise(start, end)
        if self.plain is None:
            return rise
        values, slopes = lax.map(jax.value_and_grad(self.plain), jnp.stack([start, end]))
        by_slopes = dot(slopes[0] + slopes[1], end - start) / 2
        return rise + unrounded(values[1] - values[0], by_slopes, abs(values[0]))

    def promise(self, proposal: "Proposal") -> Scalar:
        """The fall of the objective at the proposal, but for the sum of squares."""
        rise = dot(self.gradient, proposal.point - self.point) + self.rise(
            self.point, proposal.point
        )
        return -rise - self.kinks.rise(self.errors, self.errors + proposal.image)

    def matrix(self, in_turn: bool) -> Float[Array, "m n"]:
        """J, row by row, which needs only reverse mode."""
        rows, dtype, adjoint = len(self.errors), self.point.dtype, self.jacobian.adjoint
        if in_turn:
            return lax.map(adjoint, jnp.eye(rows, dtype=dtype)).reshape(rows, -1)
        return tabulate(adjoint, jnp.arange(rows), rows, 16 * self.point.size, dtype)

    def tabulated(self, in_turn: bool) -> "Model":
        """With products that use the `matrix`."""
        matrix, shape = self.matrix(in_turn), self.point.shape
        jacobian = Jacobian(
            lambda d: apply_matrix(matrix, d.ravel(), 0),
            lambda w: apply_matrix(matrix.T, w, 0).reshape(shape),
            shape,
            -self.errors,
            matrix,
        )
        return self._replace(jacobian=jacobian)


class Proposal(NamedTuple):
    """Near the minimiser of a model."""

    point: Array
    image: Float[Array, " m"]
    """J (point − the model's point)."""
    left: Scalar
    """An estimate of how much further the model could fall."""
    slopes: Array | None = None
    """Those of any kinks at the minimiser, by row."""


class Guidance(NamedTuple):
    """What the steps so far say about the next model."""

    damping: Scalar
    """The curvature that the models have been seen to lack."""
    drift: Scalar
    """About how much the norm of J has changed since the last model."""
    expected: Scalar
    """The most that this model is expected to gain."""
    enough: Scalar
    """An excess that is within the tolerance."""


class AbstractStep[Memory](eqx.Module):
    """A way to minimise one model after another."""

    damps: ClassVar[bool] = True
    """Whether it adds the damping to each model."""

    @abc.abstractmethod
    def memory(self, point: Array, errors: Array, kinks: Kinks) -> Memory:
        """What there is to remember before the first model. Only the shapes count."""

    @abc.abstractmethod
    def propose(self, model: Model, memory: Memory, guidance: Guidance) -> tuple[Proposal, Memory]:
        """Minimise, until what is left is small beside what has been gained."""

    def preconditioner(self, memory: Memory) -> Callable[[Array], Array] | None:
        """Nearly the inverse of the last model's Hessian, as a pytree."""
        return None


def unrounded(by_values: Scalar, by_slopes: Scalar, size: Scalar) -> Scalar:
    """Where values differ by little more than their rounding, the gradients tell the rise."""
    agree = abs(by_values - by_slopes) <= jnp.finfo(size.dtype).eps ** 0.5 * size
    return jnp.where(agree, by_slopes, by_values)


def hidden_by(damping: Array, start: Array, end: Array) -> Scalar:
    """What damping may have kept a step from gaining: its force, over the way that may remain."""
    force, size = (jnp.sqrt(jnp.sum(x * x)) for x in (damping * (end - start), end))
    return force * jnp.minimum(size, 30 * force * jnp.max(abs(end)))
