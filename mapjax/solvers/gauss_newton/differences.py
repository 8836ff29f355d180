"""Forward mode for a map that has only an adjoint."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

from ...draws import random_signs
from ...functions import Traced
from ...inputs import detached
from ...pairs import as_pair, from_pair
from ...transforms.linear import linear_map
from ..method import quotient, square_norm


class Differenced(eqx.Module):
    """Its tangents are central differences, and their transpose is the map's own adjoint.

    So gradients are exact, and the error of a difference only makes a step a little worse.
    """

    function: Traced

    def __call__(self, u: Array) -> Array:
        like = jax.eval_shape(self.function.__call__, u)
        pairs = _OnPairs(detached(self.function), jnp.iscomplexobj(u))
        values = _with_differences(as_pair(u), pairs)
        return from_pair(values) if jnp.iscomplexobj(like) else values


class _OnPairs(eqx.Module):
    function: Traced
    paired: bool = eqx.field(static=True)

    def __call__(self, x: Array) -> Array:
        return as_pair(self.function(from_pair(x) if self.paired else x)).astype(x.dtype)


@eqx.filter_custom_jvp
def _with_differences(x: Array, function: _OnPairs) -> Array:
    return function(x)


@_with_differences.def_jvp
def _rule(primals: tuple[Array, _OnPairs], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    x, function = primals
    values, pull = jax.vjp(function, x)
    # A step must stand out from the rounding of x, and its effect from that of the values.
    (slopes,) = pull(random_signs(jax.random.key(0), values.shape, x.dtype))
    size = jnp.fmax(jnp.max(abs(x)), jnp.sqrt(quotient(square_norm(values), square_norm(slopes))))
    reach = jnp.finfo(x.dtype).eps ** 0.4 * jnp.where(size > 0, size, 1)
    leaves, structure = jax.tree.flatten((function, x, reach, pull))

    def forward(change: Array, *leaves: Array) -> Array:
        function, x, reach, _ = jax.tree.unflatten(structure, leaves)
        length = jnp.max(abs(change)) / reach
        step = quotient(change, length)
        return (function(x + step) - function(x - step)) * (length / 2)

    def adjoint(weights: Array, *leaves: Array) -> Array:
        return jax.tree.unflatten(structure, leaves)[-1](weights)[0]

    maps = [f if function.function.has_batching else sequential_vmap(f) for f in (forward, adjoint)]
    return values, linear_map(maps[0], maps[1], tangents[0], *leaves, shape=values.shape)
