"""Cholesky factors of the covariance matrices that users give."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .capacity import require_room
from .inputs import as_float, is_traced, on_host

_COPIES = 5  # In float32: the matrix itself, and in float64 a raised one and its factor.
_INSTEAD = (
    "For a field on a grid use a Matern prior, which holds no matrix. For independent values give "
    "a prior `variances`, or a likelihood `std`."
)


def covariance_root(covariance: Any, keep: Bool[Array, " n"] | None = None) -> Float[Array, "n n"]:
    """The lower-triangular L with L Lᵀ = covariance.

    Rows and columns outside `keep` become those of the identity, which leaves the marginal of the
    rest. A concrete matrix is factored in float64. If it is singular to rounding, as smooth kernels
    are, its diagonal is raised by the least power of ten times rounding that mends that.
    """
    shape = getattr(covariance, "shape", ())
    require_room(_COPIES * math.prod(shape), f"A dense `covariance` of shape {shape}", _INSTEAD)
    traced = is_traced((covariance, keep))
    matrix = (as_float if traced else on_host)(covariance, "covariance")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.size == 0:
        raise ValueError(
            f"`covariance` must be a square matrix, but has shape {matrix.shape}. {_INSTEAD}"
        )
    if keep is not None:
        if len(keep) != len(matrix):
            raise ValueError(
                f"`covariance` has shape {matrix.shape}, but there are {len(keep)} data."
            )
        xp = jnp if traced else np
        matrix = xp.where(xp.outer(keep, keep), matrix, np.eye(len(matrix), dtype=matrix.dtype))
    return _factor_traced(matrix) if traced else as_float(_factor(np.asarray(matrix)), "root")


def _raises(matrix: Any) -> np.ndarray:
    """The shares by which to try raising the diagonal."""
    powers = 10.0 ** np.arange(len(str(len(matrix))) + 2)
    return np.append(0, float(np.finfo(matrix.dtype).eps) * powers)


def _factor_traced(matrix: Any) -> Array:
    """NaN if the matrix is indefinite. Its derivative is not, since that would spoil a batch."""
    raises, fixed = jnp.array(_raises(matrix), matrix.dtype), lax.stop_gradient(matrix)

    def raised(matrix: Array, index: Array) -> Array:
        return matrix + jnp.diag(raises[index] * matrix.diagonal())

    def fails(index: Array) -> Array:
        return jnp.isnan(jnp.linalg.cholesky(raised(fixed, index))[-1, -1]) & (index < len(raises))

    index = lax.while_loop(fails, lambda index: index + 1, jnp.int32(0))
    sound, matrix = index < len(raises), raised(matrix, index)
    # The identity takes the place of the values alone, so that a derivative still passes.
    stand_in = matrix - lax.stop_gradient(matrix) + jnp.eye(len(matrix), dtype=matrix.dtype)
    return jnp.linalg.cholesky(jnp.where(sound, matrix, stand_in)) + jnp.where(sound, 0, jnp.nan)


def _factor(matrix: np.ndarray) -> np.ndarray:
    rounding = float(np.finfo(matrix.dtype).eps)
    variances = np.diag(matrix).astype(np.float64)
    if not (np.isfinite(matrix).all() and (variances > 0).all()):
        raise ValueError("`covariance` must be finite, with a positive diagonal.")
    if np.any(abs(matrix - matrix.T) > rounding**0.5 * np.sqrt(np.outer(variances, variances))):
        raise ValueError("`covariance` must be symmetric.")
    for raised in _raises(matrix):
        try:
            return np.linalg.cholesky(matrix + np.diag(raised * variances))
        except np.linalg.LinAlgError:
            continue
    raise ValueError("`covariance` must be positive definite, but it has a negative eigenvalue.")
