import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import mapjax as mj

RANDOM = np.random.default_rng(0)


def test_a_linear_gaussian_posterior_becomes_standard_normal(x64):
    matrix, variances = RANDOM.normal(size=(5, 12)), np.geomspace(1e-2, 1e2, 12)
    data = RANDOM.normal(size=5)
    likelihood = mj.likelihoods.Gaussian(mj.operators.Matrix(matrix), data, std=0.01)
    posterior = mj.Posterior(mj.priors.Gaussian(variances=variances, mean=1.0), likelihood)
    density = mj.log_density(posterior, mj.solve(posterior, tol=1e-7))

    covariance = np.linalg.inv(matrix.T @ matrix / 0.01**2 + np.diag(1 / variances))
    mean = covariance @ (matrix.T @ data / 0.01**2 + 1 / variances)
    root, z = jax.jacobian(density.value)(density.start), RANDOM.normal(size=12)
    np.testing.assert_allclose(density.value(density.start), mean, atol=1e-6)
    np.testing.assert_allclose(root @ root.T, covariance, atol=1e-6)
    assert density(z) == pytest.approx(-z @ z / 2, rel=1e-5)


@pytest.mark.parametrize(
    "prior",
    [
        lambda grid: mj.priors.Besov(grid, 1.0, 1e-3, wavelet="haar", levels=3),
        pytest.param(
            lambda grid: mj.priors.Matern(grid, 1.5, 0.1, 1.0, boundary="neumann"),
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_an_image_has_the_posterior_density_and_unit_curvature(prior):
    grid, random = mj.Grid((64, 64)), np.random.default_rng(1)
    blur = mj.operators.Blur(grid, mj.operators.gaussian_psf(1.0))
    truth = np.linalg.norm(grid.centres - 0.5, axis=-1) < 0.3
    likelihood = mj.likelihoods.Gaussian(blur, random.normal(blur(truth), 0.003), std=0.003)
    posterior = mj.Posterior(prior(grid), likelihood)
    solution = mj.solve(posterior)
    density, z = mj.log_density(posterior, solution), random.normal(size=64 * 64)

    np.testing.assert_allclose(density.value(density.start), solution.value, atol=1e-4)
    rise = posterior.onsager_machlup(density.value(z)) - solution.objective
    assert -density(z) == pytest.approx(float(rise), rel=1e-3)

    # The largest curvature limits a sampler's step.
    @jax.jit
    def turned(z):
        return jax.jvp(jax.grad(density), (density.start,), (z / jax.numpy.linalg.norm(z),))[1]

    for _ in range(30):
        z = turned(z.astype(np.float32))
    assert 0.5 < np.linalg.norm(z) < 10


def test_bad_input_is_named():
    grid = mj.Grid(8)
    likelihood = mj.likelihoods.Gaussian(mj.operators.Identity(grid), np.arange(8), std=1)
    posterior = mj.Posterior(mj.priors.Laplace(np.ones(8)), likelihood)
    solution = mj.solve(posterior)
    with pytest.raises(ValueError, match="credible_region"):
        mj.log_density(mj.Posterior(mj.priors.TotalVariation(grid, 1), likelihood), solution)
    with pytest.raises(ValueError, match="`z` has shape"):
        mj.log_density(posterior, solution)(np.zeros(3))


@pytest.mark.exhaustive
def test_the_example_samples_the_exact_spread(monkeypatch, tmp_path, capsys):
    script = Path(__file__).parents[2] / "examples" / "inference" / "sampling.py"
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(sys, "argv", ["sampling.py", "--output", str(tmp_path / "sampling.png")])
    runpy.run_path(str(script), run_name="__main__")
    ratio = capsys.readouterr().out.split("exact std = ")[1].split()[0]
    assert float(ratio) == pytest.approx(1, abs=0.03)
