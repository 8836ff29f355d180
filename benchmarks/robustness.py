"""`tune` under edge-preserving priors, on data whose errors are not white Gaussian noise."""

import collections
import sys
from typing import NamedTuple

import numpy as np

import mapjax as mj

from .study import find_best_psnr
from .timing import print_header, print_row
from .tuning_cases import Case, generate_cases


class Outcome(NamedTuple):
    """The PSNR of the baseline, at the tuned scale, and at the best scale for the truth."""

    baseline: float
    tuned: float
    best: float

    @property
    def loss(self) -> float:
        return max(self.best - self.tuned, 0)

    @property
    def is_harmful(self) -> bool:
        """Whether the result is worse than the baseline although some scale gains 1 dB."""
        return self.tuned < self.baseline <= self.best - 1


def evaluate_case(case: Case) -> Outcome:
    tuned = mj.tune(case.build_posterior(1), progress=False)
    tuned_psnr = case.compute_psnr(mj.solve(tuned, progress=False).value)
    best_psnr = find_best_psnr(case.build_posterior, case.compute_psnr, float(tuned.prior.scale))
    return Outcome(case.compute_psnr(case.baseline), tuned_psnr, best_psnr)


def print_summary(outcomes: list[tuple[Case, Outcome]]) -> None:
    groups = collections.defaultdict(list)
    for field in "operator", "prior", "error":
        for case, outcome in outcomes:
            groups[getattr(case, field)].append(outcome)
    groups["all"] = [outcome for _, outcome in outcomes]
    print_header("cases", "count", "median", "95th percentile", "worst", "worse than the input")
    for name, group in groups.items():
        quantiles = np.quantile([outcome.loss for outcome in group], [0.5, 0.95, 1])
        harmful_count = sum(outcome.is_harmful for outcome in group)
        print_row(name, len(group), *(f"{loss:.2f}" for loss in quantiles), harmful_count)


def measure_robustness(split: str = "test", seeds: tuple[int, ...] = (5, 6)) -> None:
    """Print the dB lost beside the best scale. Each case is logged to the standard error."""
    outcomes = []
    for case in (case for seed in seeds for case in generate_cases(split, seed)):
        outcomes.append((case, outcome := evaluate_case(case)))
        label = f"{case.operator}; {case.error}; {case.prior}; {case.description}"
        print(f"{label}: {np.round(outcome, 2)}, loss {outcome.loss:.2f}", file=sys.stderr)
    print_summary(outcomes)
