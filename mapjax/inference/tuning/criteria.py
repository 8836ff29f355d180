"""Criteria for the scale under Gaussian noise.

Weakening the prior by one index lowers the sum of squared residuals S, and raises the degrees of
freedom d. Stein's estimate of the error in predicting new data is S + 2 σ² d, so the step pays if

    −ΔS / (2 σ² Δd) > 1.

Each criterion returns such a ratio for the step from `index` to `index + 1`. They differ in σ².
"""

import math

import numpy as np

from .trials import Trial, TrialSequence

GCV_ROBUSTNESS = 0.5
"""The weight of ‖J‖² in robust GCV. Plain GCV is so flat near d = m that it may choose no prior."""

MAX_DOF_FRACTION = 0.99
"""Above this d / m, the sampling error of d exceeds m − d."""

MAX_BAND_DOF_FRACTION = 0.9
"""Above this d / m in a band, its residual reflects the prior's weight and not the noise."""

MAX_NOISE_BAND_DOF_FRACTION = 0.3
"""Below this d / m in a band, its residual is almost all noise."""

MIN_VARIANCE_FRACTION = 0.85
"""Stein's estimate stops once S / (m − d) is this fraction of σ², so that a σ² that is slightly too
low, or quantised data, cannot lead it to no prior at all. At the best scale it is 0.9 to 1.05."""

GROWTH_RANGE = (0.6, 2.7)
"""Beside a plateau, the change of u jumps for reasons that have nothing to do with errors."""

MIN_RELATIVE_DECREASE = 1e-3
"""A step that lowers S by less lies on a plateau."""


class Step:
    """The two trials at `index` and `index + 1`, and the criteria for the step between them."""

    def __init__(self, trials: TrialSequence, index: int):
        self.trials, self.index, self.probe = trials, index, trials.probe
        for end in sorted((index, index + 1), key=abs):
            trials.get_trial(end)
        self.ends = trials.get_trial(index), trials.get_trial(index + 1)
        self.band_sizes = np.concatenate(self.probe.band_sizes)
        self.squares = np.array([trial.squares.sum() for trial in self.ends])
        self.dof_fractions = np.array([t.dof.sum() for t in self.ends]) / self.probe.data_count

    def get_limit_ratio(self) -> float | None:
        """Return 0 beyond what a solve resolves, NaN on a plateau, and otherwise None."""
        is_exact = self.squares[1] < self.probe.data_count * self.probe.min_residual**2
        if is_exact or self.dof_fractions[1] > MAX_DOF_FRACTION:
            return 0
        return None if self.squares[1] < (1 - MIN_RELATIVE_DECREASE) * self.squares[0] else math.nan

    def compute_stein_ratio(self, variances: np.ndarray | float) -> float:
        """Return −ΔS / (2 Σ σ² Δd), for a variance σ² in each band."""
        first, second = self.ends
        increase = 2 * np.sum(variances * (second.dof - first.dof))
        return _compute_quotient(self.squares[0] - self.squares[1], increase)

    def compute_bounded_ratio(self, variances: np.ndarray | float) -> float:
        """Return the Stein ratio, limited by MIN_VARIANCE_FRACTION."""
        expected = [np.sum(variances * (self.band_sizes - trial.dof)) for trial in self.ends]
        fraction = math.sqrt(_compute_quotient(self.squares.prod(), math.prod(expected)))
        return min(self.compute_stein_ratio(variances), fraction / MIN_VARIANCE_FRACTION)

    def compute_gcv_ratio(self) -> float:
        """Compare the changes in the two factors of S · (1 + ‖J‖² / 2m) / (m − d)²."""
        gains = np.array([trial.gain for trial in self.ends]) / self.probe.data_count
        spare = np.maximum(1 - self.dof_fractions, 1 - MAX_DOF_FRACTION)
        penalties = (1 + GCV_ROBUSTNESS * gains) / spare**2
        return _compute_quotient(-np.diff(np.log(self.squares))[0], np.diff(np.log(penalties))[0])

    def compute_growth(self) -> float:
        """Return the change of u in this step over that in the previous one.

        It exceeds 1 once errors are amplified, whatever their cause, and the quasi-optimality
        criterion stops where it is 1.
        """
        change, previous = (self.trials.get_change(self.index - lag).in_solution for lag in (0, 1))
        return float(np.clip(_compute_quotient(change, previous), *GROWTH_RANGE))

    def compute_amplification(self, constant_gain: float) -> float:
        """Return how many times the data attenuate this step's change more than a constant."""
        change = self.trials.get_change(self.index)
        return _compute_quotient(constant_gain * change.in_solution, change.in_data)

    def compute_concentration(self) -> float:
        """Return the factor by which σ² is larger where the residual is, than on average."""
        return math.sqrt(math.prod(trial.concentration for trial in self.ends))

    def compute_spectral_tilt(self) -> float:
        """Return the largest variance over the finest one, among the bands with little signal."""
        variances = self.estimate_variances(MAX_NOISE_BAND_DOF_FRACTION)
        return _compute_quotient(variances.max(), variances.min())

    def estimate_variances(self, max_dof_fraction: float = MAX_BAND_DOF_FRACTION) -> np.ndarray:
        """Estimate the noise spectrum from the residuals, midway through the step."""
        first, second = (self._estimate_spectrum(trial, max_dof_fraction) for trial in self.ends)
        return np.sqrt(first * second)

    def _estimate_spectrum(self, trial: Trial, max_dof_fraction: float) -> np.ndarray:
        """Return S / (m − d) in each band, raised so that it does not increase with frequency.

        Noise that is filtered, resampled or compressed has such a spectrum. The bands in which
        d / m exceeds `max_dof_fraction` take the largest level of the finer ones.
        """
        dof_fractions = trial.dof / self.band_sizes
        spare = self.band_sizes * np.maximum(1 - dof_fractions, 1 - MAX_DOF_FRACTION)
        ends = np.cumsum([len(sizes) for sizes in self.probe.band_sizes])
        is_visible = dof_fractions < max_dof_fraction
        is_visible[ends - 1] = True
        spectra = np.split(is_visible * trial.squares / spare, ends[:-1])
        return np.concatenate([np.maximum.accumulate(x[::-1])[::-1] for x in spectra])


def _compute_quotient(numerator: float, denominator: float) -> float:
    """A denominator that sampling error has made zero or negative counts as tiny."""
    return float(numerator / denominator) if denominator > 0 else math.inf
