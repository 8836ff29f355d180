"""The cost of tuning a Matérn prior and of its standard deviations, in solves."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import mapjax as mj

from .timing import print_header, print_row

STD, KEY = 0.01, jax.random.key(0)
DRAWS, TIMED_DRAWS = 240, 24


def problems(side: int) -> dict[str, Callable[[], mj.Posterior]]:
    """Data from one Matérn field, under a prior whose parameters are far from the truth."""
    grid, random = mj.Grid((side, side)), np.random.default_rng(0)
    truth = mj.priors.Matern(grid, 1.5, 0.05, 0.3, 0.5).sample(KEY)
    blur = mj.operators.Blur(grid, mj.operators.gaussian_psf(2.0))
    seen = random.random(grid.shape) > 0.3

    def posterior(forward: Any, boundary: str, mask: Any = None) -> mj.Posterior:
        clean = np.asarray(forward(truth))
        data = clean + STD * np.random.default_rng(1).standard_normal(clean.shape, np.float32)
        prior = mj.priors.Matern(grid, 1.5, 1e-3, 300.0, boundary=boundary)
        return mj.Posterior(prior, mj.likelihoods.Gaussian(forward, data, STD, mask=mask))

    def flow() -> mj.Posterior:
        small = mj.Grid((64, 64))
        darcy = mj.operators.Darcy(small, random.uniform(0.05, 0.95, (100, 2)), source=10.0)
        clean = np.asarray(darcy(mj.priors.Matern(small, 1.5, 0.05, 0.3, 0.5).sample(KEY)))
        std = 0.003 * clean.mean()
        data = clean + std * random.standard_normal(100, np.float32)
        prior = mj.priors.Matern(small, 1.5, 1e-3, 300.0)
        return mj.Posterior(prior, mj.likelihoods.Gaussian(darcy, data, std))

    def points(count: int) -> mj.operators.Points:
        return mj.operators.Points(grid, np.random.default_rng(2).random((count, 2)))

    return {
        "blur; neumann": lambda: posterior(blur, "neumann"),
        "blur; free": lambda: posterior(blur, "free"),
        "blur, 30% missing; neumann": lambda: posterior(blur, "neumann", seen),
        "blur, 30% missing; free": lambda: posterior(blur, "free", seen),
        "200 points; free": lambda: posterior(points(200), "free"),
        "2,000 points; free": lambda: posterior(points(2000), "free"),
        "Darcy, 100 pressures, 64²; free": flow,
    }


def timed(call: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, the seconds of the first call, and the median of those in the next second."""
    times = []
    while len(times) < 2 or sum(times[1:]) < 1:
        began = time.perf_counter()
        result = jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return result, times[0], float(np.median(times[1:]))


def tuning_row(label: str, posterior: mj.Posterior) -> None:
    tuned, first, later = timed(lambda: mj.tune(posterior, progress=False))
    _, _, solve = timed(lambda: mj.solve(tuned, progress=False))
    found = f"{tuned.prior.length:.3f}, {tuned.prior.std:.2f}"
    cells = f"{solve:.3g} s", f"{later:.3g} s", f"{later / solve:.1f}", f"{first:.3g} s"
    print_row(label, *cells, found)


def spread_row(label: str, posterior: mj.Posterior) -> None:
    given = posterior.prior
    prior = mj.priors.Matern(given.grid, 1.5, 0.05, 0.3, 0.5, given.boundary)
    posterior = mj.Posterior(prior, posterior.potential)
    solution, _, solve = timed(lambda: mj.solve(posterior, progress=False))

    def deviations(samples: int) -> jax.Array:
        keywords = {"key": KEY, "samples": samples, "progress": False}
        return mj.laplace_approximation(posterior, solution, **keywords).std_error

    error, first, seconds = timed(lambda: deviations(2))
    method = "exact"
    if np.any(error):
        began = time.perf_counter()
        deviations(TIMED_DRAWS)
        each = (time.perf_counter() - began - seconds) / (TIMED_DRAWS - 2)
        first, seconds = (start + (DRAWS - 2) * each for start in (first, seconds))
        method = f"{DRAWS} draws"
    cells = f"{solve:.3g} s", f"{seconds:.3g} s", f"{seconds / solve:.1f}", f"{first:.3g} s"
    print_row(label, *cells, method)


def evidence() -> None:
    """`tune` at 512², from a length 50 times too short and a std 1,000 times too large."""
    print_header("512²", "solve", "tune", "in solves", "first tune", "length (0.05), std (0.3)")
    for label, build in problems(512).items():
        tuning_row(label, build())


def deviations() -> None:
    """Pointwise standard deviations at 512². The time of all the draws follows from a tenth."""
    print_header("512²", "solve", "std", "in solves", "first call", "method")
    for label, build in problems(512).items():
        spread_row(label, build())


def main() -> None:
    evidence()
    deviations()


if __name__ == "__main__":
    main()
