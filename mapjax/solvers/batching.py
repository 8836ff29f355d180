"""How `vmap` treats a loop whose length differs between the members of a batch."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from ..sharding import devices_of


def in_turn_on_cpu[Tree](function: Callable[[Tree], Tree], argument: Tree) -> Tree:
    """`function(argument)`, where on a CPU the members of a batch take turns.

    In lockstep every member takes as many steps as the slowest, and both branches of each
    conditional. An accelerator has the idle width to pay for that, and a CPU has not. On a mesh,
    turns would bring every member to every device.
    """
    if devices_of(argument) > 1:
        return function(argument)
    closed = eqx.filter_closure_convert(function, argument)
    arrays, rest = eqx.partition((closed, argument), eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)

    @custom_vmap
    def call(*leaves: Any) -> Tree:
        arrays = map(jnp.asarray, leaves)  # A constant may come back as a Python bool.
        closed, argument = eqx.combine(jax.tree.unflatten(structure, arrays), rest)
        return closed(argument)

    @call.def_vmap
    def batch(size: int, batched: list[bool], *leaves: Any) -> tuple[Tree, Any]:
        own = [x if is_batched else None for x, is_batched in zip(leaves, batched, strict=True)]

        def member(own: list[Any]) -> Any:
            return [shared if x is None else x for x, shared in zip(own, leaves, strict=True)]

        results = lax.platform_dependent(
            cpu=lambda: lax.map(lambda own: call(*member(own)), own),
            default=lambda: jax.vmap(lambda own: call.fun(*member(own)))(own),
        )
        return results, jax.tree.map(lambda _: True, results)

    return call(*leaves)
