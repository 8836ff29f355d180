"""A JAX primitive that gives known values a derivative.

`custom_jvp` will not do for values that are not computed from their inputs: JAX can drop its rule
when it differentiates a `scan` once, and a second derivative then comes out as zero.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

THROUGH_ITERATIONS = (
    "This would differentiate the iterations of `solve`, not its minimiser. Apply `stop_gradient` "
    "to the settings of the optimiser, or move the solve out of the inner derivative of a `scan`."
)

_primitive = Primitive("with_derivative")
_primitive.multiple_results = True


def with_derivative[Tree](rule: Callable[[Any, Any], Tree], values: Tree, inputs: Any) -> Tree:
    """`values`, with the tangents `rule(inputs, changes)`. Fixed inputs have the change None.

    `rule` must not close over traced values.
    """
    arrays, rest = eqx.partition(inputs, eqx.is_array)
    (leaves, structure), (results, layout) = jax.tree.flatten(arrays), jax.tree.flatten(values)

    def flat(leaves: Sequence[Array], changes: Sequence[Array | None]) -> list[Array]:
        inputs = eqx.combine(jax.tree.unflatten(structure, leaves), rest)
        return jax.tree.leaves(rule(inputs, jax.tree.unflatten(structure, changes)))

    return jax.tree.unflatten(
        layout, _primitive.bind(*results, *leaves, count=len(results), rule=flat)
    )


def valueless(x: Array) -> Array:
    """Zero, with the derivative of `x`."""
    return with_derivative(lambda _, change: change, jnp.zeros_like(x), x)


def differentiated_as(function: Callable[[Any], Array], value: Array, inputs: Any) -> Array:
    """`value`, with the first derivative of `function(inputs)`, which is traced only for that."""

    def rule(inputs: Any, changes: Any) -> Array:
        slope = eqx.filter_jvp(function, (inputs,), (changes,))[1]
        one = jnp.ones(slope.shape, slope.dtype)
        return slope * without_derivative(one, inputs, "This has no second derivative.")

    return with_derivative(rule, value, inputs)


def without_derivative[Tree](values: Tree, inputs: Any, message: str) -> Tree:
    """`values`, which raise this message if they are differentiated with respect to `inputs`."""

    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(message)

    return with_derivative(refuse, values, inputs)


def _values(*arguments: Any, count: int, rule: Any) -> list[Any]:
    return list(arguments[:count])


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, count: int, rule: Any) -> Any:
    values = _primitive.bind(*primals, count=count, rule=rule)
    changes = [None if type(t) is ad.Zero else t for t in tangents[count:]]
    if all(change is None for change in changes):
        return values, [jnp.zeros_like(value) for value in values]
    return values, rule(list(primals[count:]), changes)


def _batch(arguments: Sequence[Array], axes: Sequence[Any], *, count: int, rule: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(arguments, axes, strict=True) if axis is not None)
    values = jax.vmap(lambda x: x, (list(axes[:count]),), axis_size=size)(list(arguments[:count]))
    rule = jax.vmap(rule, (list(axes[count:]),) * 2, axis_size=size)
    return _primitive.bind(*values, *arguments[count:], count=count, rule=rule), [0] * count


_primitive.def_impl(_values)
_primitive.def_abstract_eval(_values)
mlir.register_lowering(_primitive, mlir.lower_fun(_values, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
