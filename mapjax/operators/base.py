"""What every linear operator offers, and composition."""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple, overload

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int

from ..capacity import require_room
from ..grid import Grid
from ..inputs import Part, as_number, cast, complex_of, shaped
from ..pairs import by_parts
from .convolution import Convolution


class Filtering(NamedTuple):
    """A u = gain · convolution(u). Either factor may be absent."""

    convolution: Convolution | None = None
    gain: Array | None = None


class Stencil(NamedTuple):
    """(A u)[i] = Σₖ weights[k, i] · u[cells[k, i]], for a few terms k."""

    cells: Int[Array, "k m d"]
    weights: Float[Array, "k m"]

    def apply(self, u: Array) -> Float[Array, " m"]:
        """A u."""
        return jnp.sum(self.weights * u[tuple(jnp.moveaxis(self.cells, -1, 0))], axis=0)

    def spread(self, y: Float[Array, " m"], shape: tuple[int, ...]) -> Array:
        """Aᵀ y."""
        cells = tuple(jnp.moveaxis(self.cells, -1, 0))
        return jnp.zeros(shape, y.dtype).at[cells].add(self.weights * y)


class AbstractMap(Part):
    """A map between arrays of fixed shapes, whose parameters are all leaves."""

    @property
    @abc.abstractmethod
    def input_shape(self) -> tuple[int, ...]:
        """The shape of u."""

    @property
    @abc.abstractmethod
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the result."""

    @abc.abstractmethod
    def __call__(self, u: ArrayLike) -> Array:
        """The result, in the precision of `u`."""

    def __check_init__(self) -> None:
        require_room(
            math.prod(self.input_shape) + math.prod(self.output_shape),
            f"{type(self).__name__} with `output_shape` {self.output_shape}",
            "Bin the data, or split them into subsets.",
        )

    def specialised(self, dtype: DTypeLike) -> "AbstractMap":
        """The same map, with what must be decided before compiling a solve in this precision."""
        return self

    def __matmul__(self, inner: Callable[[Array], Array]) -> Callable[[Array], Array]:
        if not callable(inner):
            raise TypeError("`@` composes operators and functions. To apply one, call `op(u)`.")
        return _Chain(self, inner)

    def __rmatmul__(self, outer: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return _Chain(outer, self) if callable(outer) else NotImplemented


class AbstractOperator(AbstractMap):
    """A linear map between arrays of fixed shapes.

    A subclass gives the two shapes and `apply`. It may add a faster `apply_adjoint` than the one
    that JAX derives, and offer structure, which `solve` then exploits, where the methods here
    return None.
    """

    @abc.abstractmethod
    def apply(self, u: Array) -> Array:
        """A u, for an array of the right shape in the precision of the parameters."""

    def apply_adjoint(self, y: Array) -> Array:
        """Aᵀ y, for an array of the right shape in the precision of the parameters."""
        return jax.vjp(self.apply, jnp.zeros(self.input_shape, y.dtype))[1](y.conj())[0].conj()

    @property
    def is_complex(self) -> bool:
        """Whether `apply` works on complex arrays. Otherwise it is given each part by itself."""
        return False

    @property
    def output_grid(self) -> Grid | None:
        """Where A u lives, if it is a function on a grid."""
        return None

    def specialised(self, dtype: DTypeLike) -> "AbstractOperator":
        return self

    def prepared(self) -> "AbstractOperator":
        """The same map, with the work done that need not be repeated for each product."""
        return self

    def as_filtering(self) -> Filtering | None:
        """The map as a convolution followed by a product with an array."""
        return None

    def as_stencil(self) -> Stencil | None:
        """The map as a few weighted cells for each datum."""
        return None

    @property
    def wraps(self) -> bool:
        """Whether AᵀA is nearer to a convolution on a torus than to one with mirrored edges."""
        filtering = self.as_filtering()
        convolution = None if filtering is None else filtering.convolution
        return convolution is not None and convolution.boundary == "periodic"

    @property
    def takes_point_values(self) -> bool:
        """Whether the map stands for values of the function at points, not for averages."""
        return False

    def __call__(self, u: ArrayLike) -> Array:
        """A u, in the precision of `u`."""
        u = shaped(as_number(u, "u"), "u", self.input_shape)
        return _product(cast(self, u.real.dtype), u, False)

    def adjoint(self, y: ArrayLike) -> Array:
        """Aᵀ y, the adjoint for the plain sum of products (conjugated), in the precision of `y`."""
        y = shaped(as_number(y, "y"), "y", self.output_shape)
        return _product(cast(self, y.real.dtype), y, True)

    @overload
    def __matmul__(self, inner: "AbstractOperator") -> "AbstractOperator": ...
    @overload
    def __matmul__(self, inner: Callable[[Array], Array]) -> Callable[[Array], Array]: ...
    def __matmul__(self, inner: Any) -> Any:
        linear = isinstance(inner, AbstractOperator)
        return Composition(self, inner) if linear else super().__matmul__(inner)


def _product(operator: AbstractOperator, x: Array, adjoint: bool) -> Array:
    """One compiled program, unless it would bake in what a user's function closes over."""
    is_transparent = all(map(eqx.is_array, jax.tree.leaves(operator)))
    return (_compiled if is_transparent else _in_any_field)(operator, x, adjoint)


def _in_any_field(operator: AbstractOperator, x: Array, adjoint: bool) -> Array:
    product = operator.apply_adjoint if adjoint else operator.apply
    return product(x.astype(complex_of(x.dtype))) if operator.is_complex else by_parts(product, x)


_compiled = jax.jit(_in_any_field, static_argnums=2)


class Composition(AbstractOperator):
    """`outer @ inner`: first `inner`, then `outer`."""

    outer: AbstractOperator
    inner: AbstractOperator

    def __check_init__(self) -> None:
        if self.inner.output_shape != self.outer.input_shape:
            raise ValueError(
                f"Cannot compose: {type(self.inner).__name__} returns shape "
                f"{self.inner.output_shape}, but {type(self.outer).__name__} takes shape "
                f"{self.outer.input_shape}."
            )

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.inner.input_shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.outer.output_shape

    def apply(self, u: Array) -> Array:
        return self.outer(self.inner(u))

    def apply_adjoint(self, y: Array) -> Array:
        return self.inner.adjoint(self.outer.adjoint(y))

    @property
    def is_complex(self) -> bool:
        return self.outer.is_complex or self.inner.is_complex

    @property
    def wraps(self) -> bool:
        return self.outer.wraps or self.inner.wraps

    @property
    def output_grid(self) -> Grid | None:
        return self.outer.output_grid

    def specialised(self, dtype: DTypeLike) -> AbstractOperator:
        return Composition(self.outer.specialised(dtype), self.inner.specialised(dtype))

    def prepared(self) -> AbstractOperator:
        return Composition(self.outer.prepared(), self.inner.prepared())

    def as_filtering(self) -> Filtering | None:
        outer, inner = self.outer.as_filtering(), self.inner.as_filtering()
        if outer is None or inner is None:
            return None
        if outer.convolution is not None:
            return outer if inner.convolution is None and inner.gain is None else None
        if outer.gain is None or inner.gain is None:
            return Filtering(inner.convolution, inner.gain if outer.gain is None else outer.gain)
        return Filtering(inner.convolution, outer.gain * inner.gain)

    @property
    def takes_point_values(self) -> bool:
        inner = self.inner.as_filtering()
        local = inner is not None and inner.convolution is None
        return self.inner.takes_point_values or (local and self.outer.takes_point_values)


class _Chain(Part):
    """A composition with a function, which is taken to be nonlinear."""

    outer: Callable[[Array], Array]
    inner: Callable[[Array], Array]

    def __call__(self, u: Array) -> Array:
        return self.outer(self.inner(u))

    def __matmul__(self, inner: Callable[[Array], Array]) -> "_Chain":
        return _Chain(self, inner)
