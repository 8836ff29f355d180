"""Matérn priors at 512², beside SciPy's preconditioned CG and kriging by Cholesky factorisation."""

import functools
from collections.abc import Callable

import jax
import numpy as np

import mapjax as mj

from .photographs import photograph
from .problem import Blurring
from .scipy_peer import BlurredField, SampledField, WhitenedField
from .timing import (
    ACCURACY,
    Timing,
    format_ratio,
    median_seconds,
    print_header,
    print_row,
    time_peer,
)

GRID, STD = mj.Grid((512, 512)), 0.01


@jax.enable_x64()
def compute_minimum(build_posterior: Callable[[], mj.Posterior], peer: WhitenedField) -> float:
    """Return the objective of `peer` at the coefficients of a tight solve in float64."""
    return peer.compute_objective(
        mj.solve(build_posterior(), tol=1e-5, progress=False).coefficients
    )


def compare_solvers(
    label: str,
    build_posterior: Callable[[], mj.Posterior],
    build_peer: Callable[[np.ndarray], WhitenedField],
) -> None:
    """Print one row. `build_peer` takes the prior's standard deviation for each frequency."""
    posterior = build_posterior()
    peer = build_peer(np.asarray(posterior.prior.synthesis().scales))
    minimum = compute_minimum(build_posterior, peer)

    def compute_excess(coefficients: np.ndarray) -> float:
        return peer.compute_objective(coefficients) / minimum - 1

    solution = mj.solve(posterior, progress=False)
    if not (excess := compute_excess(solution.coefficients)) <= ACCURACY:
        raise AssertionError(f"mapjax's excess is {excess:.1e}, above {ACCURACY}.")
    seconds = median_seconds(lambda: mj.solve(posterior, progress=False))
    ours, theirs = Timing(seconds, int(solution.steps)), time_peer(peer.solve, compute_excess)
    print_row(label, ours, theirs, format_ratio(theirs, ours))


def matern() -> None:
    """Blur with 30% of the pixels missing, and 2,000 scattered points."""
    print_header("Matérn", "mapjax", "SciPy", "ratio")
    random, truth = np.random.default_rng(0), photograph("camera") - 0.5

    psf, mask = np.asarray(mj.operators.gaussian_psf(2.0)), random.random(GRID.shape) > 0.3
    blurring = Blurring(psf, GRID.shape, "reflect")
    image = mask * (blurring(truth) + STD * random.normal(size=GRID.shape))

    locations = random.random((2000, 2))
    cells, weights = map(np.asarray, mj.operators.Points(GRID, locations).as_stencil())
    readings = np.sum(weights * blurring(truth)[cells[..., 0], cells[..., 1]], axis=0)
    readings += STD * random.normal(size=len(locations))

    def build_posterior(boundary: str, is_blurred: bool) -> mj.Posterior:
        if is_blurred:
            likelihood = mj.likelihoods.Gaussian(
                mj.operators.Blur(GRID, psf), image, STD, mask=mask
            )
        else:
            likelihood = mj.likelihoods.Gaussian(
                mj.operators.Points(GRID, locations), readings, STD
            )
        return mj.Posterior(mj.priors.Matern(GRID, 1.5, 0.1, 0.3, boundary=boundary), likelihood)

    for label, build_peer in [
        ("blur, 30% missing", functools.partial(BlurredField, blurring, mask, image, STD)),
        (
            "2,000 points",
            functools.partial(SampledField, GRID.shape, cells, weights, readings, STD),
        ),
    ]:
        for boundary in ("free", "periodic"):
            build = functools.partial(build_posterior, boundary, build_peer.func is BlurredField)
            compare_solvers(f"{label}; {boundary}", build, build_peer)
