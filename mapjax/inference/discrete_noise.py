"""The level of noise that takes few values: sparse counts and coarsely quantised data.

A median is zero for such noise, so the variance is a mean. For a sample x with neighbours l and r,
E[(x − l)(x − r)] = σ² under white noise of any distribution, and a step edge contributes nothing
because one of the two factors is zero.
"""

import math

import numpy as np
import scipy
from numpy.lib.stride_tricks import sliding_window_view

MAX_SAMPLE_COUNT = 2**20
# Limit on the sum of a tile's autocorrelations at the lags to adjacent samples, with each pair
# counted once. White noise has about 0, two adjacent counts 0.5, and a line or edge 1 or more.
MAX_AUTOCORRELATION = 0.6
MIN_TIE_FRACTION = 0.1  # A tile with fewer equal neighbours holds texture.
# If fewer of the varying tiles resemble noise, they are thin features of a noise-free signal.
MIN_NOISY_FRACTION = 0.25
OUTLIER_STEP_RATIO = 5  # Steps beyond this multiple of the median nonzero step are not noise.
# A constant region is padding if noise would produce it with a probability below exp(−this).
PADDING_LOG_ODDS = 16
MIN_QUANTISATION_LEVELS = 16  # Data with fewer distinct values may be exactly piecewise constant.
MAX_RELATIVE_STEP = 1 / 128  # A larger gap between values, relative to their range, may be signal.


def get_tie_fractions(blocks: np.ndarray) -> np.ndarray:
    """Return each block's fraction of equal neighbours, along the axis that has the fewest."""
    axes = tuple(range(1, blocks.ndim))
    return np.min([np.mean(np.diff(blocks, axis=axis) == 0, axes) for axis in axes], axis=0)


def get_quantisation_std(values: np.ndarray) -> float:
    """Return step / √12, the rounding error that remains after compression removes the noise."""
    levels = np.unique(values)
    if len(levels) < MIN_QUANTISATION_LEVELS:
        return 0.0
    gaps = np.diff(levels)
    step = np.median(gaps)
    if np.mean(abs(gaps - step) < 0.1 * step) < 0.5:  # The values do not lie on a lattice.
        return 0.0
    return float(min(step, MAX_RELATIVE_STEP * np.ptp(levels))) / math.sqrt(12)


def estimate_discrete_std(values: np.ndarray, axes: list[int], side: int) -> tuple[float, float]:
    """Estimate the root mean square of the noise, outside padding and spatially correlated detail.

    Args:
        values: Real data, with NaN for missing values.
        axes: The spatial axes. The others hold separate channels.
        side: The length of a tile along each of `axes`.

    Returns:
        The standard deviation, and the factor by which two standard errors would change it.
    """
    lattice = _extract_tiles(values, axes, side)
    tiles = lattice.reshape(-1, *lattice.shape[values.ndim :])
    tile_axes = tuple(range(1, tiles.ndim))
    is_complete, is_constant = np.isfinite(tiles).all(tile_axes), np.ptp(tiles, tile_axes) == 0
    is_varying = is_complete & ~is_constant
    is_noisy = (
        is_varying & _find_white_tiles(tiles) & (get_tie_fractions(tiles) >= MIN_TIE_FRACTION)
    )
    if is_noisy.sum() <= MIN_NOISY_FRACTION * is_varying.sum():
        return 0.0, 1.0
    is_candidate = is_constant | is_noisy
    shape = lattice.shape[: values.ndim]
    is_padding = _find_padding(is_constant.reshape(shape), is_candidate.reshape(shape), axes)
    tiles = tiles[is_candidate & ~is_padding.ravel()]

    estimates = []
    for axis in tile_axes:
        # The margins only supply neighbours: a line that enters a tile there may look isolated.
        index = [slice(None) if other == axis else slice(1, -1) for other in tile_axes]
        steps = np.diff(np.moveaxis(tiles[:, *index], axis, 0), axis=0)
        if not steps.any():
            return 0.0, 1.0
        is_inlier = abs(steps) <= OUTLIER_STEP_RATIO * np.median(abs(steps[steps != 0]))
        products = (-steps[1:] * steps[:-1])[is_inlier[1:] & is_inlier[:-1]]
        if products.sum() <= 0:
            return 0.0, 1.0
        # The relative standard error of the variance is twice that of the standard deviation.
        relative_error = min(float(np.linalg.norm(products) / products.sum()), 1.0)
        estimates.append((math.sqrt(products.mean()), math.exp(relative_error)))
    return min(estimates)  # A thin line contributes only along the axes that cross it.


def _extract_tiles(values: np.ndarray, axes: list[int], side: int) -> np.ndarray:
    """Return a lattice of tiles in float64, each with a margin of one sample that may overlap."""
    sides = [min(side + 2, values.shape[axis]) for axis in axes]
    stride = math.ceil(side * max(values.size / MAX_SAMPLE_COUNT, 1) ** (1 / len(axes)))
    index = tuple(slice(None, None, stride if a in axes else 1) for a in range(values.ndim))
    tiles = sliding_window_view(values, sides, axes)[index]  # type: ignore[call-overload]
    return np.where(np.isfinite(tiles), tiles, np.nan).astype(np.float64)


def _find_white_tiles(tiles: np.ndarray) -> np.ndarray:
    """Flag the tiles in which adjacent samples are uncorrelated."""
    axes = tuple(range(1, tiles.ndim))
    centred = neighbourhood_sums = tiles - tiles.mean(axes, keepdims=True)
    for axis in axes:
        neighbourhood_sums = scipy.ndimage.correlate1d(
            neighbourhood_sums, np.ones(3), axis, mode="constant"
        )
    covariance = np.sum(centred * (neighbourhood_sums - centred), axes) / 2
    return covariance <= MAX_AUTOCORRELATION * np.sum(centred**2, axes)


def _find_padding(is_constant: np.ndarray, is_candidate: np.ndarray, axes: list[int]) -> np.ndarray:
    """Flag the regions of constant tiles that are too large to be gaps between sparse counts.

    The probability of a constant tile is estimated outside the padding, so the two are iterated,
    from no padding until it stops growing.
    """
    is_padding, previous_width = np.zeros_like(is_constant), math.inf
    while 0 < (rest := is_constant[is_candidate & ~is_padding]).sum() < rest.size:
        tile_count = PADDING_LOG_ODDS / -math.log(rest.mean())
        width = math.ceil(tile_count ** (1 / len(axes)))
        if width >= previous_width:
            break
        size = [width if axis in axes else 1 for axis in range(is_constant.ndim)]
        is_padding, previous_width = scipy.ndimage.grey_opening(is_constant, size), width
    return is_padding
