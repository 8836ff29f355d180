"""Common point-spread functions. Sizes are in cells; each has odd sides and sums to 1."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..capacity import require_room
from ..inputs import as_count, as_float, is_traced, on_host, shaped
from ..transforms.axes import along


def gaussian_psf(std: Any, ndim: int = 2, radius: int | None = None) -> Array:
    """A sampled Gaussian, differentiable in `std`.

    Args:
        std: The standard deviation, as one number or one for each axis.
        ndim: The number of axes.
        radius: The cells on each side of the centre. By default 4 `std`, which must then not be
            traced.
    """
    ndim = as_count(ndim, "ndim", 1)
    widths = jnp.broadcast_to(shaped(as_float(std, "std"), "std", (), (ndim,)), (ndim,))
    if not is_traced(std):
        largest = max(_size(width, "std") for width in np.ravel(std))
        radius = math.ceil(4 * largest) if radius is None else radius
    elif radius is None:
        raise ValueError("`std` is traced, so give `radius`, which sets the shape.")
    _require_room(2 * (2 * as_count(radius, "radius", 0) + 1) ** ndim, "std")
    cells = np.arange(-radius, radius + 1)
    profiles = [along(jnp.exp(-0.5 * (cells / w) ** 2), a, ndim) for a, w in enumerate(widths)]
    psf = functools.reduce(jnp.multiply, profiles)
    return psf / psf.sum()


def disc_psf(radius: float) -> Array:
    """Defocus: the share of each cell that a disc covers."""
    radius = _size(radius, "radius")
    half = math.ceil(radius - 0.5)
    _require_room(8 * (2 * half + 1) ** 2, "radius")
    edges = np.clip(np.arange(-half, half + 2) - 0.5, -radius, radius)
    x, y = abs(edges)[:, None], abs(edges)

    def under_arc(t: np.ndarray) -> np.ndarray:
        return (t * np.sqrt(radius**2 - t**2) + radius**2 * np.arcsin(t / radius)) / 2

    # The area of the disc within [0, x] × [0, y], whose differences give each cell's.
    flat = np.minimum(x, np.sqrt(radius**2 - y**2))
    area = (flat * y + under_arc(x) - under_arc(flat)) * np.outer(np.sign(edges), np.sign(edges))
    psf = np.maximum(np.diff(np.diff(area, axis=0), axis=1), 0)
    psf = psf + psf[::-1]  # Rounding must not spoil the symmetry, which solvers exploit.
    psf = psf + psf[:, ::-1]
    return as_float(psf / psf.sum(), "psf")


def line_psf(length: float, angle: float = 0.0) -> Array:
    """Uniform motion: the share of a segment that lies in each cell.

    `angle` is in radians, anticlockwise from the horizontal, with row 0 on top.
    """
    length = _size(length, "length")
    if not abs(angle) <= 2 * math.pi:
        raise ValueError(f"`angle` is in radians, from −2π to 2π, but got {angle}.")
    direction = np.round([-math.sin(angle), math.cos(angle)], 12)
    halves = np.ceil(abs(direction) * length / 2 - 0.5 - 1e-9).astype(int)
    _require_room(3 * math.prod((2 * halves + 1).tolist()), "length")
    # The segment changes cell wherever it crosses a grid line.
    crossings = [(np.arange(-h, h) + 0.5) / d for h, d in zip(halves, direction, strict=True)]
    cuts = np.sort(np.concatenate([[-length / 2, length / 2], *crossings]))
    cells = np.rint(np.outer(direction, (cuts[1:] + cuts[:-1]) / 2)).astype(int)
    psf = np.zeros(2 * halves + 1)
    np.add.at(psf, tuple(cells + halves[:, None]), np.diff(cuts) / length)
    return as_float(psf, "psf")


def _require_room(numbers: int, name: str) -> None:
    instead = f"`{name}` is in cells. For a Gaussian of any width, use Heat."
    require_room(numbers, f"A PSF with this `{name}`", instead)


def _size(value: Any, name: str) -> float:
    size = on_host(value, name)
    if size.ndim or not 0 < size < np.inf:
        raise ValueError(f"`{name}` must be a positive number of cells, but got {value}.")
    return float(size)
