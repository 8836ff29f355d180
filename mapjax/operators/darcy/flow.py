"""A medium, a way of driving water through it, and the flow that results."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Scalar

from ...grid import Grid
from ...inputs import Part
from ..base import Stencil
from .elements import ends, flows, integrated, outflow, padded, stencil
from .multigrid import Multigrid, unheld
from .sides import Side


class Medium(eqx.Module):
    """What all experiments share. The permeability is in a `unit` from the middle of its range."""

    grid: Grid = eqx.field(static=True)
    active: Array
    permeability: Array
    unit: Scalar
    multigrid: Multigrid

    def __init__(self, grid: Grid, u: Array, active: Array, held: list[tuple[bool, bool]]):
        still = lax.stop_gradient(u)
        low = jnp.min(still, where=active, initial=jnp.inf)
        high = jnp.max(still, where=active, initial=-jnp.inf)
        self.grid, self.active, self.unit = grid, active, jnp.exp((low + high) / 2)
        self.permeability = jnp.exp(jnp.where(active, u - (low + high) / 2, 0)) * active
        matrix = stencil(lax.stop_gradient(self.permeability), grid.spacing)
        self.multigrid = Multigrid(matrix, grid.spacing, held, jnp.exp(high - low))

    def flows(self, pressure: Array) -> list[Array]:
        """Between the nodes, in the `unit`."""
        return flows(self.permeability, pressure, self.grid.spacing)


class Experiment(Part):
    """The sources, the wells' rates, and the values on the sides."""

    source: Array
    rates: Array | None
    sides: list[Side]

    @property
    def held(self) -> list[tuple[bool, bool]]:
        """Whether each end of each axis has a given pressure."""
        return [(a.held, b.held) for a, b in zip(self.sides[::2], self.sides[1::2], strict=True)]

    def batch_axes(self, ndim: int) -> "Experiment":
        """For `vmap`, which of the arrays have an axis of experiments."""
        ranks = Experiment(ndim, 1, jax.tree.map(lambda _: ndim - 1, self.sides))  # type: ignore[arg-type]

        def axis(x: Array | None, rank: int) -> int | None:
            return 0 if x is not None and x.ndim > rank else None

        return jax.tree.map(axis, self, ranks, is_leaf=lambda x: x is None)

    def load(self, medium: Medium, wells: Stencil | None) -> Array:
        """The volume that is brought to each node in unit time."""
        load = integrated(jnp.where(medium.active, self.source, 0), medium.grid.spacing)
        if wells is not None and self.rates is not None:
            load += wells.spread(self.rates, load.shape)
        for side in self.sides:
            if not side.held:
                load += side.within(side.inflow(medium.grid, medium.active), load.shape)
        return load

    def given(self, like: Array) -> tuple[Array, Array]:
        """The pressure on the sides that have one, and how many of them share each node."""
        held = [side for side in self.sides if side.held]
        count = sum(side.within(jnp.ones((), like.dtype), like.shape) for side in held)
        shares = jnp.maximum(count, 1)
        return sum(side.within(side.values, like.shape) for side in held) / shares, shares


class Flow(eqx.Module):
    """The pressure is level + head, so that a high level does not round the differences away."""

    medium: Medium
    experiment: Experiment
    load: Array
    level: Scalar
    head: Array

    def __init__(self, medium: Medium, experiment: Experiment, wells: Stencil | None):
        self.medium, self.experiment = medium, experiment
        self.load = load = experiment.load(medium, wells)
        given, free = experiment.given(load)[0], unheld(load.shape, experiment.held)
        self.level = lax.stop_gradient(jnp.mean(given, where=~free))
        given = jnp.where(free, 0, given - self.level)
        multigrid, eps = medium.multigrid, float(jnp.finfo(load.dtype).eps)
        unknown = multigrid.levels[0].damping > 0

        def imbalance(x: Array) -> Array:
            head = given + jnp.where(unknown, x, 0)
            return jnp.where(unknown, outflow(medium.flows(head)) - load / medium.unit, 0)

        def find(imbalance: Callable[[Array], Array], zeros: Array) -> Array:
            return multigrid.solve(-imbalance(zeros), eps**0.9)

        # A misfit magnifies any error in the pressure. One in a derivative stays as small as it is.
        def find_change(product: Callable[[Array], Array], load: Array) -> Array:
            def solve(_: Callable[[Array], Array], load: Array) -> Array:
                return multigrid.solve(load, eps**0.6)

            return lax.custom_linear_solve(product, load, solve, symmetric=True)

        self.head = given + lax.custom_root(imbalance, jnp.zeros_like(load), find, find_change)

    def pressure(self) -> Array:
        """At the nodes, or NaN at those of no active cell."""
        wet = integrated(self.medium.active.astype(self.head.dtype), [2] * self.head.ndim) > 0
        return jnp.where(wet, self.level + self.head, jnp.nan)

    def velocity(self) -> Array:
        """At the centres of the cells."""

        def fall(axis: int, spacing: float) -> Array:
            x = self.head
            for along in range(x.ndim):
                lower, upper = ends(x, along)
                x = (lower - upper) / spacing if along == axis else (lower + upper) / 2
            return x * self.medium.permeability * self.medium.unit

        return jnp.stack([fall(*pair) for pair in enumerate(self.medium.grid.spacing)], -1)

    def through_faces(self) -> list[Array]:
        """For each axis, what crosses each face of the boxes around the nodes, outer ones too."""
        medium = self.medium
        inner = [medium.unit * f for f in medium.flows(self.head)]
        # A side with a pressure supplies what its nodes lack.
        supplied = (outflow(inner) - self.load) / self.experiment.given(self.load)[1]
        whole = [padded(f, axis, 1, 1) for axis, f in enumerate(inner)]
        for side in self.experiment.sides:
            inflow = side.of(supplied) if side.held else side.inflow(medium.grid, medium.active)
            whole[side.axis] += side.within(-inflow if side.end else inflow, whole[side.axis].shape)
        return whole
