"""Gaussian white noise on a domain."""

import math
from collections.abc import Iterator

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Scalar

from ..array_conversion import ArrayInput
from ..grid import Grid, as_grid
from ..inputs import Requirement, positive, shaped
from ..priors.penalties import Split
from ..transforms.trigonometric import squared
from .base import AbstractLikelihood, Misfit
from .gaussian import Gaussian
from .observations import (
    Forward,
    Mask,
    finite_data,
    predict,
    prepare_observations,
    seen,
    where_seen,
)


class WhiteNoise(AbstractLikelihood):
    """Φ(u) = (½ ‖forward(u)‖² − ⟨data, forward(u)⟩) / std², in the grid's L² product.

    This is the Gaussian potential less ½ ‖data‖² / std², which grows without bound as the grid is
    refined. So Φ has a limit, which is not bounded below.

    Args:
        forward: An operator, or any JAX function of u, whose result is a function on a grid.
        data: The mean of the observation over each cell. Its noise is std / √(cell volume).
        std: The strength of the noise, broadcast to the data's shape.
        grid: Where the data live. Operators that return a function know this themselves.
        mask: True where a datum counts, broadcast to the data's shape.
    """

    forward: Forward
    data: Array
    std: Array
    grid: Grid = eqx.field(static=True)
    mask: Mask

    def __init__(
        self,
        forward: Forward,
        data: ArrayInput,
        std: ArrayInput = 1.0,
        *,
        grid: Grid | None = None,
        mask: ArrayInput | None = None,
    ):
        self.forward, self.data, self.mask, (self.std,) = prepare_observations(
            forward, data, mask, {"std": std}
        )
        grid = grid or getattr(forward, "output_grid", None)
        if grid is None:
            raise ValueError("WhiteNoise: give the `grid` that the data live on.")
        self.grid = as_grid(grid)
        shaped(self.data, "data", grid.shape)

    @property
    def is_convex(self) -> bool:
        return self.is_linear

    @property
    def is_additive(self) -> bool:
        return True

    def requirements(self) -> Iterator[Requirement]:
        yield where_seen(self.mask, finite_data(self.data))
        requirement = positive(self.std, "std")
        yield where_seen(self.mask, requirement) if np.ndim(self.std) else requirement

    def __call__(self, u: ArrayLike) -> Scalar:
        predicted = seen(self.mask, predict(self.forward, u, self.data)) / self._cell_std
        data = seen(self.mask, self.data) / self._cell_std
        return jnp.sum((predicted.conj() * (predicted / 2 - data)).real)

    def offset(self) -> Scalar:
        return -jnp.sum(squared(seen(self.mask, self.data) / self._cell_std)) / 2

    def as_misfit(self) -> Misfit | None:
        return self._gaussian().as_misfit()

    def errors(self, u: Array) -> Float[Array, " m"]:
        return self._gaussian().errors(u)

    def split(self) -> Split:
        return self._gaussian().split()

    @property
    def _cell_std(self) -> Array:
        std = seen(self.mask, self.std, 1) if np.ndim(self.std) else self.std
        return std / math.sqrt(math.prod(self.grid.spacing))

    def _gaussian(self) -> Gaussian:
        return Gaussian(self.forward, self.data, self._cell_std, mask=self.mask)
