"""CT beside ASTRA and PyProximal, MRI beside SigPy, and total variation beside SCICO."""

import functools
import multiprocessing
import os
import pickle
import resource
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import scipy.sparse.linalg

import mapjax as mj

from . import scans
from .photographs import problems
from .sparse_operators import SparseProjector, build_astra_matrix, build_periodic_wavelet
from .timing import (
    ACCURACY,
    MissingError,
    Timing,
    format_ratio,
    median_seconds,
    print_header,
    print_row,
    time_peer,
)


def projectors() -> None:
    """A projection and a back-projection at 512², with 360 views."""
    from skimage import data, transform

    print_header("projector", "mapjax", "ASTRA's matrix as CSR", "ratio", "difference")
    grid, angles = mj.Grid((512, 512), 1.0), np.arange(360) * np.pi / 360
    u = transform.resize(data.shepp_logan_phantom(), grid.shape).astype(np.float32)
    fan = mj.operators.FanBeam(grid, 2 * angles, 512, source=1400.0, detector=500.0)
    both = eqx.filter_jit(lambda operator, u: operator.adjoint(operator(u)))
    for label, operator, geometry in [
        ("parallel", mj.operators.Radon(grid, angles, 512), (angles,)),
        ("fan", fan, (2 * angles, (1400.0, 500.0))),
    ]:
        peer = SparseProjector(build_astra_matrix(512, *geometry))
        ours = median_seconds(functools.partial(both, operator, u), 3)
        theirs = median_seconds(lambda peer=peer: peer.back_project(peer.project(u)), 3)
        expected = peer.project(u)
        difference = np.linalg.norm(operator(u).ravel() - expected) / np.linalg.norm(expected)
        print_row(
            label, f"{ours:.3f} s", f"{theirs:.3f} s", f"{theirs / ours:.2f}×", f"{difference:.0e}"
        )


@jax.enable_x64()
def compute_minimiser(posterior: mj.Posterior, init: mj.Solution) -> np.ndarray:
    """Return the value of a tight solve in float64."""
    precise = mj.inputs.cast(posterior, np.float64)
    return np.asarray(mj.solve(precise, init=init, tol=4e-4, progress=False).value)


def judged(posterior: mj.Posterior) -> tuple[Timing, Callable[[np.ndarray], float], np.ndarray]:
    """The default solve's time, the relative excess of any u in float64, and the minimiser."""
    solution = mj.solve(posterior, progress=False)
    functional = eqx.filter_jit(mj.Posterior.onsager_machlup)
    minimiser = compute_minimiser(posterior, solution)
    with jax.enable_x64():
        precise = mj.inputs.cast(posterior, np.float64)
        minimum = float(functional(precise, minimiser))

    @jax.enable_x64()
    def excess(u: np.ndarray) -> float:
        u = np.reshape(u, posterior.prior.shape).astype(np.promote_types(u.dtype, float))
        return float(functional(precise, u)) / minimum - 1

    if not excess(np.asarray(solution.value)) <= ACCURACY:
        raise AssertionError("mapjax stopped short of the accuracy")
    seconds = median_seconds(lambda: mj.solve(posterior, progress=False), 1)
    return Timing(seconds, int(solution.steps)), excess, minimiser


def ct() -> None:
    """Besov CT of the tooth at 256², from 61 views, beside FISTA on ASTRA's matrix."""
    from .pyproximal_peer import LeastSquares, run_fista

    (sinogram, angles), grid, std = scans.tooth(3), mj.Grid((256, 256), 1.0), 0.008
    likelihood = mj.likelihoods.Gaussian(mj.operators.Radon(grid, angles, 256), sinogram, std)
    matrix = build_astra_matrix(256, angles)
    projector = SparseProjector(matrix)
    wavelet, precise_wavelet = (
        build_periodic_wavelet(grid.shape, 8, dtype) for dtype in (np.float32, np.float64)
    )

    def apply_normal(u: np.ndarray) -> np.ndarray:
        return projector.back_project(projector.project(u))

    def compute_excess(weight: float, minimiser: np.ndarray, c: np.ndarray) -> float:
        objective, minimum = (
            np.sum((matrix @ precise_wavelet.synthesise(x).ravel() - sinogram.ravel()) ** 2) / 2
            + weight * np.sum(abs(x))
            for x in (c.astype(np.float64), precise_wavelet.analyse(minimiser))
        )
        return objective / minimum - 1

    normal = scipy.sparse.linalg.LinearOperator((grid.size,) * 2, apply_normal, dtype=np.float32)
    lipschitz = float(scipy.sparse.linalg.eigsh(normal, 1, tol=1e-3)[0][0])
    misfit = LeastSquares(apply_normal, projector.back_project(sinogram), wavelet)
    print_header("Besov CT, scale", "mapjax", "PyProximal FISTA", "ratio")
    for scale in (1e-6, 4e-6):
        prior = mj.priors.Besov(grid, 1.0, scale, boundary="periodic")
        ours, _, minimiser = judged(mj.Posterior(prior, likelihood))
        weight = std**2 / (256 * scale)
        peer = time_peer(
            functools.partial(run_fista, misfit, weight, lipschitz),
            functools.partial(compute_excess, weight, minimiser),
        )
        print_row(scale, ours, peer, format_ratio(peer, ours))


def mri() -> None:
    """Besov SENSE of the brain, beside SigPy's accelerated proximal gradient method."""
    from .sigpy_peer import run_fista

    kspace, std, level_count = scans.brain(), 0.02, 4
    # Crop to even lengths at every level, where the periodic transform is orthonormal.
    kspace, mask = kspace[:, 3:-3, 2:-2], np.any(kspace, 0)[3:-3, 2:-2]
    grid, maps = mj.Grid(mask.shape), np.asarray(mj.operators.coil_maps(kspace))
    likelihood = mj.likelihoods.Gaussian(mj.operators.Sense(grid, maps, mask), kspace, std)
    wavelet = build_periodic_wavelet(grid.shape, level_count)
    print_header("Besov SENSE, scale", "mapjax", "SigPy", "ratio")
    for scale in (3e-4, 1e-3, 3e-3):
        prior = mj.priors.Besov(grid, 1.0, scale, levels=level_count, boundary="periodic")
        ours, compute_excess, _ = judged(mj.Posterior(prior, likelihood))
        weight = std**2 / (max(grid.shape) * scale)
        run = functools.partial(run_fista, kspace, maps, mask, wavelet, weight)
        peer = time_peer(run, compute_excess)
        print_row(scale, ours, peer, format_ratio(peer, ours))


def _peak(n: int) -> int:
    grid = mj.Grid((n, n, n), 1.0)
    radon = mj.operators.Radon(grid, np.arange(180) * np.pi / 180, n)
    likelihood = mj.likelihoods.Gaussian(radon, np.ones(radon.output_shape, np.float32), 0.01)
    posterior = mj.Posterior(mj.priors.TotalVariation(grid, 1e-3), likelihood, (0, None))
    mj.solve(posterior, max_steps=8, throw=False, progress=False).value.block_until_ready()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def stack() -> None:
    """The memory of total-variation CT at 256³ with 180 views, above that of a small stack."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        small, large = pool.map(_peak, (16, 256))
    print_header("stack", "peak", "copies of the unknown and data")
    print_row(
        "256³", f"{large / 2**30:.1f} GiB", f"{(large - small) / 4 / 256**2 / (256 + 180):.0f}"
    )


def variation() -> None:
    """Total variation with non-negativity, beside the SCICO of the Python in SCICO_PYTHON."""
    if "SCICO_PYTHON" not in os.environ:
        raise MissingError("SCICO_PYTHON is not set")
    (_, photo), (sinogram, angles) = next(problems("periodic")), scans.tooth(6)
    frame, grid = mj.Grid(photo.shape, 1.0), mj.Grid((256, 256), 1.0)
    blur, radon = (
        mj.operators.Blur(frame, photo.psf, "periodic"),
        mj.operators.Radon(grid, angles, 256),
    )
    print_header("total variation", "mapjax", "SCICO ADMM", "ratio")
    for label, operator, data, std, scale, geometry in [
        ("deblurring", blur, photo.data, photo.std, 0.2, (photo.psf, None)),
        ("CT", radon, sinogram, 0.008, 5e-4, (None, angles)),
    ]:
        likelihood = mj.likelihoods.Gaussian(operator, data, std)
        prior = mj.priors.TotalVariation(operator.grid, scale)
        ours, _, minimiser = judged(mj.Posterior(prior, likelihood, (0, None)))
        peer = time_scico((data, *geometry, std**2 / scale, minimiser))
        print_row(label, ours, peer, format_ratio(peer, ours))


def time_scico(problem: tuple) -> Timing:
    """Run `scico_peer` on `problem`, which has the fields of its `Problem`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "problem.pickle")
        path.write_bytes(pickle.dumps(problem))
        command = [os.environ["SCICO_PYTHON"], "-m", "benchmarks.scico_peer", path]
        seconds, steps = subprocess.check_output(command, cwd=Path(__file__).parents[1]).split()
    return Timing(float(seconds), int(steps))
