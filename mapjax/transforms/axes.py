"""Small operations along one axis of an array."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

_precise_product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def apply_matrix(matrix: np.ndarray | Array, x: Array, axis: int) -> Array:
    """Multiply every line of `x` along `axis` by `matrix`, at full precision on every device."""
    if x.ndim == 1:  # A CPU always has it, but if asked, takes ten times as long for a vector.
        matrix = matrix.astype(x.dtype)
        return lax.platform_dependent(matrix, x, cpu=jnp.matmul, default=_precise_product)
    letters = "abcdef"[: x.ndim]
    old, new = letters[axis], letters.replace(letters[axis], "z")
    return jnp.einsum(
        f"z{old},{letters}->{new}", matrix.astype(x.dtype), x, precision=lax.Precision.HIGHEST
    )


def along[Vector: (np.ndarray, Array)](vector: Vector, axis: int, ndim: int) -> Vector:
    """Shape a vector so that it broadcasts along `axis`."""
    return vector.reshape([-1 if a == axis else 1 for a in range(ndim)])


def corner(x: Array, shape: Sequence[int]) -> Array:
    """The leading block of `x` that has this shape."""
    return lax.slice(x, (0,) * x.ndim, shape)


def pad_to(x: Array, shape: Sequence[int]) -> Array:
    """Append zeros up to this shape: the adjoint of `corner`."""
    widths = [(0, n - m, 0) for n, m in zip(shape, x.shape, strict=True)]
    return lax.pad(x, np.zeros((), x.dtype), widths)
