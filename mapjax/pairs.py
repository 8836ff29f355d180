"""Complex arrays as pairs of real ones, which is how solvers and real operators see them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def as_pair(z: Array) -> Array:
    """The real and imaginary parts along a new first axis. A real array is left as it is."""
    return jnp.stack([z.real, z.imag]) if jnp.iscomplexobj(z) else z


def from_pair(parts: Array) -> Array:
    """The complex array with these two parts."""
    return lax.complex(parts[0], parts[1])


def by_parts(real_linear: Callable[[Array], Array], z: Array) -> Array:
    """A real linear map, applied to an array that may be complex."""
    if not jnp.iscomplexobj(z):
        return real_linear(z)
    return from_pair(jax.vmap(real_linear)(as_pair(z)))
