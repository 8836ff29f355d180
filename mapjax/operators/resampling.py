"""Between a grid and one whose cells are blocks of it."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..grid import Grid, as_grid, per_axis
from .base import AbstractOperator


class Downsample(AbstractOperator):
    """The mean of each block of cells, as a coarser sensor records it.

    For super-resolution, put the lens before it: `Downsample(grid, 2) @ Blur(grid, psf)`.

    Args:
        grid: Where u lives.
        factor: The side of a block, as one integer or one for each axis. It must divide the shape.
    """

    grid: Grid = eqx.field(static=True)
    factor: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, grid: Grid, factor: Any):
        self.grid, self.factor = as_grid(grid), _as_factor(factor, grid)
        if np.any(np.mod(grid.shape, self.factor)):
            raise ValueError(f"`factor` is {factor}, which does not divide the shape {grid.shape}.")

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.grid.shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.output_grid.shape

    @property
    def output_grid(self) -> Grid:
        grid, factor = self.grid, np.array(self.factor)
        return Grid(grid.shape // factor, grid.spacing * factor, grid.origin)

    def apply(self, u: Array) -> Array:
        blocks = u.reshape(_interleaved(self.output_shape, self.factor))
        return jnp.mean(blocks, range(1, blocks.ndim, 2))


class Upsample(AbstractOperator):
    """Each cell repeated over a block of a finer grid.

    Args:
        grid: Where u lives.
        factor: The side of a block, as one integer or one for each axis.
    """

    grid: Grid = eqx.field(static=True)
    factor: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, grid: Grid, factor: Any):
        self.grid, self.factor = as_grid(grid), _as_factor(factor, grid)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.grid.shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.output_grid.shape

    @property
    def output_grid(self) -> Grid:
        grid, factor = self.grid, np.array(self.factor)
        return Grid(grid.shape * factor, grid.spacing / factor, grid.origin)

    def apply(self, u: Array) -> Array:
        cells = u.reshape(_interleaved(u.shape, (1,) * u.ndim))
        blocks = jnp.broadcast_to(cells, _interleaved(u.shape, self.factor))
        return blocks.reshape(self.output_shape)


def _as_factor(factor: Any, grid: Grid) -> tuple[int, ...]:
    sides = per_axis(factor, "factor", grid.ndim)
    if not all(side >= 1 and side % 1 == 0 for side in sides):
        raise ValueError(f"`factor` must be whole and at least 1, but got {factor}.")
    return tuple(map(int, sides))


def _interleaved(shape: tuple[int, ...], factor: tuple[int, ...]) -> list[int]:
    return [n for pair in zip(shape, factor, strict=True) for n in pair]
