"""Estimation of the level of white noise, from the blocks of the data with the least detail."""

import math
from typing import NamedTuple

import numpy as np
import scipy
from numpy.lib.stride_tricks import sliding_window_view

from ..array_conversion import ArrayInput, align_dimensions, to_array
from ..broadcasting import broadcast_mask
from ..inputs import on_host
from .discrete_noise import estimate_discrete_std, get_quantisation_std, get_tie_fractions

BLOCK_SIDES = {1: 16, 2: 8}  # By the number of axes of a block. With more axes it is 4.
MIN_AXIS_LENGTH = 8  # Shorter axes hold separate channels.
TARGET_BLOCK_COUNT = 256  # The selection of flat blocks is not reduced below this.
MIN_BLOCK_COUNT = 16
# Above this fraction of equal neighbours, the noise is about one quantisation step or less.
MAX_TIE_FRACTION = 0.25


class NoiseLevel(NamedTuple):
    """An estimate, and the range of levels that the data do not contradict."""

    value: float
    low: float
    high: float


class Sampling(NamedTuple):
    """The blocks to examine.

    Attributes:
        side: The length of a block along each spatial axis.
        block_count: The approximate number of blocks.
        flat_fractions: Fractions of the blocks to use. That with the least upper bound is chosen.
        channel_count: For a vector that concatenates channels of equal length, their number. The
            blocks at one position in all channels are ranked together.
    """

    side: int
    block_count: int = 2048
    flat_fractions: tuple[float, ...] = (1 / 4,)
    channel_count: int = 1


# Long blocks rank the local energy precisely enough to find the periphery of variable-density
# k-space, which holds few of the samples.
KSPACE_SAMPLING = Sampling(64, 8192, (1 / 4, 1 / 12, 1 / 36))
# With a quarter of an image's pixels missing at random, 1% of these blocks are complete.
GAP_SAMPLING = Sampling(4, 2**16)


def estimate_noise(data: ArrayInput, *, mask: ArrayInput | None = None) -> float:
    """Estimate the standard deviation of white noise in a signal, image, sinogram or volume.

    The estimate is median(abs(c)) / 0.6745, over the finest cosine coefficients c of the flattest
    blocks. Edges, stripes, padding, saturation and isolated outliers do not count; texture that
    covers all the data does. For sparse counts and coarsely quantised data it is the root mean
    square of the noise instead. It is computed in float64.

    Args:
        data: Real or complex values of any shape. Axes shorter than 8 hold separate channels.
        mask: True where a datum counts, broadcast to the shape of `data`. NaN, masked entries and
            the zeros of zero-filled k-space never count.

    Returns:
        The standard deviation, in the units of `data`. For complex data it is that of each part, as
        `likelihoods.Gaussian` takes it.

    Raises:
        TypeError: `data` is not numeric.
        ValueError: `data` has fewer than 31 usable values, or `mask` does not broadcast to it.
    """
    array = to_array(data, "data")
    if array.dtype.kind == "c":
        values = np.ma.filled(np.asanyarray(array), np.nan)
    else:
        values = on_host(array, "data")
    if mask is not None:
        mask = align_dimensions(mask, "mask", data, "data")
        values = np.where(broadcast_mask(mask, values.shape, "`data`"), values, np.nan)
    if np.iscomplexobj(values):
        values = _mask_zero_fill(values)
        parts = np.where(np.isfinite(values), [values.real, values.imag], np.nan)
    else:
        parts = values[None]
    level = noise_level(parts)
    if level is None:
        raise ValueError(
            f"`data` has {np.isfinite(values).sum()} usable values, but at least "
            f"{BLOCK_SIDES[1] + MIN_BLOCK_COUNT - 1} are needed to estimate the noise."
        )
    return level.value


def noise_level(values: np.ndarray) -> NoiseLevel | None:
    """Estimate the noise of real `values` in which NaN is missing. None if there are too few."""
    values = _mask_zero_fill(values)
    is_valid = np.isfinite(values)
    valid_count = int(np.count_nonzero(is_valid))
    side = BLOCK_SIDES.get(len(get_spatial_axes(values.shape)), 4)
    levels = [_estimate_level(values, valid_count, Sampling(side))]
    # Complete blocks may be rare, or all in the region with the most signal, as in k-space.
    if valid_count and (levels[0] is None or valid_count < values.size):
        samples = _concatenate_runs(values, is_valid)
        pooled = KSPACE_SAMPLING._replace(channel_count=_count_channels(is_valid))
        candidates = [(samples, Sampling(BLOCK_SIDES[1])), (samples, pooled)]
        # Concatenation turns a gradient across a gap into detail. Small blocks fit between gaps.
        # They are too small for discrete noise, to which a gradient does not matter.
        if side == BLOCK_SIDES[2] and get_tie_fractions(samples[None])[0] <= MAX_TIE_FRACTION:
            candidates.append((values, GAP_SAMPLING))
        for candidate, sampling in candidates:
            level = _estimate_level(candidate, valid_count, sampling)
            levels.append(level and level._replace(low=0))
    return min(filter(None, levels), key=lambda level: level.high, default=None)


def get_spatial_axes(shape: tuple[int, ...]) -> list[int]:
    """Return the axes that do not index channels."""
    return [axis for axis, size in enumerate(shape) if size >= MIN_AXIS_LENGTH]


def _mask_zero_fill(values: np.ndarray) -> np.ndarray:
    """Replace exact zeros by NaN if they are unsampled entries.

    Zeros are data where they may come from clipping (real values of one sign) or from quantisation
    (the smallest nonzero magnitude is frequent too).
    """
    is_zero = values == 0
    if not is_zero.any() or not (
        np.iscomplexobj(values) or (values < 0).any() & (values > 0).any()
    ):
        return values
    magnitudes = abs(values[~is_zero & np.isfinite(values)])
    smallest_count = np.count_nonzero(magnitudes == magnitudes.min(initial=np.inf))
    # Noise of two quantisation steps or more has at most 20% of its values at the smallest one.
    is_filled = 2 * smallest_count < is_zero.sum() and smallest_count < 0.2 * magnitudes.size
    return np.where(is_zero, np.nan, values) if is_filled else values


def _concatenate_runs(values: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return the valid values as a vector, along the axis in which they are most contiguous.

    That is the readout direction of k-space. Only the last two long axes are candidates, since
    leading ones may index coils, whose noise is correlated.
    """
    axes = [axis for axis, size in enumerate(values.shape) if size >= BLOCK_SIDES[1]][:-3:-1]
    axis = min(axes, key=lambda a: np.count_nonzero(np.diff(is_valid, axis=a)), default=-1)
    # Short axes go first, so that a run does not alternate between colour channels.
    is_long = np.greater_equal(values.shape, MIN_AXIS_LENGTH)
    order = sorted(range(values.ndim), key=lambda a: (is_long[a], a == axis))
    return values.transpose(order)[is_valid.transpose(order)]


def _count_channels(is_valid: np.ndarray) -> int:
    """Count the channels that share one mask on the first two axes: the parts and the coils."""
    channel_count = 1
    for size in is_valid.shape[:-2][:2]:
        if np.any(is_valid != is_valid[0]):
            break
        channel_count, is_valid = channel_count * size, is_valid[0]
    return channel_count


def _estimate_level(values: np.ndarray, valid_count: int, sampling: Sampling) -> NoiseLevel | None:
    """Select the estimator by the fraction of equal neighbours, and apply it."""
    blocks = extract_blocks(values, sampling)
    if len(blocks) < MIN_BLOCK_COUNT:
        return None
    flat = blocks.reshape(len(blocks), -1)
    is_unclipped, is_varying = find_unclipped(flat), np.ptp(flat, axis=1) > 0
    positions = (
        np.arange(len(blocks)) * sampling.channel_count % len(blocks) // sampling.channel_count
    )
    candidates = _select_indices(is_unclipped & is_varying)
    level, flattest = _estimate_gaussian_level(
        blocks[candidates], positions[candidates], valid_count, sampling
    )
    if 2 * len(candidates) < len(blocks):  # These may be the edges in a picture without noise.
        level = level._replace(low=0)
    if get_tie_fractions(flattest).mean() <= MAX_TIE_FRACTION:
        return level

    # Constant blocks are now a possible outcome of the noise, so they count. The median then
    # underestimates the level, down to zero, unless a gradient in the signal dithers the steps.
    candidates = _select_indices(is_unclipped)
    level, _ = _estimate_gaussian_level(
        blocks[candidates], positions[candidates], valid_count, sampling
    )
    std, margin = estimate_discrete_std(values, get_spatial_axes(values.shape), sampling.side)
    floor = get_quantisation_std(blocks)
    return NoiseLevel(
        max(level.value, std, floor),
        max(level.low, std / margin),
        max(level.high, std * margin, floor),
    )


def _estimate_gaussian_level(
    blocks: np.ndarray, positions: np.ndarray, valid_count: int, sampling: Sampling
) -> tuple[NoiseLevel, np.ndarray]:
    """Return the level from the median of the finest coefficients, and the blocks that gave it.

    Blocks with equal `positions` are ranked by their mean detail.
    """
    # Removing each block's offset first keeps the transform's roundoff below the noise.
    centred = blocks - blocks.min(tuple(range(1, blocks.ndim)), keepdims=True)
    spectra = scipy.fft.dctn(centred, axes=range(1, blocks.ndim), norm="ortho")
    sides = blocks.shape[1:]
    orders = np.indices(sides)
    frequency = orders.sum(0) / sum(side - 1 for side in sides)

    # White noise is independent between coefficients, so choosing blocks by the coarse ones leaves
    # the fine ones unbiased. What is constant along an axis, as a stripe is, never reaches them.
    detail = np.sum(spectra[:, (orders.min(0) > 0) & (frequency < 0.55)] ** 2, axis=1)
    detail = np.bincount(positions, detail)[positions] / np.bincount(positions)[positions]
    ranking, candidates = np.argsort(detail), []
    for fraction in sampling.flat_fractions:
        indices = ranking[: max(int(fraction * len(blocks)), TARGET_BLOCK_COUNT)]
        flattest = abs(spectra[indices])
        bands = flattest[:, frequency > 0.7], flattest[:, (frequency >= 0.55) & (frequency <= 0.7)]
        finest, next_finest = (float(np.median(band) / scipy.special.ndtri(0.75)) for band in bands)
        # Two standard errors. Blocks may overlap, so the data limit the independent coefficients.
        margin = math.exp(2 / math.sqrt(min(bands[0].size, fraction * valid_count / 2)))
        # Detail, unlike noise, decays with frequency: a fall between the bands bounds what remains.
        min_variance = finest**2 - 3 * max((next_finest / margin) ** 2 - finest**2, 0)
        level = NoiseLevel(finest, math.sqrt(max(min_variance, 0)) / margin, finest * margin)
        candidates.append((level, blocks[indices]))
    return min(candidates, key=lambda candidate: candidate[0].high)


def extract_blocks(values: np.ndarray, sampling: Sampling) -> np.ndarray:
    """Return evenly spaced blocks in float64, less those with missing values."""
    axes, side = get_spatial_axes(values.shape), sampling.side
    if not axes or not values.size or min(values.shape[axis] for axis in axes) < side:
        return np.empty(0)
    windows = sliding_window_view(values, [side] * len(axes), axes)  # type: ignore[call-overload]
    stride = math.ceil((values.size / sampling.block_count) ** (1 / len(axes)))
    index = tuple(slice(None, None, stride if a in axes else 1) for a in range(values.ndim))
    blocks = windows[index].reshape(-1, side ** len(axes))
    return blocks[np.isfinite(blocks).all(1)].reshape(-1, *[side] * len(axes)).astype(np.float64)


def find_unclipped(blocks: np.ndarray) -> np.ndarray:
    """Flag the rows of `blocks` without an extreme value that padding or saturation may have set.

    An extreme that is rarer than the next value is the tail of the noise, as zero is for counts.
    """
    is_unclipped = np.ones(len(blocks), bool)
    for signed in blocks, -blocks:
        is_extreme = signed == signed.min()
        next_value = signed.min(where=~is_extreme, initial=np.inf)
        if np.count_nonzero(is_extreme) >= np.count_nonzero(signed == next_value):
            is_unclipped &= ~is_extreme.any(1)
    return is_unclipped


def _select_indices(is_selected: np.ndarray) -> np.ndarray:
    """Return the indices of the selected blocks, or of all blocks if too few are selected."""
    indices = np.flatnonzero(is_selected)
    return indices if len(indices) >= MIN_BLOCK_COUNT else np.arange(len(is_selected))
