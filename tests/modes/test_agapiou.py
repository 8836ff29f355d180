"""The statements of Agapiou, Burger, Dashti and Helin (2017)."""

import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.stats

import mapjax as mj
from mapjax.small_ball import Lp, log_ratio

from ..oracles import noise
from ..small_ball.cases import KEY, alternating, laplace, ranks


@pytest.mark.parametrize(
    ("prior", "law"),
    [
        (mj.priors.Laplace([2.0, 4.0]), scipy.stats.laplace),
        (mj.priors.Gaussian([1 / 4, 1 / 16]), scipy.stats.norm),
    ],
)
def test_the_hellinger_product_against_quadrature(prior, law):
    def factor(a):
        return scipy.integrate.quad(
            lambda x: np.sqrt(law.pdf(x) * law.pdf(x - a)), -50, 50, points=[0, a], epsabs=1e-13
        )[0]

    found = mj.modes.kakutani(prior, [0.004, -0.7]).log_products
    np.testing.assert_allclose(found, np.cumsum(np.log([factor(0.008), factor(2.8)])), rtol=1e-4)


@pytest.mark.parametrize(
    ("power", "equivalent"), [(3.0, True), (2.1, True), (2.0, False), (1.0, False)]
)
def test_kakutani_admits_the_shifts_in_its_space(power, equivalent):
    """With s = 2 that is Σ ℓ³ h² < ∞, which is larger than the functional's domain."""
    assert (
        mj.modes.kakutani(laplace(1000).measure, alternating(1000, power)).equivalent == equivalent
    )


def test_kakutani_on_a_grid():
    grid = mj.Grid(1024)
    prior, x = mj.priors.Besov(grid, 1.5, 1.0), grid.axes[0]
    assert mj.modes.kakutani(prior, np.sin(5 * x)).equivalent
    assert not mj.modes.kakutani(prior, 1.0 * (np.sin(50 * x) > 0)).equivalent
    assert not mj.modes.kakutani(prior, prior.sample(KEY)).equivalent


@pytest.mark.exhaustive
def test_the_density_has_mean_one_and_is_the_limit_of_ratios():
    case, h = laplace(1000), -0.3 * ranks(1000) ** -3.5
    draws = jax.vmap(case.measure.sample)(jax.random.split(KEY, 4000))
    densities = jax.vmap(lambda u: mj.modes.shift_log_density(case.measure, h, u))(draws)
    assert np.exp(densities).mean() == pytest.approx(1, abs=0.02)

    u, radii = case.centre, np.array([0.01, 1e-7])
    limit = mj.modes.shift_log_density(case.measure, h, u)
    assert limit == pytest.approx(ranks(1000) ** 1.5 @ (abs(u) - abs(u - h)), rel=1e-4)
    ratios = log_ratio(case.measure, u - h, u, radii, norm=case.norm, key=KEY)
    assert ratios.value[1] == pytest.approx(float(limit), abs=0.01)
    # The sandwich: over the ball, each term of log Rₕ moves by at most 2 α min(h, radius / weight).
    reach = 2 * np.sum(ranks(1000) ** 1.5 * np.minimum(abs(h), radii[0] * ranks(1000) ** 0.5))
    assert abs(ratios.value[0] - limit) < reach < 0.4


@pytest.mark.parametrize("shape", [(4096,), (64, 64)])
def test_which_spaces_hold_the_draws(shape):
    orders, d = np.array([-0.5, 0.3, 0.7, 1.0, 2.0]), len(shape)
    found = mj.modes.draw_regularity(mj.priors.Besov(mj.Grid(shape), d + 0.5, 0.3), orders, key=KEY)
    np.testing.assert_allclose(found.growth, orders - 0.5, atol=0.15)
    np.testing.assert_array_equal(found.finite, found.growth < 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("rows", [40, 6])
def test_consistency_needs_an_injective_map(rows):
    prior, truth = mj.priors.Laplace(ranks(12) ** 1.5), alternating(12, 1)
    forward = mj.operators.Matrix(noise((rows, 12)))
    found = mj.modes.consistency(prior, forward, truth, 0.5, [1, 1e3, 1e6], norm=Lp(1), key=KEY)
    assert found.data_errors[-1] < 1e-3 and (np.diff(found.data_errors) < 0).all()
    assert found.errors[-1] < 3e-3 if rows > 12 else found.errors[-1] > 0.5
