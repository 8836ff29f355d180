"""Besov deblurring at 512², beside PyProximal's FISTA and ADMM."""

import functools
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from numpy.typing import DTypeLike

from mapjax.transforms.filters import level_matrices

from .photographs import Functional, compute_minimum, problems, time_ours
from .problem import Deblurring
from .pyproximal_peer import LeastSquares, run_admm, run_fista
from .sparse_operators import SparseWavelet, build_periodic_wavelet
from .timing import (
    Timing,
    count_steps,
    format_ratio,
    median_seconds,
    print_header,
    print_row,
    time_peer,
)

MAX_ADMM_STEPS = 400


class AdmmSettings(NamedTuple):
    penalty: float
    relaxation: float
    step_count: int


def build_wavelet(problem: Deblurring, dtype: DTypeLike = np.float32) -> SparseWavelet:
    """PyWavelets has no "free" boundary, so the matrices of those levels come from mapjax."""
    if problem.boundary == "periodic":
        return build_periodic_wavelet(problem.shape, problem.levels, dtype)
    side = problem.shape[0]
    matrices = [
        scipy.sparse.csr_array(np.where(abs(matrix) > 1e-13, matrix, 0).astype(dtype))
        for matrix in level_matrices("db4", side, problem.levels, False, side)
    ]
    return SparseWavelet([(matrix, matrix) for matrix in matrices])


def build_excess_functions(problem: Deblurring) -> tuple[Functional, Functional]:
    """Return the relative excess in float64, of mapjax's coefficients and of a peer's."""
    blurring, wavelet = problem.blurring(np.float64), build_wavelet(problem, np.float64)

    def compute_objective(coefficients: np.ndarray) -> float:
        coefficients = coefficients.astype(np.float64)
        residual = blurring(wavelet.synthesise(coefficients)) - problem.data
        return np.sum(residual**2) / 2 + problem.weight * np.sum(abs(coefficients))

    minimum = compute_minimum(problem, lambda c: compute_objective(wavelet.from_nested_layout(c)))

    def compute_excess(coefficients: np.ndarray) -> float:
        return compute_objective(coefficients) / minimum - 1

    return lambda c: compute_excess(wavelet.from_nested_layout(c)), compute_excess


def time_fista(problem: Deblurring, compute_excess: Functional) -> Timing:
    blurring, lipschitz = problem.blurring(), 1.0
    if problem.boundary == "reflect" and not blurring.is_diagonalisable:  # ‖A‖ may exceed 1.
        size = problem.data.size
        normal = scipy.sparse.linalg.LinearOperator(
            (size, size), lambda u: blurring.apply_normal(u).ravel(), dtype=float
        )
        lipschitz = float(scipy.sparse.linalg.eigsh(normal, 1, tol=1e-2, v0=np.ones(size))[0][0])
    rhs = blurring.adjoint(problem.data)
    misfit = LeastSquares(blurring.apply_normal, rhs, build_wavelet(problem))
    peer = functools.partial(run_fista, misfit, problem.weight, lipschitz)
    return time_peer(peer, compute_excess)


def find_admm_settings(problem: Deblurring, compute_excess: Functional) -> AdmmSettings:
    """Return the settings with the fewest steps, of a sweep with penalties in steps of √2."""
    wavelet, best = build_wavelet(problem), AdmmSettings(np.nan, np.nan, MAX_ADMM_STEPS)
    for relaxation, power in itertools.product((1.7, 1.5), sorted(range(-3, 4), key=abs)):
        penalty = 10 * problem.weight * 2 ** (power / 2)
        peer = functools.partial(run_admm, problem, wavelet, penalty, relaxation)
        if step_count := count_steps(peer, compute_excess, best.step_count - 1):
            best = AdmmSettings(penalty, relaxation, step_count)
    return best


def time_admm(problem: Deblurring, compute_excess: Functional) -> Timing:
    penalty, relaxation, _ = find_admm_settings(problem, compute_excess)
    peer = functools.partial(run_admm, problem, build_wavelet(problem), penalty, relaxation)
    return time_peer(peer, compute_excess)


def compare_solvers(boundary: str) -> None:
    """Print a row for each case. ADMM needs a blur that the FFT or the DCT diagonalises."""
    print_header(boundary, "mapjax", "PyProximal FISTA", "ratio", "PyProximal ADMM", "ratio")
    for label, problem in problems(boundary):
        compute_our_excess, compute_excess = build_excess_functions(problem)
        ours, fista = time_ours(problem, compute_our_excess), time_fista(problem, compute_excess)
        admm_cells = "", ""
        if problem.blurring().is_diagonalisable:
            admm = time_admm(problem, compute_excess)
            admm_cells = admm, format_ratio(admm, ours)
        print_row(label, ours, fista, format_ratio(fista, ours), *admm_cells)


def periodic() -> None:
    """Periodic blur and prior."""
    compare_solvers("periodic")


def edges() -> None:
    """The blur boundaries "reflect" and "valid", with the default prior boundary."""
    compare_solvers("reflect")
    compare_solvers("valid")


def fresh() -> None:
    """A new process that imports, compiles and solves, beside one that runs the tuned ADMM."""
    print_header("fresh process", "PyProximal ADMM", "mapjax", "ratio", "cached", "ratio")
    for label, problem in problems("periodic"):
        settings = find_admm_settings(problem, build_excess_functions(problem)[1])
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "problem.pickle")
            path.write_bytes(pickle.dumps(problem))
            no_cache = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
            cache = {
                "JAX_COMPILATION_CACHE_DIR": directory,
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            }
            peer, *ours = (
                median_seconds(
                    functools.partial(_run_module, module, variables, path, *settings), 1
                )
                for module, variables in [
                    ("pyproximal_peer", {}),
                    ("ours", no_cache),
                    ("ours", cache),
                ]
            )
        cells = [
            cell for seconds in ours for cell in (f"{seconds:.2f} s", f"{peer / seconds:.2f}×")
        ]
        print_row(label, f"{peer:.2f} s", *cells)


def _run_module(module: str, variables: dict[str, str], *arguments: object) -> None:
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1], env=os.environ | variables)
