"""Turning what users pass into arrays, and checking it."""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from .array_conversion import to_array
from .real_fields import get_real_fields
from .summaries import summary

type Requirement = tuple[Any, str]


def is_traced(tree: Any) -> bool:
    """Whether any leaf is an abstract value of a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def on_host(value: Any, name: str) -> np.ndarray:
    """Concrete real numbers as a NumPy array, with NaN for masked entries."""
    array = to_array(value, name)
    try:
        if array.dtype.kind not in "biufOV":
            raise TypeError(f"got {array.dtype}")
        masked = np.ma.asarray(array if np.ma.isMaskedArray(array) else np.asarray(array))
        if masked.dtype.kind != "f" or masked.dtype.itemsize > 8:
            masked = masked.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must be an array of real numbers: {error}.") from None
    return masked.filled(np.nan)


def as_float(value: Any, name: str) -> Array:
    """The same numbers as a JAX array.

    float32 stays float32 and half precision becomes it; anything else takes JAX's default float.
    """
    value = to_array(value, name)
    if not isinstance(value, jax.Array):
        value = on_host(value, name)
    elif jnp.iscomplexobj(value):
        raise TypeError(f"`{name}` must be an array of real numbers: got {value.dtype}.")
    narrow = jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize <= 4
    return _convert(value, np.float32 if narrow else default_float())


def as_number(value: Any, name: str) -> Array:
    """As `as_float`, but complex numbers are let through."""
    array = to_array(value, name)
    if array.dtype.kind != "c":
        return as_float(array, name)
    precision = np.float32 if array.dtype.itemsize <= 8 else default_float()
    filled = array if isinstance(array, jax.Array) else np.ma.filled(array, np.nan)
    return _convert(filled, complex_of(precision))


def complex_of(dtype: DTypeLike) -> np.dtype:
    """The complex type of the same precision."""
    return np.result_type(dtype, np.complex64)


def as_scalar(value: Any, name: str) -> Array:
    """One real number as a JAX array."""
    return shaped(as_float(value, name), name, ())


def as_mask(value: Any, name: str) -> Bool[Array, "..."]:
    """Booleans, or zeros and ones, as a JAX array. Masked entries are False."""
    value = to_array(value, name)
    if is_traced(value):
        return value != 0
    if _is_split(value) and value.dtype == bool:
        return value
    mask = on_host(np.ma.filled(value, 0) if np.ma.isMaskedArray(value) else value, name)
    if not np.all((mask == 0) | (mask == 1)):
        raise ValueError(f"`{name}` must hold booleans, or zeros and ones: pass `{name} > 0`.")
    return _convert(mask, bool)


def as_count(value: Any, name: str, least: int) -> int:
    """A whole number, given as any integer type."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an integer, but got {value!r}.")
    if int(value) < least:
        raise ValueError(f"`{name}` must be at least {least}, but got {value}.")
    return int(value)


def one_of(value: str, name: str, choices: Sequence[str]) -> str:
    """`value`, once it is known to be among the `choices`."""
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {list(choices)}, but got {value!r}.")
    return value


def shaped(array: Array, name: str, *shapes: tuple[int, ...]) -> Array:
    """`array`, once it is known to have one of these shapes. Nothing is ever broadcast."""
    if array.shape not in shapes:
        wanted = " or ".join(str(shape) if shape else "() (one number)" for shape in shapes)
        raise ValueError(f"`{name}` has shape {array.shape}, but it must have shape {wanted}.")
    return array


def without_gaps(array: Array, message: str) -> Array:
    """`array`, unless it is seen to hold NaN or inf. A traced one cannot be."""
    holds = abs(_fetched(array)) < np.inf
    if not is_traced(holds) and not np.all(holds):
        raise ValueError(message)
    return array


def default_float() -> np.dtype:
    """float64 where the user has enabled it, and float32 otherwise."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def cast[Tree](tree: Tree, dtype: DTypeLike) -> Tree:
    """`tree` with its parameters in this precision. Users' functions are left as they are.

    Integers are converted only in the fields that a `Part` declares real: see `get_real_fields`.
    """
    real_fields = get_real_fields(type(tree)) if isinstance(tree, Part) else frozenset()

    def is_leaf(node: Any) -> bool:
        return node is not tree if isinstance(node, Part) else callable(node)

    def convert_leaf(path: tuple[Any, ...], leaf: Any) -> Any:
        if isinstance(leaf, Part):
            return cast(leaf, dtype)
        if eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.complexfloating):
            return _convert(leaf, complex_of(dtype))
        is_declared_real = bool(real_fields) and path[0].name in real_fields
        is_float = eqx.is_inexact_array(leaf) or type(leaf) is float
        if is_float or (is_declared_real and eqx.is_array_like(leaf)):
            return _convert(leaf, dtype)
        return leaf

    return jax.tree.map_with_path(convert_leaf, tree, is_leaf=is_leaf)


def detached[Tree](tree: Tree) -> Tree:
    """`tree` with no derivative."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, tree)


def _convert(array: Any, dtype: DTypeLike) -> Array:
    if isinstance(array, jax.Array) and array.dtype == dtype and not array.weak_type:
        return array
    if is_traced(array):
        return array.astype(dtype)
    # On the host nothing is compiled, and the result stays concrete even inside `jit`.
    with np.errstate(over="ignore"), jax.ensure_compile_time_eval():
        if _is_split(array):
            return array.astype(dtype)
        return jax.device_put(np.array(array, dtype=dtype, order="C"))


def _is_split(array: Any) -> bool:
    """Whether this concrete array is spread over devices, which may belong to other processes."""
    return isinstance(array, jax.Array) and not array.is_fully_replicated


def _fetched(leaf: Any) -> Any:
    """A copy on the host, where nothing is compiled, if one device has it all."""
    is_whole = isinstance(leaf, jax.Array) and not is_traced(leaf) and not _is_split(leaf)
    return np.asarray(leaf) if is_whole else leaf


def positive(value: Any, name: str) -> Requirement:
    """The requirement that every entry is positive and finite."""
    return (value > 0) & (value < np.inf), f"`{name}` must be positive and finite."


def finite(value: Any, name: str) -> Requirement:
    """The requirement that no entry is NaN or infinite."""
    return abs(value) < np.inf, f"`{name}` must be finite, but it has NaN, inf or masked entries."


class Part(eqx.Module):
    """A part of a model, which states what its parameters must satisfy.

    The constructor raises if a concrete parameter fails. `solve` checks again, since traced values
    cannot raise and `tree_at` and optax updates bypass constructors.

    A field annotated `Float[Array, ...]` is a real parameter: integers in it are converted to the
    working precision. Integers in a user's other fields stay integers.
    """

    def requirements(self) -> Iterator[Requirement]:
        """Pairs of an array that must be all true and a message for when it is not.

        Use operators that NumPy and JAX arrays share: this runs on both.
        """
        yield from ()

    def __check_init__(self) -> None:
        _raise_unmet(self)

    def __repr__(self) -> str:
        return summary(self)

    def __hash__(self) -> int:
        """`jax.jit` hashes its function, which may be a part or its method. Arrays have no hash."""
        return hash(jax.tree.structure(self))


def replaced[Node: Part](part: Node, **fields: Any) -> Node:
    """A copy with other fields. `eqx.tree_at` is slow, and Equinox never frees a `copy.copy`."""
    new = object.__new__(type(part))
    vars(new).update(vars(part), **fields)
    return new


def check(tree: Any) -> None:
    """Raise `ValueError` for the first requirement that a part of `tree` is seen to fail."""
    for part in _parts(tree):
        _raise_unmet(part)


def is_valid(tree: Any) -> Bool[Array, ""]:
    """Whether every part of `tree` meets its requirements, as a value that may be traced."""
    met = [jnp.all(holds) for part in _parts(tree) for holds, _ in part.requirements()]
    return jnp.all(jnp.array(met, bool))


def _raise_unmet(part: Part) -> None:
    for holds, message in jax.tree.map(_fetched, part).requirements():
        if not is_traced(holds) and not np.all(holds):
            raise ValueError(f"{type(part).__name__}: {message}")


def _parts(tree: Any) -> Iterator[Part]:
    for node in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Part)):
        if isinstance(node, Part):
            yield from _parts(eqx.tree_flatten_one_level(node)[0])
            yield node
