"""What every orthonormal transform offers."""

import abc
from collections.abc import Callable

import equinox as eqx
from jaxtyping import Array, Float, Int


class AbstractBasis(eqx.Module):
    """An orthonormal basis for the arrays of one shape."""

    shape: eqx.AbstractVar[tuple[int, ...]]

    @abc.abstractmethod
    def forward(self, u: Float[Array, "*shape"]) -> Array:
        """The coefficients of `u`."""

    @abc.abstractmethod
    def inverse(self, coefficients: Array) -> Float[Array, "*shape"]:
        """The array with these coefficients. This is also the adjoint of `forward`."""

    def bands(self) -> tuple[Int[Array, "*shape"], int] | None:
        """A label shared by coefficients that are shifts of one another, and a bound on labels."""
        return None

    def entries(self, eigenvalues: Array) -> Callable[[Array, Array], Array] | None:
        """A cheap map from two lists of cells to a block of the matrix with these eigenvalues."""
        return None


class Cells(AbstractBasis):
    """The standard basis: the coefficients are the values."""

    shape: tuple[int, ...] = eqx.field(static=True)

    def forward(self, u: Array) -> Array:
        return u

    def inverse(self, coefficients: Array) -> Array:
        return coefficients
