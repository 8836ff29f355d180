"""Convex laws that stand in for those with heavy tails, and touch them at the present point.

The prox of a heavy-tailed law needs a penalty above its concavity. An entry far out in the tail
then creeps, and takes as many steps as the square of its size. A convex law needs no such penalty.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Scalar

from ...priors.laws import AbstractEnergy
from ...priors.penalties import AbstractPenalty, Shrinkage

_SIZES = np.logspace(-2, 6, 65)


class Majorant(AbstractEnergy):
    """On each side of zero, level + kink · abs(x) + bend · x² / 2, with the law's slope at ±`at`.

    It lies above a law whose slope grows more slowly than x. Any other law is left as it is.
    """

    law: AbstractEnergy
    applies: Bool[Array, ""]
    at: Array
    level: Array
    kinks: tuple[Array, Array]
    bends: tuple[Array, Array]

    def __init__(self, law: AbstractEnergy, at: Array):
        def rise(side: int, size: Array) -> Array:
            return side * law.slope(side * size, side * jnp.full_like(size, jnp.inf))

        samples = jnp.asarray(_SIZES, at.dtype)
        secants = jnp.stack([rise(side, samples) / samples for side in (-1, 1)])
        self.applies = jnp.all(secants[:, 1:] <= 1.01 * secants[:, :-1]) & (law.concavity > 1e-6)
        size = jnp.maximum(abs(at), jnp.finfo(at.dtype).tiny ** 0.25)

        def on(side: int) -> tuple[Array, Array]:
            slope = rise(side, size)
            kink = jnp.minimum(rise(side, jnp.zeros((), at.dtype)), slope)
            return kink, (slope - kink) / size

        self.law, self.at = law, at
        self.kinks, self.bends = zip(on(-1), on(1), strict=True)  # type: ignore[assignment]
        self.level = law.energies(at) - self._above_level(at)

    @property
    def concavity(self) -> Scalar:  # type: ignore[override]
        return jnp.where(self.applies, 0, self.law.concavity)

    def energies(self, x: Array) -> Array:
        return jnp.where(self.applies, self.level + self._above_level(x), self.law.energies(x))

    def energy(self, x: Array) -> Scalar:
        return jnp.sum(self.energies(x))

    def prox(self, x: Array, step: Array) -> Array:
        def shrunk() -> Array:
            kink, bend = self._on_side_of(x)
            return (x - jnp.clip(x, -step * kink, step * kink)) / (1 + step * bend)

        return lax.cond(self.applies, shrunk, lambda: self.law.prox(x, step))

    def distance(self, other: "Majorant") -> Scalar:
        """How far this lies above the law where the `other` touches it, from slopes alone."""
        x = other.at
        (kink, bend), (true_kink, true_bend) = self._on_side_of(x), other._on_side_of(x)
        error = kink - true_kink + (bend - true_bend) * abs(x)
        return self.applies * jnp.sum(abs(error * (x - self.at))) / 2

    def followed_by(self, other: "Majorant") -> "Majorant":
        """Nearly the `other`. An even move would keep a cell midway up an edge, on a saddle."""
        turns = 2.4 * jnp.arange(self.at.size, dtype=self.at.dtype).reshape(self.at.shape)
        return Majorant(self.law, other.at + 0.1 * jnp.cos(turns) * (other.at - self.at))

    def _above_level(self, x: Array) -> Array:
        kink, bend = self._on_side_of(x)
        return abs(x) * (kink + bend * abs(x) / 2)

    def _on_side_of(self, x: Array) -> tuple[Array, Array]:
        return jnp.where(x < 0, *self.kinks), jnp.where(x < 0, *self.bends)


def majorant(penalty: AbstractPenalty, z: Array) -> Majorant | None:
    """For the penalty's law at `z`, if it has a heavy tail."""
    if not (isinstance(penalty, Shrinkage) and penalty.law.heavy_tailed):
        return None
    return Majorant(penalty.law, penalty._sizes(penalty.weights * z))


def under(law: Majorant | None, penalty: AbstractPenalty) -> AbstractPenalty:
    """The penalty with this law, if there is one."""
    return penalty if law is None else eqx.tree_at(lambda g: g.law, penalty, law)
