"""Scalar equations, solved entry by entry."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

Entrywise = Callable[[Array], Array]


def with_slope(function: Entrywise, x: Array) -> tuple[Array, Array]:
    """The function and its derivative."""
    return jax.jvp(function, (x,), (jnp.ones_like(x),))


def root_between(function: Entrywise, low: Array, high: Array, start: Array) -> Array:
    """Where a function rises through zero, by Newton's method with bisection as its safeguard."""
    rounding = jnp.finfo(start.dtype).eps ** 0.75

    def improve(state: tuple) -> tuple:
        x, low, high, last, steps = state
        value, slope = with_slope(function, x)
        low, high = jnp.where(value > 0, low, x), jnp.where(value < 0, high, x)
        ahead = x - value / slope
        brisk = (2 * abs(ahead - x) <= abs(last)) | (abs(ahead - x) <= rounding * abs(x))
        ahead = jnp.where((low <= ahead) & (ahead <= high) & brisk, ahead, (low + high) / 2)
        return ahead, low, high, ahead - x, steps + 1

    def moving(state: tuple) -> Array:
        x, _, _, last, steps = state
        return jnp.any(abs(last) > rounding * (abs(x) + abs(start))) & (steps < 100)

    return lax.while_loop(moving, improve, (start, low, high, start + jnp.inf, 0))[0]


def differentiable_root(function: Entrywise, root: Array) -> Array:
    """A known root, with three derivatives in what the function closes over."""
    x = lax.stop_gradient(root)
    for _ in range(2):
        value, slope = with_slope(function, x)
        x = x - value / slope
    return x
