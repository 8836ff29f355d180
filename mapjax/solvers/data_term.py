"""The part of the Lagrangian that comes from Φ = ½ ‖errors‖² + rest."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from ..likelihoods.base import AbstractLikelihood, evaluate, terms_of
from .method import dot
from .problem import LeastSquares, Problem


class Jacobian(eqx.Module):
    """Nonlinear errors near a point, in the form of `LeastSquares`."""

    push: Callable[[Array], Array]
    adjoint: Callable[[Array], Array]
    size: tuple[int, ...] = eqx.field(static=True)
    target: Float[Array, " m"]
    matrix: Float[Array, "m n"] | None = None

    def __call__(self, change: Array) -> Float[Array, " m"]:
        return self.push(change)


class DataTerm(eqx.Module):
    """⟨w, errors(ξ)⟩ − ½ ‖w‖² + rest(ξ), whose maximum over w is f(ξ).

    Only reverse mode is asked of a user's function, since some have no other.
    """

    problem: Problem
    fit: LeastSquares | None

    def __init__(self, problem: Problem):
        self.problem, self.fit = problem, problem.least_squares()

    def __call__(self, coefficients: Array, multiplier: Array) -> Scalar:
        errors, rest = self._parts(coefficients)
        return dot(multiplier, errors - multiplier / 2) + rest

    def errors(self, coefficients: Array) -> Float[Array, " m"]:
        """The whitened errors of all the likelihoods that have them."""
        return self._parts(coefficients)[0]

    def gradient(self, coefficients: Array, multiplier: Array) -> Array:
        """With respect to ξ."""
        if self.fit is not None:
            return self.fit.adjoint(multiplier)
        return jax.grad(self.__call__)(coefficients, multiplier)

    def linearised(
        self, coefficients: Array, multiplier: Array, target: Array
    ) -> tuple[LeastSquares | Jacobian, Callable[[Array], Array]]:
        """The Jacobian of the errors, with this target, and products with the Hessian in ξ."""
        if self.fit is not None:
            return eqx.tree_at(lambda fit: fit.target, self.fit, target), jnp.zeros_like
        _, adjoint = jax.vjp(self.errors, coefficients)
        _, second = jax.vjp(self.gradient, coefficients, multiplier)
        jacobian = Jacobian(
            lambda x: second(x)[1], lambda w: adjoint(w)[0], coefficients.shape, target
        )
        return jacobian, lambda x: second(x)[0]

    def _parts(self, coefficients: Array) -> tuple[Array, Scalar]:
        dtype = coefficients.dtype
        stacked, rest = [jnp.zeros(0, dtype)], jnp.zeros((), dtype)
        if self.fit is not None:
            return self.fit(coefficients) - self.fit.target, rest
        u = self.problem.value(coefficients)
        for term in terms_of(self.problem.potential):
            errors = term.errors(u) if isinstance(term, AbstractLikelihood) else None
            if errors is None:
                rest += evaluate(term, u).astype(dtype)
            else:
                stacked.append(errors.astype(dtype))
        return jnp.concatenate(stacked), rest
