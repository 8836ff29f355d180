"""Checking a random key before the work that would trip over it."""

from typing import Any

import jax
from jaxtyping import PRNGKeyArray


def as_key(key: Any) -> PRNGKeyArray:
    """`key`, once it is known to be one key of either style."""
    if isinstance(key, jax.Array):
        typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.shape == () if typed else (key.shape, key.dtype) == ((2,), "uint32"):
            return key
    raise TypeError(f"`key` must be like jax.random.key(0), but got {key!r}.")
