"""Small convex models, each written twice: in mapjax, and from its formula in CVXPY."""

import functools
import warnings

import cvxpy as cp
import numpy as np
import pywt
import scipy.sparse
from skimage import data, transform

import mapjax as mj

from .oracles import blur, differences, matern, matrix_of, noise, synthesis_of, wavedec

PSF = np.outer([1, 3, 2], [1, 2, 4, 2, 1]) / 60


def sizes(z, weights=1):
    """Of each entry, which is a row of parts if it is complex."""
    return cp.multiply(weights, cp.abs(z[0]) if len(z) == 1 else cp.norm(cp.vstack(z), axis=0))


def product(matrix, parts):
    if not np.iscomplexobj(matrix):
        return [scipy.sparse.csr_array(matrix) @ part for part in parts]
    if len(parts) == 1:
        return [matrix.real @ parts[0], matrix.imag @ parts[0]]
    (a, b), (x, y) = (matrix.real, matrix.imag), parts
    return [a @ x - b @ y, b @ x + a @ y]


def total_variation(grid, scale=1e-2):
    def energy(u):
        slopes = [z for matrix in differences(grid) for z in product(matrix, u)]
        return cp.sum(sizes(slopes)) * np.prod(grid.spacing) / scale

    return mj.priors.TotalVariation(grid, scale), energy


def besov(grid, scale=2e-2, p=1):
    prior = mj.priors.Besov(grid, 1.2, scale, p, "db2")
    analysis = np.linalg.inv(synthesis_of(prior))
    analysis *= abs(analysis) > 1e-9
    return prior, lambda u: cp.sum(cp.power(sizes(product(analysis, u)), p)) / p


def invariant(grid, scale=2e-2):
    prior = mj.priors.Besov(grid, 1.0, scale, wavelet="haar", levels=2, boundary="periodic")

    def analysis(u):
        shifted = (np.roll(u, shift, (0, 1)) for shift in np.ndindex(4, 4))
        return [pywt.coeffs_to_array(wavedec(v, "haar", 2))[0] for v in shifted]

    matrix = matrix_of(analysis, grid.shape) / 16 / max(grid.shape) / scale
    matrix, counts = np.unique(matrix.round(10), axis=0, return_counts=True)
    return mj.priors.ShiftInvariant(prior), lambda u: cp.sum(sizes(product(matrix, u), counts))


def field(grid):
    prior = mj.priors.Matern(grid, 0.5, 0.2, 0.3, boundary="neumann")
    root = np.linalg.inv(np.linalg.cholesky(matern(grid, 0.5, 0.2, 0.3, "neumann")))
    return prior, lambda u: sum(map(cp.sum_squares, product(root, u))) / 2


def fourier(grid, coils=0):
    kept = (noise(grid.shape, 3) > 0.3) | (np.linalg.norm(grid.centres - 0.5, axis=-1) < 0.15)
    turns = np.pi * np.arange(coils or 1)[:, None, None]
    maps = np.exp(1j * turns * grid.centres[..., 0]) * (1.2 + np.cos(turns + 3 * grid.axes[1])) / 2

    def sampled(u):
        shifted = np.fft.ifftshift(maps * u if coils else u, (-2, -1))
        return kept * np.fft.fftshift(np.fft.fft2(shifted, norm="ortho"), (-2, -1))

    return mj.operators.Sense(grid, maps, kept) if coils else mj.operators.Fourier(
        grid, kept
    ), sampled


def blurred(grid, boundary):
    return mj.operators.Blur(grid, PSF, boundary), lambda u: blur(u, PSF, boundary)


def checked_elsewhere(operator):
    return operator, operator


PRIORS = {
    "tv": total_variation,
    "besov": besov,
    "power": functools.partial(besov, scale=0.05, p=1.5),
    "invariant": invariant,
    "matern": field,
}
OPERATORS = {
    "identity": lambda grid: (mj.operators.Identity(grid), lambda u: u),
    "periodic": functools.partial(blurred, boundary="periodic"),
    "reflect": functools.partial(blurred, boundary="reflect"),
    "valid": functools.partial(blurred, boundary="valid"),
    "downsample": lambda grid: (
        mj.operators.Downsample(grid, 2),
        lambda u: transform.downscale_local_mean(u, 2),
    ),
    "radon": lambda grid: checked_elsewhere(
        mj.operators.Radon(grid, np.arange(9) * np.pi / 9, grid.shape[0])
    ),
    "fan": lambda grid: checked_elsewhere(
        mj.operators.FanBeam(grid, np.arange(12) / 8, grid.shape[0], source=2.0, detector=1.0)
    ),
    "fourier": fourier,
    "sense": functools.partial(fourier, coils=3),
}
BOUNDS = {"free": None, "positive": (0, None), "box": (0.1, 0.7)}


def parts_of(z):
    return [np.ravel(z.real), np.ravel(z.imag)] if np.iscomplexobj(z) else [np.ravel(z)]


def additive(kind, operator, clean, dtype):
    y = (
        clean
        + 0.02 * noise(clean.shape, 1)
        + 0.3 * (kind == "laplace") * (noise(clean.shape) > 1.5)
    )
    if np.iscomplexobj(y):
        y, dtype = (y + 0.02j * noise(y.shape, 2)) * (clean != 0), np.result_type(dtype, "c8")
    y, kept = y.astype(dtype), noise(y.shape, 4) > (-1 if kind == "masked" else -9)

    def misfit(predicted):
        errors = [z - part for z, part in zip(predicted, parts_of(y), strict=True)]
        if kind == "laplace":
            return cp.sum(sizes(errors)) / 0.04
        return sum(cp.sum_squares(cp.multiply(kept.ravel(), e)) for e in errors) / 2 / 0.02**2

    if kind == "laplace":
        return mj.likelihoods.Laplace(operator, y, 0.04), misfit
    if kind == "function":
        return mj.likelihoods.Gaussian(lambda u: operator(u), y, 0.02), misfit
    return mj.likelihoods.Gaussian(
        operator, y, 0.02, mask=kept if kind == "masked" else None
    ), misfit


def emission(operator, clean, dtype):
    counts = np.random.default_rng(0).poisson(30 * np.maximum(clean, 0) + 0.1).astype(dtype)

    def rates(z):  # A solution's zero rates may be negative by a rounding.
        return cp.pos(30 * z + 0.1) if z.is_constant() else 30 * z + 0.1

    gain = mj.operators.Linear(lambda v: 30 * v, mj.Grid(clean.shape))
    likelihood = mj.likelihoods.Poisson(gain @ operator, counts, 0.1)
    return likelihood, lambda z: cp.sum(cp.kl_div(counts.ravel().astype(float), rates(z[0])))


def transmission(operator, clean, dtype):
    counts = np.random.default_rng(0).poisson(5000 * np.exp(-clean)).astype(float)
    y = counts.ravel()

    def misfit(z):
        t = z[0] - np.log(5000 / y)  # From a perfect fit, which keeps the cones well scaled.
        return y @ (cp.exp(-t) + t - 1)

    return mj.likelihoods.Transmission(operator, counts.astype(dtype), 5000), misfit


NOISES = {
    **{kind: functools.partial(additive, kind) for kind in ("gaussian", "masked", "function")},
    "laplace": functools.partial(additive, "laplace"),
    "poisson": emission,
    "transmission": transmission,
}


class Model:
    def __init__(self, prior, operator, kind, bounds, n, dtype=np.float32):
        grid = mj.Grid((n, n))
        self.truth = transform.resize(data.shepp_logan_phantom(), grid.shape) * 2
        prior, self.energy = PRIORS[prior](grid)
        operator, function = OPERATORS[operator](grid)
        self.matrix = matrix_of(function, grid.shape)
        likelihood, self.misfit = NOISES[kind](operator, np.array(function(self.truth)), dtype)
        self.posterior, self.bounds = (
            mj.Posterior(prior, likelihood, BOUNDS[bounds]),
            BOUNDS[bounds],
        )

    def objective(self, parts):
        return self.energy(parts) + self.misfit(product(self.matrix, parts))

    def at(self, u):
        return self.objective(
            [cp.Constant(part.astype(float)) for part in parts_of(np.array(u))]
        ).value

    def minimum(self):
        complex_ = np.iscomplexobj(self.matrix) and self.bounds is None
        parts = [cp.Variable(self.truth.size) for _ in range(1 + complex_)]
        low, high = self.bounds or (None, None)
        walls = [parts[0] >= low] if low is not None else []
        walls += [parts[0] <= high] if high is not None else []
        problem = cp.Problem(cp.Minimize(self.objective(parts)), walls)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns when it falls just short of its tolerance.
            problem.solve(cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
        # Its zero rates may be negative by a rounding, where the objective is inf.
        return problem.value if np.isfinite(problem.value) else problem.solution.opt_val
