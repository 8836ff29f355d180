"""The identity, masks, matrices and users' linear functions."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from ..capacity import require_room
from ..functions import Traced
from ..grid import Grid, as_grid
from ..inputs import Requirement, as_mask, as_number, complex_of, default_float, finite, shaped
from ..transforms.axes import apply_matrix
from .base import AbstractOperator, Filtering


class Identity(AbstractOperator):
    """A u = u."""

    grid: Grid = eqx.field(static=True, converter=as_grid)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.grid.shape

    output_shape = input_shape

    @property
    def output_grid(self) -> Grid:
        return self.grid

    def apply(self, u: Array) -> Array:
        return u

    def as_filtering(self) -> Filtering:
        return Filtering()


class Mask(AbstractOperator):
    """A u = u where `mask` is true, and 0 elsewhere. The shape is kept."""

    grid: Grid = eqx.field(static=True)
    mask: Bool[Array, "*shape"]

    def __init__(self, grid: Grid, mask: Any):
        self.grid = as_grid(grid)
        self.mask = shaped(as_mask(mask, "mask"), "mask", grid.shape)

    @property
    def output_grid(self) -> Grid:
        return self.grid

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.mask.shape

    output_shape = input_shape

    def apply(self, u: Array) -> Array:
        return jnp.where(self.mask, u, 0)

    def as_filtering(self) -> Filtering:
        return Filtering(gain=self.mask)


class Matrix(AbstractOperator):
    """A dense m × n matrix. It takes vectors, or the values on `grid` in C order."""

    matrix: Float[Array, "m n"]
    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, A: Any, grid: Grid | None = None):  # noqa: N803
        shape = getattr(A, "shape", ())
        instead = "Give a function to Linear, or a sparse matrix or linear operator to Foreign."
        require_room(math.prod(shape), f"A dense `A` of shape {shape}", instead)
        self.matrix = as_number(A, "A")
        if self.matrix.ndim != 2 or self.matrix.size == 0:
            raise ValueError(
                f"`A` must be a matrix with entries, but has shape {self.matrix.shape}."
            )
        self.shape = self.matrix.shape[1:] if grid is None else as_grid(grid).shape
        if grid is not None:
            shaped(self.matrix, "A", (len(self.matrix), grid.size))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.matrix.shape[:1]

    def requirements(self) -> Iterator[Requirement]:
        yield finite(self.matrix, "A")

    @property
    def is_complex(self) -> bool:
        return jnp.iscomplexobj(self.matrix)

    def apply(self, u: Array) -> Array:
        return apply_matrix(self.matrix, u.ravel(), 0)


class Linear(AbstractOperator):
    """Your own JAX function, declared linear so that `solve` may use its linear methods.

    JAX derives the adjoint. `operators.check` tests the declaration.
    """

    fn: Callable[[Array], Array]
    grid: Grid = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    returns_complex: bool = eqx.field(static=True)

    def __init__(self, fn: Callable[[Array], Array], grid: Grid):
        if not callable(fn):
            raise TypeError(f"`fn` must be a function, but got {type(fn).__name__}: see Matrix.")
        self.fn, self.grid = fn, as_grid(grid)
        u = jax.ShapeDtypeStruct(grid.shape, default_float())
        result = jax.eval_shape(lambda u: as_number(fn(u), "fn(u)"), u)
        self.shape, self.returns_complex = result.shape, jnp.iscomplexobj(result)

    @property
    def is_complex(self) -> bool:
        return self.returns_complex

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.grid.shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.shape

    def apply(self, u: Array) -> Array:
        return self.fn(u).astype(u.dtype)

    def specialised(self, dtype: DTypeLike) -> AbstractOperator:
        dtype = complex_of(dtype) if self.is_complex else dtype
        return eqx.tree_at(lambda op: op.fn, self, Traced(self.fn, self.input_shape, dtype, "fn"))
