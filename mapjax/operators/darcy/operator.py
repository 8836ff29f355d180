"""The map from a log-permeability to pressures, velocities and travel times."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from ...array_conversion import align_dimensions
from ...grid import Grid, as_grid
from ...inputs import (
    Part,
    Requirement,
    as_float,
    as_mask,
    cast,
    finite,
    is_traced,
    is_valid,
    positive,
    shaped,
)
from ..base import AbstractMap, Stencil
from ..points import as_offsets, multilinear, within
from .elements import integrated
from .flow import Experiment, Flow, Medium
from .paths import Paths, trace
from .sides import Shaped, as_sides, require_unique_pressure


class Darcy(AbstractMap):
    """u ↦ p at the `locations`, where −∇·(exp(u) ∇p) = source + wells, with u by cell.

    The pressure is multilinear in each cell. Derivatives, in both modes and of any order, cost one
    more solve each with the same multigrid cycle.

    The sides are "left" and "right" on the last axis, "top" and "bottom" on the one before, and
    "front" and "back" on the one before that. The first of each pair is at index 0.

    For several experiments in the same field, give `source`, `rates` or any side's array a leading
    axis. Every result then has that axis too.

    Args:
        grid: Where u lives.
        locations: Shape (m, ndim), in the grid's units and in array-axis order.
        source: The volume that enters for each unit of volume and time: one number or one by cell.
        wells: Their locations.
        rates: The volume that each well injects in unit time. It is negative for pumping.
        pressure: By side, one number or one for each of its nodes, as in {"left": 1.0}. A side that
            is not named here or in `flux` has zero pressure. Where two meet, they take the mean.
        flux: By side, the inflow for each unit of area and time: one number or one for each of its
            cells. Zero is a wall.
        active: False for cells through which no water flows. u is ignored there, NaN included.

    Raises:
        FloatingPointError: When called on a field whose contrast is too high for its precision.
            Under `jit`, `vmap` or `grad` the result is NaN instead.
    """

    grid: Grid = eqx.field(static=True)
    offsets: Float[Array, "m d"]
    wells: Float[Array, "wells d"] | None
    experiment: Experiment
    active: Bool[Array, "..."]
    batch: tuple[int, ...] = eqx.field(static=True)
    """The number of experiments, if they have an axis."""

    def __init__(
        self,
        grid: Grid,
        locations: Any,
        source: Any = 0.0,
        *,
        wells: Any = None,
        rates: Any = None,
        pressure: Mapping[str, Any] | None = None,
        flux: Mapping[str, Any] | None = None,
        active: Any = None,
    ):
        self.grid, self.offsets = as_grid(grid), as_offsets(grid, locations, "locations")
        sides, arguments = as_sides(
            grid, {} if pressure is None else pressure, {} if flux is None else flux
        )
        source = as_float(align_dimensions(source, "source", active, "active", grid.ndim), "source")
        arguments.append(Shaped("source", source, grid.shape))
        if (wells is None) != (rates is None):
            raise ValueError("Darcy: give `wells` and their `rates` together.")
        self.wells = None if wells is None else as_offsets(grid, wells, "wells")
        if self.wells is not None:
            rates = as_float(rates, "rates")
            arguments.append(Shaped("rates", rates, self.wells.shape[:1]))
        self.experiment = Experiment(source, rates, sides)

        counts = [x.shape[:1] for _, x, shape in arguments if x.ndim == len(shape) + 1]
        self.batch = counts[0] if counts else ()
        for name, values, shape in arguments:
            shaped(values, name, *dict.fromkeys([(), shape, self.batch + shape]))
        if is_traced(active):
            raise TypeError("Darcy: `active` must not be traced, since its regions are checked.")
        active = np.ones(grid.shape, bool) if active is None else active
        self.active = shaped(as_mask(active, "active"), "active", grid.shape)
        require_unique_pressure(sides, np.asarray(self.active))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.grid.shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.batch + self.offsets.shape[:1]

    def requirements(self) -> Iterator[Requirement]:
        yield from _in_water(self.grid, self.active, self.offsets, "locations")
        holds, advice = finite(self.experiment.source, "source")
        yield holds | ~self.active, advice
        for side in self.experiment.sides:
            yield finite(side.values, "pressure" if side.held else "flux")
        if self.wells is not None:
            yield from _in_water(self.grid, self.active, self.wells, "wells")
            yield finite(self.experiment.rates, "rates")

    def __call__(self, u: ArrayLike) -> Array:
        """The pressure at the locations, in the precision of `u`."""
        return self._each(_readings, u)

    def pressure(self, u: ArrayLike) -> Array:
        """The pressure at the corners of the cells. It is NaN at those of no active cell."""
        return self._each(_pressure, u)

    def velocity(self, u: ArrayLike) -> Array:
        """−exp(u) ∇p at the centres of the cells, with its components on a last axis."""
        return self._each(_velocity, u)

    def paths(self, u: ArrayLike, starts: Any, porosity: Any = 1.0) -> Paths:
        """The paths of particles that move with velocity / porosity, and their travel times.

        Args:
            u: The log-permeability.
            starts: Where they are at time 0, with shape (particles, ndim).
            porosity: The share of the volume that water fills: one number or one by cell.
        """
        porosity = shaped(as_float(porosity, "porosity"), "porosity", (), self.grid.shape)
        release = _Release(
            self.grid, self.active, as_offsets(self.grid, starts, "starts"), porosity
        )
        return self._each(_paths, u, release)

    def _each(self, result: Callable[..., Any], u: ArrayLike, *options: Any) -> Any:
        u = shaped(as_float(u, "u"), "u", self.grid.shape)
        results, solved = _solved(result, *cast((self, u, options), u.dtype))
        if is_traced((results, solved)) or solved:
            return results
        values = np.asarray(u)[np.asarray(self.active)]
        if not np.isfinite(values).all():
            raise ValueError("`u` must be finite in every active cell, but it has NaN or inf.")
        advice = "Clip u, or make the tightest cells inactive."
        if u.dtype == np.float32:
            advice = (
                'float64 is needed: set `jax.config.update("jax_enable_x64", True)`, and pass it.'
            )
        raise FloatingPointError(
            f"Darcy: {u.dtype} cannot find the pressure for a permeability between exp("
            f"{values.min():.3g}) and exp({values.max():.3g}). Is u its logarithm? {advice}"
        )

    def _at_nodes(self, offsets: Array) -> Stencil:
        position = offsets / np.array(self.grid.spacing, offsets.dtype)
        return multilinear(position, tuple(n + 1 for n in self.grid.shape))


class _Release(Part):
    grid: Grid = eqx.field(static=True)
    active: Bool[Array, "..."]
    offsets: Array
    porosity: Array

    def requirements(self) -> Iterator[Requirement]:
        yield from _in_water(self.grid, self.active, self.offsets, "starts")
        holds, advice = positive(self.porosity, "porosity")
        yield holds | ~self.active, advice


def _in_water(grid: Grid, active: Array, offsets: Array, name: str) -> Iterator[Requirement]:
    yield from within(grid, offsets, name)
    if is_traced(offsets):
        active = jnp.asarray(active)
    nudges = np.array(list(itertools.product((-1e-3, 1e-3), repeat=grid.ndim)))[:, None]
    cells = (offsets / np.array(grid.spacing) + nudges).clip(0, np.array(grid.shape) - 1)
    touched = active[tuple(cells.astype(np.int32).T)]
    yield touched.any(axis=1), f"`{name}` must lie in `active` cells."


@eqx.filter_jit
def _solved(result: Callable[..., Any], darcy: Darcy, u: Array, options: tuple) -> Any:
    """The result of each experiment, and whether all their pressures were found."""
    medium = Medium(darcy.grid, u, darcy.active, darcy.experiment.held)
    wells = None if darcy.wells is None else darcy._at_nodes(darcy.wells)

    def run(experiment: Experiment) -> Any:
        flow = Flow(medium, experiment, wells)
        return result(darcy, flow, *options), jnp.all(jnp.isfinite(flow.head))

    if not darcy.batch:
        return run(darcy.experiment)
    axes = darcy.experiment.batch_axes(darcy.grid.ndim)
    results, solved = jax.vmap(run, (axes,))(darcy.experiment)
    return results, jnp.all(solved)


def _readings(darcy: Darcy, flow: Flow) -> Array:
    return flow.level + darcy._at_nodes(darcy.offsets).apply(flow.head)


def _pressure(_: Darcy, flow: Flow) -> Array:
    return flow.pressure()


def _velocity(_: Darcy, flow: Flow) -> Array:
    return flow.velocity()


def _paths(darcy: Darcy, flow: Flow, release: _Release) -> Paths:
    grid, starts = darcy.grid, release.offsets
    volumes = integrated(jnp.where(darcy.active, release.porosity, 0), grid.spacing)
    volumes = jnp.where(is_valid(release), volumes, jnp.nan)
    follow = functools.partial(trace, grid, flow.through_faces(), volumes)
    return jax.vmap(follow)(starts / np.array(grid.spacing, starts.dtype))
