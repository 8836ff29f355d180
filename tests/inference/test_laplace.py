import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.spatial

import mapjax as mj

from ..oracles import matern, noise, synthesis_of, thinned
from .gaussian_oracles import NOISE, blurred, conditioned, holed, log_density, points

KEY = jax.random.key(0)
SKEW = np.array([[0.5, 0.2, 0.0], [0.0, 0.2, 0.1]])
EXACT = {
    "diagonal": lambda: blurred((20, 24), "neumann"),
    "few data": lambda: points((20, 24), 120),
    "few cells": lambda: blurred((20, 24), "free", "zero"),
    "skew and periodic": lambda: blurred((20, 24), "periodic", "periodic", psf=SKEW),
    "skew and mirrored": lambda: blurred((20, 24), "neumann", psf=SKEW),
    "masked": lambda: blurred((20, 24), "dirichlet", mask=holed((20, 24))),
    "one row": lambda: points((1, 37), 9),
    "volume": lambda: points((5, 6, 7), 30),
}


def approximate(posterior, **keywords):
    solution = mj.solve(posterior, progress=False)
    return mj.laplace_approximation(posterior, solution, key=KEY, progress=False, **keywords)


def assert_exact(found, covariance, log_evidence, rtol=1e-3):
    np.testing.assert_allclose(np.ravel(found.std), np.sqrt(covariance.diagonal()), rtol, 1e-9)
    assert found.log_evidence == pytest.approx(log_evidence, abs=20 * rtol)
    assert not np.any(found.std_error) and found.log_evidence_error == 0


def assert_within_its_errors(found, std, log_evidence):
    scores = np.ravel((found.std - std) / found.std_error)
    assert np.sqrt(np.mean(np.square(found.std / std - 1))) < 0.05
    assert abs(scores.mean()) < 0.3 and 0.8 < scores.std() < 1.2
    assert abs(found.log_evidence - log_evidence) < 3 * found.log_evidence_error + 0.1


@pytest.mark.parametrize("name", thinned(EXACT, lambda name: name in ("diagonal", "few data")))
def test_linear_problems_match_the_dense_formulas(name):
    case = EXACT[name]()
    found, covariance = approximate(case.posterior()), case.posterior_covariance()
    assert found.std.dtype == found.log_evidence.dtype == np.float32
    assert_exact(found, covariance, case.log_evidence())

    # Sums and differences tell whether the draws have the right correlations.
    weights = np.stack([np.ones(case.grid.size), (-1.0) ** np.arange(case.grid.size)])
    spread = found.spread(lambda u: weights @ np.ravel(u))
    expected = np.sqrt(np.diag(weights @ covariance @ weights.T))
    assert np.all(abs(spread.std - expected) < 3 * spread.std_error)
    np.testing.assert_allclose(spread.std_error / spread.std, 0.046, rtol=0.25)
    assert np.all(abs(spread.mean - weights @ np.ravel(found.mean)) < 0.25 * expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["diagonal", "few data", "few cells"])
def test_double_precision(x64, name):
    case = EXACT[name]()
    found = approximate(case.posterior())
    assert found.std.dtype == found.sample(KEY).dtype == np.float64
    assert_exact(found, case.posterior_covariance(), case.log_evidence(), 1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "prior",
    [
        mj.priors.BrownianBridge(np.linspace(0, 1, 32), 2.0, 1.0),
        mj.priors.Gaussian(1 / np.arange(1, 33)),
        mj.priors.Besov(mj.Grid(32), 1.0, 1.0, p=2, wavelet="haar"),
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_other_priors_with_two_likelihoods_and_correlated_noise(prior):
    a, y, root = noise((9, 32)), noise(9, 1), synthesis_of(prior)
    errors = 0.1 * np.eye(9)
    errors[:5, :5] += 0.05
    first = mj.likelihoods.Gaussian(mj.operators.Matrix(a[:5]), y[:5], covariance=errors[:5, :5])
    second = mj.likelihoods.Gaussian(mj.operators.Matrix(a[5:]), y[5:], 0.1**0.5)
    whiten = np.linalg.inv(np.linalg.cholesky(errors))
    assert_exact(
        approximate(mj.Posterior(prior, first + second)),
        conditioned(root @ root.T, whiten @ a, 1),
        log_density(y - a.sum(1) * float(prior.mean), a @ root @ root.T @ a.T + errors, 0),
    )


@pytest.mark.exhaustive
def test_complex_values_have_two_independent_parts():
    grid, a = mj.Grid(16), noise((6, 16)) + 1j * noise((6, 16), 1)
    y, prior = noise(6, 2) + 1j * noise(6, 3), np.kron(np.eye(2), matern(grid, 1.5, 0.2, 1))
    real = np.block([[a.real, -a.imag], [a.imag, a.real]])
    found = approximate(
        mj.Posterior(
            mj.priors.Matern(grid, 1.5, 0.2, 1),
            mj.likelihoods.Gaussian(mj.operators.Matrix(a), y, 0.3),
        )
    )
    both = conditioned(prior, real, 0.3)
    evidence = log_density(np.append(y.real, y.imag), real @ prior @ real.T, 0.3)
    assert_exact(found, both[:16, :16] + both[16:, 16:], evidence)
    assert found.sample(KEY).dtype == np.complex64


@pytest.mark.exhaustive
@pytest.mark.parametrize("disguise", ["mask", "function"])
def test_thousands_of_informed_directions(disguise):
    """The Fourier transform solves this, but the disguise keeps that from the library."""
    grid, psf = mj.Grid((72, 72)), np.asarray(mj.operators.gaussian_psf(0.7), float)
    prior = mj.priors.Matern(grid, 0.5, 0.04, 1.0, boundary="periodic")
    blur = mj.operators.Blur(grid, psf, "periodic")
    lags = np.minimum(np.arange(72), 72 - np.arange(72)) / 72
    spectrum = np.fft.fft2(np.exp(-np.hypot(lags[:, None], lags) / 0.04)).real
    ratios = spectrum * abs(np.fft.fft2(psf, grid.shape)) ** 2 / NOISE**2
    assert np.sum(ratios > 1) > 2000
    powers = NOISE**2 * (1 + ratios)
    y = np.fft.ifft2(np.fft.fft2(noise(grid.shape)) * np.sqrt(powers)).real
    evidence = -np.sum(noise(grid.shape) ** 2 + np.log(2 * np.pi * powers)) / 2

    forward = blur if disguise == "mask" else lambda u: blur(u)
    likelihood = mj.likelihoods.Gaussian(forward, y, NOISE, mask=np.ones(grid.shape, bool))
    found = approximate(mj.Posterior(prior, likelihood))
    assert_within_its_errors(found, np.sqrt(np.mean(spectrum / (1 + ratios))), evidence)


@pytest.mark.exhaustive
def test_draws_fill_a_hole_in_the_data():
    case = blurred((72, 64), "free", mask=holed((72, 64)))
    std = np.sqrt(case.posterior_covariance().diagonal()).reshape(case.grid.shape)
    found = approximate(case.posterior())
    assert_within_its_errors(found, std, case.log_evidence())
    assert np.mean(found.std[:20, :20] / std[:20, :20]) == pytest.approx(1, abs=0.08)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(6, 7), (46, 46)])
def test_a_nonlinear_forward_map_gets_the_whole_hessian(shape):
    grid = mj.Grid(shape)
    a = np.random.default_rng(0).random((20, grid.size)) ** 30
    a /= a.sum(1, keepdims=True)
    root = np.linalg.cholesky(matern(grid, 1.5, 0.1, 1))
    y = a @ np.exp(root @ noise(grid.size)) + 0.3 * noise(20, 1)
    likelihood = mj.likelihoods.Gaussian(lambda u: jnp.dot(a, jnp.exp(u.ravel())), y, 0.3)
    found = approximate(mj.Posterior(mj.priors.Matern(grid, 1.5, 0.1, 1), likelihood))

    u = np.ravel(found.mean).astype(float)
    errors, jacobian = (a @ np.exp(u) - y) / 0.3, a * np.exp(u) / 0.3
    second = jacobian.T @ jacobian + np.diag(errors @ jacobian)
    hessian = np.eye(grid.size) + root.T @ second @ root
    covariance = root @ np.linalg.solve(hessian, root.T)
    twice = errors @ errors + np.sum(np.linalg.solve(root, u) ** 2) + np.linalg.slogdet(hessian)[1]
    evidence = -twice / 2 - 20 * np.log(0.3 * np.sqrt(2 * np.pi))
    if grid.size < 100:
        assert_exact(found, covariance, evidence)
    else:
        assert_within_its_errors(found, np.sqrt(covariance.diagonal()).reshape(shape), evidence)


@pytest.mark.parametrize("name", thinned(["few data", "diagonal"], lambda name: name == "few data"))
def test_intervals_cover_fields_from_the_prior(name):
    covered = []
    for case in map(EXACT[name]().drawn, range(0, 40, 2)):
        found = approximate(case.posterior())
        covered.append(abs(np.ravel(found.mean) - case.truth) < 1.96 * np.ravel(found.std))
    assert 0.93 < np.mean(covered) < 0.97


@pytest.mark.exhaustive
def test_draws_run_under_jit_and_vmap():
    found = approximate(EXACT["diagonal"]().posterior())
    keys = jax.random.split(KEY, 400)
    draws = jax.jit(jax.vmap(found.sample))(keys)
    np.testing.assert_allclose(draws[3], found.sample(keys[3]), atol=1e-5)
    assert np.mean(np.std(draws, 0) / found.std) == pytest.approx(1, abs=0.02)


def test_ordinary_kriging_of_the_meuse_matches_gstat():
    if "MAPJAX_DATA" not in os.environ:
        pytest.skip("MAPJAX_DATA is not set")
    folder = Path(os.environ["MAPJAX_DATA"]) / "spatial_meuse"
    soil, cells = (pd.read_csv(folder / name) for name in ("meuse.csv", "meuse_grid.csv"))
    places = np.concatenate([soil[["x", "y"]], cells[["x", "y"]]])
    lags = np.minimum(scipy.spatial.distance.cdist(places, places) / 897.0209, 1)
    nugget, count = 0.05066243, len(soil)
    # Ordinary kriging knows nothing of the mean: a constant with a vast variance says so.
    covariance = 0.5906078 * (1 - 1.5 * lags + 0.5 * lags**3) + 1e3
    sampling = mj.operators.Matrix(np.eye(count, len(places)))
    found = approximate(
        mj.Posterior(
            mj.priors.Gaussian(covariance=covariance, mean=6.0),
            mj.likelihoods.Gaussian(sampling, np.log(soil["zinc"]), nugget**0.5),
        )
    )
    published = pd.read_csv(folder / "gstat_ok_summary.csv", index_col=0)
    for name, values in ("pred", found.mean), ("var", np.square(found.std) + nugget):
        values = np.asarray(values)[count:]
        summary = np.insert(np.quantile(values, np.linspace(0, 1, 5)), 3, values.mean())
        np.testing.assert_allclose(summary, published.loc[name], atol=1e-3)


def test_what_has_no_such_gaussian_is_refused():
    posterior = EXACT["diagonal"]().posterior()
    solution, prior, likelihood = mj.solve(posterior), posterior.prior, posterior.potential
    robust = mj.likelihoods.Laplace(likelihood.forward, likelihood.data, 0.1)
    for other in (
        mj.Posterior(mj.priors.Besov(prior.grid, 1.0, 1.0), likelihood),
        mj.Posterior(mj.priors.TotalVariation(prior.grid, 1.0), likelihood),
        mj.Posterior(prior, robust),
        mj.Posterior(prior, likelihood, (np.min(solution.value), None)),
    ):
        with pytest.raises(ValueError, match="credible_region"):
            mj.laplace_approximation(other, solution, key=KEY)

    unfinished = mj.solve(posterior, max_steps=0, throw=False)
    with pytest.raises(ValueError, match="`solution` has not converged"):
        mj.laplace_approximation(posterior, unfinished, key=KEY)
    with pytest.raises(TypeError, match="`solution` must come from"):
        mj.laplace_approximation(posterior, solution.value, key=KEY)
    with pytest.raises(ValueError, match="`samples`"):
        mj.laplace_approximation(posterior, solution, key=KEY, samples=1)
    with pytest.raises(TypeError, match="`key`"):
        mj.laplace_approximation(posterior, solution, key=0)
    with pytest.raises(ValueError, match="`solution` belongs to another"):
        mj.laplace_approximation(EXACT["diagonal"]().posterior(level=1.0), solution, key=KEY)
