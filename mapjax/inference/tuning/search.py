"""Root finding on a lattice of scales, for a criterion that is costly and slightly noisy."""

import functools
import math
from collections.abc import Callable

MAX_INDEX = 24
"""The search covers the lattice indices from −MAX_INDEX to MAX_INDEX."""

MAX_LOG_RATIO = 3.0
"""Ratios are clipped to exp(±this) for interpolation, so that 0 and inf can bracket a root."""


def find_crossing(compute_ratio: Callable[[int], float]) -> tuple[float, bool]:
    """Find where a ratio falls through 1, by unit steps from index 0.

    Unit steps let each solve start from its neighbour's solution, and cannot skip the first
    crossing, after which the criteria are unreliable.

    Args:
        compute_ratio: Above 1 if a higher index is better, and below 1 if a lower one is. NaN on a
            plateau, where the solution does not depend on the scale.

    Returns:
        The position, interpolated in the logarithm of the ratio, and whether it is a crossing.
        Otherwise it is the start of a plateau or the end of the lattice.
    """

    @functools.cache
    def get_log_ratio(index: int) -> float:
        ratio = compute_ratio(index)
        if math.isnan(ratio):
            return ratio
        return min(math.log(max(ratio, math.exp(-MAX_LOG_RATIO))), MAX_LOG_RATIO)

    by_distance = sorted(range(MAX_INDEX, -MAX_INDEX - 1, -1), key=abs)
    index = next((i for i in by_distance if not math.isnan(get_log_ratio(i))), None)
    if index is None:
        return 0, False
    direction = 1 if get_log_ratio(index) > 0 else -1
    while abs(index + direction) <= MAX_INDEX:
        current, following = get_log_ratio(index), get_log_ratio(index + direction)
        if math.isnan(following):
            return index + direction / 2, False
        if following * direction <= 0:
            return index + direction * (current and current / (current - following)), True
        index += direction
    return index, False
