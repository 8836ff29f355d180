"""What is known on each side of the domain: its pressure, or the flux through it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool

from ...grid import Grid
from ...inputs import as_float, one_of
from .elements import integrated, padded

_NAMES = ("front", "back"), ("top", "bottom"), ("left", "right")


class Side(eqx.Module):
    """The pressure at each node of a side if it is `held`, and otherwise the inflow by cell."""

    values: Array
    axis: int = eqx.field(static=True)
    end: int = eqx.field(static=True)
    """0 for the first index, and −1 for the last."""
    held: bool = eqx.field(static=True)

    def of[Values: (Array, np.ndarray)](self, x: Values) -> Values:
        """The layer of an array that lies on this side."""
        return x[(slice(None),) * self.axis + (self.end,)]

    def within(self, layer: Array, shape: tuple[int, ...]) -> Array:
        """The adjoint of `of`."""
        rest, layer = shape[self.axis] - 1, jnp.broadcast_to(layer, _without(shape, self.axis))
        return padded(
            jnp.expand_dims(layer, self.axis), self.axis, *((rest, 0) if self.end else (0, rest))
        )

    def inflow(self, grid: Grid, active: Array) -> Array:
        """The volume that a given flux brings to each node of the side in unit time."""
        return integrated(
            jnp.where(self.of(active), self.values, 0), _without(grid.spacing, self.axis)
        )


class Shaped(NamedTuple):
    """An argument, with the shape that it has for one experiment."""

    name: str
    values: Array
    shape: tuple[int, ...]


def as_sides(grid: Grid, pressure: Any, flux: Any) -> tuple[list[Side], list[Shaped]]:
    """Every side, in the order of the axes. One that is not named has zero pressure."""
    pairs = _NAMES[-grid.ndim :]
    for name, given in (("pressure", pressure), ("flux", flux)):
        if not isinstance(given, Mapping):
            raise TypeError(f'`{name}` must map sides to values, as in {{"left": 1.0}}.')
        for side in given:
            one_of(side, f"{name}'s sides", [side for pair in pairs for side in pair])
    if both := sorted(set(pressure) & set(flux)):
        raise ValueError(f"A side takes a `pressure` or a `flux`, but {both} have both.")

    sides, arguments = [], []
    for axis, pair in enumerate(pairs):
        for end, side in zip((0, -1), pair, strict=True):
            held = side not in flux
            name = f'{"pressure" if held else "flux"}["{side}"]'
            values = as_float(pressure.get(side, 0.0) if held else flux[side], name)
            sides.append(Side(values, axis, end, held))
            arguments.append(
                Shaped(name, values, tuple(n + held for n in _without(grid.shape, axis)))
            )
    return sides, arguments


def require_unique_pressure(sides: list[Side], active: Bool[np.ndarray, "..."]) -> None:
    """Raise unless every connected region reaches a side that has a pressure."""
    if not any(side.held for side in sides):
        raise ValueError(
            "Darcy: with a `flux` on every side, the pressure is not unique. Give one a `pressure`."
        )
    if not active.any():
        raise ValueError("Darcy: `active` must be true where water can flow, but it is all false.")
    regions, _ = scipy.ndimage.label(active, np.ones((3,) * active.ndim))
    reached = np.concatenate([np.ravel(side.of(regions)) for side in sides if side.held])
    if (sealed := active & ~np.isin(regions, reached)).any():
        raise ValueError(
            f"Darcy: the pressure is not unique, since {sealed.sum()} `active` cells, such as "
            f"{tuple(np.argwhere(sealed)[0].tolist())}, are cut off from every side that has a "
            "`pressure`. Make them inactive, or join them to such a side."
        )


def _without[Item](items: tuple[Item, ...], axis: int) -> tuple[Item, ...]:
    return items[:axis] + items[axis + 1 :]
