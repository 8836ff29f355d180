"""Line integrals by Joseph's method, and their exact transpose. Both only gather.

A ray is stepped through the rows or the columns, whichever it crosses faster, and the image is
interpolated linearly along each. Seen from one cell, those weights are a hat over the detectors.
Images here have a last axis of slices, and sinograms have the axes (view, detector, slice).
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Scalar

from .. import device
from ..sharding import devices_of
from ..transforms.axes import pad_to


class Beam(NamedTuple):
    """Rays that cross the axis `pitch` apart. Lengths are in units of a cell's height."""

    angles: Float[Array, " views"]
    centre: Scalar
    pitch: Scalar
    convergence: Scalar | None = None
    """The inverse of the source's distance from the axis, unless the rays are parallel."""

    def offsets(self, detectors: Array) -> Array:
        """How far from the axis these detectors' rays pass through the line parallel to them."""
        return (detectors.astype(self.pitch.dtype) - self.centre) * self.pitch

    def tangents(self, offsets: Array) -> Array | int:
        """Of the angles between these rays and the central one."""
        return 0 if self.convergence is None else self.convergence * offsets

    def compute_fan_angles(self, indices: Array) -> Array:
        """Compute the angles between the rays of detector `indices` and the central ray."""
        offsets = self.offsets(indices)
        return jnp.arctan(jnp.full_like(offsets, self.tangents(offsets)))


class Plane(NamedTuple):
    """The cells of one slice, and the number of detectors that look at it."""

    rows: int
    columns: int
    aspect: float
    """A cell's width over its height."""
    detectors: int

    def normal(self, angle: Scalar, tangent: Array | int) -> tuple[Array, Array]:
        """(p, q), where a ray is p · row + q · column = offset, counted from the middle."""
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return tangent * cos - sin, (cos + tangent * sin) * self.aspect

    def step_lengths(self, beam: Beam) -> Float[Array, "views detectors 1"]:
        """How far each ray travels from one row or column to the next."""
        tangent = beam.tangents(beam.offsets(jnp.arange(self.detectors)))
        p, q = self.normal(beam.angles[:, None], tangent)
        return ((1 + tangent**2) ** 0.5 * self.aspect / jnp.maximum(abs(p), abs(q)))[..., None]


def project(plane: Plane, image: Array, beam: Beam) -> Array:
    """The sinogram of an image."""
    side, dtype = max(plane.rows, plane.columns), image.dtype
    padded = jnp.pad(image, ((0, side - plane.rows), (0, side - plane.columns), (0, 0)))
    lines = jnp.pad(jnp.stack([padded, padded.swapaxes(0, 1)], 1), ((0, 0), (0, 0), (1, 2), (0, 0)))

    offsets = beam.offsets(jnp.arange(plane.detectors))
    p, q = plane.normal(beam.angles[:, None], beam.tangents(offsets))
    by_rows, middles = abs(q) >= abs(p), np.array([plane.rows - 1, plane.columns - 1], dtype) / 2
    across = jnp.where(by_rows, q, p)
    slope = jnp.where(by_rows, p, q) / across
    start = offsets / across + slope * jnp.where(by_rows, middles[0], middles[1])
    start += jnp.where(by_rows, middles[1], middles[0]) + 1
    table = jnp.where(by_rows, 0, side + 3).astype(jnp.int32)

    def crossing(step: Scalar, row_and_column: Array) -> Array:
        place = jnp.clip(start - slope * step, 0, side + 1)
        cell, values = place.astype(jnp.int32), row_and_column.reshape(-1, image.shape[-1])
        low, high = _look_up(values, table + cell), _look_up(values, table + cell + 1)
        return low + (place - cell)[..., None] * (high - low)

    return _total(crossing, jnp.arange(side, dtype=dtype), lines) * plane.step_lengths(beam)


def transpose(plane: Plane, taps: int, sinogram: Array, beam: Beam) -> Array:
    """The adjoint of `project`, where no cell is seen by more than `taps` detectors."""

    def weight(angle: Scalar, detector: Array, miss: Array, depth: Array | int) -> Array:
        p, q = plane.normal(angle, beam.tangents(beam.offsets(detector)))
        return jnp.maximum(1 - abs(miss) * (depth * beam.pitch / jnp.maximum(abs(p), abs(q))), 0)

    return smear(plane, taps, sinogram * plane.step_lengths(beam), beam, weight)


def smear(
    plane: Plane, taps: int, sinogram: Array, beam: Beam, weight: Callable[..., Array]
) -> Array:
    """For each cell, a sum over the views of the `taps` detectors nearest to its shadow.

    `weight` takes the angle, the detector, how many detectors that lies from the shadow, and the
    cell's depth beyond the source as a share of the axis's.
    """
    y = (plane.rows - 1) / 2 - jnp.arange(plane.rows, dtype=sinogram.dtype)[:, None]
    x = (jnp.arange(plane.columns, dtype=sinogram.dtype) - (plane.columns - 1) / 2) * plane.aspect

    def view(y: Array, angle: Scalar, row: Array) -> Array:
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        depth = 1 + beam.tangents(y * cos - x * sin)
        shadow = (x * (cos / beam.pitch) + y * (sin / beam.pitch)) / depth + beam.centre
        first = jnp.floor(jnp.clip(shadow + (1 - taps / 2), -taps, plane.detectors))
        index = first.astype(jnp.int32) + taps
        weights = (weight(angle, first + k, first + k - shadow, depth) for k in range(taps))
        return sum(w[..., None] * _look_up(row, index + k) for k, w in enumerate(weights))  # type: ignore[return-value]

    views = beam.angles, jnp.pad(sinogram, ((0, 0), (taps, taps), (0, 0)))
    parts = math.gcd(len(sinogram), devices_of(views))
    if parts == 1:
        return _total(functools.partial(view, y), *views)
    # A loop over views that lie on other devices would fetch them all. So each part of the views
    # has a sum of its own, over so few rows at once that those sums together fill one image.
    views = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), views)

    def band(y: Array) -> Array:
        return jnp.sum(jax.vmap(functools.partial(_total, functools.partial(view, y)))(*views), 0)

    bands = lax.map(band, jnp.pad(y, ((0, -len(y) % parts), (0, 0)), "edge").reshape(parts, -1, 1))
    return bands.reshape(-1, *bands.shape[2:])[: plane.rows]


def _total(term: Callable[[Scalar, Array], Array], numbers: Array, lines: Array) -> Array:
    """Σ term(number, line), where a line of zeros adds nothing. A CPU is slow to sum an axis."""
    like = jax.eval_shape(term, numbers[0], lines[0])
    most = max(1, 2**27 // like.size) if device.is_accelerated() else 1
    batches = math.ceil(len(lines) / most)
    extra = -len(lines) % batches
    numbers = jnp.pad(numbers, (0, extra)).reshape(batches, -1)
    lines = pad_to(lines, (numbers.size, *lines.shape[1:])).reshape(
        *numbers.shape, *lines.shape[1:]
    )

    def add(total: Array, batch: tuple[Array, Array]) -> tuple[Array, None]:
        return total + jnp.sum(jax.checkpoint(jax.vmap(term))(*batch), 0), None

    return lax.scan(add, jnp.zeros_like(like), (numbers, lines))[0]


def _look_up(table: Array, index: Array) -> Array:
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
