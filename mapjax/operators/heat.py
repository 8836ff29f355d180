"""The heat semigroup."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Scalar

from ..grid import Grid, as_grid
from ..inputs import Requirement, as_scalar, one_of
from ..transforms import Trigonometric
from ..transforms.axes import along
from .base import AbstractOperator


class Heat(AbstractOperator):
    """exp(time · Δ) u: the temperature that the initial one u becomes. It is exact on each mode.

    Args:
        grid: Where u lives.
        time: Multiplied by the diffusivity, so in the grid's units squared.
        boundary: "neumann" insulates the edges, "dirichlet" holds them at zero, and "periodic"
            joins them.
    """

    grid: Grid = eqx.field(static=True)
    time: Scalar
    boundary: str = eqx.field(static=True)

    def __init__(self, grid: Grid, time: Any, boundary: str = "neumann"):
        self.grid, self.time = as_grid(grid), as_scalar(time, "time")
        self.boundary = one_of(boundary, "boundary", ("neumann", "dirichlet", "periodic"))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.grid.shape

    output_shape = input_shape

    @property
    def output_grid(self) -> Grid:
        return self.grid

    @property
    def wraps(self) -> bool:
        return self.boundary == "periodic"

    def requirements(self) -> Iterator[Requirement]:
        yield (self.time >= 0) & (self.time < np.inf), "`time` must be finite and not negative."

    def apply(self, u: Array) -> Array:
        basis = Trigonometric(u.shape, self.boundary)
        modes = basis.forward(u)
        for axis, frequencies in enumerate(basis.frequencies()):
            if len(frequencies) > 1:
                rates = ((frequencies / self.grid.spacing[axis]) ** 2).astype(u.dtype)
                modes *= along(jnp.exp(-self.time * rates), axis, u.ndim)
        return basis.inverse(modes)
