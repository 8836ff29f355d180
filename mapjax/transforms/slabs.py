"""Transforms of a volume whose slices lie on different devices.

Left to itself, XLA would bring the whole volume to each device. So for a pass across the slices,
the devices trade their slabs of slices for slabs of rows, and then trade back.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jaxtyping import Array

from .axes import pad_to

split_by = jax.make_user_context(None)
"""Sets the sharding of a volume's first axis, for whatever is traced meanwhile."""


def in_slabs(x: Array, axis: int = 0) -> Array:
    """`x`, split along this axis, if it `is_split`."""
    if not is_split(x):
        return x
    spec = jax.P(*[None] * axis, *split_by.value.spec)
    return lax.with_sharding_constraint(x, NamedSharding(split_by.value.mesh, spec))


def along_lines(function: Callable[..., Array], x: Array, axis: int, *rest: Any) -> Array:
    """`function(x, axis, *rest)`, which needs the whole of each line along that axis."""
    other = int(axis == 0)
    return in_slabs(in_slabs(function(in_slabs(in_slabs(x), other), axis, *rest), other))


def with_corner(x: Array, block: Array) -> Array:
    """`x`, with its leading block replaced."""
    if not is_split(x):
        return lax.dynamic_update_slice(x, block, (0,) * x.ndim)
    inside = pad_to(jnp.ones(block.shape, bool), x.shape)
    return in_slabs(jnp.where(in_slabs(inside), in_slabs(pad_to(in_slabs(block), x.shape)), x))


def rfftn(x: Array) -> Array:
    """As NumPy's."""
    if not is_split(x):
        return jnp.fft.rfftn(x)
    return along_lines(lambda z, axis: jnp.fft.fft(z, axis=axis), jnp.fft.rfft2(in_slabs(x)), 0)


def irfftn(spectrum: Array, shape: Sequence[int]) -> Array:
    """As NumPy's."""
    if not is_split(spectrum):
        return jnp.fft.irfftn(spectrum, shape)
    spectra = along_lines(lambda z, axis: jnp.fft.ifft(z, axis=axis), spectrum, 0)
    return in_slabs(jnp.fft.irfft2(spectra, shape[1:]))


def as_split_now(function: Callable[..., Array]) -> Callable[..., Array]:
    """`function`, for tracing later."""
    return function if split_by.value is None else _Split(function, split_by.value)


@dataclasses.dataclass(frozen=True)
class _Split:
    function: Callable[..., Array]
    sharding: NamedSharding

    def __call__(self, *arguments: Array) -> Array:
        with split_by(self.sharding):
            return self.function(*arguments)


def is_split(x: Array) -> bool:
    """Whether `x` is a volume, and volumes are split."""
    return split_by.value is not None and x.ndim == 3
