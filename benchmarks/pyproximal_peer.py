"""PyProximal's FISTA and ADMM. Run as a script, it is the fresh process that is timed."""

import pickle
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyproximal
from pyproximal.optimization.cls_primal import DouglasRachfordSplitting
from pyproximal.optimization.primal import ProximalGradient

from .problem import Deblurring
from .sparse_operators import SparseWavelet, build_periodic_wavelet

type Callback = Callable[[np.ndarray], None] | None


class LeastSquares(pyproximal.ProxOperator):
    """½ ‖A Wᵀ c − data‖² up to a constant, from `apply_normal(u)` = AᵀA u and `rhs` = Aᵀ data.

    `pyproximal.L2` applies A and Aᵀ separately, which doubles the transforms of a blur.
    """

    def __init__(
        self,
        apply_normal: Callable[[np.ndarray], np.ndarray],
        rhs: np.ndarray,
        wavelet: SparseWavelet,
    ):
        super().__init__(None, True)
        self.apply_normal, self.rhs, self.wavelet = apply_normal, rhs, wavelet

    def __call__(self, x: np.ndarray) -> float:
        """PyProximal evaluates this once, for a log of the cost that the benchmarks do not read."""
        return np.nan

    def grad(self, x: np.ndarray) -> np.ndarray:
        return self.wavelet.analyse(self.apply_normal(self.wavelet.synthesise(x)) - self.rhs)


class DeblurringMisfit(LeastSquares):
    """Adds the exact proximal operator for the step size `tau`, for a diagonalisable blur."""

    def __init__(self, problem: Deblurring, wavelet: SparseWavelet, tau: float):
        self.blurring = blurring = problem.blurring()
        super().__init__(blurring.apply_normal, blurring.adjoint(problem.data), wavelet)
        self.gains = 1 / (1 + tau * blurring.normal_eigenvalues)
        self.offset = tau * self.gains * blurring.transform(self.rhs)

    def prox(self, x: np.ndarray, tau: float) -> np.ndarray:
        spectrum = self.blurring.transform(self.wavelet.synthesise(x)) * self.gains + self.offset
        return self.wavelet.analyse(self.blurring.invert_transform(spectrum))


def run_fista(
    misfit: LeastSquares, weight: float, lipschitz: float, step_count: int, callback: Callback
) -> np.ndarray:
    """Minimise `misfit` + `weight` ‖c‖₁ from zero, with the step size 1 / `lipschitz`."""
    return ProximalGradient(
        misfit,
        pyproximal.L1(sigma=weight),
        np.zeros(misfit.rhs.size, np.float32),
        tau=1 / lipschitz,
        niter=step_count,
        acceleration="vandenberghe",  # FISTA's k / (k + 3). "fista" promotes to float64.
        callback=callback,
    )


def run_admm(
    problem: Deblurring,
    wavelet: SparseWavelet,
    penalty: float,
    relaxation: float,
    step_count: int,
    callback: Callback,
) -> np.ndarray:
    """Run over-relaxed ADMM, which PyProximal has as Douglas–Rachford splitting.

    The result is the sparse iterate, whose objective converges first.
    """
    l1_norm, tau = pyproximal.L1(sigma=problem.weight), 1 / penalty
    solver, misfit = DouglasRachfordSplitting(), DeblurringMisfit(problem, wavelet, tau)
    x, y = solver.setup(misfit, l1_norm, wavelet.analyse(problem.data), tau, eta=relaxation)
    for _ in range(step_count):
        x, y = solver.step(x, y)
        if callback:
            callback(l1_norm.prox(y, tau))
    return l1_norm.prox(y, tau)


if __name__ == "__main__":
    deblurring = pickle.loads(Path(sys.argv[1]).read_bytes())
    transform = build_periodic_wavelet(deblurring.shape, deblurring.levels)
    parameters = float(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4])
    transform.synthesise(run_admm(deblurring, transform, *parameters, None))
