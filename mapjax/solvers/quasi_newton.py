"""L-BFGS as an optax optimiser that takes a preconditioner."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from .method import dot, quotient, square_norm
from .secants import Secants

_ROOM = 15
_SEARCH = optax.scale_by_zoom_linesearch(
    max_linesearch_steps=50,
    initial_guess_strategy="one",
    # Within this share of the value, which rounding may blur, a step is judged by its slope.
    approx_dec_rtol=1e-3,
)


class _Memory(NamedTuple):
    secants: Secants
    point: Array
    gradient: Array
    search: Any


def _init(point: Array) -> _Memory:
    return _Memory(Secants.empty(_ROOM, point), point, 0 * point, _SEARCH.init(point))


def _update(
    gradient: Array, last: _Memory, point: Array, *, precondition: Callable, **objective: Any
) -> tuple[Array, _Memory]:
    move, change = point - last.point, gradient - last.gradient

    def elsewhere(x: Array) -> Array:
        """Scaled to suit the last step; or else to go no further than a deviation of the prior."""
        guess, image = lax.map(precondition, jnp.stack([x, change]))
        scale = quotient(dot(move, change), dot(change, image))
        return guess * jnp.where(scale > 0, scale, jnp.minimum(1, lax.rsqrt(square_norm(guess))))

    secants = last.secants.extended(move, change)
    direction = -secants.solve(gradient, elsewhere)
    step, search = _SEARCH.update(direction, last.search, point, **objective)
    return step, _Memory(secants, point, gradient, search)


LBFGS = optax.GradientTransformationExtraArgs(_init, _update)  # type: ignore[arg-type]
