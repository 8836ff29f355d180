"""Where functions live."""

import dataclasses
import math
from typing import Any

import numpy as np

from .capacity import require_room
from .inputs import as_count, on_host

COARSER = "Use a coarser grid, or solve it in tiles."


@dataclasses.dataclass(frozen=True)
class Grid:
    """A regular grid of cells in 1, 2 or 3 dimensions.

    Cell i has its centre at origin + (i + ½) spacing. Coordinates are in array-axis order.

    Args:
        shape: The number of cells along each axis.
        spacing: The size of a cell, as one number or one for each axis. By default cells are
            square and the longest side of the domain is 1.
        origin: The corner of the first cell, as one number or one for each axis.
    """

    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    origin: tuple[float, ...]

    def __init__(self, shape: Any, spacing: Any = None, origin: Any = 0.0):
        sizes = tuple(as_count(n, "shape", 1) for n in np.atleast_1d(shape).tolist())
        if not 1 <= len(sizes) <= 3:
            raise ValueError(f"`shape` must have 1, 2 or 3 axes, but got {sizes}.")
        require_room(2 * math.prod(sizes), f"A grid of `shape` {sizes}", COARSER)
        steps = per_axis(1 / max(sizes) if spacing is None else spacing, "spacing", len(sizes))
        if min(steps) <= 0:
            raise ValueError(f"`spacing` must be positive, but got {spacing}.")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "spacing", steps)
        object.__setattr__(self, "origin", per_axis(origin, "origin", len(sizes)))

    def __repr__(self) -> str:
        default, arguments = Grid(self.shape), [str(self.shape)]
        for name in ("spacing", "origin"):
            if (values := getattr(self, name)) != getattr(default, name):
                arguments.append(f"{name}={values[0] if len(set(values)) == 1 else values}")
        return f"Grid({', '.join(arguments)})"

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of cells."""
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[float, ...]:
        """The length of each side of the domain."""
        return tuple(n * h for n, h in zip(self.shape, self.spacing, strict=True))

    @property
    def axes(self) -> tuple[np.ndarray, ...]:
        """The cell centres along each axis, in float64."""
        return tuple(
            start + (np.arange(n) + 0.5) * h
            for n, h, start in zip(self.shape, self.spacing, self.origin, strict=True)
        )

    @property
    def centres(self) -> np.ndarray:
        """The centre of every cell, with shape (*shape, ndim), in float64."""
        return np.stack(np.meshgrid(*self.axes, indexing="ij"), axis=-1)


def as_grid(grid: Any) -> Grid:
    """`grid`, once it is known to be one."""
    if not isinstance(grid, Grid):
        raise TypeError(f"`grid` must be a Grid, but got {type(grid).__name__}: use Grid(shape).")
    return grid


def per_axis(value: Any, name: str, ndim: int) -> tuple[float, ...]:
    """One finite number, or one for each axis, as one for each axis."""
    values = on_host(value, name)
    if values.shape not in ((), (ndim,)) or not np.isfinite(values).all():
        raise ValueError(f"`{name}` must be one finite number or {ndim} of them, but got {value}.")
    return tuple(np.broadcast_to(values, ndim).tolist())
