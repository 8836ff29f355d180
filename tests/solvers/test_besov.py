"""Solves with Besov and Laplace priors, against CVXPY."""

import itertools

import jax
import numpy as np
import pytest
import pywt

import mapjax as mj
from mapjax.operators import Blur, Identity, Linear, Mask, Matrix, Points

from .. import oracles
from ..oracles import Penalised, matrix_of, noise, photograph, synthesis_of, thinned

SOFT = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256
SKEW = np.array([[3, 1, 0, 0, 0], [0, 2, 4, 1, 0], [0, 0, 0, 2, 3]]) / 16
GRID, TRUTH = mj.Grid((16, 16)), photograph(16)
SEEN = noise(GRID.shape, 5) > -0.5
SWEEP = list(itertools.product((1e-3, 1e-2, 1e-1), (3e-5, 3e-4, 3e-3, 3e-2, 3e-1)))


def assert_optimal(build, oracle, may_fail_in_float32=False):
    """Checks the posterior `build(dtype)` with defaults in both precisions, and a small tol."""
    minimum = oracle.minimum()
    single = build(np.float32)
    solution = mj.solve(single, throw=not may_fail_in_float32)
    assert not solution.converged or abs(oracle.excess(single.prior, solution, minimum)) < 1e-5
    with jax.enable_x64():
        double = build(np.float64)
        solution = mj.solve(double)
        assert abs(oracle.excess(double.prior, solution, minimum)) < 1e-5
        assert solution.objective == pytest.approx(minimum, rel=1e-5)
        assert abs(oracle.excess(double.prior, mj.solve(double, tol=1e-7), minimum)) < 1e-9


@pytest.mark.parametrize(
    ("boundary", "psf", "mask"),
    [
        ("periodic", SKEW, None),
        ("reflect", SOFT, None),
        pytest.param("reflect", SKEW, None, marks=pytest.mark.exhaustive),
        ("valid", SOFT, None),
        pytest.param("zero", SKEW, None, marks=pytest.mark.exhaustive),
        ("reflect", SOFT, SEEN),
    ],
    ids=["periodic", "mirrored", "reflect", "valid", "zero", "masked"],
)
@pytest.mark.parametrize(("std", "scale"), SWEEP)
def test_deblurring(boundary, psf, mask, std, scale):
    clean = oracles.blur(TRUTH, psf, boundary)
    y = (clean + std * noise(clean.shape)).astype(np.float32).astype(float)

    def build(dtype):
        likelihood = mj.likelihoods.Gaussian(
            Blur(GRID, psf, boundary), y.astype(dtype), std, mask=mask
        )
        return mj.Posterior(mj.priors.Besov(GRID, 1.0, scale), likelihood)

    a = matrix_of(lambda u: oracles.blur(u, psf, boundary), GRID.shape)
    rows = slice(None) if mask is None else mask.ravel()
    b = a[rows] @ synthesis_of(mj.priors.Besov(GRID, 1.0, 1.0)) * scale / std
    assert_optimal(build, Penalised(b, y.ravel()[rows] / std))


@pytest.mark.parametrize(
    "kind", thinned(["mask", "points", "wide", "tall", "function"], {"mask", "wide"}.__contains__)
)
@pytest.mark.parametrize(("std", "scale"), SWEEP[::2])
def test_other_forward_maps(kind, std, scale):
    locations = np.random.default_rng(0).random((40, 2))
    forward = {
        "mask": lambda: Mask(GRID, SEEN),
        "points": lambda: Points(GRID, locations),
        "wide": lambda: Matrix(noise((100, 256)) / 16, GRID),
        "tall": lambda: Matrix(noise((300, 256)) * np.geomspace(1e-2, 1, 256) / 4, GRID),
        "function": lambda: Blur(GRID, SKEW),
    }[kind]
    with jax.enable_x64():
        a = matrix_of(jax.jit(forward().__call__), GRID.shape)
        shape = forward().output_shape
        b = a @ synthesis_of(mj.priors.Besov(GRID, 2.5, 30 * scale)) / std
    y = (a @ TRUTH.ravel() + std * noise(len(a))).astype(np.float32).astype(float)

    def build(dtype):
        operator = skewed if kind == "function" else forward()
        likelihood = mj.likelihoods.Gaussian(operator, y.reshape(shape).astype(dtype), std)
        return mj.Posterior(mj.priors.Besov(GRID, 2.5, 30 * scale), likelihood)

    # A blur that is hidden in a function, with the weakest prior and the least noise, is too
    # ill-conditioned for a first-order method in float32.
    beyond_float32 = (kind, std, scale) == ("function", 1e-3, 3e-1)
    assert_optimal(build, Penalised(b, y / std), may_fail_in_float32=beyond_float32)


def skewed(u):
    return Blur(GRID, SKEW)(u)


@pytest.mark.parametrize("p", [1.05, 1.5, pytest.param(2, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("weights", thinned(["level", "index"], "level".__eq__))
def test_exponents(p, weights):
    y = (oracles.blur(TRUTH, SOFT, "reflect") + 0.01 * noise(GRID.shape)).astype(np.float32)

    def build(dtype):
        prior = mj.priors.Besov(GRID, 1.0, 0.02, p, weights=weights)
        return mj.Posterior(prior, mj.likelihoods.Gaussian(Blur(GRID, SOFT), y.astype(dtype), 0.01))

    a = matrix_of(lambda u: oracles.blur(u, SOFT, "reflect"), GRID.shape)
    with jax.enable_x64():
        b = a @ synthesis_of(build(float).prior) / 0.01
    assert_optimal(build, Penalised(b, y.astype(float) / 0.01, p))


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(97,), (1, 53), (5, 7, 6)])
@pytest.mark.parametrize("boundary", ["valid", "reflect", "periodic"])
def test_other_shapes(shape, boundary):
    grid = mj.Grid(shape)
    psf = np.random.default_rng(1).random([min(n, 3) for n in shape])
    a = matrix_of(lambda u: oracles.blur(u, psf, boundary), shape)
    clean = oracles.blur(np.sign(np.sin(9 * grid.centres.sum(-1))), psf, boundary)
    y = clean + 0.05 * noise(clean.shape)
    prior = mj.priors.Besov(grid, 1.2, 0.05, wavelet="sym4")
    solution = mj.solve(
        mj.Posterior(prior, mj.likelihoods.Gaussian(Blur(grid, psf, boundary), y, 0.05))
    )
    assert solution.value.shape == shape
    assert abs(Penalised(a @ synthesis_of(prior) / 0.05, y / 0.05).excess(prior, solution)) < 1e-5


@pytest.mark.parametrize("boundary", ["periodic", "valid"])
def test_two_exposures_with_a_mean(boundary):
    psfs, stds, mean = [SOFT, np.pad(SKEW, [(1, 1), (0, 0)])], [0.01, 0.03], 0.5 + 0.1 * TRUTH.T
    blurs = [matrix_of(lambda u, k=k: oracles.blur(u, k, boundary), GRID.shape) for k in psfs]
    ys = [
        oracles.blur(TRUTH + 0.02 * noise(GRID.shape, i), k, boundary) for i, k in enumerate(psfs)
    ]
    terms = list(zip(psfs, blurs, ys, stds, strict=True))
    prior = mj.priors.Besov(GRID, 1.0, 3e-3, mean=mean)
    potential = sum(mj.likelihoods.Gaussian(Blur(GRID, k, boundary), y, s) for k, _, y, s in terms)
    oracle = Penalised(
        np.vstack([a / s for _, a, _, s in terms]) @ synthesis_of(prior),
        np.hstack([(y.ravel() - a @ mean.ravel()) / s for _, a, y, s in terms]),
    )
    assert abs(oracle.excess(prior, mj.solve(mj.Posterior(prior, potential)))) < 1e-5


def test_lasso_with_correlated_noise():
    a, rates = noise((30, 80)), np.geomspace(1, 30, 80)
    covariance = 0.01 * 0.8 ** abs(np.arange(30)[:, None] - np.arange(30))
    y = a[:, :5].sum(1) + 0.1 * noise(30)
    prior, whiten = mj.priors.Laplace(rates), np.linalg.inv(np.linalg.cholesky(covariance))
    likelihood = mj.likelihoods.Gaussian(Matrix(a), y, covariance=covariance)
    solution = mj.solve(mj.Posterior(prior, likelihood))
    assert abs(Penalised(whiten @ a / rates, whiten @ y).excess(prior, solution)) < 1e-5
    assert np.count_nonzero(solution.value) <= 30


def test_denoising_is_soft_thresholding():
    y, grid = photograph(256) + 0.1 * noise((256, 256)), mj.Grid((256, 256))
    prior = mj.priors.Besov(grid, 1.0, 3e-4, levels=4, boundary="periodic")
    solution = mj.solve(mj.Posterior(prior, mj.likelihoods.Gaussian(Identity(grid), y, 0.1)))
    expected = pywt.threshold(
        pywt.coeffs_to_array(oracles.wavedec(y, "db4", 4))[0], 0.01 / 256 / 3e-4
    )
    np.testing.assert_allclose(solution.coefficients * 256, expected, atol=1e-5)
    assert np.mean(solution.coefficients == 0) == pytest.approx(np.mean(expected == 0), abs=1e-4)
    assert solution.steps == 1


@pytest.mark.parametrize(
    "declared", [False, pytest.param(True, marks=pytest.mark.exhaustive)], ids=["Blur", "Linear"]
)
def test_photograph_in_float32_against_fista(declared):
    """At 256², where CVXPY cannot follow, a long run of plain FISTA in NumPy is the reference."""
    grid, weight = mj.Grid((256, 256)), 0.01**2 / (256 * 2e-4)
    y = oracles.blur(photograph(256), SOFT, "periodic") + 0.01 * noise(grid.shape)
    slices = pywt.coeffs_to_array(oracles.wavedec(y, "db4", 5))[1]

    def residual(c):
        u = pywt.waverecn(pywt.array_to_coeffs(c, slices), "db4", "periodization")
        return oracles.blur(u, SOFT, "periodic") - y

    def objective(c):
        return np.sum(residual(c) ** 2) / 2 + weight * np.sum(abs(c))

    c = previous = np.zeros(grid.shape)
    for k in range(700):
        ahead = c + k / (k + 3) * (c - previous)
        gradient = oracles.wavedec(oracles.blur(residual(ahead), SOFT, "periodic"), "db4", 5)
        c, previous = pywt.threshold(ahead - pywt.coeffs_to_array(gradient)[0], weight), c

    blur = Blur(grid, SOFT, "periodic")
    likelihood = mj.likelihoods.Gaussian(Linear(blur, grid) if declared else blur, y, 0.01)
    prior = mj.priors.Besov(grid, 1.0, 2e-4, levels=5, boundary="periodic")
    solution = mj.solve(mj.Posterior(prior, likelihood))
    assert abs(objective(np.asarray(solution.coefficients, float) * 256) / objective(c) - 1) < 1e-5
    assert np.mean(solution.coefficients == 0) > 0.7
    assert solution.steps < (300 if declared else 70)
