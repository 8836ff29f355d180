"""What steps and the changes of the gradient along them say about a Hessian H."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from .method import dot


class Secants(NamedTuple):
    """Directions s with ⟨s, H s⟩ = 1, and their images H s, in a ring."""

    directions: Array
    images: Array
    seen: Int[Array, ""]

    @staticmethod
    def empty(room: int, like: Array) -> "Secants":
        """A ring that holds none yet."""
        zeros = jnp.zeros((room, *like.shape), like.dtype)
        return Secants(zeros, zeros, jnp.int32(0))

    def solve(self, x: Array, elsewhere: Callable[[Array], Array] = lambda x: x) -> Array:
        """Nearly H⁻¹ x, by the two loops of L-BFGS, given a guess at H⁻¹ for other directions."""
        room, newest = len(self.images), self.seen - 1
        held = jnp.minimum(self.seen, room)

        def back(age: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            (x, shares), k = state, (newest - age) % room
            share = dot(self.directions[k], x)
            return x - share * self.images[k], shares.at[k].set(share)

        x, shares = lax.fori_loop(0, held, back, (x, jnp.zeros(room, x.dtype)))

        def forth(index: Array, x: Array) -> Array:
            k = (self.seen - held + index) % room
            return x + (shares[k] - dot(self.images[k], x)) * self.directions[k]

        return lax.fori_loop(0, held, forth, elsewhere(x))

    def extended(self, direction: Array, image: Array) -> "Secants":
        """With one more, which is zero unless its curvature is positive."""
        k, curvature = self.seen % len(self.images), dot(direction, image)
        scale = jnp.where(curvature > 0, lax.rsqrt(curvature), 0)
        return Secants(
            self.directions.at[k].set(scale * direction),
            self.images.at[k].set(scale * image),
            self.seen + 1,
        )
