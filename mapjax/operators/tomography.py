"""X-ray projections, with parallel rays or a fan."""

import abc
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Scalar

from ..capacity import require_room
from ..grid import Grid, as_grid
from ..inputs import (
    Requirement,
    as_count,
    as_float,
    as_scalar,
    cast,
    finite,
    is_traced,
    positive,
    shaped,
    without_gaps,
)
from ..transforms import linear_map
from ..transforms.slabs import in_slabs
from . import rays
from .back_projection import filtered_back_projection
from .base import AbstractOperator

_SLIVER = 1e-5  # Rounding in the spacing must not cost a tap.
_TRACED_TAPS, _MOST_TAPS = 6, 128
_MEMORY_REMEDY = "Use fewer `angles` or `detectors`, or fewer slices at a time."


class AbstractProjector(AbstractOperator):
    """Line integrals through each slice of a grid, in the grid's units."""

    grid: eqx.AbstractVar[Grid]
    angles: eqx.AbstractVar[Float[Array, " views"]]
    detectors: eqx.AbstractVar[int]
    spacing: eqx.AbstractVar[Scalar]
    centre: eqx.AbstractVar[Scalar]
    taps: eqx.AbstractVar[int]
    """The most detectors that may see one cell. It fixes the shape of the compiled adjoint."""

    @abc.abstractmethod
    def beam(self) -> rays.Beam:
        """The rays."""

    @abc.abstractmethod
    def shadow(self) -> Any:
        """A bound on the width of a cell's shadow, in detectors."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.grid.shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return len(self.angles), *self.grid.shape[:-2], self.detectors

    @property
    def wraps(self) -> bool:
        return True

    def __check_init__(self) -> None:
        # A projection holds its result, and an accumulator or three coordinates for each ray.
        ray_count, shape = len(self.angles) * self.detectors, self.output_shape
        value_count = math.prod(shape) + max(math.prod(shape), 3 * ray_count)
        require_room(value_count, f"A sinogram of shape {shape}", _MEMORY_REMEDY)

    def requirements(self) -> Iterator[Requirement]:
        yield finite(self.angles, "angles")
        yield positive(self.spacing, "spacing")
        yield finite(self.centre, "centre")
        yield (
            self.shadow() <= self.taps + _SLIVER,
            f"a cell now covers more than the {self.taps} detectors that the operator was built "
            "for. Build it again with the present geometry, outside `jit`.",
        )

    def apply(self, u: Array) -> Array:
        forward, adjoint = _pair(self._plane, self.taps)
        shape = len(self.angles), self.detectors, self.grid.size // math.prod(u.shape[-2:])
        image = _slices_last(in_slabs(u), 0)
        sinogram = linear_map(forward, adjoint, image, *self._leaves, shape=shape)
        return in_slabs(self._height * jnp.swapaxes(sinogram, 1, 2).reshape(self.output_shape), 1)

    def fbp(self, sinogram: ArrayLike, window: str = "hann") -> Array:
        """Reconstruct by filtered back-projection: a baseline, and a start for `solve`.

        u = Σ back-projection(ramp ∗ (w · sinogram)) over the views, where the weights w count each
        line once. With an offset axis, rays beyond the detector's nearer edge are interpolated
        from the opposite views, so a full turn reconstructs out to the farther edge.

        Args:
            sinogram: Line integrals in the grid's units, with the shape `output_shape`.
            window: "hann" damps the noise, and "ramp" keeps all the detail.

        Returns:
            The attenuation per unit of length, with the shape `input_shape`.

        Raises:
            ValueError: If `sinogram` has another shape or is not finite, or `window` is unknown.
        """
        # The sinogram, and two copies of its filtered extension to 2.5 times the width.
        shape = self.output_shape
        require_room(6 * math.prod(shape), f"`fbp` of a sinogram of shape {shape}", _MEMORY_REMEDY)
        sinogram = shaped(as_float(sinogram, "sinogram"), "sinogram", self.output_shape)
        sinogram = without_gaps(
            sinogram,
            "`sinogram` has NaN or inf, which filtering would spread over the whole image. "
            "Fill those entries, or use `solve` with a mask.",
        )
        beam = cast(self, sinogram.dtype).beam()
        image = filtered_back_projection(self._plane, _slices_last(sinogram, 1), beam, window)
        return jnp.moveaxis(image, -1, 0).reshape(self.input_shape) / self._height

    @property
    def _leaves(self) -> list[Array]:
        return [leaf for leaf in self.beam() if leaf is not None]

    @property
    def _height(self) -> float:
        return self.grid.spacing[-2]

    @property
    def _plane(self) -> rays.Plane:
        rows, columns = self.grid.shape[-2:]
        return rays.Plane(rows, columns, self.grid.spacing[-1] / self._height, self.detectors)


class Radon(AbstractProjector):
    """Parallel-beam projections, with the shape (angle, detector).

    The point (x, y) falls on detector centre + (x cos θ + y sin θ) / spacing, with x to the right
    and y up from the middle of the grid, and row 0 on top. A 3-D grid is a stack of slices along
    its first axis, and gives the shape (angle, slice, detector).

    Args:
        grid: Where u lives. Give its `spacing`, so that u is an attenuation per unit of length.
        angles: θ, in radians and in any order.
        detectors: How many there are.
        spacing: Theirs, by default that of the grid's columns.
        centre: The detector that the axis of rotation falls on, by default the middle one.
        many_turns: Accept angles that span more than a turn, which are otherwise taken for degrees.
    """

    grid: Grid = eqx.field(static=True)
    angles: Float[Array, " views"]
    detectors: int = eqx.field(static=True)
    spacing: Scalar
    centre: Scalar
    taps: int = eqx.field(static=True)

    def __init__(
        self,
        grid: Grid,
        angles: Any,
        detectors: int,
        spacing: Any = None,
        centre: Any = None,
        *,
        many_turns: bool = False,
    ):
        self.grid, self.angles = _as_slices(grid), as_angles(angles, many_turns)
        self.detectors = as_count(detectors, "detectors", 1)
        self.spacing = as_scalar(grid.spacing[-1] if spacing is None else spacing, "spacing")
        self.centre = as_scalar((detectors - 1) / 2 if centre is None else centre, "centre")
        self.taps = _taps(self, self.spacing)

    def beam(self) -> rays.Beam:
        return rays.Beam(self.angles, self.centre, self.spacing / self._height, None)

    def shadow(self) -> Any:
        return 2 * max(self.grid.spacing[-2:]) / self.spacing


class FanBeam(AbstractProjector):
    """Projections from a point source onto a flat detector, with the shape (angle, detector).

    At angle θ the source is at source · (sin θ, −cos θ), and detector j is at
    detector · (−sin θ, cos θ) + spacing · (j − centre) · (cos θ, sin θ). The other conventions are
    those of `Radon`, which is the limit of a distant source.

    Args:
        grid: Where u lives.
        angles: θ, in radians and in any order.
        detectors: How many there are.
        spacing: Theirs, by default that of the grid's columns, magnified onto the detector.
        centre: The detector that the axis of rotation falls on, by default the middle one.
        source: The distance from the axis to the source, which must lie outside the grid.
        detector: The distance from the axis to the detector.
        many_turns: Accept angles that span more than a turn, which are otherwise taken for degrees.
    """

    grid: Grid = eqx.field(static=True)
    angles: Float[Array, " views"]
    detectors: int = eqx.field(static=True)
    spacing: Scalar
    centre: Scalar
    source: Scalar
    detector: Scalar
    taps: int = eqx.field(static=True)

    def __init__(
        self,
        grid: Grid,
        angles: Any,
        detectors: int,
        spacing: Any = None,
        centre: Any = None,
        *,
        source: Any,
        detector: Any,
        many_turns: bool = False,
    ):
        self.grid, self.angles = _as_slices(grid), as_angles(angles, many_turns)
        self.detectors = as_count(detectors, "detectors", 1)
        self.source, self.detector = as_scalar(source, "source"), as_scalar(detector, "detector")
        with jax.ensure_compile_time_eval():
            magnified = grid.spacing[-1] * self._magnification
        self.spacing = as_scalar(magnified if spacing is None else spacing, "spacing")
        self.centre = as_scalar((detectors - 1) / 2 if centre is None else centre, "centre")
        self.taps = _taps(self, (self.spacing, self.source, self.detector))

    def requirements(self) -> Iterator[Requirement]:
        yield (
            (self.source > 1.05 * self._radius) & (self.source < np.inf),
            f"`source` must clear the grid's corners, which lie {self._radius:.4g} from the axis. "
            "Give the grid's `spacing` in the same units.",
        )
        yield (self.detector >= 0) & (self.detector < np.inf), "`detector` must not be negative."
        yield from super().requirements()

    def beam(self) -> rays.Beam:
        pitch = self.spacing / self._magnification / self._height
        return rays.Beam(self.angles, self.centre, pitch, self._height / self.source)

    def shadow(self) -> Any:
        # The nearest cells are magnified most, and the outermost rays meet the detector aslant.
        sine = self._radius / self.source
        stretch = self._magnification / (1 - sine) / abs(1 - sine**2) ** 0.5
        return 2 * max(self.grid.spacing[-2:]) * stretch / self.spacing

    @property
    def _magnification(self) -> Scalar:
        return 1 + self.detector / self.source

    @property
    def _radius(self) -> float:
        return math.hypot(*self.grid.extent[-2:]) / 2


def _taps(projector: AbstractProjector, geometry: Any) -> int:
    if is_traced(geometry):
        return _TRACED_TAPS
    with jax.ensure_compile_time_eval():
        shadow = float(projector.shadow())
    if _MOST_TAPS < shadow < np.inf:
        raise ValueError(
            f"A cell covers up to {shadow:.0f} detectors, and the limit is {_MOST_TAPS}. Give both "
            "the grid's `spacing` and the detectors' in the same units, or bin the detectors."
        )
    return math.ceil(shadow - _SLIVER / 2) if 0 < shadow < np.inf else 1


def _as_slices(grid: Grid) -> Grid:
    if as_grid(grid).ndim == 1:
        raise ValueError("`grid` must have 2 axes, or 3 for a stack of slices, but it has 1.")
    return grid


def as_angles(angles: Any, many_turns: bool) -> Float[Array, " views"]:
    """A list of angles, once it is known not to be in degrees."""
    shape = getattr(angles, "shape", ())  # Before conversion, which copies a lazy array.
    require_room(4 * math.prod(shape), f"A scan with `angles` of shape {shape}", _MEMORY_REMEDY)
    angles = as_float(angles, "angles")
    if angles.ndim != 1 or angles.size == 0:
        raise ValueError(f"`angles` must be a list of numbers, but has shape {angles.shape}.")
    if not (many_turns or is_traced(angles)) and np.ptp(np.asarray(angles)) > 2.002 * np.pi:
        raise ValueError(
            "`angles` span more than 2π, so they seem to be degrees: pass np.deg2rad(angles). If "
            "they are radians, pass `many_turns=True`."
        )
    return angles


def _slices_last(array: Array, axis: int) -> Array:
    return array[..., None] if array.ndim == 2 else jnp.moveaxis(array, axis, -1)


@functools.lru_cache(maxsize=64)
def _pair(plane: rays.Plane, taps: int) -> tuple[Callable[..., Array], ...]:
    """The same two functions for equal geometries, so that JAX's caches recognise them."""
    return (
        lambda image, *beam: rays.project(plane, image, rays.Beam(*beam)),
        lambda sinogram, *beam: rays.transpose(plane, taps, sinogram, rays.Beam(*beam)),
    )
