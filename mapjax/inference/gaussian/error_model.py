"""Spectral models of data whose noise is coloured, or whose PSF has another width than stated.

The periodogram has the expectation |Hₛ|² S + N. The signal S is a power law with smooth deviations,
the noise N is a white floor plus a low-pass component, and Hₛ is the transfer function of the PSF
dilated by s. The parameters maximise Whittle's likelihood under weak priors.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from .periodogram import PSF_SCALES, Spectrum

type Binned = Float[np.ndarray, "*batch bins"]

_MODEL_TOLERANCE = 0.15  # The relative misfit allowed in one bin, whatever its sample count.
_BUMP_FREQUENCIES = (0.15, 0.3, 0.6, 1.2)  # Of the signal's deviations from a power law.
_LOW_BIN_COUNT = 8
_LOW_FREQUENCY_NOISE_COST = 60  # Of explaining all the power in the lowest bins as noise.
_VARIANCE_TOLERANCE = 0.15  # The relative excess over `NoiseBounds` that costs ½.
_DIFFERENCE_STEP = 1e-6

# The decreases in cost that justify a richer model. Correlated noise gains hundreds where the
# operator has a stop band, and textures gain up to 20. Without a stop band both gain far less.
_MIN_COST_DECREASE = 5
_MIN_COST_DECREASE_WITH_STOP_BAND = 25
_STOP_BAND_GAIN = 0.05
_DECISIVE_COST_DECREASE = 100
# Without a stop band, fitted noise may be texture. Removing too little of it costs far less than
# removing too much, so only this fraction counts.
_AMBIGUOUS_NOISE_FRACTION = 0.5


class NoiseBounds(NamedTuple):
    """What is known of the noise before fitting."""

    stated: float | None
    """The variance in the likelihood, or None if it is free. The errors may add to it."""
    maximum: float
    """An upper bound on the variance."""
    may_be_coloured: bool = True
    is_signal_sparse: bool = False
    """Whether most of the data are background, which bounds the noise far below the signal."""


class Fit(NamedTuple):
    """A fitted model. `cost` is the negative log posterior, which is 0 for a perfect fit."""

    cost: float
    signal: Binned
    noise: Binned
    psf_scale: float

    def compute_risk(self, spectrum: Spectrum, ratios: Binned) -> Float[np.ndarray, "*batch"]:
        """Return the expected squared error of the Wiener filter with these prior-to-noise ratios.

        The filter is w H*, with w = ratio / (1 + ratio |H|²), and its error in one bin is
        |1 − w H* Hₛ|² S + w² |H|² N.
        """
        weight = ratios / (1 + ratios * spectrum.gain)
        cross_gain = _interpolate_gain(spectrum.cross_gains, self.psf_scale)
        true_gain = _interpolate_gain(spectrum.true_gains, self.psf_scale)
        bias = 1 - 2 * weight * cross_gain + weight**2 * spectrum.gain * true_gain
        variance = weight**2 * spectrum.gain * self.noise
        return np.sum((np.maximum(bias, 0) * self.signal + variance) * spectrum.sample_counts, -1)


class ErrorModels:
    """Three nested models of one spectrum. Each is fitted when it is first needed."""

    def __init__(self, spectrum: Spectrum, bounds: NoiseBounds):
        self.spectrum, self.bounds = spectrum, bounds

    @functools.cached_property
    def white(self) -> Fit:
        """White noise of the stated level, and the given PSF."""
        return _SpectralModel(self.spectrum, self.bounds, is_dilated=False, is_coloured=False).fit()

    @functools.cached_property
    def dilated(self) -> Fit:
        """White noise of any level, and a PSF of any width."""
        return _SpectralModel(self.spectrum, self.bounds, is_dilated=True, is_coloured=False).fit()

    @functools.cached_property
    def coloured(self) -> Fit:
        """Coloured noise, and a PSF of any width."""
        return _SpectralModel(self.spectrum, self.bounds, is_dilated=True, is_coloured=True).fit()

    def select_decisive(self) -> Fit | None:
        """Return a model that fits far better than any with the given noise and PSF, or None."""
        if self.white.cost < _DECISIVE_COST_DECREASE:
            return None
        fit = self._select_alternative(self.white.cost)
        max_cost = min(self.white.cost - _DECISIVE_COST_DECREASE, self.white.cost / 2)
        return fit if fit is not None and fit.cost < max_cost else None

    def select_against(self, prior_power: Binned, variance: float) -> Fit | None:
        """Return the simplest model that fits, or None unless the data reject the given one.

        Args:
            prior_power: The spectrum of the given model's prior.
            variance: The variance of the given model's white noise.
        """
        expected = prior_power * _interpolate_gain(self.spectrum.windowed_gains, 1.0) + variance
        given_cost = np.sum(_compute_deviance_residuals(self.spectrum, expected) ** 2) / 2
        if given_cost < len(expected) / 2:  # A correct model costs at most this, on average.
            return None
        null_cost = min(given_cost, self.white.cost)
        if (fit := self._select_alternative(null_cost)) is not None:
            # The risk under a model that misfits too is no better a guide than the evidence.
            return fit if fit.cost < max(len(expected), null_cost / 2) else None
        # A prior that is too rough absorbs white noise, and a free noise level then goes to zero.
        is_noise_absorbed = variance < self.white.noise[0] / 2
        is_rejected = self.white.cost < given_cost - _MIN_COST_DECREASE
        return self.white if is_noise_absorbed and is_rejected else None

    def _select_alternative(self, null_cost: float) -> Fit | None:
        gain, threshold = self.spectrum.gain, _MIN_COST_DECREASE
        has_stop_band = gain.min() < _STOP_BAND_GAIN * gain.max()
        if has_stop_band and not self.bounds.is_signal_sparse:
            threshold = _MIN_COST_DECREASE_WITH_STOP_BAND
        max_cost = min(null_cost, self.dilated.cost + _MIN_COST_DECREASE) - threshold
        if self.bounds.may_be_coloured and self.coloured.cost < max_cost:
            if has_stop_band:
                return self.coloured
            return self.coloured._replace(noise=_AMBIGUOUS_NOISE_FRACTION * self.coloured.noise)
        return self.dilated if self.dilated.cost < null_cost - _MIN_COST_DECREASE else None


class _Parameter(NamedTuple):
    """A Student-t prior with 3 degrees of freedom if `is_heavy_tailed`, else a Gaussian one."""

    centre: float
    scale: float
    low: float = -np.inf
    high: float = np.inf
    is_heavy_tailed: bool = False


class _SpectralModel:
    """One family of spectra. Its amplitudes are relative to the data's, so units do not matter."""

    def __init__(
        self, spectrum: Spectrum, bounds: NoiseBounds, is_dilated: bool, is_coloured: bool
    ):
        self.spectrum, self.bounds = spectrum, bounds
        self.radius_squared = np.maximum(np.sum(spectrum.frequencies**2, 0), 1e-12)
        self.order = np.argsort(self.radius_squared)
        log_ratios = np.log(np.sqrt(self.radius_squared) / np.array(_BUMP_FREQUENCIES)[:, None])
        self.bumps = np.exp(-2 * log_ratios**2)
        axis_count = len(spectrum.frequencies)
        exponent = (axis_count + 1) / 2
        amplitudes = spectrum.power / spectrum.gain * self.radius_squared**exponent
        self.signal_unit = np.median(amplitudes[self.order[: 2 * _LOW_BIN_COUNT]])
        self.noise_unit = np.quantile(spectrum.power, 0.05)

        self.parameters = {
            "log_signal": _Parameter(0, 10, -40, 40),
            "exponent": _Parameter(exponent, 0.5, 0, 8, is_heavy_tailed=True),
            "log_knee": _Parameter(-3, 1.5, -8, 3),
            "aliasing": _Parameter(0.3, 0.5, 0, 1),
            "roll_off": _Parameter(0, 0.15, 0, 30, is_heavy_tailed=True),
            "obliqueness": _Parameter(0, 1, -5, 5),
            **{f"log_aspect_{axis}": _Parameter(0, 0.5, -8, 8) for axis in range(1, axis_count)},
            **{f"bump_{index}": _Parameter(0, 0.5, -8, 8) for index in range(len(self.bumps))},
        }
        if is_dilated or bounds.stated is None:
            self.parameters["log_white"] = _Parameter(0, 10, -12, 12)
        if is_dilated:
            self.parameters["log_psf_scale"] = _Parameter(0, 0.12, *np.log(PSF_SCALES[[0, -1]]))
        if is_coloured:
            self.parameters |= {
                "log_coloured": _Parameter(0, 10, -12, 30),
                "log_bandwidth": _Parameter(math.log(1.3), 0.3, math.log(0.3), math.log(4)),
                "noise_exponent": _Parameter(1, 0.2, 0.5, 4),
                "noise_log_aspect": _Parameter(0, 0.2, -4, 4, is_heavy_tailed=True),
                "noise_obliqueness": _Parameter(0, 0.3, -0.9, 2),
            }
        self.prior = _Parameter(*np.array(list(self.parameters.values())).T)

    def fit(self) -> Fit:
        """Return the best of the local minima that a few starts reach."""

        def compute_jacobian(point: np.ndarray) -> np.ndarray:
            steps = _DIFFERENCE_STEP * np.eye(len(point) + 1, len(point), -1)
            residuals = self._compute_residuals(point + steps)
            return (residuals[1:] - residuals[0]).T / _DIFFERENCE_STEP

        results = [
            scipy.optimize.least_squares(
                lambda point: self._compute_residuals(point[None])[0],
                np.clip(start, self.prior.low + 0.01, self.prior.high - 0.01),
                compute_jacobian,
                (self.prior.low, self.prior.high),
                ftol=1e-4,
                max_nfev=60,
            )
            for start in self._get_starts()
        ]
        best = min(results, key=lambda result: result.cost)
        signal, noise, psf_scale = self._evaluate(best.x[None])
        return Fit(best.cost, signal[0], noise[0], psf_scale[0])

    def _get_starts(self) -> list[list[float]]:
        changes: list[dict[str, float]] = [{}]
        if "log_coloured" in self.parameters:
            changes = []
            radius = np.linalg.norm(self.spectrum.data_frequencies, axis=0)
            for bandwidth, log_psf_scale in (1.0, 0.0), (2.0, -0.12), (0.6, 0.1):
                power = self.spectrum.power[np.argsort(abs(radius - bandwidth))[:20]]
                changes.append(
                    {
                        "log_bandwidth": math.log(bandwidth),
                        "log_psf_scale": log_psf_scale,
                        "log_coloured": np.mean(np.log(power / self.noise_unit)),
                    }
                )
        elif "log_psf_scale" in self.parameters:
            changes = [{"log_psf_scale": -0.12}, {"log_psf_scale": 0.1}]
        return [[c.get(name, p.centre) for name, p in self.parameters.items()] for c in changes]

    def _evaluate(self, points: Float[np.ndarray, "batch k"]) -> tuple[Binned, Binned, np.ndarray]:
        """Return S, N and s."""
        values = dict(zip(self.parameters, points.T[..., None], strict=True))
        squares = self.spectrum.frequencies**2
        laplacian = 4 * np.sin(self.spectrum.frequencies / 2) ** 2
        distance = sum(
            np.exp(values.get(f"log_aspect_{axis}", 0))
            * (squares[axis] + values["aliasing"] * (laplacian[axis] - squares[axis]))
            for axis in range(len(squares))
        )
        knee = np.exp(2 * values["log_knee"])
        signal = self.signal_unit * np.exp(
            values["log_signal"]
            - values["exponent"] * np.log((knee + distance) / (knee + 1))
            - values["roll_off"] * self.radius_squared
            + values["obliqueness"] * _compute_obliqueness(squares)
            + sum(values[f"bump_{index}"] * bump for index, bump in enumerate(self.bumps))
        )
        noise = np.zeros_like(signal)
        if "log_white" in values:
            noise += self.noise_unit * np.exp(values["log_white"])
        else:
            noise += self.bounds.stated
        if "log_coloured" in values:
            squares = self.spectrum.data_frequencies**2
            distance = squares[0] * np.exp(values["noise_log_aspect"]) + squares[1:].sum(0)
            distance *= 1 + values["noise_obliqueness"] * _compute_obliqueness(squares)
            decay = (distance * np.exp(-2 * values["log_bandwidth"])) ** values["noise_exponent"]
            noise += self.noise_unit * np.exp(values["log_coloured"] - decay)
        return signal, noise, np.exp(values.get("log_psf_scale", np.zeros((len(points), 1))))[:, 0]

    def _compute_residuals(self, points: Float[np.ndarray, "batch k"]) -> np.ndarray:
        """Return, for each point, residuals whose half sum of squares is the cost."""
        spectrum, bounds = self.spectrum, self.bounds
        signal, noise, psf_scale = self._evaluate(points)
        expected = signal * _interpolate_gain(spectrum.windowed_gains, psf_scale) + noise
        deviations = (points - self.prior.centre) / self.prior.scale
        heavy_tailed = np.sign(deviations) * np.sqrt(4 * np.log1p(deviations**2 / 3))
        penalties = []
        if "log_psf_scale" in self.parameters:
            variance = np.average(noise, 1, spectrum.sample_counts)
            penalties.append(np.log(np.maximum(variance / bounds.maximum, 1)) / _VARIANCE_TOLERANCE)
            if bounds.stated is not None:
                shortfall = np.log(np.minimum(variance / bounds.stated, 1))
                penalties.append(shortfall / _VARIANCE_TOLERANCE)
        if "log_coloured" in self.parameters:
            noise_fraction = np.mean((noise / expected)[:, self.order[:_LOW_BIN_COUNT]], 1)
            penalties.append(np.sqrt(2 * _LOW_FREQUENCY_NOISE_COST * noise_fraction))
        return np.column_stack(
            [
                _compute_deviance_residuals(spectrum, expected),
                np.where(self.prior.is_heavy_tailed, heavy_tailed, deviations),
                *penalties,
            ]
        )


def _compute_deviance_residuals(spectrum: Spectrum, expected: Binned) -> Binned:
    """Return the signed roots of twice the negative Whittle log-likelihood ratio of each bin."""
    sample_counts = 1 / (1 / spectrum.sample_counts + _MODEL_TOLERANCE**2 / 2)
    ratio = spectrum.power / expected
    deviance = sample_counts * np.maximum(ratio - 1 - np.log(ratio), 0)
    return np.sign(ratio - 1) * np.sqrt(deviance)


def _compute_obliqueness(squared_frequencies: Float[np.ndarray, "axes bins"]) -> Binned:
    """Return 0 along an axis, rising to 1 − 1 / axes on the diagonal."""
    total = np.maximum(squared_frequencies.sum(0), 1e-12)
    return 1 - np.sum((squared_frequencies / total) ** 2, 0)


def _interpolate_gain(table: Float[np.ndarray, "scales bins"], scale: float | np.ndarray) -> Binned:
    position = np.interp(scale, PSF_SCALES, np.arange(len(PSF_SCALES)))
    index = np.minimum(np.floor(position).astype(int), len(PSF_SCALES) - 2)
    fraction = (position - index)[..., None]
    return (1 - fraction) * table[index] + fraction * table[index + 1]
