import jax
import jax.numpy as jnp
import numpy as np
import pytest
import pywt
import scipy.optimize
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import mapjax as mj
from mapjax.priors import Besov
from mapjax.priors.laws import PowerExponential

from ..oracles import noise, wavedec


@pytest.mark.parametrize("p", [1, 1.4, 2])
@pytest.mark.parametrize("shape", [(64,), (32, 16), (8, 16, 8), (1, 32)])
def test_functional_follows_its_definition(shape, p):
    u, sizes = noise(shape), [n for n in shape if n > 1]
    d, n = len(sizes), max(shape)
    approximation, *details = wavedec((u - 0.3).reshape(sizes), "sym4", 3)
    bands = [(3, approximation)] + [
        (3 - i, b) for i, level in enumerate(details) for b in level.values()
    ]
    total = sum(
        np.sum(abs((n / 2**depth) ** (1.7 + d / 2 - d / p) * band / n ** (d / 2)) ** p)
        for depth, band in bands
    )
    prior = Besov(mj.Grid(shape, spacing=7.0), 1.7, 0.2, p, "sym4", 3, 0.3, "periodic")
    assert prior.onsager_machlup(u) == pytest.approx(total / 0.2**p / p, rel=1e-5)
    assert prior.besov_norm(u - 0.3) == pytest.approx(total ** (1 / p), rel=1e-5)


def test_index_weights():
    u = noise(64)
    coefficients = pywt.coeffs_to_array(wavedec(u, "db4", 6))[0] / 8
    prior = Besov(mj.Grid(64), 1.3, 1.0, boundary="periodic", weights="index")
    assert prior.onsager_machlup(u) == pytest.approx(
        np.arange(1, 65) ** 0.8 @ abs(coefficients), rel=1e-5
    )


def test_the_norm_of_a_function_does_not_depend_on_the_grid():
    def norm(n):
        grid = mj.Grid((n, n))
        return float(
            Besov(grid, 1.5, 1.0).besov_norm(np.exp(-30 * np.sum((grid.centres - 0.4) ** 2, -1)))
        )

    assert norm(256) == pytest.approx(norm(512), rel=0.02)
    assert norm(304) == pytest.approx(norm(608), rel=0.03)


@pytest.mark.parametrize("p", [1, 1.5, 2])
def test_draws_have_the_coefficient_law(p):
    prior = Besov(mj.Grid((64, 48)), 2.0, 0.3, p, mean=1.0)
    coefficients = prior.transform.forward(prior.sample(jax.random.key(0)) - 1) / 64
    law = scipy.stats.gennorm(p, scale=p ** (1 / p))
    assert scipy.stats.kstest(np.ravel(coefficients * prior.weights() / 0.3), law.cdf).pvalue > 0.01


@given(st.floats(1, 2), st.floats(-5, 5), st.floats(-3, 3))
def test_prox_against_brute_force(p, x, log_step):
    step = 10**log_step
    best = scipy.optimize.minimize_scalar(
        lambda z: step * abs(z) ** p / p + (z - x) ** 2 / 2, bounds=(-6, 6), options={"xatol": 1e-9}
    )
    found = jax.jit(lambda law, x, t: law.prox(x, t))(
        PowerExponential(jnp.float32(p)), jnp.float32(x), jnp.float32(step)
    )
    assert found == pytest.approx(best.x, abs=1e-4)


def test_point_observations_of_a_rough_prior_are_refused():
    grid = mj.Grid((8, 8))
    points = mj.operators.Points(grid, [[0.5, 0.5]])
    with pytest.raises(ValueError, match="spikes"):
        mj.Posterior(Besov(grid, 2.0, 1.0), mj.likelihoods.Gaussian(points, [1.0], 0.1))
    blurred = points @ mj.operators.Blur(grid, np.ones((3, 3)) / 9)
    solution = mj.solve(
        mj.Posterior(Besov(grid, 2.0, 1.0), mj.likelihoods.Gaussian(blurred, [1.0], 0.1))
    )
    assert blurred(solution.value)[0] == pytest.approx(1, abs=0.02)
