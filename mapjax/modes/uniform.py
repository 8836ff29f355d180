"""The measure whose modes are not all of one kind."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, Scalar

from ..inputs import as_scalar
from ..priors import AbstractPrior
from ..priors.laws import AbstractLaw
from ..priors.synthesis import Expansion
from ..transforms import Cells


class _Flat(AbstractLaw):
    """energy(x) = 0 in [−1, 1], and inf outside."""

    bound: ClassVar[float] = 1.0
    log_normaliser: ClassVar[float] = float(np.log(2))

    def energy(self, x: Array) -> Scalar:
        return jnp.sum(jnp.where(abs(x) <= 1, 0 * x, jnp.inf))

    def prox(self, x: Array, step: Array) -> Array:
        return jnp.clip(x, -1, 1)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.uniform(key, shape, minval=-1)


class Uniform(AbstractPrior):
    """The uniform law on [0, 1], for u of shape (1,).

    Every inner point is a strong mode. A ball about an end has half the mass, so the ends are only
    generalised strong modes.
    """

    mean: Array

    def __init__(self) -> None:
        self.mean = as_scalar(0.5, "mean")

    @property
    def shape(self) -> tuple[int, ...]:
        return (1,)

    @property
    def law(self) -> AbstractLaw:
        return _Flat()

    def synthesis(self) -> Expansion:
        return Expansion(Cells(self.shape), jnp.full(self.shape, 0.5, self.mean.dtype), self.shape)
