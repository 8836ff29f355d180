import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import mapjax as mj
from mapjax.likelihoods import Laplace, Poisson, StudentT, Transmission, WhiteNoise

from .oracles import noise

GRID = mj.Grid(9, 0.25)
SAME, COUNTS = mj.operators.Identity(GRID), np.array([0, 0, 1, 2, 3, 5, 40, 100, 7], "u2")
MODELS = {
    "laplace": (
        lambda y, **k: Laplace(SAME, y, 0.3, **k),
        lambda u: scipy.stats.laplace(u, 0.3).logpdf,
    ),
    "student": (
        lambda y, **k: StudentT(SAME, y, 0.3, 3, **k),
        lambda u: scipy.stats.t(3, u, 0.3).logpdf,
    ),
    "white": (
        lambda y, **k: WhiteNoise(SAME, y, 2.0, **k),
        lambda u: scipy.stats.norm(u, 4).logpdf,
    ),
    "poisson": (
        lambda y, **k: Poisson(SAME, y, 0.5, **k),
        lambda u: scipy.stats.poisson(u + 0.5).logpmf,
    ),
    "transmission": (
        lambda y, **k: Transmission(SAME, y, 90, 2, **k),
        lambda u: scipy.stats.poisson(90 * np.exp(-u) + 2).logpmf,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_beside_scipy_with_a_mask(name):
    (build, law), kept = MODELS[name], np.arange(9) != 4
    likelihood, (a, b) = build(np.where(kept, COUNTS, np.nan), mask=kept), 3 * abs(noise((2, 9)))
    expected = np.sum((law(b)(COUNTS) - law(a)(COUNTS))[kept])
    assert likelihood(a) - likelihood(b) == pytest.approx(expected, rel=1e-4)
    assert np.all(np.isfinite(jax.grad(likelihood)(a)))
    with pytest.raises(ValueError, match="mask="):
        build(np.where(kept, COUNTS, np.nan))
    with pytest.raises(ValueError, match=r"\(9, 1\)"):
        build(COUNTS[:, None])


def test_counts_at_their_limits():
    assert Poisson(SAME, COUNTS)(COUNTS) == 0
    assert np.isfinite(Poisson(SAME, COUNTS)(np.full(9, -1e-7)))
    with pytest.raises(ValueError, match="negative"):
        Poisson(SAME, COUNTS - 1.0)


@given(st.integers(0, 100), st.floats(-4, 1))
def test_the_proxes_of_counts(seed, log_step):
    v, step = jnp.asarray(3 * noise(9, seed), "f4"), jnp.float32(10**log_step)
    for likelihood, low in [(Poisson(SAME, COUNTS), 0), (Transmission(SAME, COUNTS, 90), -15)]:
        (penalty,) = likelihood.split().penalties
        trials = jnp.vstack(
            [PROX(penalty, v, step), jnp.tile(jnp.linspace(low, 80, 4000), (9, 1)).T]
        )
        costs = step * penalty.energies(trials) + (trials - v) ** 2 / 2
        assert np.all(costs[0] <= (1 + 1e-5) * costs.min(0) + 1e-6)


PROX = jax.jit(lambda penalty, *arguments: penalty.prox(*arguments))


def test_white_noise_has_its_own_constant_and_derivative():
    def solved(y):
        return mj.solve(mj.Posterior(mj.priors.Gaussian(np.ones(9)), WhiteNoise(SAME, y)))

    # Each cell minimises (u² / 2 − y u) / 4 + u² / 2, at y / 5.
    y = noise(9).astype("f4")
    value, gradient = jax.value_and_grad(lambda y: solved(y).objective)(y)
    assert value == pytest.approx(-np.sum(y**2) / 40, rel=1e-5)
    np.testing.assert_allclose(gradient, -y / 20, rtol=1e-4)
