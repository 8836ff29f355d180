"""Welch's periodogram of gridded data, and an operator's power gain, in bins of frequency."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

PSF_SCALES = np.exp(np.linspace(-0.3, 0.3, 13))
"""Ratios of the true PSF's width to the given one's, at which gains are tabulated."""

_SEGMENT_SIZE = 2**14
_MAX_SEGMENT_COUNT = 64
_MIN_TAPERED_LENGTH = 16
_TAPERED_FRACTION = 0.5
_PROBE_SAMPLE_COUNT = 2**17
_BINS_PER_OCTAVE = 5
_MIN_RELATIVE_GAIN = 1e-9


class Welch:
    """The mean periodogram of overlapping segments under a Tukey window.

    Args:
        shape: The shape of the data.
        min_lengths: For each axis, the shortest acceptable segment.
    """

    def __init__(self, shape: Sequence[int], min_lengths: Sequence[int]):
        long_axis_count = max(1, sum(n >= _MIN_TAPERED_LENGTH for n in shape))
        side = round(_SEGMENT_SIZE ** (1 / long_axis_count))
        self.shape = tuple(min(n, max(side, m)) for n, m in zip(shape, min_lengths, strict=True))
        max_count = round(_MAX_SEGMENT_COUNT ** (1 / long_axis_count))
        starts = [
            np.linspace(0, n - m, min(math.ceil(n / m), max_count), dtype=int)
            for n, m in zip(shape, self.shape, strict=True)
        ]
        self.segments = [
            tuple(slice(start, start + m) for start, m in zip(corner, self.shape, strict=True))
            for corner in itertools.product(*starts)
        ]
        tapers = [
            scipy.signal.windows.tukey(m + 2, _TAPERED_FRACTION)[1:-1]
            if m >= _MIN_TAPERED_LENGTH
            else np.ones(m)
            for m in self.shape
        ]
        window = math.prod(np.meshgrid(*tapers, indexing="ij", sparse=True))
        self.window: np.ndarray = window / np.linalg.norm(window)
        covered_size = min(math.prod(shape), len(self.segments) * self.window.size)
        self.sample_count = covered_size / self.window.size / np.sum(self.window**4)
        self.sample_count /= self.window.size
        """The equivalent number of independent real samples for each frequency."""

    def get_frequencies(self) -> list[np.ndarray]:
        """Return the frequencies of each axis, in radians per sample."""
        return [2 * np.pi * np.fft.fftfreq(m) for m in self.shape]

    def estimate_power(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Return the mean periodogram, scaled so that that of white noise is its variance."""
        power = np.zeros(self.shape)
        for values, segment in itertools.product(arrays, self.segments):
            samples = np.asarray(values[segment], float)
            centred = samples - np.sum(self.window**2 * samples)
            power += abs(scipy.fft.fftn(self.window * centred)) ** 2
        return power / max(len(arrays) * len(self.segments), 1)

    def apply_leakage(self, power: np.ndarray) -> np.ndarray:
        """Return the expected periodogram of a process with this spectrum."""
        kernel = abs(scipy.fft.fftn(self.window)) ** 2 / self.window.size
        smoothed = scipy.fft.irfftn(scipy.fft.rfftn(power) * scipy.fft.rfftn(kernel), self.shape)
        return np.maximum(smoothed, 1e-15 * smoothed.max())


class Spectrum(NamedTuple):
    """Means over bins, within each of which the frequency and the gain vary little."""

    power: Float[np.ndarray, " bins"]
    """The periodogram of the data."""
    sample_counts: Float[np.ndarray, " bins"]
    """The degrees of freedom of `power`."""
    data_frequencies: Float[np.ndarray, "data_axes bins"]
    """Absolute frequencies along the axes of the data, in radians per sample."""
    frequencies: Float[np.ndarray, "axes bins"]
    """Absolute frequencies of the components of u that the bin measures, in radians per cell."""
    gain: Float[np.ndarray, " bins"]
    """|H|², for the transfer function H of the given operator."""
    true_gains: Float[np.ndarray, "scales bins"]
    """|Hₛ|², for each of `PSF_SCALES`."""
    cross_gains: Float[np.ndarray, "scales bins"]
    """Re(H* Hₛ)."""
    windowed_gains: Float[np.ndarray, "scales bins"]
    """|Hₛ|², with the leakage of the window."""
    prior_power: Float[np.ndarray, " bins"]
    """The spectrum of the given draws of u, or zeros if there were none."""


def measure_convolution(
    data: np.ndarray, kernel: np.ndarray, draws: Sequence[np.ndarray]
) -> Spectrum:
    """Return the spectrum of `data` that are a convolution of u with `kernel`."""
    welch = Welch(data.shape, [4 * n for n in kernel.shape])
    axes = welch.get_frequencies()
    transfer = _evaluate_transfer(kernel, axes, 1)
    gain = abs(transfer) ** 2
    bins = _Bins(welch, gain)
    # Leakage depends on the slope of the signal's spectrum. This one is typical of photographs.
    reference = 1 / (np.sum(bins.frequencies**2, 0) + 0.1**2)
    windowed_reference = welch.apply_leakage(reference)
    tables = []
    for scale in PSF_SCALES:
        scaled = _evaluate_transfer(kernel, axes, scale)
        power = abs(scaled) ** 2
        windowed = welch.apply_leakage(power * reference) / windowed_reference
        tables.append([bins.average(x) for x in (power, (transfer.conj() * scaled).real, windowed)])
    true_gains, cross_gains, windowed_gains = np.swapaxes(tables, 0, 1)
    frequencies = bins.get_mean_frequencies()
    return Spectrum(
        power=bins.average(welch.estimate_power([data])),
        sample_counts=welch.sample_count * bins.sizes,
        data_frequencies=frequencies,
        frequencies=frequencies,
        gain=bins.average(gain),
        true_gains=true_gains,
        cross_gains=cross_gains,
        windowed_gains=windowed_gains,
        prior_power=bins.average(welch.estimate_power(draws)),
    )


def measure_operator(
    data: np.ndarray,
    apply_operator: Callable[[np.ndarray], np.ndarray],
    input_shape: tuple[int, ...],
    draws: Sequence[np.ndarray],
) -> Spectrum:
    """Return the spectrum of `data` = A u, where A Aᵀ is close to a convolution of the data.

    The gain is the periodogram of A z for white noise z. A difference of z along an axis multiplies
    it by 4 sin²(ω / 2), which gives the frequency ω of u that each frequency of the data measures.
    """
    welch = Welch(data.shape, [1] * data.ndim)
    rng = np.random.default_rng(0)
    probe_count = math.ceil(_PROBE_SAMPLE_COUNT / data.size)
    powers = np.zeros((1 + len(input_shape), *welch.shape))
    for _ in range(probe_count):
        probe = rng.normal(size=input_shape)
        inputs = [probe, *(probe - np.roll(probe, 1, axis) for axis in range(probe.ndim))]
        powers += [welch.estimate_power([apply_operator(x)]) / probe_count for x in inputs]
    bins = _Bins(welch, scipy.ndimage.uniform_filter(powers[0], 3, mode="wrap"))
    gain = np.maximum(bins.average(powers[0]), np.finfo(float).tiny)
    sines = np.sqrt([bins.average(power) / gain for power in powers[1:]]) / 2
    gains = np.tile(gain, (len(PSF_SCALES), 1))
    return Spectrum(
        power=bins.average(welch.estimate_power([data])),
        sample_counts=welch.sample_count * bins.sizes,
        data_frequencies=bins.get_mean_frequencies(),
        frequencies=2 * np.arcsin(np.minimum(sines, 1)),
        gain=gain,
        true_gains=gains,
        cross_gains=gains,
        windowed_gains=gains,
        prior_power=bins.average(welch.estimate_power([*map(apply_operator, draws)])) / gain,
    )


class _Bins:
    """A partition of the frequencies by their radius, their direction and the gain."""

    def __init__(self, welch: Welch, gain: np.ndarray):
        axes = welch.get_frequencies()
        self.frequencies = abs(np.array(np.meshgrid(*axes, indexing="ij")))
        radius = np.linalg.norm(self.frequencies, axis=0)
        # The lowest frequencies are altered by the window and by the removal of the mean.
        self.is_used = radius > 1.5 * 2 * np.pi / max(welch.shape)
        radius, gain = radius[self.is_used], gain[self.is_used]
        labels = [
            _BINS_PER_OCTAVE * np.log2(radius),
            np.log2(np.maximum(gain / gain.max(), _MIN_RELATIVE_GAIN)) / 1.5,
            *(2.99 * self.frequencies[1:, self.is_used] ** 2 / radius**2),
        ]
        _, self.indices, self.sizes = np.unique(
            np.floor(labels), axis=1, return_inverse=True, return_counts=True
        )

    def average(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of `values` in each bin."""
        return np.bincount(self.indices, values[self.is_used]) / self.sizes

    def get_mean_frequencies(self) -> np.ndarray:
        """Return the root mean square frequency of each axis in each bin."""
        return np.sqrt([self.average(frequency**2) for frequency in self.frequencies])


def _evaluate_transfer(kernel: np.ndarray, axes: list[np.ndarray], scale: float) -> np.ndarray:
    """Return the transfer function of `kernel`, dilated by `scale` about its centroid."""
    transfer = kernel.astype(complex)
    centroid = scipy.ndimage.center_of_mass(abs(kernel))
    for frequencies, centre in zip(axes, centroid, strict=True):
        offsets = np.arange(len(transfer)) - centre
        transfer = np.tensordot(
            transfer, np.exp(-1j * scale * np.outer(offsets, frequencies)), (0, 0)
        )
    return transfer
