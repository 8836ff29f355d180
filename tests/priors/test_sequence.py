"""Priors with no grid: Gaussian, Laplace, Cauchy and Brownian."""

import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from mapjax.priors import Brownian, BrownianBridge, Cauchy, Gaussian, Laplace

from ..oracles import noise

TIMES = np.array([0.05, 0.1, 0.4, 0.45, 0.9])
MOTION = np.minimum.outer(TIMES, TIMES)
CAUCHY_PROX = jax.jit(Cauchy([1.0]).law.prox)
CASES = {
    "diagonal": (lambda: Gaussian(variances=TIMES, mean=2.0), np.diag(TIMES)),
    "dense": (lambda: Gaussian(covariance=MOTION, mean=2.0), MOTION),
    "motion": (lambda: Brownian(TIMES, 3.0, 2.0), 9 * MOTION),
    "bridge": (lambda: BrownianBridge(TIMES, mean=2.0), MOTION - np.outer(TIMES, TIMES)),
}


def draws_of(prior):
    return np.asarray(jax.vmap(prior.sample)(jax.random.split(jax.random.key(0), 20_000)))


@pytest.mark.parametrize(("build", "covariance"), CASES.values(), ids=CASES)
def test_draws_and_functional(build, covariance):
    prior, u = build(), noise(5)
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws_of(prior) - 2).T)
    np.testing.assert_allclose(white @ white.T / 20_000, np.eye(5), atol=0.04)
    assert prior.onsager_machlup(u + 2) == pytest.approx(
        u @ np.linalg.solve(covariance, u) / 2, rel=1e-5
    )


def test_laplace():
    prior = Laplace([0.5, 30.0])
    assert prior.onsager_machlup([2, -1]) == pytest.approx(31)
    assert scipy.stats.kstest(np.ravel(draws_of(prior) * [0.5, 30]), "laplace").pvalue > 0.01
    with pytest.raises(TypeError, match="not Gaussian"):
        prior.cameron_martin_norm([2, -1])


def test_a_bridge_is_pinned_at_both_ends():
    times = np.linspace(0, 1, 201)
    bridge = BrownianBridge(times)
    np.testing.assert_array_equal(bridge.sample(jax.random.key(0))[::200], 0)
    assert bridge.onsager_machlup(np.sin(np.pi * times)) == pytest.approx(np.pi**2 / 4, rel=1e-3)
    assert bridge.onsager_machlup(times) == np.inf


def test_cauchy_draws_and_functional():
    scales, u = np.geomspace(0.1, 3, 5), noise(5)
    prior, law = Cauchy(scales, 2.0), scipy.stats.cauchy(2, scales)
    assert scipy.stats.kstest(law.cdf(draws_of(prior)).ravel(), "uniform").pvalue > 0.01
    assert prior.onsager_machlup(u) == pytest.approx(
        np.sum(law.logpdf(2) - law.logpdf(u)), rel=1e-5
    )


@given(st.floats(-30, 30), st.floats(-3, 3))
def test_the_cauchy_prox_finds_the_lower_of_two_minima(x, log_step):
    def objective(z):
        return 10**log_step * np.log1p(z * z) + (z - x) ** 2 / 2

    found = CAUCHY_PROX(np.float32(x), np.float32(10**log_step))
    assert (
        objective(float(found)) <= objective(np.linspace(0, x, 100_001)).min() * (1 + 1e-5) + 1e-9
    )
