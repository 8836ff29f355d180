"""Balls of posteriors, against exact values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import mapjax as mj
from mapjax.likelihoods import Gaussian
from mapjax.operators import Blur, Identity, Matrix
from mapjax.small_ball import Lp, Sup, log_mass, log_ratio

from .. import oracles
from ..oracles import matrix_of, noise, photograph, thinned
from ..solvers.test_besov import SOFT
from . import exact
from .cases import KEY, alternating, assert_agrees, ranks


@pytest.mark.exhaustive
@pytest.mark.parametrize("d", [200, 3000])
def test_a_potential_that_varies_strongly_over_the_ball(d):
    variances, gains = ranks(d) ** -2, 1.0 * (ranks(d) <= 10)
    data, radii = gains * alternating(d, 1), [3.0, 0.3, 0.03]
    posterior = mj.Posterior(
        mj.priors.Gaussian(variances), Gaussian(lambda u: gains * u, data, 0.01)
    )
    for centre in (data, alternating(d, 2)):
        expected = [
            exact.linear_gaussian_posterior_l2(variances, gains, data, 1e-4, r, centre)
            for r in radii
        ]
        assert_agrees(log_mass(posterior, centre, radii, norm=Lp(2), key=KEY), expected)


def deblurring(n):
    data = oracles.blur(photograph(n), SOFT, "reflect") + 0.01 * noise((n, n))
    return Gaussian(Blur(mj.Grid((n, n)), SOFT), data, 0.01)


@pytest.mark.exhaustive
def test_at_a_deblurred_photograph_with_a_matern_prior():
    grid, likelihood = mj.Grid((16, 16)), deblurring(16)
    posterior = mj.Posterior(mj.priors.Matern(grid, 1.5, 0.2, 0.3, 0.5), likelihood)
    solution, truth, radii = mj.solve(posterior), photograph(16), [1.0, 0.3, 0.01]
    a = matrix_of(lambda u: oracles.blur(u, SOFT, "reflect"), grid.shape)
    precision = np.linalg.inv(oracles.matern(grid, 1.5, 0.2, 0.3, "free")) + a.T @ a / 1e-4
    mean = 0.5 + np.linalg.solve(precision, a.T @ np.ravel(likelihood.data - 0.5) / 1e-4)
    values, axes = np.linalg.eigh(precision)
    at_map, at_truth = (
        np.array([exact.gaussian_l2(1 / values, r, axes.T @ (np.ravel(u) - mean)) for r in radii])
        for u in (solution.value, truth)
    )
    assert_agrees(log_mass(posterior, solution, radii, norm=Lp(2), key=KEY), at_map)
    assert_agrees(
        log_ratio(posterior, solution, truth, radii, norm=Lp(2), key=KEY), at_map - at_truth
    )


@pytest.mark.exhaustive
def test_at_a_deblurred_photograph_with_a_besov_prior():
    prior = mj.priors.Besov(mj.Grid((32, 32)), 1.0, 2e-3)
    posterior = mj.Posterior(prior, deblurring(32))
    solution, truth = mj.solve(posterior), photograph(32)
    limit = posterior.onsager_machlup(truth) - solution.objective
    ratios = log_ratio(posterior, solution, truth, [0.1, 1e-2, 1e-5], norm=Lp(2), key=KEY)
    assert ratios.reliable.all() and (ratios.std_error < 0.1).all()
    assert (np.diff(ratios.value) > 0).all()
    assert ratios.value[-1] == pytest.approx(float(limit), abs=0.05)


def on_a_fine_grid(posterior, centre, radius, p):
    """The unnormalised and the normalised log-mass in two dimensions, by the midpoint rule."""

    def log_integral(middle, half, weight):
        x = (np.arange(2000) + 0.5) / 1000 - 1
        offsets = np.stack(np.meshgrid(x, x), -1).reshape(-1, 2)
        energies = np.array(
            jax.jit(jax.vmap(posterior.onsager_machlup))(middle + half * offsets), float
        )
        return scipy.special.logsumexp(-energies, b=weight(offsets) * (half / 1000) ** 2)

    def share(offsets):
        return np.clip(0.5 + (1 - np.linalg.norm(offsets, p, axis=1)) * 1000 / (1 + (p == 1)), 0, 1)

    inside = log_integral(centre, radius, share)
    return inside, inside - log_integral(0, 4, lambda _: 1)


def two_wells(u):
    return 60 * (u[0] ** 2 - 1) ** 2 + 0.5 * u[0] + 20 * (u[1] - 0.3 * u[0]) ** 2


@pytest.mark.parametrize(
    "name", thinned(["two wells", "ridge", "tube", "own norm"], "two wells".__eq__)
)
def test_in_two_dimensions_against_quadrature(name):
    """A fit to one of the wells, or to the diagonal of the ridge, would be confidently wrong."""
    ridge = Gaussian(Matrix(np.array([[1.0, 1.0]])), np.array([1.0]), 0.02)
    laplace, correlated = (
        mj.priors.Laplace([4.0, 3.0]),
        mj.priors.Gaussian(covariance=[[0.5, 0.3], [0.3, 0.4]]),
    )
    posterior, norm, p, log_normaliser = {
        "two wells": (
            mj.Posterior(mj.priors.Gaussian([1.0, 1.0]), two_wells),
            Lp(2),
            2,
            np.log(2 * np.pi),
        ),
        "ridge": (mj.Posterior(laplace, ridge), Lp(1), 1, np.log(1 / 3)),
        "tube": (mj.Posterior(correlated, ridge), Sup(), np.inf, np.log(2 * np.pi * 0.11**0.5)),
        "own norm": (mj.Posterior(laplace, ridge), jnp.linalg.norm, 2, np.log(1 / 3)),
    }[name]
    centre, radii = np.array([0.9, 0.3]), [0.25, 2.5]
    raw, normalised = np.transpose([on_a_fine_grid(posterior, centre, r, p) for r in radii])
    assert_agrees(log_mass(posterior, centre, radii, norm=norm, key=KEY), normalised, 0.1)
    estimate = log_mass(posterior, centre, radii, norm=norm, key=KEY, normalise=False)
    assert_agrees(estimate, raw - log_normaliser, 0.1)


@pytest.mark.exhaustive
def test_annealing_in_256_dimensions():
    """So near p = 2 a Besov prior is Gaussian and has exact values, but gets no matrix."""
    grid, likelihood = mj.Grid((16, 16)), deblurring(16)
    prior = mj.priors.Besov(grid, 1.0, 0.05, 1.999999, mean=0.5)
    posterior, centre = mj.Posterior(prior, likelihood), photograph(16)
    a = matrix_of(lambda u: oracles.blur(u, SOFT, "reflect"), grid.shape)
    root = oracles.synthesis_of(prior)
    precision = np.linalg.inv(root @ root.T) + a.T @ a / 1e-4
    mean = 0.5 + np.linalg.solve(precision, a.T @ np.ravel(likelihood.data - 0.5) / 1e-4)
    values, axes = np.linalg.eigh(precision)
    expected = exact.gaussian_l2(1 / values, 0.5, axes.T @ (centre.ravel() - mean))
    assert_agrees(log_mass(posterior, centre, 0.5, norm=Lp(2), key=KEY), expected, 0.25)


@pytest.mark.exhaustive
def test_the_gradient_of_a_posteriors_mass():
    variances, data = ranks(20) ** -2, alternating(20, 1)
    posterior = mj.Posterior(
        mj.priors.Gaussian(variances), Gaussian(Identity(mj.Grid(20)), data, 0.1)
    )

    def mass(centre):
        return exact.linear_gaussian_posterior_l2(variances, 1, data, 0.01, 0.2, centre)

    def estimate(centre):
        return log_mass(posterior, centre, 0.2, norm=Lp(2), key=KEY, normalise=False).value

    expected = np.array([mass(data + h) - mass(data - h) for h in 1e-4 * np.eye(20)]) / 2e-4
    assert np.linalg.norm(jax.jit(jax.grad(estimate))(data) - expected) < 0.03 * np.linalg.norm(
        expected
    )


@pytest.mark.exhaustive
def test_a_constraint_halves_the_mass_and_has_no_gradient():
    posterior = mj.Posterior(mj.priors.Gaussian([1.0]), lambda u: jnp.where(u[0] > 0, 0.0, jnp.inf))

    def estimate(centre):
        found = log_mass(posterior, centre, 0.1, norm=Sup(), key=KEY, normalise=False)
        return found.value, found

    gradient, found = jax.jit(jax.grad(estimate, has_aux=True))(np.zeros(1))
    assert_agrees(found, exact.product_sup("gaussian", 1, 0.1) - np.log(2))
    assert np.isnan(gradient).all()


@pytest.mark.exhaustive
def test_a_well_that_the_normaliser_missed_is_flagged_when_it_shows():
    posterior = mj.Posterior(
        mj.priors.Gaussian([1.0, 1.0]), lambda u: -40 * jnp.exp(-jnp.sum((u - 4) ** 2) / 0.02)
    )
    assert not log_mass(posterior, 4, 0.01, norm=Lp(2), key=KEY).reliable


@pytest.mark.exhaustive
@pytest.mark.parametrize("p", [2, np.inf])
@pytest.mark.parametrize(("double", "radii"), [(False, [2, 1e-7]), (True, [1e-7, 1e-17])])
def test_a_ball_below_the_rounding_of_a_matrix_is_flagged(p, double, radii):
    with jax.enable_x64(double):
        prior = mj.priors.Matern(mj.Grid(200), 12, 0.3, 1.0)
        reliable = log_mass(prior, 0, radii, norm=Lp(p), key=KEY).reliable
    np.testing.assert_array_equal(reliable, [True, False])
