"""Keeping a failed solve's derivatives NaN, without letting them spoil the rest of a batch.

`where(ok, value, nan)` would give a failed solve the gradient 0, and a product with NaN would reach
the shared parameters even if the user had masked that member out. So a failed member's own
derivatives are cut off at its inputs, and a separate path carries NaN back to them if, and only if,
something depends on its outputs.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from ..transforms import linear_map
from .rules import valueless


def sealed[Tree](ok: Bool[Array, ""], inputs: Tree) -> Tree:
    """The same values, through which no derivative passes unless `ok`."""
    return jax.tree.map(lambda x: jnp.where(ok, x, lax.stop_gradient(x)), inputs)


def spoilt[Tree](ok: Bool[Array, ""], outputs: Tree, inputs: Any) -> Tree:
    """The same values, whose derivatives of every order in `inputs` are NaN unless `ok`."""

    def spoil(output: Array) -> Array:
        sums = [jnp.sum(x.real + x.imag) for x in jax.tree.leaves(inputs)]
        total = jnp.sum(jnp.array(sums, output.dtype))
        source = jnp.broadcast_to(jnp.exp(valueless(total)), output.shape)
        return output + valueless(linear_map(_always_nan, _nan_if_used, source, ok))

    return jax.tree.map(spoil, outputs)


def _always_nan(tangent: Array, ok: Array) -> Array:
    return jnp.where(ok, jnp.zeros_like(tangent), jnp.nan)


def _nan_if_used(cotangent: Array, ok: Array) -> Array:
    return jnp.where(ok | (cotangent == 0), jnp.zeros_like(cotangent), jnp.nan)
