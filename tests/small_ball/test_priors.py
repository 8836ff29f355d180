"""Balls of priors, against exact values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import mapjax as mj
from mapjax.small_ball import L2, BesovNorm, Lp, Sup, log_mass, log_ratio

from .. import oracles
from ..oracles import noise, thinned
from . import exact
from .cases import CASES, KEY, alternating, assert_agrees, brownian, gaussian, laplace, ranks

RADII = {
    "Gaussian, ℓ²": [3, 0.35, 0.1067, 0.02051],
    "Laplace, ℓ¹": [3, 0.3, 0.03, 0.001523],
    "Laplace, ℓ²": [3, 0.3, 0.03, 0.002],
    "Besov, B₁⁰": [5, 0.3, 0.03, 0.003],
    "p = 1.5, Bₚ⁰": [2, 0.1, 3e-3, 1e-4],
    "Cauchy, ℓ²": [30, 0.3, 0.01, 1e-3],
    "Gaussian, sup": [2, 0.1, 1e-3, 3e-5],
    "Laplace, sup": [2, 0.1, 1e-3, 3e-5],
    "Cauchy, sup": [20, 0.1, 1e-3, 3e-5],
    "Brownian, sup": [1, 0.3, 0.1, 0.015],
}


ALIKE = "p = 1.5, Bₚ⁰", "Laplace, sup", "Cauchy, ℓ²"  # Each shares its estimator with another.


@pytest.mark.parametrize(
    ("name", "double"),
    thinned(
        [(name, double) for name in CASES for double in (False, True)],
        lambda name, double: (name == "Gaussian, ℓ²" or not double) and name not in ALIKE,
    ),
)
def test_from_shallow_to_deep(name, double):
    with jax.enable_x64(double):
        case = CASES[name](1000)
        estimate = case.estimate(RADII[name])
    expected = [case.exact(radius) for radius in RADII[name]]
    assert expected[0] > -3 and expected[-1] < -500
    assert estimate.value.dtype == ("f8" if double else "f4")
    assert_agrees(estimate, expected)


@pytest.mark.parametrize("name", ["Gaussian, ℓ²", "Laplace, ℓ¹", "Brownian, sup"])
def test_intervals_cover(name):
    size, radius = (40, 0.3) if name == "Brownian, sup" else (1000, RADII[name][1])
    case = CASES[name](size)
    expected = case.exact(radius)
    found = [case.estimate(radius, jax.random.key(seed)) for seed in range(60)]
    assert sum(e.interval[0] <= expected <= e.interval[1] for e in found) >= 51
    assert 0.7 < np.std([(e.value - expected) / e.std_error for e in found]) < 1.3


@pytest.mark.parametrize("name", ["Gaussian, ℓ²", "Brownian, sup"])
def test_the_schedule_for_accelerators(name, monkeypatch):
    monkeypatch.setattr(mj.device, "is_accelerated", lambda: True)
    case = CASES[name](43)  # No other test has compiled this size.
    assert_agrees(case.estimate([0.3, 0.01]), [case.exact(0.3), case.exact(0.01)])


@given(st.integers(0, 1000), st.floats(0, 30), st.floats(-3, 1), st.booleans())
def test_any_centre(seed, distance, log_radius, is_gaussian):
    """Rough, far or on a few coordinates: where the shift estimator fails silently."""
    case, radius = (gaussian if is_gaussian else laplace)(1000), 10**log_radius
    centre = distance * noise(1000, seed) * (noise(1000, seed + 1) > seed % 3) / ranks(1000)
    centre = centre.astype("f4").astype(float)
    estimate = case._replace(centre=centre).estimate(radius)
    if is_gaussian:
        expected = exact.gaussian_l2(ranks(1000) ** -2, radius, centre)
    else:
        expected = exact.laplace_l1(ranks(1000) ** 1.5, radius, centre, ranks(1000) ** -0.5)
    assert_agrees(estimate, expected, 0.1 + 3e-6 * abs(expected))


@pytest.mark.exhaustive
@pytest.mark.parametrize("double", [False, True])
def test_a_narrow_tube_far_from_the_mean(double):
    with jax.enable_x64(double):
        case, radii = CASES["Brownian, sup"](100), [1e-4, 1e-5, 3e-6, 1e-7]
        assert_agrees(case.estimate(radii), list(map(case.exact, radii)), 0.01)


@pytest.mark.exhaustive
def test_a_tiny_tube_of_a_smooth_field_has_its_density():
    grid = mj.Grid(200)
    centre, radii = np.sin(3 * grid.axes[0]).astype("f4"), np.float32([1e-6, 1e-20])
    law = scipy.stats.multivariate_normal(cov=oracles.matern(grid, 1.5, 0.2, 1.0, "free"))
    expected = law.logpdf(centre) + 200 * np.log(2 * radii.astype(float))
    prior = mj.priors.Matern(grid, 1.5, 0.2, 1.0)
    assert_agrees(log_mass(prior, centre, radii, norm=Sup(), key=KEY), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("traced", [False, True])
def test_a_field_with_fewer_degrees_of_freedom_than_values(traced):
    grid, radii = mj.Grid(512), np.array([3, 0.1, 0.03])
    variances = np.linalg.eigvalsh(oracles.matern(grid, 30, 0.2, 1.0, "free"))

    def mass(std):
        prior = mj.priors.Matern(grid, 30, 0.2, std)
        return log_mass(prior, 0, radii, norm=Lp(2), key=KEY, samples=100_000)

    expected = [exact.gaussian_l2(variances[variances > 1e-12], r, 0) for r in radii]
    assert_agrees((jax.jit(mass) if traced else mass)(1.0), expected, 1e-3)


def test_a_radius_whose_square_underflows():
    assert_agrees(gaussian(1000).estimate(1e-25), gaussian(1000).exact(1e-25), 0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("prior", "law", "p"),
    [
        (mj.priors.Cauchy([0.5, 0.1]), scipy.stats.cauchy, 1),
        (mj.priors.Gaussian([0.25, 0.01]), scipy.stats.norm, 3),
        (mj.priors.Laplace([2.0, 10.0]), scipy.stats.laplace, 2),
    ],
)
def test_other_exponents_off_centre_against_quadrature(prior, law, p):
    centre, radii = np.array([1.5, -0.7]), [0.01, 0.5, 1.4, 6.0]

    def mass(r):
        def strip(x):
            half = (r**p - abs(x) ** p) ** (1 / p)
            ends = law.cdf(centre[1] + np.array([-half, half]), scale=0.1)
            return law.pdf(centre[0] + x, scale=0.5) * (ends[1] - ends[0])

        return np.log(scipy.integrate.quad(strip, -r, r, epsabs=0, epsrel=1e-7, limit=200)[0])

    assert_agrees(log_mass(prior, centre, radii, norm=Lp(p), key=KEY), list(map(mass, radii)))


@pytest.mark.parametrize("boundary", thinned(["free", "neumann"], "free".__eq__))
def test_a_smooth_field_in_l2(boundary):
    """Its eigenvalues span more than float32 holds."""
    grid = mj.Grid((14, 12))
    prior = mj.priors.Matern(grid, 3.5, 0.5, 2.0, 1.0, boundary)
    centre = 1 + np.sin(3 * grid.centres[..., 0]).astype("f4")
    variances, axes = np.linalg.eigh(oracles.matern(grid, 3.5, 0.5, 2.0, boundary, images=6))
    radii, offset = [1.0, 0.01, 1e-3], axes.T @ (centre - 1).ravel()
    expected = [exact.gaussian_l2(variances, r, offset, 1 / 14) for r in radii]
    assert_agrees(log_mass(prior, centre, radii, norm=L2(grid), key=KEY), expected)


@pytest.mark.exhaustive
def test_the_largest_wavelet_coefficient_of_an_image():
    prior = mj.priors.Besov(mj.Grid((16, 12)), 2.0, 0.5, wavelet="db2")
    centre = prior.sample(KEY)
    coefficients = prior.transform.forward(centre).ravel() / 16
    expected = exact.product_sup("laplace", 0.5 / prior.weights().ravel(), 0.01, coefficients)
    norm = BesovNorm(prior, -1, np.inf)
    assert norm(centre) == pytest.approx(float(abs(coefficients).max()), rel=1e-5)
    assert_agrees(log_mass(prior, centre, 0.01, norm=norm, key=KEY), expected)


@pytest.mark.exhaustive
def test_a_matern_path_in_the_sup_norm():
    grid = mj.Grid(100)
    prior, centre = mj.priors.Matern(grid, 0.5, 0.3, 1.0), np.sign(np.sin(7 * grid.axes[0]))
    radii = [2.0, 0.3, 1e-4]
    expected = [exact.ornstein_uhlenbeck_sup(100, np.exp(-1 / 30), r, centre) for r in radii]
    assert_agrees(log_mass(prior, centre, radii, norm=Sup(), key=KEY), expected)


@pytest.mark.exhaustive
def test_a_bridge_with_its_pinned_ends_and_weights():
    times, weights = np.array([0, 0.2, 0.5, 0.9, 1]), np.array([1, 2, 1, 0.5, 1])
    centre, inner = np.array([0.1, 0.3, -0.2, 0.4, -0.1]), slice(1, 4)
    covariance = np.minimum.outer(times, times) - np.outer(times, times)
    law = scipy.stats.multivariate_normal(cov=covariance[inner, inner], seed=0)
    half = 0.3 / weights[inner]
    expected = np.log(law.cdf(centre[inner] + half, lower_limit=centre[inner] - half))
    estimate = log_mass(
        mj.priors.BrownianBridge(times), centre, [0.3, 0.05], norm=Sup(weights), key=KEY
    )
    assert_agrees(jax.tree.map(lambda x: x[0], estimate), expected)
    assert not estimate.value[1] > -1e6  # That ball misses the pinned values.


@pytest.mark.exhaustive
def test_a_norm_of_ones_own_is_right_or_says_that_it_is_not():
    variances = ranks(30) ** -2
    radii = [1.5, 0.3, 1e-9]
    estimate = log_mass(mj.priors.Gaussian(variances), 0, radii, norm=jnp.linalg.norm, key=KEY)
    expected = [exact.gaussian_l2(variances, r) for r in radii[:2]]
    assert_agrees(jax.tree.map(lambda x: x[:2], estimate), expected, 0.1)
    assert not estimate.reliable[2] and "UNRELIABLE" in str(estimate)


@pytest.mark.parametrize(
    "build", thinned([gaussian, laplace, brownian], lambda b: b is not gaussian)
)
def test_ratios_share_their_noise(build):
    case, radii = build(1000 if build is not brownian else 40), [0.3, 1e-3]
    ratio = log_ratio(case.measure, case.centre, 0, radii, norm=case.norm, key=KEY)
    centred = build(len(case.centre), 0)
    assert_agrees(ratio, [case.exact(r) - centred.exact(r) for r in radii])
    assert ratio.std_error[1] < 3e-3


@pytest.mark.parametrize(
    "name", thinned(["gaussian", "laplace", "kinked", "cauchy"], "gaussian".__eq__)
)
def test_gradients_against_differences_of_exact_values(name):
    scales, centre = ranks(30) ** -1.5, alternating(30, 2) * (ranks(30) % 4 > 0)
    prior, norm, mass = {
        "gaussian": (
            mj.priors.Gaussian(scales**2),
            Lp(2),
            lambda c, r: exact.gaussian_l2(scales**2, r, c),
        ),
        "laplace": (
            mj.priors.Laplace(1 / scales),
            Lp(1),
            lambda c, r: exact.laplace_l1(1 / scales, r, c),
        ),
        "kinked": (
            mj.priors.Laplace(1 / scales),
            Lp(2),
            lambda c, r: exact.laplace_l2(1 / scales, r, c),
        ),
        "cauchy": (
            mj.priors.Cauchy(scales),
            Sup(),
            lambda c, r: exact.product_sup(name, scales, r, c),
        ),
    }[name]
    samples = 20_000 if name == "cauchy" else None
    gradient = jax.jit(
        jax.grad(
            lambda c, r: log_mass(prior, c, r, norm=norm, key=KEY, samples=samples).value, (0, 1)
        )
    )
    by_centre, by_radius = gradient(centre, 0.2)
    expected = (
        np.array([mass(centre + h, 0.2) - mass(centre - h, 0.2) for h in 1e-4 * np.eye(30)]) / 2e-4
    )
    assert np.linalg.norm(by_centre - expected) < 0.03 * np.linalg.norm(expected)
    assert by_radius == pytest.approx(
        (mass(centre, 0.2001) - mass(centre, 0.1999)) / 2e-4, rel=0.02
    )


@pytest.mark.exhaustive
def test_truncation_is_reported():
    np.testing.assert_array_equal(gaussian(1000).estimate([0.3, 0.02]).truncated, [False, True])
    np.testing.assert_array_equal(brownian(1000).estimate([1.0, 0.1]).truncated, [False, True])
    prior = mj.priors.Besov(mj.Grid((32, 32)), 2.5, 1.0)
    for smoothness, infinite in [(-1.0, False), (0.5, True), (3.0, True)]:
        norm = BesovNorm(prior, smoothness)
        estimate = log_mass(prior, 0, 100 * norm(prior.sample(KEY)), norm=norm, key=KEY)
        assert estimate.truncated == infinite == ("truncation" in str(estimate))
        assert_agrees(estimate, 0)


@pytest.mark.exhaustive
def test_cauchy_wavelet_coefficients_in_l2():
    grid = mj.Grid((16, 8))
    besov = mj.priors.Besov(grid, 3.0, 0.5, mean=1.0)
    expected = exact.cauchy_l2_centred(np.ravel(0.5 / besov.weights()), 0.01)
    assert_agrees(log_mass(mj.priors.Cauchy.like(besov), 1, 0.01, norm=L2(grid), key=KEY), expected)


def test_a_ball_that_holds_everything():
    assert_agrees(gaussian(1000).estimate([1e3, 1e12]), 0)


def test_an_infinite_norm_is_reported_even_where_the_finest_level_is_largest():
    case = CASES["Besov, B₁⁰"](1000)
    norm = BesovNorm(case.measure, 3.0)
    assert case._replace(norm=norm).estimate(100 * norm(case.measure.sample(KEY))).truncated


@pytest.mark.exhaustive
def test_a_table_has_a_gradient_at_a_sparse_centre_of_a_tiny_ball():
    prior, centre = mj.priors.Gaussian(np.ones(10)), np.arange(10.0) % 3
    gradient = jax.grad(lambda c: log_mass(prior, c, 1e-3, norm=Lp(1), key=KEY).value)
    np.testing.assert_allclose(jax.jit(gradient)(centre), -centre, atol=0.01)


@pytest.mark.exhaustive
def test_a_laplace_law_in_tiny_and_lopsided_euclidean_balls():
    prior, centre = mj.priors.Laplace(np.ones(10)), np.arange(10.0) % 3 - 1

    def mass(centre, radius, weights):
        return log_mass(prior, centre, radius, norm=Lp(2, weights), key=KEY).value

    both = jax.jit(jax.value_and_grad(mass))
    for radius in (1e-3, 1e-20):
        np.testing.assert_allclose(both(centre, radius, np.ones(10))[1], -centre, atol=0.01)
    value, gradient = both(centre, 0.5, np.repeat([1, 1e-15], 5))
    assert value == pytest.approx(exact.laplace_l2(1, 0.5, centre[:5]), abs=0.03)
    np.testing.assert_allclose(gradient[5:], 0, atol=0.01)


@pytest.mark.exhaustive
def test_the_roundings_of_a_million_equal_coefficients_do_not_add_up():
    def log_transform(s):
        return 10**6 * np.log(np.sqrt(np.pi / s) / 2 * scipy.special.erfcx(0.5 / np.sqrt(s)))

    prior = mj.priors.Laplace(np.ones(10**6))
    estimate = log_mass(prior, 0, 1280, norm=Lp(2), key=KEY, samples=128)
    assert_agrees(estimate, exact.log_cdf_from_transform(log_transform, 1280**2, 2000), 0.1)


@pytest.mark.exhaustive
def test_a_large_exponent():
    prior, radii = mj.priors.Gaussian([1.0, 0.25]), np.array([0.01, 1.0, 50.0])
    estimate = log_mass(prior, 0, radii, norm=Lp(200), key=KEY)
    assert_agrees(estimate, [exact.product_sup("gaussian", [1, 0.5], r) for r in radii])
