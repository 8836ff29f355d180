"""The Cameron–Martin norm of a Gaussian field that is seen through a window."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .synthesis import Expansion

_MOST_STEPS = 20_000


def shortest_coefficients(synthesis: Expansion, similar: Expansion, u: Array) -> Array:
    """The shortest ξ with S ξ = u, or NaN if it is not found.

    With K = similar⁻¹ S and b = similar⁻¹ u, it is Kᵀ (K Kᵀ)⁻¹ b. `similar` is invertible and has
    nearly the same covariance, so K Kᵀ is near the identity but for modes at the edges.
    """

    def spread(z: Array) -> Array:
        return synthesis.adjoint(similar.basis.inverse(z / similar.scales))

    def normal(z: Array) -> Array:
        return similar.invert(synthesis(spread(z)))

    return spread(lax.custom_linear_solve(normal, similar.invert(u), _solve, symmetric=True))


def _solve(matrix: Callable[[Array], Array], b: Array) -> Array:
    """Conjugate gradients, until the residual is small beside the energy that has been found."""
    unit = jnp.maximum(jnp.max(abs(b)), jnp.finfo(b.dtype).tiny)
    b = b / unit
    tolerance = jnp.finfo(b.dtype).eps ** 1.5

    def unfinished(state: tuple[Array, ...]) -> Array:
        x, _, _, size, steps = state
        return (size > tolerance * jnp.sum(x * b)) & (steps < _MOST_STEPS)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction, size, steps = state
        image = matrix(direction)
        length = size / jnp.sum(direction * image)
        residual = residual - length * image
        new_size = jnp.sum(residual**2)
        turned = residual + new_size / size * direction
        return x + length * direction, residual, turned, new_size, steps + 1

    start: tuple[Array, ...] = (jnp.zeros_like(b), b, b, jnp.sum(b**2), jnp.zeros((), int))
    x, _, _, _, steps = lax.while_loop(unfinished, step, start)
    return x * jnp.where(steps < _MOST_STEPS, unit, jnp.nan)
