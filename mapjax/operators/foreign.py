"""Other libraries' sparse matrices and linear operators."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ..grid import Grid, as_grid
from ..inputs import Part, Requirement, as_number, finite, replaced
from ..transforms import linear_map
from .adjoint_probe import HostOperator, probe_operator
from .base import AbstractOperator


class _Sparse(Part):
    matrix: Array
    rows: Int[Array, " entries"]
    columns: Int[Array, " entries"]
    shape: tuple[int, int] = eqx.field(static=True)

    def requirements(self) -> Iterator[Requirement]:
        yield finite(self.matrix, "A")

    def __call__(self, x: Array) -> Array:
        terms = self.matrix * x.at[self.columns].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        return jax.ops.segment_sum(terms, self.rows, self.shape[0], indices_are_sorted=True)


@dataclasses.dataclass(frozen=True)
class _Product:
    """A x, or Aᵀ x without conjugation, on the host."""

    operator: HostOperator
    has_complex_domain: bool
    transposed: bool

    def __call__(self, x: Array) -> Array:
        result = jax.ShapeDtypeStruct((self.operator.shape[self.transposed],), x.dtype)
        return jax.pure_callback(self._on_host, result, x, vmap_method="sequential")

    def _on_host(self, x: Array) -> np.ndarray:
        vector = np.array(x)
        if self.transposed:
            result = np.conj(self.operator.rmatvec(vector.conj()))
        else:
            result = self.operator.matvec(self._restrict_to_domain(vector))
        if self.transposed or not np.iscomplexobj(vector):
            result = self._restrict_to_domain(result)
        return np.ravel(result).astype(vector.dtype)

    def _restrict_to_domain(self, vector: np.ndarray) -> np.ndarray:
        return vector if self.has_complex_domain else np.real(vector).copy()


class _Hosted(Part):
    operator: HostOperator = eqx.field(static=True)
    has_complex_domain: bool = eqx.field(static=True, repr=False)

    def __call__(self, x: Array) -> Array:
        forward, transpose = (
            _Product(self.operator, self.has_complex_domain, transposed)
            for transposed in (False, True)
        )
        return linear_map(forward, transpose, x, shape=self.operator.shape[:1])


class _Lineax(Part):
    operator: Any

    def __call__(self, x: Array) -> Array:
        domain = self.operator.in_structure()
        vector = x if domain.dtype.kind == "c" else x.real
        vector = vector.reshape(domain.shape).astype(domain.dtype)
        return self.operator.mv(vector).astype(x.dtype)


class Foreign(AbstractOperator):
    """A SciPy sparse matrix, a SciPy or PyLops `LinearOperator`, or a Lineax operator.

    A likelihood takes any of them as it is, so this is needed only to call or compose one.

    A `LinearOperator` runs on the host at each product, and must not be changed afterwards. It is
    probed once, here: its results decide whether it is complex, and `rmatvec` must pass the
    dot-product test. An operator from real to complex values acts on the real part of u.

    Args:
        A: An m × n operator, which acts on the values in C order. The result has the shape of
            PyLops' `dimsd`, and otherwise (m,).
        grid: Where u lives, with n cells. By default u has the shape of PyLops' `dims`, and
            otherwise (n,).

    Raises:
        TypeError: `A` is none of these, or is a Lineax operator on a pytree of arrays.
        ValueError: `rmatvec` is missing or is not the adjoint, or `A` does not match `grid`.
    """

    product: Part
    shapes: tuple[tuple[int, ...], tuple[int, ...]] = eqx.field(static=True)
    returns_complex: bool = eqx.field(static=True, repr=False)

    def __init__(self, A: Any, grid: Grid | None = None):  # noqa: N803
        if not is_foreign(A):
            raise TypeError(
                f"`A` must be a sparse matrix or a linear operator, not {type(A).__name__}."
            )
        if hasattr(A, "tocsr"):
            entries = A.tocsr().tocoo()
            places = jnp.asarray(entries.row), jnp.asarray(entries.col)
            self.product = _Sparse(as_number(entries.data, "A"), *places, A.shape)
            shape, self.returns_complex = A.shape, A.dtype.kind == "c"
        elif hasattr(A, "in_structure"):
            self.product, self.returns_complex = _Lineax(A), _has_complex_range(A)
            shape = A.out_size(), A.in_size()
        else:
            self.returns_complex, has_complex_domain = probe_operator(A)
            self.product, shape = _Hosted(A, has_complex_domain), A.shape
        output_shape = tuple(map(int, getattr(A, "dimsd", shape[:1])))
        input_shape = tuple(map(int, getattr(A, "dims", shape[1:])))
        if grid is not None and not _is_same_layout(input_shape, as_grid(grid).shape):
            raise ValueError(
                f"`A` takes shape {input_shape}, but `grid` has shape {grid.shape}, with "
                f"{grid.size} cells."
            )
        self.shapes = output_shape, input_shape if grid is None else grid.shape

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.shapes[1]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    @property
    def is_complex(self) -> bool:
        return self.returns_complex

    def apply(self, u: Array) -> Array:
        return self.product(u.ravel()).reshape(self.output_shape)  # type: ignore[operator]

    def between(self, values: tuple[int, ...], data: tuple[int, ...]) -> "Foreign":
        """The same map, with each of these shapes where it has the layout of the present one."""
        pairs = zip(self.shapes, (data, values), strict=True)
        shapes = tuple(new if _is_same_layout(old, new) else old for old, new in pairs)
        return replaced(self, shapes=shapes)


def _is_same_layout(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether the shapes differ only by flattening, or by axes of length 1."""
    first, second = (tuple(size for size in shape if size != 1) for shape in (first, second))
    is_flat = min(len(first), len(second)) <= 1
    return first == second or (is_flat and math.prod(first) == math.prod(second))


def _has_complex_range(operator: Any) -> bool:
    """Trace a Lineax operator, since `out_structure` of a complex multiple may be real."""
    domain, codomain = operator.in_structure(), operator.out_structure()
    if not all(isinstance(side, jax.ShapeDtypeStruct) for side in (domain, codomain)):
        raise TypeError(f"`A` must map one array to one array, but maps {domain} to {codomain}.")
    return jax.eval_shape(lambda x: operator.mv(x), domain).dtype.kind == "c"


def is_foreign(forward: Any) -> bool:
    """Whether `Foreign` takes it. None of the libraries need be installed to tell."""
    known = any(hasattr(forward, name) for name in ("tocsr", "matvec", "in_structure"))
    return known and not isinstance(forward, AbstractOperator)
