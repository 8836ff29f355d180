"""What a law becomes when the optimality condition is linearised."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Scalar


class Parabolic(eqx.Module):
    """energy(x) = ½ Σ curvature · x² − ⟨pull, x⟩ − constant.

    An infinite curvature holds its entry at zero. The `constant` is the misfit at x = 0, so that
    the size of the whole objective is the energy of the solution, which errors are relative to.
    """

    sparse: ClassVar[bool] = False

    curvature: Array
    pull: Array
    constant: Scalar

    def force(self, x: Array) -> Array:
        """curvature · x, for an x that is zero where it is held."""
        return jnp.where(self.curvature < jnp.inf, self.curvature, 0) * x

    def energy(self, x: Array) -> Scalar:
        return jnp.sum((self.force(x) / 2 - self.pull) * x) - self.constant

    def slope(self, x: Array, towards: Array) -> Array:
        return jnp.where(self.curvature < jnp.inf, self.force(x) - self.pull, towards)

    def prox(self, x: Array, step: Array) -> Array:
        return (x + step * self.pull) / (1 + step * self.curvature)
