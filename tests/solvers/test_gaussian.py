"""Solves with Gaussian priors, against dense linear algebra."""

import itertools

import jax
import numpy as np
import pytest
import scipy.fft
import scipy.linalg

import mapjax as mj
from mapjax.operators import Blur, Identity, Linear, Mask, Matrix, Points

from .. import oracles
from ..oracles import gaussian_optimum, matrix_of, noise, photograph, synthesis_of, thinned
from .test_besov import SKEW, SOFT

GRID, TRUTH = mj.Grid((32, 32)), photograph(32) - 0.5
SEEN = noise(GRID.shape, 5) > -0.5
SEEN[8:20, 10:25] = False
SWEEP = list(itertools.product((1e-3, 1e-2, 1e-1), (1e-3, 1e-1, 1e1)))


def skewed(u):
    return Blur(GRID, SKEW)(u)


FORWARDS = {
    "identity": lambda: Identity(GRID),
    "holes": lambda: Mask(GRID, SEEN) @ Blur(GRID, SOFT),
    "valid": lambda: Blur(GRID, SKEW, "valid"),
    "points": lambda: Points(GRID, np.random.default_rng(0).random((300, 2), np.float32)),
    "linear": lambda: Linear(skewed, GRID),
}
PRIORS = {
    **{
        boundary: lambda size, boundary=boundary: mj.priors.Matern(
            GRID, 1.5, 0.1, size, 0.0, boundary
        )
        for boundary in ("free", "periodic", "neumann", "dirichlet")
    },
    "diagonal": lambda size: mj.priors.Gaussian(size**2 * np.exp(noise(GRID.shape))),
}


def objective_at(solution, b, y):
    coefficients = np.asarray(solution.coefficients, float).ravel()
    return (np.sum((b @ coefficients - y) ** 2) + np.sum(coefficients**2)) / 2


@pytest.mark.parametrize(
    ("prior", "forward"),
    thinned(
        [
            *itertools.product(["free"], FORWARDS),
            *itertools.product(["periodic", "neumann", "dirichlet"], ["holes", "points"]),
            ("diagonal", "valid"),
            ("diagonal", "identity"),
        ],
        lambda *pair: pair in [("free", "points"), ("diagonal", "identity")],
    ),
)
def test_against_dense_algebra(prior, forward):
    with jax.enable_x64():
        a = matrix_of(jax.jit(FORWARDS[forward]().__call__), GRID.shape)
        unit = a @ synthesis_of(PRIORS[prior](1.0))
    vectors, values, _ = np.linalg.svd(np.linalg.qr(unit.T, mode="r").T)

    for std, size in SWEEP:
        y = (a @ TRUTH.ravel() + std * noise(len(a))).astype(np.float32).astype(float)
        b = unit * size / std
        minimum = np.sum((vectors.T @ y / std) ** 2 / (1 + (values * size / std) ** 2)) / 2
        for dtype, tol, accuracy in [("f4", None, 1e-5), ("f8", None, 1e-5), ("f8", 1e-7, 1e-9)]:
            with jax.enable_x64(dtype == "f8"):
                operator = FORWARDS[forward]()
                likelihood = mj.likelihoods.Gaussian(
                    operator, y.reshape(operator.output_shape), std
                )
                solution = mj.solve(mj.Posterior(PRIORS[prior](size), likelihood), tol=tol)
            assert solution.value.dtype == dtype
            assert abs(objective_at(solution, b, y / std) / minimum - 1) < accuracy, (
                std,
                size,
                dtype,
            )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("boundary", ["free", "neumann"])
def test_kriging_with_scikit_learns_kernel(boundary):
    grid = mj.Grid((12, 9), spacing=(2.0, 3.0), origin=(100.0, -7.0))
    operator = Points(grid, grid.origin + np.random.default_rng(0).random((20, 2)) * grid.extent)
    y, std = noise(20), np.linspace(0.05, 0.3, 20)
    prior = mj.priors.Matern(grid, 2.5, (5.0, 8.0), 1.3, 0.4, boundary)
    posterior = mj.Posterior(prior, mj.likelihoods.Gaussian(operator, y, std))
    covariance = oracles.matern(grid, 2.5, (5.0, 8.0), 1.3, boundary, images=2)
    value, minimum = gaussian_optimum(matrix_of(operator, grid.shape), covariance, y - 0.4, std)
    solution = mj.solve(posterior, tol=1e-9)
    np.testing.assert_allclose(solution.value.ravel(), 0.4 + value, atol=1e-6)
    assert solution.objective == pytest.approx(minimum, rel=1e-6)
    assert posterior.onsager_machlup(solution.value) == pytest.approx(
        float(solution.objective), rel=1e-9
    )


@pytest.mark.parametrize("rows", [15, 700])
def test_dense_prior_and_correlated_noise(rows):
    times = np.linspace(0, 1, 40)
    covariance = np.exp(-0.5 * (times[:, None] - times) ** 2 / 0.2**2)  # Singular, to rounding.
    errors = 0.01 * 0.7 ** abs(np.arange(rows)[:, None] - np.arange(rows))
    a, y, seen = noise((rows, 40)), noise(rows, 1), noise(rows, 2) > -1
    likelihood = mj.likelihoods.Gaussian(
        Matrix(a), np.where(seen, y, np.nan), covariance=errors, mask=seen
    )
    solution = mj.solve(mj.Posterior(mj.priors.Gaussian(covariance=covariance), likelihood))
    whiten = np.linalg.inv(np.linalg.cholesky(errors[np.ix_(seen, seen)]))
    value, minimum = gaussian_optimum(whiten @ a[seen], covariance, whiten @ y[seen], 1)
    assert solution.objective == pytest.approx(minimum, rel=1e-5)
    np.testing.assert_allclose(solution.value, value, atol=2e-3 * abs(value).max())


@pytest.mark.parametrize("bridge", [False, True])
@pytest.mark.parametrize("n", [50, 20_000])
def test_smoothing_a_brownian_path(bridge, n):
    times = np.linspace(0, 1, n + 1)
    y = np.sin(np.pi * times) + 0.05 * noise(n + 1)
    prior = (mj.priors.BrownianBridge if bridge else mj.priors.Brownian)(times)
    solution = mj.solve(
        mj.Posterior(prior, mj.likelihoods.Gaussian(Identity(mj.Grid(n + 1)), y, 0.05))
    )
    free = slice(1, n if bridge else n + 1)
    bands = np.outer([-n, 2 * n + 400.0], np.ones(n + 1))[:, free]
    bands[1, -1] -= 0 if bridge else n
    path = np.zeros(n + 1)
    path[free] = scipy.linalg.solveh_banded(bands, 400 * y[free])
    minimum = (400 * np.sum((path - y) ** 2) + n * np.sum(np.diff(path) ** 2)) / 2
    assert solution.objective == pytest.approx(minimum, rel=1e-5)
    assert solution.value[0] == 0
    assert solution.steps < 10


@pytest.mark.parametrize(("edges", "boundary"), [("periodic", "periodic"), ("reflect", "neumann")])
def test_a_problem_that_diagonalises_is_solved_at_once(edges, boundary):
    grid = mj.Grid((300, 270))
    y = oracles.blur(photograph(512)[:300, :270], SOFT, edges) + 0.01 * noise(grid.shape)
    prior = mj.priors.Matern(grid, 1.5, 0.1, 0.3, boundary=boundary)
    solution = mj.solve(
        mj.Posterior(prior, mj.likelihoods.Gaussian(Blur(grid, SOFT, edges), y, 0.01))
    )
    transform = scipy.fft.fftn if edges == "periodic" else scipy.fft.dctn
    impulse = np.zeros(grid.shape)
    impulse[0, 0] = 1
    gains = transform(oracles.blur(impulse, SOFT, edges)) / transform(impulse)
    variances = abs(gains * np.asarray(prior.synthesis().scales, float)) ** 2 + 0.01**2
    minimum = np.sum(abs(transform(y, norm="ortho")) ** 2 / variances) / 2
    assert solution.objective == pytest.approx(minimum, rel=1e-5)
    assert solution.steps <= 2


@pytest.mark.parametrize(
    "kind",
    thinned(
        ["holes", "many points", "linear", "wavelets", "wavelets, linear", "diagonal, linear"],
        {"holes", "diagonal, linear"}.__contains__,
    ),
)
def test_large_problems_in_float32(kind):
    """½ ‖gradient‖² bounds the excess, so it certifies a float64 solve, which is the reference."""
    grid, truth = mj.Grid((128, 128)), photograph(128) - 0.5
    seen = noise(grid.shape) > -0.5
    seen[30:70, 40:100] = False

    def build():
        blur = Blur(grid, SKEW)
        operator = Linear(blur, grid) if "linear" in kind else Mask(grid, seen) @ blur
        if kind == "many points":
            operator = Points(grid, np.random.default_rng(0).random((5000, 2)) ** 2)
        prior = mj.priors.Matern(grid, 1.5, 0.1, 0.3)
        if "wavelets" in kind:
            prior = mj.priors.Besov(grid, 1.0, 0.03, p=2)
        if "diagonal" in kind:
            prior = mj.priors.Gaussian(np.full(grid.shape, 0.1))
        y = np.asarray(operator(truth.astype("f4"))) + 0.01 * noise(operator.output_shape)
        return mj.Posterior(prior, mj.likelihoods.Gaussian(operator, y, 0.01))

    solution = mj.solve(build())
    with jax.enable_x64():
        posterior = build()
        synthesis, scales = posterior.prior.synthesis(), posterior.prior.coefficient_scales()
        objective = jax.jit(lambda x: posterior.potential(synthesis(x)) + (x**2).sum() / 2)
        minimum, gradient = jax.value_and_grad(objective)(
            mj.solve(posterior, tol=1e-8).coefficients / scales
        )
        assert (gradient**2).sum() / 2 < 1e-9 * minimum
        assert objective(np.asarray(solution.coefficients, float) / scales) / minimum - 1 < 1e-5
    assert solution.steps < 300
