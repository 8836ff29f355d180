"""Selection of the scale and the noise level under Gaussian noise."""

import functools
import math
from collections.abc import Callable

import numpy as np
import scipy
from jaxtyping import PRNGKeyArray
from tqdm import tqdm

from ...posterior import Posterior
from ..discrete_noise import get_quantisation_std
from ..noise import NoiseLevel, noise_level
from .block_spectrum import SELECTION_BIAS, estimate_block_spectrum
from .criteria import MIN_RELATIVE_DECREASE, Step
from .psf_error import select_allowance
from .scaling import ScaleFamily, is_denoising
from .search import find_crossing
from .trials import Probe, TrialSequence

# The spectrum of the residual includes signal that the prior has removed. This fraction of it
# counts as noise where nothing contradicts white noise, and all of it where the residual's
# departure from white noise reaches the second constant. Both were chosen on development images.
WHITE_NOISE_FRACTION = 0.65
DECISIVE_DEPARTURE = 5

# The coloured criterion scatters by about a tenth from step to step. An objection within that must
# be confirmed by the next step, if GCV is this far from raising one.
MIN_DOUBTFUL_RATIO = 0.9
MIN_CLEAR_GCV_RATIO = 2


class RiskSearch:
    """The trials on one posterior with `Gaussian` likelihoods, and the searches over them.

    All noise levels are multiples of the stated level.

    Attributes:
        family: The posterior at each index.
        allowance: For an error of the PSF, or None if the data are not blurred.
        white_level: The level of white noise that the finest details of the data show.
        spectrum: The spectrum of small blocks of the data, if they lie on a grid.
    """

    def __init__(self, posterior: Posterior, key: PRNGKeyArray, progress_bar: tqdm):
        self.probe = probe = Probe(posterior, key)
        self.is_denoising = is_denoising(posterior)
        self.allowance = select_allowance(probe.model)
        self.constant_gain = probe.compute_constant_gain() if self.allowance else 0
        data = max(probe.data, key=lambda values: np.count_nonzero(np.isfinite(values)))
        data = data - np.nanmin(data)  # Exact zeros in signed data would count as missing.
        level = noise_level(data) or NoiseLevel(probe.data_size, 0, math.inf)
        self.white_level = level._replace(value=max(level.value, probe.min_residual))
        min_std = max(get_quantisation_std(data[np.isfinite(data)]), probe.min_residual)
        self.spectrum = spectrum = estimate_block_spectrum(data, min_std)
        # The criteria are reliable from a strong prior down, and errors that are not white exceed
        # `white_level`.
        start_level = self.white_level.value
        if spectrum is not None and not self.is_denoising:
            start_level = max(start_level, spectrum.detail_level)
        elif spectrum is not None and not spectrum.is_white:
            start_level = max(start_level, math.sqrt(spectrum.variances.max()))
        self.family = ScaleFamily(posterior, start_level, key)
        self.trials = TrialSequence(self.family, probe, progress_bar)

    def select_index(self, method: str | None, is_noise_stated: bool = True) -> float:
        """Return the best index by `method`, or by the default criterion if that is None.

        Raises:
            ValueError: No scale meets the discrepancy principle.
        """
        if method == "discrepancy":
            return self._solve_discrepancy()
        if method == "sure":
            return self._find_index(lambda step: step.compute_stein_ratio(1))
        if method == "gcv":
            return self._find_index(Step.compute_gcv_ratio)
        if not self.is_denoising:
            return self._find_index(self._compute_persistent_ratio)
        level = self.white_level
        variance = 1 if is_noise_stated and level.low <= 1 <= level.high else level.value**2
        return self._find_index(lambda step: self._compute_denoising_ratio(step, variance))

    def estimate_noise_factor(self, index: float) -> float:
        """Return √(S / (m − d)) near `index`. It includes the error of the forward model.

        Raises:
            ValueError: The residual is below what a solve resolves.
        """
        trial = self.trials.trials[min(self.trials.trials, key=lambda known: abs(known - index))]
        level = math.sqrt(trial.squares.sum() / max(self.probe.data_count - trial.dof.sum(), 1))
        # In denoising, a residual above the noise is signal that the prior has removed.
        if self.is_denoising and (self.spectrum is None or self.spectrum.is_white):
            level = min(level, self.white_level.value)
        if level <= self.probe.min_residual:
            raise ValueError('`data` show no noise, so "noise" cannot be `free`. Give its level.')
        return level

    def _find_index(self, compute_ratio: Callable[[Step], float]) -> float:
        def compute_step_ratio(index: int) -> float:
            step = Step(self.trials, index)
            limit = step.get_limit_ratio()
            return compute_ratio(step) if limit is None else limit

        return find_crossing(compute_step_ratio)[0] + 0.5  # A ratio belongs to its step's middle.

    def _solve_discrepancy(self) -> float:
        """Return the index at which S = m."""

        @functools.cache
        def compute_ratio(index: float) -> float:
            return self.trials.compute_squares(index) / self.probe.data_count

        def compute_ratio_or_plateau(index: int) -> float:
            ratio, previous = compute_ratio(index), compute_ratio(index - int(np.sign(index)))
            is_flat = index != 0 and math.isclose(ratio, previous, rel_tol=MIN_RELATIVE_DECREASE)
            return math.nan if is_flat else ratio

        index, is_root = find_crossing(compute_ratio_or_plateau)
        if not is_root:
            raise ValueError(
                "No scale leaves a residual equal to the stated noise, so `method` cannot be "
                '"discrepancy". Correct `std`, or omit `method`.'
            )
        low = math.floor(index)
        return scipy.optimize.brentq(lambda x: compute_ratio(x) - 1, low, low + 1, xtol=0.02)

    def _compute_denoising_ratio(self, step: Step, white_variance: float) -> float:
        """No band is free of signal, so the flattest blocks bound the noise spectrum."""
        ratio = step.compute_bounded_ratio(white_variance)
        if self.spectrum is None or self.spectrum.is_white:
            return ratio
        frequencies = np.concatenate([bands.frequencies for bands in self.probe.bands])
        low, high = self.spectrum.bound_noise(frequencies)
        variances = np.clip(SELECTION_BIAS * step.estimate_variances(), low, high)
        return min(ratio, step.compute_stein_ratio(variances))

    def _compute_persistent_ratio(self, step: Step) -> float:
        """Return the lesser of the GCV and coloured ratios, without isolated dips below 1."""
        ratio, gcv_ratio = self._compute_coloured_ratio(step), step.compute_gcv_ratio()
        if MIN_DOUBTFUL_RATIO < ratio <= 1 and gcv_ratio > MIN_CLEAR_GCV_RATIO:
            following = Step(self.trials, step.index + 1)
            if following.get_limit_ratio() is None:
                ratio = max(ratio, math.sqrt(ratio * self._compute_coloured_ratio(following)))
        return min(ratio, gcv_ratio)

    def _compute_coloured_ratio(self, step: Step) -> float:
        """Return Stein's ratio for the noise spectrum that the residual shows.

        Errors of compression or of the forward model gather at edges, as the degrees of freedom do,
        so the variance is raised by the residual's concentration. They also make u change faster
        with the scale: dividing by that growth combines Stein's estimate with quasi-optimality.
        """
        factor = self._estimate_noise_fraction(step) * step.compute_concentration()
        ratio = step.compute_stein_ratio(factor * step.estimate_variances()) / step.compute_growth()
        if self.allowance is None:
            return ratio
        amplification = step.compute_amplification(self.constant_gain)
        return ratio / self.allowance.compute_penalty(amplification)

    def _estimate_noise_fraction(self, step: Step) -> float:
        """Return the fraction of the residual's spectrum that counts as noise."""
        if self.allowance is None:
            # No band of k-space is free of signal, so nothing can confirm that its noise is white.
            # Projections amplify errors too little for caution to pay.
            return 1 if self.probe.model.has_complex_data else WHITE_NOISE_FRACTION
        departure = step.compute_spectral_tilt() * step.compute_concentration() ** 3
        evidence = min(max(math.log(departure, DECISIVE_DEPARTURE), 0), 1) ** 2
        return WHITE_NOISE_FRACTION + (1 - WHITE_NOISE_FRACTION) * evidence
