"""The power spectrum of the noise, from the blocks of the data with the least detail."""

import math
from typing import NamedTuple

import numpy as np
import scipy

from ..noise import MIN_BLOCK_COUNT, Sampling, extract_blocks, find_unclipped, get_spatial_axes

RING_EDGES = (0.3, 0.45, 0.6, 0.8, 1.0)
"""The frequencies that separate the rings of a block's coefficients. Nyquist is 1."""

FLAT_FRACTION = 0.15
"""The fraction of the blocks from which the spectrum is estimated."""

SIGNAL_EXPONENTS = np.arange(2, 6.1, 0.25)
"""The power spectra of natural images decay like frequency⁻² or faster."""

TEXTURE_EXPONENT = 2.5
"""The typical decay of the texture that remains in the flattest blocks."""

SELECTION_BIAS = 1.1
"""Coloured noise is correlated between a block's coefficients, so the flattest blocks have less."""

MAX_UNDERSTATEMENT = 3
"""Noise that is correlated over 1.5 cells has this much more power than the first ring shows."""

# The root-mean-square logarithmic misfit above which a spectrum is not a power law plus white
# noise. It has a part for the image's departure from a power law, and one for sampling error.
MODEL_MISFIT = 0.1
SAMPLING_MISFIT = 14.0  # Times 1 / √(number of data that the usable blocks represent).


class BlockSpectrum(NamedTuple):
    """Variances of the cosine coefficients of small blocks.

    Attributes:
        frequencies: The mean frequency of each ring, where 1 is the Nyquist frequency.
        variances: For each ring, the variance in the flattest blocks: noise and remaining texture.
        is_white: Whether a power law for the texture, plus white noise, explains `variances`.
        detail_level: The upper quartile, over all blocks, of the root mean square at half the
            Nyquist frequency. It also includes errors that follow the signal, as compression's do.
    """

    frequencies: np.ndarray
    variances: np.ndarray
    is_white: bool
    detail_level: float

    def bound_noise(self, frequencies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return lower and upper bounds on the variance of the noise at `frequencies`.

        The lower bound removes the largest texture that leaves a noise spectrum that is positive,
        and does not rise between the first two rings. Where that is little, the blocks hold noise
        alone, and the upper bound is higher, since they understate strongly correlated noise.
        """
        texture = self.frequencies**-TEXTURE_EXPONENT
        limits = [*self.variances / texture, np.diff(self.variances)[0] / np.diff(texture)[0]]
        noise = np.maximum(self.variances - max(min(limits), 0) * texture, self.variances[-1] / 2)
        noise_fraction = min(noise[0] / self.variances[0], 1)
        log_noise = np.interp(frequencies, self.frequencies, np.log(noise))
        low = SELECTION_BIAS * np.exp(log_noise)
        high = low * (1 + (MAX_UNDERSTATEMENT - 1) * noise_fraction**4)
        # Compression leaves fine errors only where there is detail, which flat blocks do not show.
        return low, np.maximum(high, low.max() / 2)


def estimate_block_spectrum(values: np.ndarray, min_std: float) -> BlockSpectrum | None:
    """Estimate the spectrum of real `values` in which NaN is missing.

    Args:
        values: The data. Axes shorter than 8 hold separate channels.
        min_std: A lower bound on the noise level in every ring.

    Returns:
        None if too few blocks are complete to represent the data.
    """
    ndim = len(get_spatial_axes(values.shape))
    sampling = Sampling(16 if ndim == 1 else 8, block_count=4096)
    blocks = extract_blocks(values, sampling) if ndim <= 3 else np.empty(0)
    offered_count = len(extract_blocks(np.zeros_like(values), sampling)) if len(blocks) else 0
    if len(blocks) < max(offered_count / 4, MIN_BLOCK_COUNT / FLAT_FRACTION) or not min_std:
        return None
    flat = blocks.reshape(len(blocks), -1)
    is_usable = find_unclipped(flat) & (np.ptp(flat, axis=1) > 0)
    if is_usable.sum() >= MIN_BLOCK_COUNT / FLAT_FRACTION:
        blocks = blocks[is_usable]
    powers = scipy.fft.dctn(blocks, axes=range(1, blocks.ndim), norm="ortho") ** 2
    powers = powers.reshape(len(blocks), -1)[:, 1:]
    orders = np.indices(blocks.shape[1:]).reshape(ndim, -1)[:, 1:]
    radius = np.linalg.norm(orders, axis=0) / sampling.side
    rings = np.digitize(radius, RING_EDGES)
    # Stripes and edges along an axis reach only the coefficients with an order of zero.
    is_mixed = orders.min(0) > 0
    members = [is_mixed & (rings == ring) for ring in np.unique(rings[is_mixed])]

    # Blocks are ranked for each coefficient by their other coefficients, so that the selection
    # does not bias it. The logarithm keeps a single strong coefficient from deciding the rank.
    ring_medians = {ring: np.median(powers[:, rings == ring]) for ring in np.unique(rings)}
    typical = np.maximum([ring_medians[ring] for ring in rings], min_std**2)
    scores = np.log(0.5 + powers / typical) * (radius < RING_EDGES[-2])
    flat_count = math.ceil(FLAT_FRACTION * len(blocks))
    ranking = np.argpartition(scores.sum(1, keepdims=True) - scores, flat_count, axis=0)
    medians = np.median(np.take_along_axis(powers, ranking[:flat_count], 0), axis=0)
    variances = np.array([medians[ring].mean() for ring in members]) / scipy.special.chdtri(1, 0.5)
    variances = np.maximum(variances, min_std**2)

    frequencies = np.array([radius[ring].mean() for ring in members])
    used_count = values.size * len(blocks) / offered_count
    max_misfit = math.hypot(MODEL_MISFIT, SAMPLING_MISFIT / math.sqrt(used_count))
    is_white = _compute_white_misfit(frequencies, variances) <= max_misfit
    mid_band = powers[:, abs(radius - 0.55) <= 0.15]
    detail_level = math.sqrt(np.quantile(mid_band.mean(1), 0.75))
    return BlockSpectrum(frequencies, variances, is_white, max(detail_level, min_std))


def _compute_white_misfit(frequencies: np.ndarray, variances: np.ndarray) -> float:
    """Return the root-mean-square logarithmic misfit of the best power law plus a constant."""
    misfits = []
    for exponent in SIGNAL_EXPONENTS:
        design = np.stack([frequencies**-exponent, np.ones_like(frequencies)], 1)
        design *= variances.min() / variances[:, None]
        weights, _ = scipy.optimize.nnls(design, np.ones_like(frequencies))
        misfits.append(math.sqrt(np.mean(np.log(design @ weights) ** 2)))
    return min(misfits)
