"""The linear maps S that turn independent coefficients into a function."""

import abc
import math
from collections.abc import Callable

import equinox as eqx
import jax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from ..transforms import AbstractBasis
from ..transforms.axes import apply_matrix, corner, pad_to


class AbstractSynthesis(eqx.Module):
    """u − mean = S ξ, for coefficients ξ that all have the same law.

    The methods that return None may instead offer structure, which `solve` then exploits.
    """

    @property
    @abc.abstractmethod
    def size(self) -> tuple[int, ...]:
        """The shape of the coefficients."""

    @abc.abstractmethod
    def __call__(self, coefficients: Array) -> Array:
        """S ξ."""

    @abc.abstractmethod
    def adjoint(self, u: Array) -> Array:
        """Sᵀ u."""

    @abc.abstractmethod
    def invert(self, u: Array) -> Array:
        """A ξ with S ξ = u."""

    def pinned(self) -> Array | None:
        """True where S ξ is zero for every ξ, if there may be such entries."""
        return None

    def as_expansion(self) -> "Expansion | None":
        """S as scales on an orthonormal basis."""
        return None

    def entries(self) -> Callable[[Array, Array], Array] | None:
        """A cheap function from two lists of cells to their block of S Sᵀ."""
        return None

    def resolvent(self, density: Array) -> Callable[[Array], Array] | None:
        """A cheap product with (I + Sᵀ diag(density) S)⁻¹, as a pytree."""
        return None

    def as_recurrence(self) -> tuple[Array, Array] | None:
        """The factors and deviations with which uₖ = factorₖ · uₖ₋₁ + deviationₖ · ξₖ."""
        return None


class Expansion(AbstractSynthesis):
    """S ξ = Σ scales · ξ · (basis vectors), on the leading `window` of the basis's grid."""

    basis: AbstractBasis
    scales: Array
    window: tuple[int, ...] = eqx.field(static=True)

    @property
    def size(self) -> tuple[int, ...]:
        return self.basis.shape

    @property
    def square(self) -> bool:
        """Whether the window is the whole grid, so that S is invertible."""
        return self.window == self.basis.shape

    def __call__(self, coefficients: Array) -> Array:
        return corner(self.basis.inverse(self.scales * coefficients), self.window)

    def adjoint(self, u: Array) -> Array:
        return self.scales * self.basis.forward(pad_to(u, self.size))

    def invert(self, u: Array) -> Array:
        return self.basis.forward(pad_to(u, self.size)) / self.scales

    def as_expansion(self) -> "Expansion":
        return self

    def entries(self) -> Callable[[Array, Array], Array] | None:
        return self.basis.entries(self.scales**2)


class Paired(AbstractSynthesis):
    """The same map for the real and the imaginary part, which lie along a new first axis."""

    single: AbstractSynthesis

    @property
    def size(self) -> tuple[int, ...]:
        return (2, *self.single.size)

    def __call__(self, coefficients: Array) -> Array:
        return jax.vmap(self.single.__call__)(coefficients)

    def adjoint(self, u: Array) -> Array:
        return jax.vmap(self.single.adjoint)(u)

    def invert(self, u: Array) -> Array:
        return jax.vmap(self.single.invert)(u)


class Triangular(AbstractSynthesis):
    """S is a dense lower-triangular matrix, which acts on the values in C order."""

    root: Float[Array, "n n"]
    shape: tuple[int, ...] = eqx.field(static=True)

    @property
    def size(self) -> tuple[int, ...]:
        return (math.prod(self.shape),)

    def __call__(self, coefficients: Array) -> Array:
        return apply_matrix(self.root, coefficients, 0).reshape(self.shape)

    def adjoint(self, u: Array) -> Array:
        return apply_matrix(self.root.T, u.ravel(), 0)

    def invert(self, u: Array) -> Array:
        return solve_triangular(self.root, u.ravel(), lower=True)
