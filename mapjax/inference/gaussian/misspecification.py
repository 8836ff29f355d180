"""Parameters that minimise the expected error, where the data contradict the white-noise model.

The evidence takes correlated noise, or the effect of a wrong PSF, for signal. If the periodogram of
the data rejects the evidence's model, a richer one is fitted to it. The posterior keeps its white
noise and its operator, and gets the parameters with the least expected error under that model.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable

import jax
import numpy as np
import scipy
from jaxtyping import Float

from ...inputs import cast, replaced
from ...likelihoods import Gaussian
from ...likelihoods.base import terms_of
from ...operators import AbstractOperator
from ...operators.tomography import AbstractProjector
from ...posterior import Posterior
from ...priors import AbstractPrior, Matern
from ...solvers import solve
from ..noise import estimate_noise
from .error_model import Binned, ErrorModels, Fit, NoiseBounds
from .newton import Box
from .parameters import Layout
from .periodogram import Spectrum, measure_convolution, measure_operator

_MIN_DATA_COUNT = 1024
_MIN_AXIS_LENGTH = 16  # Of at least one axis of the data.
_MIN_OBSERVED_FRACTION = 0.7
_MIN_EXACT_FRACTION = 0.95  # Below it, imputation errors alone can cause a weak rejection.
_MAX_VARIANCE_RATIO = 10  # Between the 90th and the 10th percentile of the stated variances.
_MAX_IMPUTATION_ROUNDS = 4
_MAX_IMPUTATION_STEPS = 200
_MIN_RELATIVE_STD = 1e-3  # Of the noise in the imputation, which keeps its solve well conditioned.
_DRAW_COUNT = 4
_NEIGHBOURHOOD_SIZE = 64  # Samples.
_SPARSE_VARIANCE_RATIO = 0.02  # Of the median local variance to the mean one.
_LOG_RATIO_CHANGES = np.arange(-40, 15, 0.1)
_LENGTHS_IN_CELLS = (2, 4, 8, 16, 32)
_MIN_RISK_RATIO = 1.05  # A smaller predicted improvement (0.2 dB) leaves the evidence's answer.
_RISK_TOLERANCE = 1.005  # Within it the shortest length is chosen, whose padding costs least.
_ALIAS_ORDERS = range(-2, 3)


@dataclasses.dataclass(frozen=True)
class Corrector:
    """The spectrum of a linear Gaussian model's data, and the parameters that it calls for."""

    posterior: Posterior
    layout: Layout
    box: Box
    is_observed: np.ndarray
    guess: np.ndarray
    """The parameters at which the spectrum was measured."""
    models: ErrorModels

    def replace_evidence(self) -> np.ndarray | None:
        """Return corrected parameters if the data decisively reject every white-noise model.

        The evidence then has its maximum at an ill-conditioned model, which is slow to reach.
        """
        fit = self.models.select_decisive()
        return None if fit is None else self._minimise_risk(fit, self.guess, 0)

    def correct_evidence(self, vector: np.ndarray) -> np.ndarray:
        """Return `vector`, which maximises the evidence, unless the data reject its model."""
        if self.is_observed.mean() < _MIN_EXACT_FRACTION:
            return vector
        fit = self.models.select_against(
            self._compute_prior_power(vector), self._compute_variance(vector)
        )
        return vector if fit is None else self._minimise_risk(fit, vector, _MIN_RISK_RATIO)

    def _compute_variance(self, vector: np.ndarray) -> float:
        """Return the mean noise variance with these parameters."""
        (likelihood,) = terms_of(self.posterior.potential)
        stated = float(_get_variances(likelihood, self.is_observed).mean())  # type: ignore[arg-type]
        parameter = math.exp(2 * self.layout.split(vector).noise.sum())
        return stated + parameter if self.layout.nugget else stated * parameter

    def _compute_prior_power(self, vector: np.ndarray) -> Binned:
        prior, spectrum = self.posterior.prior, self.models.spectrum
        groups = self.layout.split(vector)
        if not isinstance(prior, Matern):
            log_factor = groups.size.sum() - self.layout.split(self.guess).size.sum()
            return math.exp(2 * log_factor) * spectrum.prior_power
        length = np.exp(groups.length) if groups.length.size else np.asarray(prior.length, float)
        power = _compute_matern_power(prior, length, spectrum.frequencies)
        return math.exp(2 * groups.size.sum()) * power

    def _minimise_risk(self, fit: Fit, vector: np.ndarray, min_risk_ratio: float) -> np.ndarray:
        """Return the minimiser under `fit`, or `vector` if within `min_risk_ratio` of it."""
        layout, spectrum = self.layout, self.models.spectrum
        variance = self._compute_variance(vector)
        log_lengths = _get_log_lengths(self.posterior.prior, layout, self.box)
        candidates = np.tile(vector, (len(log_lengths) + 1, 1))
        for candidate, log_length in zip(candidates[:-1], log_lengths, strict=True):
            layout.split(candidate).length[:] = log_length
        ratios = [self._compute_prior_power(candidate) / variance for candidate in candidates]
        factors = np.exp(_LOG_RATIO_CHANGES)[:, None]
        risks = np.array([fit.compute_risk(spectrum, factors * ratio) for ratio in ratios])
        if fit.compute_risk(spectrum, ratios[-1]) < min_risk_ratio * risks.min():
            return vector
        index = int(np.argmax(risks.min(1) <= _RISK_TOLERANCE * risks.min()))
        result, log_ratio_change = candidates[index], _LOG_RATIO_CHANGES[risks[index].argmin()]
        groups = layout.split(result)

        # Only the ratio of the prior's variance to the noise's affects the estimate. If both are
        # free, the noise gets the variance that was fitted.
        if layout.noisy:
            target = variance * math.exp(-log_ratio_change)
            if layout.counts.size:
                target = float(np.average(fit.noise, weights=spectrum.sample_counts))
            if layout.nugget:
                stated = variance - math.exp(2 * groups.noise[0])
                groups.noise[:] = math.log(max(target - stated, 1e-6 * target)) / 2
            else:
                groups.noise[:] += math.log(target / variance) / 2
            log_ratio_change += math.log(self._compute_variance(result) / variance)
        groups.size[:] += log_ratio_change / 2
        return result


def build_corrector(
    posterior: Posterior, layout: Layout, guess: np.ndarray, box: Box, is_observed: np.ndarray
) -> Corrector | None:
    """Return the corrector, or None if the data have no spectrum or no scale is free.

    Args:
        posterior: A linear Gaussian model.
        layout: Its free parameters.
        guess: Rough values for them.
        box: Their bounds.
        is_observed: For each datum in C order, whether it counts.
    """
    if not (layout.counts.size or layout.counts.noise) or not _has_gridded_data(posterior):
        return None
    (likelihood,) = terms_of(posterior.potential)
    assert isinstance(likelihood, Gaussian)
    is_observed = is_observed.reshape(likelihood.data.shape)
    variances = _get_variances(likelihood, is_observed)
    low, high = np.quantile(variances, [0.1, 0.9])
    if is_observed.mean() < _MIN_OBSERVED_FRACTION or high > _MAX_VARIANCE_RATIO * low:
        return None
    prior = layout.posterior_at(posterior, guess).prior
    stated_variance = None if layout.noisy else float(variances.mean())
    residual, spectrum = _measure_residual(prior, likelihood, is_observed, stated_variance)
    if not np.all((spectrum.power > 0) & np.isfinite(spectrum.power)):  # Constant data.
        return None
    is_sinogram = isinstance(likelihood.forward, AbstractProjector)
    models = ErrorModels(spectrum, _estimate_noise_bounds(residual, stated_variance, is_sinogram))
    return Corrector(posterior, layout, box, is_observed, guess, models)


def _has_gridded_data(posterior: Posterior) -> bool:
    """Return whether the data are one real image, signal, volume or sinogram with a `std`."""
    likelihood, *others = terms_of(posterior.potential)
    if others or not isinstance(likelihood, Gaussian) or likelihood.std is None:
        return False
    operator = likelihood.forward
    assert isinstance(operator, AbstractOperator)
    return (
        (operator.output_grid is not None or isinstance(operator, AbstractProjector))
        and not posterior.has_complex_data
        and likelihood.data.size >= _MIN_DATA_COUNT
        and max(likelihood.data.shape) >= _MIN_AXIS_LENGTH
    )


def _get_variances(likelihood: Gaussian, is_observed: np.ndarray) -> np.ndarray:
    return np.broadcast_to(np.asarray(likelihood.std, float), is_observed.shape)[is_observed] ** 2


def _measure_residual(
    prior: AbstractPrior,
    likelihood: Gaussian,
    is_observed: np.ndarray,
    stated_variance: float | None,
) -> tuple[np.ndarray, Spectrum]:
    """Return the data less the prediction of the prior's mean, and their spectrum."""
    operator, dtype = likelihood.forward, likelihood.data.dtype
    assert isinstance(operator, AbstractOperator)
    filtering = operator.as_filtering()
    if filtering is not None and filtering.gain is not None and filtering.gain.dtype != bool:
        filtering = None
    # A `Mask` in the operator is left out, since its gaps are imputed.
    forward: Callable = operator if filtering is None else filtering.convolution or (lambda u: u)

    def apply_operator(u: np.ndarray) -> np.ndarray:
        return np.asarray(forward(jax.device_put(np.asarray(u, dtype))), float)

    data = np.asarray(likelihood.data, float)
    if not is_observed.all():
        data = _impute_gaps(prior, likelihood, is_observed, stated_variance, apply_operator)
    mean = np.asarray(prior.mean, float)
    if mean.ndim or filtering is None or getattr(filtering.convolution, "boundary", "") == "zero":
        data = data - apply_operator(np.broadcast_to(mean, prior.shape))
    draw_count = 0 if isinstance(prior, Matern) else _DRAW_COUNT
    draws = [np.asarray(prior.sample(jax.random.key(seed))) - mean for seed in range(draw_count)]
    if filtering is None:
        return data, measure_operator(data, apply_operator, prior.shape, draws)
    convolution = filtering.convolution
    kernel = np.ones((1,) * data.ndim) if convolution is None else convolution.kernel
    return data, measure_convolution(data, np.asarray(kernel, float), draws)


def _impute_gaps(
    prior: AbstractPrior,
    likelihood: Gaussian,
    is_observed: np.ndarray,
    stated_variance: float | None,
    apply_operator: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Return the data with a prediction plus white noise in each gap.

    Zeros would leak the signal's power to all frequencies. Scattered gaps inflate the estimate of
    the noise level, so it is repeated on the imputed data until it stops falling.
    """
    data = np.asarray(likelihood.data, float)
    min_std = _MIN_RELATIVE_STD * data[is_observed].std() or 1
    noise_std = min(estimate_noise(data, mask=is_observed), math.sqrt(stated_variance or math.inf))
    for _ in range(_MAX_IMPUTATION_ROUNDS):
        std = cast(np.array(max(noise_std, min_std)), likelihood.data.dtype)
        posterior = Posterior(prior, replaced(likelihood, std=std))
        solution = solve(posterior, max_steps=_MAX_IMPUTATION_STEPS, throw=False, progress=False)
        data = np.where(is_observed, data, apply_operator(np.asarray(solution.value)))
        estimate = estimate_noise(data) / math.sqrt(is_observed.mean())
        previous_std, noise_std = noise_std, min(noise_std, estimate)
        if noise_std > 0.8 * previous_std:
            break
    return data + ~is_observed * noise_std * np.random.default_rng(0).normal(size=data.shape)


def _estimate_noise_bounds(
    data: np.ndarray, stated_variance: float | None, is_sinogram: bool
) -> NoiseBounds:
    """Bound the noise by the median local variance, which isolated sources do not raise."""
    size = round(_NEIGHBOURHOOD_SIZE ** (1 / sum(n > 1 for n in data.shape)))
    centred = data - data.mean()
    local_mean = scipy.ndimage.uniform_filter(centred, size)
    variances = scipy.ndimage.uniform_filter(centred**2, size) - local_mean**2
    # Constant regions, from padding or saturation, say nothing of the noise elsewhere.
    median = float(np.median(variances[variances > 1e-9 * variances.max()]))
    return NoiseBounds(
        stated=stated_variance,
        maximum=2 * median,  # Correlation hides up to half the variance from a neighbourhood.
        # The edges of an object put power outside a sinogram's bow tie, as coloured noise would.
        may_be_coloured=not is_sinogram,
        is_signal_sparse=median < _SPARSE_VARIANCE_RATIO * variances.mean(),
    )


def _get_log_lengths(prior: AbstractPrior, layout: Layout, box: Box) -> list[np.ndarray]:
    """Return the candidates for a free length, in increasing order."""
    if not layout.counts.length:
        return []
    assert isinstance(prior, Matern)
    spacing = np.array(prior.grid.spacing) if prior.length.ndim else min(prior.grid.spacing)
    low, high = (layout.split(bound).length for bound in box)
    cell_counts = [n for n in _LENGTHS_IN_CELLS if n <= max(prior.shape) / 2]
    return [np.clip(np.log(n * spacing), low, high) for n in cell_counts]


def _compute_matern_power(
    prior: Matern, length: np.ndarray, frequencies: Float[np.ndarray, "axes bins"]
) -> Binned:
    """Return the spectral density of `prior` with this `length`, summed over its aliases."""
    is_extended = np.array(prior.shape) > 1
    lengths = (length / np.array(prior.grid.spacing))[is_extended, None]
    smoothness, half_ndim = float(prior.smoothness), len(lengths) / 2
    density = np.zeros(frequencies.shape[1])
    for orders in itertools.product(_ALIAS_ORDERS, repeat=len(lengths)):
        scaled = lengths * (frequencies[is_extended] + 2 * np.pi * np.array(orders)[:, None])
        density += (1 + np.sum(scaled**2, 0) / (2 * smoothness)) ** -(smoothness + half_ndim)
    normaliser = (2 * np.pi / smoothness) ** half_ndim * scipy.special.poch(smoothness, half_ndim)
    return float(prior.std) ** 2 * normaliser * lengths.prod() * density
