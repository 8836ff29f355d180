"""Newton's method in a box, for a likelihood of which only the slope is known."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

_RADIUS = 2.0
_SHORT = 0.3  # Over a step in the logarithms that is this short, a quadratic can be trusted.
_MOST_STEPS = 200


class Slope(NamedTuple):
    """The gradient of −log evidence, and a positive approximation to its Hessian."""

    gradient: Any
    information: Any
    """None where it was not asked for, and would cost more solves."""


class Search(NamedTuple):
    """Where a search is."""

    point: np.ndarray
    information: Any = None
    progress: float = 0
    """The gain in log evidence that its first step promised."""


class Box(NamedTuple):
    """Bounds on the parameters. Those that have none are linear, and may take any step."""

    low: np.ndarray
    high: np.ndarray


def maximise(
    slope: Callable[[np.ndarray, bool], Slope],
    start: Search,
    box: Box,
    tolerance: float,
    report: Callable[[float], None],
) -> Search:
    """Step until less than `tolerance` is to be gained, and then take a short last step too.

    `slope(point, fresh)` should give the information if `fresh`, and must if `start` has none.
    """
    point, radius, first = np.clip(start.point, *box), _RADIUS, None
    gradient, information = slope(point, start.information is None)
    information = start.information if information is None else information
    bounded = np.isfinite(box.low)

    def step_within(radius: float) -> np.ndarray:
        reach = np.where(bounded, radius, np.inf)
        limits = np.maximum(box.low - point, -reach), np.minimum(box.high - point, reach)
        return _step(gradient, information, *limits)

    for _ in range(_MOST_STEPS):
        step = step_within(radius)
        gain = -step @ (gradient + information @ step / 2)
        first = gain if first is None else first
        report(gain)
        if gain < tolerance:
            return Search(point + step_within(min(radius, _SHORT)), information, first)

        size = np.max(abs(step[bounded]), initial=0)
        ahead, fresh = slope(point + step, size > _SHORT and gain > 10)
        change = ahead - gradient
        if (gradient + ahead) @ step > 0:  # By the trapezoid rule, the evidence fell.
            radius = max(size / 3, 1e-6)
            information = _updated(information, step, change) if size < 0.5 else information
            continue
        point, gradient, radius = point + step, ahead, min(2 * radius, _RADIUS)
        information = information if fresh is None else fresh
        if size < _SHORT or fresh is None:
            information = _updated(information, step, change)
    raise RuntimeError(
        f"`tune` found no maximum of the evidence in {_MOST_STEPS} steps. Free fewer parameters, "
        "or use float64."
    )


def by_differences(
    value: Callable[[np.ndarray], float], information: np.ndarray, box: Box
) -> Callable[[np.ndarray, bool], Slope]:
    """The slope of a log evidence, over steps of up to a standard error, which dwarf rounding."""
    unit, root, axes = _factored(information)
    steps = (axes / root).T / unit
    sizes = np.max(abs(steps) * np.isfinite(box.low), 1, keepdims=True)
    steps /= np.maximum(sizes / 0.1, 1)

    def slope(point: np.ndarray, fresh: bool) -> Slope:
        changes = [(value(point - step) - value(point + step)) / 2 for step in steps]
        return Slope(np.linalg.solve(steps, changes), None)

    return slope


def _step(gradient: np.ndarray, information: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """The minimiser of the quadratic model between these limits."""
    unit, root, axes = _factored(information)
    target = -(gradient / unit) @ axes / root
    return (
        scipy.optimize.lsq_linear(
            (axes * root).T, target, (low * unit, high * unit), "bvls", 1e-14
        ).x
        / unit
    )


def _factored(information: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The root of its diagonal and, once scaled by that, of its eigenvalues, with their vectors."""
    unit = np.sqrt(information.diagonal())
    # The data may say nothing of a parameter, or tell two apart by less than rounding does.
    unit = np.where(unit > 0, unit, 1)
    curvatures, axes = np.linalg.eigh(information / np.outer(unit, unit))
    return unit, np.sqrt(np.maximum(curvatures, 1e-7)), axes


def _updated(information: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The BFGS update, damped as Powell's is so that it stays positive."""
    image = information @ step
    believed, seen = step @ image, step @ change
    if not believed > 0:
        return information
    if seen < 0.2 * believed:
        change = image + 0.8 * believed / (believed - seen) * (change - image)
    return (
        information + np.outer(change, change) / (step @ change) - np.outer(image, image) / believed
    )
