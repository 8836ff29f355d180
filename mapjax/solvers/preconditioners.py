"""Approximations to the Hessian of a problem, from its matrix or from probes."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, Scalar

from ..draws import random_signs
from ..priors.synthesis import AbstractSynthesis
from .method import quotient
from .problem import LeastSquares

PROBES = 8


def cholesky(gram: Float[Array, "n n"], shift: ArrayLike = 1) -> Callable[[Array], Array]:
    """The product with (diag(shift) + gram)⁻¹.

    Rounding may leave a Gram matrix with negative eigenvalues, so the shift is kept above the
    rounding, and raised until the factorisation succeeds. Conjugate gradients mend the difference.
    """
    identity, sizes = jnp.eye(len(gram), dtype=gram.dtype), abs(gram.diagonal())
    rounding = jnp.finfo(gram.dtype).eps * len(gram) ** 0.5 * (sizes + jnp.mean(sizes))

    def failed(state: tuple[Array, Array]) -> Array:
        root, margin = state
        return jnp.isnan(root[-1, -1]) & (margin < 1e8)

    def factor(state: tuple[Array, Array]) -> tuple[Array, Array]:
        shifted = gram + identity * jnp.maximum(shift, state[1] * rounding)
        return lax.linalg.cholesky(shifted, symmetrize_input=False), 30 * state[1]

    root, _ = lax.while_loop(failed, factor, (identity * jnp.nan, jnp.ones((), gram.dtype)))
    return Partial(_cholesky_solve, root)


def _cholesky_solve(root: Array, x: Array) -> Array:
    return cho_solve((root, True), x.ravel()).reshape(x.shape)


def mean_over_probes[T](function: Callable[[Array], T], like: Array, seed: int | Array = 0) -> T:
    """The mean of `function` over a few fixed arrays of random signs."""

    def add(total: T, key: Array) -> tuple[T, None]:
        probe = function(random_signs(key, like.shape, like.dtype))
        return jax.tree.map(lambda total, x: total + x / PROBES, total, probe), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, like))
    return lax.scan(add, zeros, jax.random.split(jax.random.key(seed), PROBES))[0]


def by_differences(
    gradient: Callable[[Array], Array], start: Array, most: ArrayLike
) -> Callable[[Array], Array]:
    """Products with a Hessian that use no second derivative, since some functions have none.

    The differences of gradients reach the `most`, or as far as they stay linear.
    """
    here, signs = gradient(start), most * random_signs(jax.random.key(0), start.shape, start.dtype)
    rounding = 100 * jnp.finfo(start.dtype).eps * jnp.max(abs(here))

    def too_far(reach: Scalar) -> Array:
        shares = jnp.array([1, 0.5], start.dtype)
        whole, half = lax.map(lambda share: gradient(start + share * reach * signs) - here, shares)
        linear = jnp.max(abs(whole - 2 * half)) <= jnp.max(abs(half)) / 2 + rounding
        return ~(linear & jnp.all(jnp.isfinite(whole))) & (reach > 1e-12)

    reach = most * lax.while_loop(too_far, lambda reach: reach / 8, jnp.ones((), start.dtype))

    def product(direction: Array) -> Array:
        length = jnp.max(abs(direction)) / reach
        return (gradient(start + direction / length) - here) * length

    return product


def band_mean(synthesis: AbstractSynthesis, values: Array) -> Array:
    """Each value replaced by the mean of its band, where the coefficients have bands."""
    expansion = synthesis.as_expansion()
    bands = None if expansion is None else expansion.basis.bands()
    if bands is None:
        return values
    labels, count = bands
    total = functools.partial(jax.ops.segment_sum, segment_ids=labels.ravel(), num_segments=count)
    return quotient(total(values.ravel()), total(jnp.ones(values.size, values.dtype)))[labels]


def equilibrate(
    hessian: Callable[[Array], Array], synthesis: AbstractSynthesis, like: Array
) -> Array:
    """A diagonal D that gives the rows of D^(−½) H D^(−½) about unit length (Ruiz's method).

    The diagonal of H is a poor substitute: it ignores the coupling between bands, which leaves
    eigenvalues in the hundreds.
    """

    def improve(round_: Array, diagonal: Array) -> Array:
        root = jnp.sqrt(diagonal)
        rows = mean_over_probes(lambda signs: (hessian(signs / root) / root) ** 2, like, round_)
        lengths = jnp.sqrt(band_mean(synthesis, rows))
        return diagonal * jnp.where((lengths > 0) & jnp.isfinite(lengths), lengths, 1)

    return lax.fori_loop(0, 2, improve, jnp.ones_like(like))


def diagonal_inverse(
    hessian: Callable[[Array], Array], synthesis: AbstractSynthesis, like: Array
) -> Callable[[Array], Array]:
    """A diagonal stand-in for (I + H)⁻¹."""
    return Partial(jnp.multiply, 1 / equilibrate(lambda x: x + hessian(x), synthesis, like))


def density(fit: LeastSquares) -> Array:
    """The diagonal of Aᵀ Wᵀ W A: how much the data say about each cell."""
    filterings = fit.filterings()
    if filterings is None:
        return mean_over_probes(lambda signs: fit.back_project(signs) ** 2, fit.target)
    total = jnp.zeros(fit.misfits[0].operator.input_shape, fit.dtype)
    for convolution, gain in filterings:
        if convolution is None:
            total += gain**2
        else:
            precision = jnp.broadcast_to(gain**2, convolution.output_shape)
            total += jnp.maximum(convolution.squared().adjoint(precision), 0)
    return total
