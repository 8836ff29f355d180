"""The problems of the deblurring benchmarks, and how mapjax does on them."""

from collections.abc import Callable, Iterator

import jax
import numpy as np
from skimage import color, data, img_as_float

import mapjax as mj

from .ours import posterior_of
from .problem import Blurring, Deblurring
from .timing import ACCURACY, Timing, median_seconds

Functional = Callable[[np.ndarray], float]

CASES = [
    ("camera", "Gaussian, std 2", 0.01, 1e-4),
    ("astronaut", "disc, radius 5", 0.01, 2e-4),
    ("brick", "line, 15 at 0.5 rad", 0.005, 1e-4),
    ("camera", "Gaussian, std 2", 0.01, 1e-3),
]
PSFS = {
    "Gaussian, std 2": lambda: mj.operators.gaussian_psf(2.0),
    "disc, radius 5": lambda: mj.operators.disc_psf(5),
    "line, 15 at 0.5 rad": lambda: mj.operators.line_psf(15, 0.5),
}


def photograph(name: str) -> np.ndarray:
    image = img_as_float(getattr(data, name)())
    return color.rgb2gray(image) if image.ndim == 3 else image


def problems(boundary: str, side: int = 512) -> Iterator[tuple[str, Deblurring]]:
    """Each case. A larger side mirrors the photograph, and keeps the weight on each coefficient."""
    for image, name, std, scale in CASES:
        truth, psf = np.pad(photograph(image), (0, side - 512), "symmetric"), np.array(PSFS[name]())
        blurred = Blurring(psf, truth.shape, boundary)(truth)
        noisy = blurred + std * np.random.default_rng(0).normal(size=blurred.shape)
        label = f"{image}; {name}; noise {std}; scale {scale:g}"
        yield label, Deblurring(noisy.astype(np.float32), psf, boundary, std, scale * 512 / side)


def compute_minimum(problem: Deblurring, compute_objective: Functional) -> float:
    """Return `compute_objective` at the coefficients of a tight solve in float64."""
    with jax.enable_x64():
        best = mj.solve(posterior_of(problem, np.float64), tol=3e-5, progress=False)
    return compute_objective(np.asarray(best.coefficients) * max(problem.shape))


def time_ours(problem: Deblurring, excess: Functional) -> Timing:
    posterior = posterior_of(problem)
    solution = mj.solve(posterior)
    if not excess(np.asarray(solution.coefficients) * max(problem.shape)) <= ACCURACY:
        raise AssertionError("mapjax stopped short of the accuracy")
    return Timing(median_seconds(lambda: mj.solve(posterior)), int(solution.steps))
