"""A Matérn field from 100 pressures: beside hIPPYlib, and as the grid is refined."""

import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import mapjax as mj

from .timing import ACCURACY, MissingError, Timing, median_seconds, print_header, print_row

LENGTH, SOURCE, NOISE = 0.2, 10.0, 0.01


def posterior_on(shape: tuple[int, ...]) -> mj.Posterior:
    """The data are the same on every grid. They come from a draw of the prior, with 1% of noise."""
    random = np.random.default_rng(0)
    locations = random.uniform(0.05, 0.95, (100, len(shape)))

    def parts(grid: mj.Grid) -> tuple[mj.priors.Matern, mj.operators.Darcy]:
        prior = mj.priors.Matern(grid, 1.0, LENGTH, 1.0, boundary="neumann")
        return prior, mj.operators.Darcy(grid, locations, SOURCE)

    prior, darcy = parts(mj.Grid((200, 200) if len(shape) == 2 else shape))
    clean = np.array(darcy(prior.sample(jax.random.key(0))))
    std = NOISE * clean.max()
    data = clean + std * random.normal(size=100).astype(np.float32)
    prior, darcy = parts(mj.Grid(shape))
    return mj.Posterior(prior, mj.likelihoods.Gaussian(darcy, data, std))


def time_ours(posterior: mj.Posterior) -> tuple[Timing, mj.Solution]:
    """The default solve, once float64 has confirmed its accuracy."""
    found = mj.solve(posterior, progress=False)
    with jax.enable_x64():
        precise = mj.inputs.cast(posterior, float)
        start = mj.inputs.cast(found, float)
        best = mj.solve(precise, init=start, tol=1e-4, progress=False)
        excess = float(precise.onsager_machlup(start.value) / best.objective - 1)
    if not excess <= ACCURACY:
        raise RuntimeError(f"the solve ended {excess:.1e} above the minimum")
    seconds = median_seconds(lambda: mj.solve(posterior, progress=False), 3)
    return Timing(seconds, int(found.steps)), found


def darcy(sides: tuple[int, ...] = (64, 128, 256)) -> None:
    """Beside the hIPPYlib that the command in HIPPYLIB_PYTHON starts."""
    if "HIPPYLIB_PYTHON" not in os.environ:
        raise MissingError("HIPPYLIB_PYTHON is not set")
    print_header("Darcy", "mapjax", "hIPPYlib", "ratio", "the estimates differ by")
    for side in sides:
        posterior = posterior_on((side, side))
        (ours, found), fit = time_ours(posterior), posterior.potential
        with tempfile.TemporaryDirectory() as folder:
            paths = Path(folder, "problem.npz"), Path(folder, "estimate.npy")
            settings = {"side": side, "accuracy": ACCURACY, "length": LENGTH, "source": SOURCE}
            locations = np.array(fit.forward.offsets, float)
            np.savez(paths[0], locations=locations, data=fit.data, std=fit.std, **settings)
            python = shlex.split(os.environ["HIPPYLIB_PYTHON"])
            command = [*python, "-m", "benchmarks.hippylib_peer", *paths]
            *_, seconds, steps = subprocess.check_output(
                command, cwd=Path(__file__).parents[1]
            ).split()
            difference = np.linalg.norm(np.load(paths[1]) - found.value) / np.linalg.norm(
                found.value
            )
        peer = Timing(float(seconds), int(steps))
        print_row(
            f"{side}²", ours, peer, f"{peer.seconds / ours.seconds:.1f}×", f"{difference:.1%}"
        )


def aquifers() -> None:
    """Each size in a fresh process, for its first call and its peak memory."""
    print_header("Darcy", "solve", "first call", "peak memory")
    for shape in [(side, side) for side in (64, 128, 256, 512)] + [(64, 64, 64)]:
        command = [sys.executable, "-m", "benchmarks.groundwater", *map(str, shape)]
        subprocess.check_call(command, cwd=Path(__file__).parents[1])


if __name__ == "__main__":
    shape = tuple(map(int, sys.argv[1:]))
    model, began = posterior_on(shape), time.perf_counter()
    taken, first = int(mj.solve(model, progress=False).steps), time.perf_counter() - began
    later = Timing(median_seconds(lambda: mj.solve(model, progress=False), 2), taken)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print_row(" × ".join(sys.argv[1:]), later, f"{first:.1f} s", f"{peak:.1f} GiB")
