"""Figures for a notebook. They need matplotlib, which comes with the `plot` extra."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .grid import Grid, as_grid
from .inputs import as_count, as_float, as_number, shaped
from .likelihoods.base import likelihoods_in
from .modes.curves import RatioCurve
from .posterior import Posterior, as_posterior
from .priors import AbstractPrior
from .solvers import Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["compare", "draws", "estimate", "history", "ratios"]

_UNSEEN = "darkseagreen"  # In none of the colour maps.


class _Place(NamedTuple):
    """Where some values live: on the cells of a grid, at points in it, or nowhere."""

    grid: Grid | None = None
    points: np.ndarray | None = None


def estimate(posterior: Posterior, solution: Solution, std: Any = None) -> "Figure":
    """The data, the estimate, the residual and any `std` of the estimate, side by side.

    The data are those of the first likelihood. Complex arrays are shown by their modulus, volumes
    by their middle slice, and several coils or experiments by the middle one.
    """
    prior = as_posterior(posterior).prior
    value = shaped(_values(solution, "solution"), "solution", prior.shape)
    cells, colours = _Place(getattr(prior, "grid", None)), "gray"
    panels: dict[str, tuple[Any, _Place]] = {"Estimate": (value, cells)}
    terms = likelihoods_in(posterior.potential)
    for term in terms[:1]:
        mask, place = getattr(term, "mask", None), _place_of(term.forward)
        data = np.where(True if mask is None else mask, term.data, np.nan)
        residual = data - np.asarray(term.expected(value))
        panels = {"Data": (data, place), **panels, "Residual": (residual, place)}
        colours = colours if place.points is None else "viridis"
    if std is not None:
        panels["Standard deviation"] = shaped(as_float(std, "std"), "std", value.shape), cells

    figure, row = _row(len(panels))
    for axes, (title, (array, place)) in zip(row, panels.items(), strict=True):
        axes.set_title(title)
        _show(axes, _flat(array, place), place, **_style(title, np.asarray(array), colours))
    return figure


def compare(values: Mapping[str, Any], grid: Grid | None = None) -> "Figure":
    """Some arrays or solutions side by side, on one scale, with their names as literal titles."""
    if not isinstance(values, Mapping) or not values:
        raise TypeError('`values` must name some arrays, as in {"Truth": u, "Estimate": solution}.')
    place = _Place(grid and as_grid(grid))
    arrays = [_values(value, f"values[{name!r}]") for name, value in values.items()]
    if grid is not None:
        arrays = [shaped(array, "values", grid.shape) for array in arrays]
    flats = [_flat(array, place) for array in arrays]
    finite = np.ma.masked_invalid(np.concatenate([flat.ravel() for flat in flats]))
    figure, row = _row(len(flats), sharey=all(flat.ndim < 2 for flat in flats))
    for axes, title, flat in zip(row, values, flats, strict=True):
        axes.set_title(title, parse_math=False, usetex=False)
        _show(axes, flat, place, axes is row[-1], cmap="gray", vmin=finite.min(), vmax=finite.max())
    return figure


def draws(prior: AbstractPrior, count: int = 4, *, key: PRNGKeyArray) -> "Figure":
    """Independent draws from a prior."""
    keys = jax.random.split(key, as_count(count, "count", 1))
    named = {f"Draw {number}": prior.sample(own) for number, own in enumerate(keys, 1)}
    return compare(named, getattr(prior, "grid", None))


def history(solution: Solution) -> "Figure":
    """The residual against the step, for a solve with `history=True`."""
    if solution.history is None:
        raise ValueError("`solution` has no history: pass `history=True` to `solve`.")
    steps, residuals = solution.history
    # Some methods measure it only now and then, and repeat it in between.
    fresh = np.r_[True, residuals[1:] != residuals[:-1]] | (steps == solution.steps)
    figure, (axes,) = _row(1)
    axes.semilogy(steps[fresh], residuals[fresh], ".-")
    axes.set(xlabel="step", ylabel="residual")
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.grid(alpha=0.3)
    return figure


def ratios(curve: RatioCurve) -> "Figure":
    """The reliable log-ratios with their 95% intervals as the radius falls, and their limit."""
    figure, (axes,) = _row(1)
    found = curve.log_ratios
    rows = np.atleast_2d(np.where(found.reliable, found.value, np.nan), found.std_error)
    for values, errors, limit in zip(*rows, np.ravel(curve.limit), strict=True):
        line = axes.errorbar(curve.radii, values, 1.96 * errors, marker=".", capsize=3).lines[0]
        axes.axhline(limit, color=line.get_color(), linestyle="--", label=f"{limit:.3g}")
    axes.set(xscale="log", xlabel="radius", ylabel="log μ(B(a)) − log μ(B(b))")
    axes.xaxis.set_inverted(True)
    axes.legend(title="I(b) − I(a)")
    return figure


def _values(item: Any, name: str) -> Any:
    return as_number(item.value if isinstance(item, Solution) else item, name)


def _place_of(forward: Any) -> _Place:
    """That of a forward map's result."""
    if hasattr(forward, "outer"):
        return _place_of(forward.outer)
    if hasattr(forward, "offsets"):
        return _Place(forward.grid, np.asarray(forward.offsets, float) + forward.grid.origin)
    return _Place(getattr(forward, "output_grid", None))


def _flat(array: Any, place: _Place) -> np.ndarray:
    """The real line or plane that stands for an array."""
    array = np.asarray(array)
    while array.ndim > (2 if place.points is None else 1):
        array = array[len(array) // 2]
    return abs(array) if np.iscomplexobj(array) else array


def _style(title: str, array: np.ndarray, colours: str) -> dict[str, Any]:
    """The colours of one of the panels of `estimate`."""
    is_complex = np.iscomplexobj(array)
    if title == "Residual" and not is_complex:
        most = np.max(abs(np.nan_to_num(array))) or 1
        return {"cmap": "RdBu_r", "vmin": -most, "vmax": most}
    if title == "Data" and is_complex and np.nan_to_num(array).any():
        return {"cmap": colours, "norm": "log"}  # The centre of k-space outshines the rest.
    return {"cmap": "magma", "vmin": 0} if title == "Standard deviation" else {"cmap": colours}


def _show(axes: "Axes", flat: np.ndarray, place: _Place, bar: bool = True, **style: Any) -> None:
    grid, points = place
    if flat.ndim < 2 and (grid is None or grid.ndim == 1):
        _show_line(axes, flat, place)
        return
    (top, left), (height, width) = (
        ((-0.5, -0.5), flat.shape) if grid is None else (grid.origin[-2:], grid.extent[-2:])
    )
    across, down = (left, left + width), (top + height, top)
    if points is None:
        blending = "nearest" if max(flat.shape) <= 256 else "auto"
        shown: Any = axes.imshow(flat, extent=(*across, *down), interpolation=blending, **style)
        axes.set_facecolor(_UNSEEN)
    else:
        rows, columns = points.T[-2:]
        shown = axes.scatter(columns, rows, c=flat, edgecolors="0.3", linewidths=0.4, **style)
    axes.set(xlim=across, ylim=down, aspect="equal" if 1 / 3 < height / width < 3 else "auto")
    if bar:
        axes.figure.colorbar(shown, axes.inset_axes((1.04, 0, 0.05, 1)))


def _show_line(axes: "Axes", flat: np.ndarray, place: _Place) -> None:
    grid, points = place
    if grid is None:
        axes.plot(flat, ".")
        return
    x, marks = (grid.axes[0], "-") if points is None else (points[:, 0], ".")
    axes.plot(x, flat, marks)
    axes.set_xlim(grid.origin[0], grid.origin[0] + grid.extent[0])


def _row(count: int, sharey: bool = False) -> tuple["Figure", list["Axes"]]:
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError as error:
        error.add_note("`mj.plot` needs matplotlib: install mapjax with its `plot` extra.")
        raise

    size = max(3.7 * count, 5), 3.1
    figure, axes = plt.subplots(
        1, count, sharey=sharey, figsize=size, layout="constrained", squeeze=False
    )
    figure.get_layout_engine().set(w_pad=0.1)  # type: ignore[union-attr,call-arg]
    figure._repr_mimebundle_ = functools.partial(_show_once, figure)  # type: ignore[attr-defined]
    return figure, list(axes[0])


def _show_once(figure: "Figure", **_: Any) -> None:
    """Jupyter shows a cell's value, and then every open figure. So close one that is a value."""
    import matplotlib.pyplot as plt

    if plt.get_backend().endswith("inline"):
        plt.close(figure)
