"""Values at scattered locations."""

import itertools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..grid import Grid, as_grid
from ..inputs import Requirement, as_float, finite, is_traced, on_host
from .base import AbstractOperator, Stencil


class Points(AbstractOperator):
    """The values of u at `locations`, interpolated multilinearly between cell centres.

    In the half cell between the outermost centres and the edge of the domain, u is constant
    along the axis that leaves them.

    Args:
        grid: Where u lives.
        locations: Shape (m, ndim), or (m,) in one dimension, in the grid's units and in array-axis
            order. They are kept as `offsets` from the grid's origin, subtracted in float64, so map
            coordinates lose nothing in float32.
    """

    grid: Grid = eqx.field(static=True)
    offsets: Float[Array, "m d"]

    def __init__(self, grid: Grid, locations: Any):
        self.grid, self.offsets = as_grid(grid), as_offsets(grid, locations, "locations")

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.grid.shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.offsets.shape[:1]

    @property
    def takes_point_values(self) -> bool:
        return True

    def requirements(self) -> Iterator[Requirement]:
        return within(self.grid, self.offsets, "locations")

    def as_stencil(self) -> Stencil:
        position = self.offsets / np.array(self.grid.spacing, self.offsets.dtype) - 0.5
        return multilinear(position, self.grid.shape)

    def apply(self, u: Array) -> Array:
        return self.as_stencil().apply(u)


def as_offsets(grid: Grid, locations: Any, name: str) -> Float[Array, "m d"]:
    """A list of locations, less the grid's origin."""
    locations = (as_float if is_traced(locations) else on_host)(locations, name)
    if locations.ndim == 1 and grid.ndim == 1:
        locations = locations[:, None]
    if locations.shape[1:] != (grid.ndim,) or len(locations) == 0:
        raise ValueError(
            f"`{name}` has shape {locations.shape}, but on a grid of shape {grid.shape} it "
            f"must have shape (m, {grid.ndim})."
        )
    return as_float(locations - np.array(grid.origin), name)


def within(grid: Grid, offsets: Array, name: str) -> Iterator[Requirement]:
    """The requirements that locations lie in the domain."""
    yield finite(offsets, name)
    yield (
        abs(offsets / np.array(grid.extent) - 0.5) <= 0.5 + 1e-6,
        f"`{name}` must lie in the domain, which starts at {grid.origin} and has sides "
        f"{grid.extent}. They are in the grid's units, not in cells, and in array-axis order.",
    )


def multilinear(position: Float[Array, "m d"], shape: tuple[int, ...]) -> Stencil:
    """Interpolation at these fractional indices."""
    last = np.array(shape, np.int32) - 1
    below = jnp.clip(jnp.floor(position).astype(np.int32), 0, np.maximum(last - 1, 0))
    fraction = position - below.astype(position.dtype)
    fraction = jnp.where(fraction < 0, 0, jnp.where(fraction > 1, 1, fraction))
    corners = np.array(list(itertools.product((0, 1), repeat=len(last))), np.int32)[:, None]
    weights = jnp.where(corners, fraction, 1 - fraction).prod(axis=-1)
    return Stencil(jnp.minimum(below + corners, last), weights)
