"""A JAX primitive for linear maps whose adjoint is written by hand.

The transpose that JAX derives for strided slices or real FFTs is several times slower than the
map itself. `custom_vjp` would replace it but has no forward mode, so this primitive carries the
pair (forward, adjoint) through every transformation instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from .slabs import as_split_now

Map = Callable[..., Array]

_primitive = Primitive("linear_map")


def linear_map(
    forward: Map, adjoint: Map, x: Array, *parameters: Array, shape: Sequence[int] | None = None
) -> Array:
    """Return `forward(x, *parameters)`, with `adjoint(y, *parameters)` as its transpose in `x`.

    The result has the dtype of `x`, and `shape` (by default that of `x`). Neither function may
    close over traced values: pass those as `parameters`, which are differentiated as usual.
    """
    shape = x.shape if shape is None else tuple(shape)
    forward, adjoint = as_split_now(forward), as_split_now(adjoint)
    return _primitive.bind(x, *parameters, forward=forward, adjoint=adjoint, shape=shape)


def _evaluate(*arguments: Array, forward: Map, **_: Any) -> Array:
    return forward(*arguments)


def _lower(context: Any, *arguments: Any, **parameters: Any) -> Any:
    """Lowering traces the map again, perhaps outside the `enable_x64` block that it came from."""

    def evaluate(x: Array, *rest: Array) -> Array:
        with jax.enable_x64(jax.config.jax_enable_x64 or x.dtype == jnp.float64):  # type: ignore[attr-defined]
            return _evaluate(x, *rest, **parameters)

    return mlir.lower_fun(evaluate, multiple_results=False)(context, *arguments)


def _abstract(x: Any, *_: Any, shape: tuple[int, ...], **__: Any) -> Any:
    whole = x.sharding.update(spec=jax.P())
    return x if x.shape == shape else x.update(shape=shape, sharding=whole, weak_type=False)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **pair: Any) -> tuple[Array, Array]:
    (x, *parameters), (dx, *changes) = primals, tangents
    terms = [] if type(dx) is ad.Zero else [_primitive.bind(dx, *parameters, **pair)]
    if any(type(change) is not ad.Zero for change in changes):
        changes = [ad.instantiate_zeros(change) for change in changes]
        terms.append(jax.jvp(lambda *p: pair["forward"](x, *p), parameters, changes)[1])
    return _primitive.bind(*primals, **pair), sum(terms[1:], terms[0])


def _transpose(
    cotangent: Any, x: Any, *parameters: Array, forward: Map, adjoint: Map, **_: Any
) -> list[Array | None]:
    y = ad.instantiate_zeros(cotangent)
    pulled = linear_map(adjoint, forward, y, *parameters, shape=x.aval.shape)
    return [pulled, *[None] * len(parameters)]


def _batch(
    arguments: Sequence[Array],
    axes: Sequence[int | None],
    *,
    forward: Map,
    adjoint: Map,
    shape: tuple[int, ...],
) -> tuple[Array, int]:
    size = next(a.shape[axis] for a, axis in zip(arguments, axes, strict=True) if axis is not None)
    (x, *parameters), (axis, *others) = arguments, axes
    x = jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
    forward, adjoint = (jax.vmap(f, (0, *others)) for f in (forward, adjoint))
    return linear_map(forward, adjoint, x, *parameters, shape=(size, *shape)), 0


_primitive.def_impl(jax.jit(_evaluate, static_argnames=("forward", "adjoint", "shape")))
_primitive.def_abstract_eval(_abstract)
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
