import cvxpy as cp
import jax
import numpy as np
import pytest
import scipy.stats

import mapjax as mj

GRID = mj.Grid(48)
TRUTH = 1.0 * (abs(np.arange(48) - 12) < 5)
DATA = np.random.default_rng(0).normal(TRUTH, 0.1)


def denoising(prior, bounds=None):
    likelihood = mj.likelihoods.Gaussian(mj.operators.Identity(GRID), DATA, std=0.1)
    posterior = mj.Posterior(prior, likelihood, bounds)
    return posterior, mj.solve(posterior)


def exact_draws(data, std, rate, count):
    """Each cell's posterior, by inverting its distribution on a fine grid."""
    points = np.linspace(-15, 15, 60_001)
    uniform = np.random.default_rng(1).random((len(data), count))
    densities = np.exp(-rate * abs(points) - ((points - data[:, None]) / std) ** 2 / 2)
    levels = np.cumsum(densities, 1) / densities.sum(1, keepdims=True)
    return np.transpose([np.interp(u, f, points) for u, f in zip(uniform, levels, strict=True)])


@pytest.mark.parametrize("level", [0.5, 0.95])
def test_the_region_holds_its_mass_and_no_smaller_one_would(level):
    def coverage(std):
        likelihood = mj.likelihoods.Gaussian(mj.operators.Identity(GRID), DATA, std=std)
        posterior = mj.Posterior(mj.priors.Laplace(np.ones(48)), likelihood)
        region = mj.credible_region(posterior, mj.solve(posterior), level)
        return float(jax.vmap(region.contains)(exact_draws(DATA, std, 1, 20_000)).mean())

    assert coverage(1e3) == pytest.approx(level, abs=0.01)
    assert coverage(1.0) > level
    assert coverage(0.1) > level


@pytest.mark.exhaustive
def test_a_complex_cell_counts_twice():
    likelihood = mj.likelihoods.Gaussian(mj.operators.Identity(GRID), DATA + 0j, std=0.1)
    posterior = mj.Posterior(mj.priors.TotalVariation(GRID, 0.1), likelihood)
    region = mj.credible_region(posterior, mj.solve(posterior))
    assert scipy.stats.chi2.cdf(2 * region.allowance, 4 * 48) == pytest.approx(0.95)
    with pytest.raises(ValueError, match="complex"):
        region.test(TRUTH)


def test_the_cost_of_removing_a_feature_matches_a_convex_programme():
    region = mj.credible_region(*denoising(mj.priors.TotalVariation(GRID, 0.1), (0, None)))
    u = cp.Variable(48, nonneg=True)
    objective = cp.Minimize(cp.sum_squares(u - DATA) / 0.02 + cp.tv(u) / 0.1)
    free, flat = (cp.Problem(objective, c).solve() for c in ([], [u[TRUTH > 0] <= 0.2]))
    result = region.test(TRUTH, background=(None, 0.2))
    assert result.cost * region.allowance == pytest.approx(flat - free, rel=1e-3)
    np.testing.assert_allclose(result.without, u.value, atol=0.01)
    assert result.supported
    assert not region.contains(result.without)


def test_a_real_feature_is_supported_and_a_bump_of_noise_is_not():
    region = mj.credible_region(*denoising(mj.priors.TotalVariation(GRID, 1.0), (0, None)))
    assert region.test(TRUTH).supported
    bump = region.test(np.arange(48) == 20 + np.argmax(DATA[20:]))
    assert not bump.supported
    assert bump.cost > 0
    assert region.contains(bump.without)


def test_bad_input_is_named():
    posterior, solution = denoising(mj.priors.TotalVariation(GRID, 0.1), (0, None))
    region = mj.credible_region(posterior, solution)
    heavy = mj.Posterior(mj.priors.CauchyDifference(GRID, 1.0), posterior.potential)
    unfinished = mj.solve(posterior, max_steps=1, throw=False)
    calls = {
        "`level`": lambda: mj.credible_region(posterior, solution, 95),
        "log-concave": lambda: mj.credible_region(heavy, solution),
        "has not converged": lambda: mj.credible_region(posterior, unfinished),
        "`solution` must": lambda: mj.credible_region(posterior, solution.value),
        "`where` marks no": lambda: region.test(0 * TRUTH),
        "`where` marks every": lambda: region.test(np.ones(48)),
        "`where` has shape": lambda: region.test([True]),
        "`background` must": lambda: region.test(TRUTH, background=(1, 0)),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
