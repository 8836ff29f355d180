"""Time and memory as the grid grows. Each size runs in a process of its own."""

import math
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import mapjax as mj

from .timing import median_seconds, print_header, print_row


def measure(shape: tuple[int, ...], boundary: str) -> tuple[float, int, int]:
    """Seconds and steps of a solve, and the peak resident bytes of the process."""
    grid, random = mj.Grid(shape), np.random.default_rng(0)
    scene = random.random((16,) * len(shape), np.float32)
    for axis, n in enumerate(shape):
        scene = np.repeat(np.roll(scene, 1), n // 16, axis)
    blur = mj.operators.Blur(grid, mj.operators.gaussian_psf(1.5, len(shape)), boundary)
    data = blur(np.roll(scene, 5, tuple(range(len(shape))))) + 0.01 * random.standard_normal(
        blur.output_shape, np.float32
    )
    # This smoothness and scale put the same weight on every coefficient, at every size.
    edges = "periodic" if boundary == "periodic" else "free"
    prior = mj.priors.Besov(grid, len(shape) / 2, 0.05 / math.sqrt(grid.size), boundary=edges)
    posterior = mj.Posterior(prior, mj.likelihoods.Gaussian(blur, data, 0.01))
    steps = []
    seconds = median_seconds(
        lambda: steps.append(int(mj.solve(posterior, progress=False).steps)),
        repeats=1,
    )
    return seconds, steps[0], 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def scaling() -> None:
    """Deblurring at 4096² and 256³, beside 512². Memory counts above the 512² process's."""
    print_header("scaling", "solve", "per unknown and step", "beside 512²", "peak copies")
    for boundary in ("periodic", "reflect"):
        for shape in ((512, 512), (4096, 4096), (256, 256, 256)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, steps, peak = pool.submit(measure, shape, boundary).result()
            unit = 1e9 * seconds / steps / math.prod(shape)
            if shape == (512, 512):
                base_unit, base_peak = unit, peak
            copies = f"{(peak - base_peak) / 4 / math.prod(shape):.0f}" if peak > base_peak else ""
            label = f"{'×'.join(map(str, shape))}, {boundary}"
            print_row(
                label,
                f"{seconds:.2f} s ({steps})",
                f"{unit:.1f} ns",
                f"{unit / base_unit:.1f}×",
                copies,
            )
