"""JAX's random arrays, in a form that compiles quickly."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jaxtyping import Array, PRNGKeyArray


def drawn(
    sampler: Callable[..., Array], key: PRNGKeyArray, shape: Sequence[int], *rest: Any
) -> Array:
    """`sampler(key, shape, *rest)`. As a vector, the same numbers compile far faster."""
    return lax.optimization_barrier(sampler(key, (math.prod(shape),), *rest)).reshape(shape)


normals = functools.partial(drawn, jax.random.normal)
random_signs = functools.partial(drawn, jax.random.rademacher)
