"""`tune` under priors that keep edges: how near it comes to the best scale, and at what cost."""

import collections
import functools
import time
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from skimage import restoration

import mapjax as mj

from . import study
from .photographs import photograph
from .study import PRIORS, Problem
from .timing import median_seconds, print_header, print_row

# A starting scale, and the stated noise level as a multiple of the true one.
STARTS = [(1e-4, 1), (1e-7, 0.5), (1e-1, 2)]


def tuned(problem: Problem, prior: str, scale: float, noise: float, **options: Any) -> mj.Posterior:
    posterior = problem.posterior(prior, scale)
    if isinstance(problem.likelihood, mj.likelihoods.Gaussian):
        posterior = eqx.tree_at(
            lambda p: p.potential.std, posterior, replace_fn=lambda s: noise * s
        )
    return mj.tune(posterior, progress=False, **options)


def decibels(problem: Problem, prior: str, scale: float, noise: float, **options: Any) -> float:
    posterior = tuned(problem, prior, scale, noise, **options)
    return problem.decibels(mj.solve(posterior, progress=False).value)


def best_decibels(problem: Problem, prior: str) -> float:
    """At the scale that the truth picks."""
    scale = float(tuned(problem, prior, 1e-4, 1).prior.scale)
    return study.find_best_psnr(
        functools.partial(problem.posterior, prior), problem.decibels, scale
    )


def _summary(losses: Iterable[float]) -> str:
    losses = np.maximum(list(losses), 0)
    return f"{np.median(losses):.2f} / {losses.max():.2f}"


def tuning() -> None:
    """The dB lost beside the best scale, from the worst of STARTS: the median and the most."""
    families = collections.defaultdict(list)
    for problem in (*study.problems(), *study.counts()):
        families[problem.family].append(problem)
    print_header("problems", "count", *PRIORS)
    losses = {}
    for family, problems in families.items():
        losses[family] = [
            [
                best_decibels(p, prior) - min(decibels(p, prior, *start) for start in STARTS)
                for p in problems
            ]
            for prior in PRIORS
        ]
        print_row(family, len(problems), *map(_summary, losses[family]))
    everything = np.concatenate(list(losses.values()), axis=1)
    print_row("all", everything.shape[1], *map(_summary, everything))


def risks() -> None:
    """The same for each method, under total variation, on every second Gaussian problem."""
    prior, problems = "total variation", list(study.problems())[::2]
    best = [best_decibels(problem, prior) for problem in problems]

    def summary(method: str | None, start: tuple[float, float]) -> str:
        try:
            return _summary(
                np.subtract(best, [decibels(p, prior, *start, method=method) for p in problems])
            )
        except ValueError, mj.SolveError:  # Too low a noise level can ask for no prior at all.
            return "fails"

    print_header("method", *(f"stated noise × {noise}" for _, noise in STARTS))
    for method in None, "sure", "discrepancy":
        print_row(method or "default", *(summary(method, start) for start in STARTS))
    for method in "gcv", "holdout":  # These never read the noise level.
        print_row(method, summary(method, STARTS[0]), "the same", "the same")


def wiener() -> None:
    """Periodic deblurring at 256², with no noise level given: the mean PSNR, and the gain in it."""
    problems = [p for shift in range(2) for p in study.photographs(256, "periodic", shift)]
    arrays = [
        (np.asarray(p.likelihood.data), np.asarray(p.likelihood.forward.psf)) for p in problems
    ]
    restored = (restoration.unsupervised_wiener(*pair, rng=0)[0] for pair in arrays)
    peer = np.array(list(map(Problem.decibels, problems, restored)))
    print_header("method", "mean dB", "mean gain", "least", "most")
    print_row("unsupervised_wiener", f"{peer.mean():.2f}", "", "", "")
    for prior in PRIORS:
        free = "scale", "noise"
        ours = np.array(
            [decibels(p, prior, 1, 1 / float(p.likelihood.std), free=free) for p in problems]
        )
        gains = ours - peer
        print_row(prior, *(f"{x:.2f}" for x in (ours.mean(), gains.mean(), min(gains), max(gains))))


def tuning_cost() -> None:
    """The time of `tune`, beside that of a cold solve at the scale that it finds."""
    print_header("problem", "prior", "first call", "tune", "solve", "ratio")
    for problem in timed_problems():
        for prior in "total variation", "Besov":
            print_row(f"{problem.family}, {len(problem.truth)}²", prior, *cost(problem, prior))


def timed_problems() -> list[Problem]:
    last = {problem.family: problem for problem in study.problems()}
    blur = study.blurred("camera", "disc", 0.01, 512, "reflect", 0)
    return [blur, study.unblurred("camera", 0.1, 512), last["noise"], last["MRI"], last["CT"]]


def cost(problem: Problem, prior: str) -> list[str]:
    jax.clear_caches()
    tune = functools.partial(mj.tune, problem.posterior(prior, 1.0), progress=False)
    began = time.perf_counter()
    solve = functools.partial(mj.solve, tune(), progress=False)
    first, seconds = time.perf_counter() - began, [median_seconds(f, 1) for f in (tune, solve)]
    return [f"{first:.1f} s", *(f"{s:.3g} s" for s in seconds), f"{seconds[0] / seconds[1]:.1f}"]


def noise() -> None:
    """The estimated level over the true one, in photographs: the median and the extremes."""
    print_header("noise", "estimate_noise", "scikit-image's estimate_sigma")
    random = np.random.default_rng(0)
    for std in 0.01, 0.03, 0.1:
        photos = [random.normal(photograph(name), std) for name in study.PHOTOGRAPHS]
        cells = []
        for estimate in mj.estimate_noise, restoration.estimate_sigma:
            ratios = np.array(list(map(estimate, photos))) / std
            cells.append(f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})")
        print_row(std, *cells)
