"""Independent answers, from NumPy, SciPy, PyWavelets, scikit-learn and CVXPY."""

import itertools
import warnings

import cvxpy as cp
import jax
import numpy as np
import pytest
import pywt
import scipy.ndimage
import scipy.signal
from skimage import data
from sklearn.gaussian_process.kernels import Matern


def photograph(n):
    return data.camera().reshape(n, 512 // n, n, 512 // n).mean(axis=(1, 3)) / 255


def noise(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def matrix_of(function, shape):
    units = np.eye(np.prod(shape)).reshape(-1, *shape)
    return np.stack([np.ravel(function(unit)) for unit in units], axis=1)


def differences(grid):
    """For each axis, the matrix of forward differences over the spacing."""

    def along(axis):
        def slopes(u):
            return np.diff(u, axis=axis, append=np.take(u, [-1], axis)) / grid.spacing[axis]

        return matrix_of(slopes, grid.shape)

    return list(map(along, range(grid.ndim)))


def blur(u, psf, boundary):
    if boundary == "valid":
        return scipy.signal.convolve(u, psf, "valid")
    mode = {"reflect": "reflect", "periodic": "wrap", "zero": "constant"}[boundary]
    return scipy.ndimage.convolve(u, psf, mode=mode)


def wavedec(u, wavelet, levels):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns that deep levels wrap around.
        return pywt.wavedecn(u, wavelet, "periodization", levels)


def matern(grid, smoothness, length, std, boundary="free", images=4):
    """The covariance between cell centres, as a sum of images."""
    points = grid.centres.reshape(-1, grid.ndim) - grid.origin
    kernel, sides = Matern(length, nu=smoothness), np.array(grid.extent)
    if boundary == "free":
        return std**2 * kernel(points)
    period = sides if boundary == "periodic" else 2 * sides
    mirrors = itertools.product((1,) if boundary == "periodic" else (1, -1), repeat=grid.ndim)
    shifts = itertools.product(range(-images, images + 1), repeat=grid.ndim)
    return std**2 * sum(
        (np.prod(mirror) if boundary == "dirichlet" else 1)
        * kernel(points, points * mirror + period * shift)
        for mirror, shift in itertools.product(mirrors, shifts)
    )


def synthesis_of(prior):
    """S as a matrix in float64. The tests of the priors check it against other libraries."""
    with jax.enable_x64():
        synthesis = jax.tree.map(lambda x: x.astype(float), prior).synthesis()
        units = np.eye(np.prod(synthesis.size)).reshape(-1, *synthesis.size)
        return np.asarray(jax.jit(jax.vmap(synthesis))(units)).reshape(len(units), -1).T


def gaussian_optimum(a, covariance, y, std):
    """The minimiser and the minimum, for a prior of mean zero."""
    weights = np.linalg.solve(a @ covariance @ a.T + np.diag(std**2 * np.ones(len(y))), y)
    return covariance @ a.T @ weights, y @ weights / 2


class Penalised:
    """½ ‖B ξ − y‖² + Σ abs(ξ)ᵖ / p."""

    def __init__(self, b, y, p=1):
        self.b, self.y, self.p = b, np.asarray(y, float).ravel(), p

    def __call__(self, coefficients):
        x = np.asarray(coefficients, float).ravel()
        return np.sum((self.b @ x - self.y) ** 2) / 2 + np.sum(abs(x) ** self.p) / self.p

    def minimum(self):
        x = cp.Variable(self.b.shape[1])
        penalty = cp.norm1(x) if self.p == 1 else cp.sum(cp.power(cp.abs(x), self.p)) / self.p
        problem = cp.Problem(cp.Minimize(cp.sum_squares(self.b @ x - self.y) / 2 + penalty))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns when it falls just short of 1e-12.
            problem.solve(cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
        return self(x.value)

    def excess(self, prior, solution, minimum=None):
        """How far a solution is above the minimum, relatively, evaluated here in float64."""
        with jax.enable_x64():
            scales = jax.tree.map(lambda x: x.astype(float), prior).coefficient_scales()
        standardised = np.asarray(solution.coefficients, float) / np.asarray(scales)
        return self(standardised) / (minimum or self.minimum()) - 1


def thinned(cases, usual):
    """Parameters of which only the `usual` run by default, since each costs a compilation."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*row, marks=() if usual(*row) else pytest.mark.exhaustive) for row in rows]
