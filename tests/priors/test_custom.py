import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import mapjax as mj

from ..oracles import noise
from ..small_ball.cases import assert_agrees

ENERGIES = {
    "logistic": lambda x: 2 * jnp.logaddexp(x / 2, -x / 2),
    "kinked": lambda x: 3 * jnp.log1p(abs(x)),
    "skewed": lambda x: jnp.where(x > 0, 2 * x, x * x),
}


@pytest.mark.parametrize("name", ENERGIES)
def test_the_prox_beside_brute_force(name):
    law, x = mj.priors.Independent(ENERGIES[name], [1.0]).law, 3 * noise(60).astype("f4")
    steps = np.exp(noise(60, 1)).astype("f4")
    trials = np.vstack(
        [jax.jit(law.prox)(x, steps), np.linspace(0, 1, 2001, dtype="f4")[:, None] * x]
    )
    costs = steps * ENERGIES[name](trials) + (trials - x) ** 2 / 2
    assert np.all(costs[0] <= costs.min(0) + 1e-5)


def test_draws_and_the_normaliser():
    prior = mj.priors.Independent(ENERGIES["logistic"], np.full(20_000, 2.0), mean=1.0)
    draw = prior.sample(jax.random.key(0))
    assert scipy.stats.kstest(draw, scipy.stats.logistic(1, 2).cdf).pvalue > 0.01
    assert prior.law.log_normaliser == pytest.approx(np.log(4), abs=1e-4)


@pytest.mark.exhaustive
def test_a_kink_gives_exact_zeros_and_their_derivative():
    y, grid = np.array([0.2, -3, 2, -0.4], "f4"), mj.Grid(4)

    def value(rate):
        prior = mj.priors.Independent(lambda x: rate * abs(x), np.ones(4))
        likelihood = mj.likelihoods.Gaussian(mj.operators.Identity(grid), y, 1.0)
        return mj.solve(mj.Posterior(prior, likelihood)).value

    found = jax.jvp(value, (0.5,), (1.0,))
    np.testing.assert_allclose(found, [[0, -2.5, 1.5, 0], [0, 1, -1, 0]], rtol=1e-4)


@pytest.mark.parametrize("energy", [lambda x: (x - 1) ** 2, lambda x: jnp.log1p(abs(x)) / 2])
def test_a_law_must_be_proper_and_peaked_at_zero(energy):
    with pytest.raises(ValueError, match="least at zero"):
        mj.priors.Independent(energy, [1.0])


@pytest.mark.exhaustive
def test_the_mass_of_a_box():
    scales, centre = np.array([1.0, 0.3, 2.0]), np.array([0.5, -1.0, 0.0])
    prior, law = (
        mj.priors.Independent(ENERGIES["logistic"], scales),
        scipy.stats.logistic(0, scales),
    )
    found = mj.small_ball.log_mass(
        prior, centre, 0.4, norm=mj.small_ball.Sup(), key=jax.random.key(0)
    )
    assert_agrees(found, np.sum(np.log(law.cdf(centre + 0.4) - law.cdf(centre - 0.4))))
