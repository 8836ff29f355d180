"""Small-ball estimates: their cost, their error and the coverage of their intervals."""

import functools
import time
from collections.abc import Callable

import jax
import numpy as np
import scipy.stats

from tests.small_ball.cases import CASES, KEY, Case, besov, brownian, gaussian, laplace

from .timing import median_seconds, print_header, print_row


def _draws(case: Case, count: int) -> float:
    """The seconds that so many draws take: at once or in batches, whichever is faster."""
    keys = jax.random.split(KEY, count)
    programs = [
        jax.jit(functools.partial(jax.lax.map, case.measure.sample, batch_size=batch))
        for batch in (20, count)
    ]
    return min(median_seconds(functools.partial(program, keys), 3) for program in programs)


def balls() -> None:
    """Log-mass −1000 in dimension 10⁴ (2¹⁴ for wavelets), beside drawing from the prior."""
    print_header("ball", "first call", "estimate", "standard error", "in prior draws")
    for build in (gaussian, laplace, besov):
        for shift in (0, 1):
            case = build(2**14 if build is besov else 10_000, shift)
            radius = case.radius(-1000)
            jax.clear_caches()
            began = time.perf_counter()
            error = float(case.estimate(radius).std_error)
            first = time.perf_counter() - began
            seconds = median_seconds(functools.partial(case.estimate, radius))
            label = f"{build.__name__}, {'off centre' if shift else 'centred'}"
            cost = 2000 * seconds / _draws(case, 2000)
            print_row(label, f"{first:.1f} s", f"{seconds:.3f} s", f"{error:.4f}", f"{cost:.0f}")


def tubes() -> None:
    """Brownian motion on 256 points in the sup norm: time × variance, beside SciPy."""
    print_header("SciPy's points", "mapjax", "its error", "SciPy", "its error", "ratio")
    case, times, radius = brownian(256, 0), np.arange(1, 257) / 256, 0.3

    def peer(points: int, seed: int) -> float:
        covariance = np.minimum.outer(times, times)
        law = scipy.stats.multivariate_normal(cov=covariance, seed=seed, maxpts=points)
        return np.log(law.cdf(np.full(256, radius), lower_limit=np.full(256, -radius)))

    def cost(method: Callable[[int], float], runs: int) -> tuple[float, float]:
        """The seconds of one run, and its mean squared error."""
        method(0)
        began = time.perf_counter()
        values = np.array([method(seed) for seed in range(runs)])
        return (time.perf_counter() - began) / runs, np.mean((values - case.exact(radius)) ** 2)

    ours = cost(lambda seed: float(case.estimate(radius, jax.random.key(seed)).value), 100)
    for points, runs in ((10_000, 48), (50_000, 16)):  # Its own default takes over 30 s a run.
        theirs = cost(functools.partial(peer, points), runs)
        cells = [cell for t, v in (ours, theirs) for cell in (f"{t:.3f} s", f"{v**0.5:.4f}")]
        print_row(points, *cells, f"{np.prod(theirs) / np.prod(ours):.0f}×")


def errors() -> None:
    """The largest error, in standard errors, over four depths and both precisions."""
    dimensions = (10**2, 10**3, 10**4, 10**5)
    print_header("largest error (largest standard error)", *dimensions)
    for name, build in CASES.items():
        cells = []
        for d in dimensions:
            if build is brownian and d > 10**4:  # Each such estimate takes minutes.
                continue
            case = build(d)
            radii = [case.radius(depth) for depth in (-1, -10, -100, -1000)]
            expected, found = np.array(list(map(case.exact, radii))), []
            for double in (False, True):
                with jax.enable_x64(double):
                    found.append(jax.device_get(build(d).estimate(radii)))
            worst = max(np.max(abs(e.value - expected) / e.std_error) for e in found)
            flag = "" if all(e.reliable.all() for e in found) else " UNRELIABLE"
            cells.append(f"{worst:.1f} ({max(e.std_error.max() for e in found):.2g}){flag}")
            jax.clear_caches()
        print_row(name, *cells)


@jax.enable_x64()
def coverage() -> None:
    """How many of 200 intervals hold the exact value, in dimension 100 and float64."""
    depths = (-1, -10, -100, -1000)
    print_header("coverage", *depths)
    for name, build in CASES.items():
        case, cells = build(100), []
        for radius in map(case.radius, depths):
            expected = case.exact(radius)
            intervals = [case.estimate(radius, jax.random.key(k)).interval for k in range(200)]
            cells.append(f"{np.mean([float(a) <= expected <= float(b) for a, b in intervals]):.1%}")
        print_row(name, *cells)
