"""Cholesky factors of matrices whose spectrum spans twice the digits that a float holds.

The small eigenvalues of a smooth covariance decide a small ball, and in float32 its entries do not
hold them. Its factor does. So no such matrix is ever formed whole.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array

from ..solvers.problem import images
from ..transforms.axes import apply_matrix

_MOST_PASSES = 6


def lower_root(product: Callable[[Array], Array], identity: Array, cost: int) -> Array:
    """The factor of the matrix that has this product, or NaN if rounding leaves it indefinite.

    Each pass factors what is left once the last factor is divided out, and so gains a few digits.
    """

    def improve(state: tuple) -> tuple:
        root, _, passes = state
        inverse = solve_triangular(root, identity, lower=True, trans=1).T
        # The images of later rows are smaller, and so is their rounding: this triangle has them.
        left = solve_triangular(root, images(product, inverse, cost).T, lower=True).T
        factor, done = _rough_root(left)
        return apply_matrix(root, factor, 0), done, passes + 1

    def unfinished(state: tuple) -> Array:
        return ~state[1] & (state[2] < _MOST_PASSES) & jnp.isfinite(state[0][-1, -1])

    root, done, _ = lax.while_loop(unfinished, improve, (identity, False, jnp.int32(0)))
    return jnp.where(done, root, jnp.nan)


def _rough_root(lower: Array) -> tuple[Array, Array]:
    """With the diagonal raised as far as rounding demands; and whether it is right as it is."""
    top = jnp.max(abs(lower.diagonal()))
    shares = jnp.append(0, jnp.geomspace(10 * jnp.finfo(top.dtype).eps, 0.01, 5, dtype=top.dtype))

    def factor(state: tuple) -> tuple:
        raised = lower + top * shares[state[1]] * jnp.eye(len(lower), dtype=top.dtype)
        return lax.linalg.cholesky(raised, symmetrize_input=False), state[1] + 1

    def failed(state: tuple) -> Array:
        return jnp.isnan(state[0][-1, -1]) & (state[1] < len(shares))

    root, tries = lax.while_loop(failed, factor, (lower * jnp.nan, jnp.int32(0)))
    return root, (tries == 1) & (jnp.min(root.diagonal()) ** 2 > 0.1 * top)
