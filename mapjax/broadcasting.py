"""Broadcasting of masks and per-datum parameters by NumPy's rules."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .array_conversion import ArrayInput
from .inputs import as_mask, is_traced


def broadcast_array(array: Array, name: str, shape: tuple[int, ...], target_name: str) -> Array:
    """Expand `array` to `shape`. A concrete array stays concrete inside `jit`.

    Args:
        array: The value of the argument `name`.
        name: For error messages.
        shape: The shape of the result. It is never enlarged to fit `array`.
        target_name: What has that shape, for error messages.

    Raises:
        ValueError: `array` does not broadcast to `shape`, or is 1-D and matches several axes.
    """
    if array.shape == shape:
        return array
    _check_broadcast(array.shape, name, shape, target_name)
    if is_traced(array):
        return jnp.broadcast_to(array, shape)
    with jax.ensure_compile_time_eval():
        if not array.is_fully_addressable:
            return jnp.broadcast_to(array, shape)
        return jax.device_put(np.broadcast_to(np.asarray(array), shape).copy())  # No compilation.


def broadcast_mask(
    mask: ArrayInput, shape: tuple[int, ...], target_name: str
) -> Bool[Array, "..."]:
    """Convert the argument `mask` to booleans of the given shape, as in `broadcast_array`."""
    return broadcast_array(as_mask(mask, "mask"), "mask", shape, target_name)


def _check_broadcast(
    actual: tuple[int, ...], name: str, shape: tuple[int, ...], target_name: str
) -> None:
    is_vector = len(actual) == 1 and actual != (1,)
    matching_axes = [axis for axis, size in enumerate(shape) if is_vector and size == actual[0]]
    alternatives = " or ".join(
        f"`{name}[{', '.join(':' if index == axis else 'None' for index in range(len(shape)))}]` "
        f"for axis {axis}"
        for axis in matching_axes
    )
    if len(matching_axes) > 1:
        raise ValueError(
            f"`{name}` has shape {actual}, which is ambiguous for {target_name} of shape {shape}. "
            f"Pass {alternatives}."
        )
    trailing_sizes = zip(reversed(actual), reversed(shape), strict=False)
    if len(actual) > len(shape) or any(size not in (1, target) for size, target in trailing_sizes):
        remedy = alternatives or "an array whose trailing axes have those lengths or length 1"
        raise ValueError(
            f"`{name}` has shape {actual}, which does not broadcast to {target_name} of shape "
            f"{shape}. Pass {remedy}."
        )
