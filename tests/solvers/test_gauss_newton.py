"""Nonlinear forward maps, beside SciPy's optimisers on objectives that are written out by hand."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import mapjax as mj
from mapjax.likelihoods import Gaussian

from ..convex import total_variation
from ..flow import Aquifer, zero_around
from ..oracles import noise, synthesis_of, thinned

PLACES = np.random.default_rng(0).uniform(0.1, 0.9, (30, 2))
PRIORS = {
    "matern": lambda grid: mj.priors.Matern(grid, 1.0, 0.2, 1.0, boundary="neumann"),
    "besov": lambda grid: mj.priors.Besov(grid, 1.5, 0.3, wavelet="db2"),
    "power": lambda grid: mj.priors.Besov(grid, 1.5, 0.3, p=1.4, wavelet="db2"),
}


def aquifer(grid):
    return Aquifer(grid, zero_around(grid.shape), 10.0)


def pressures(std):
    fine = mj.Grid((40, 40))
    x, y = fine.centres.T
    return aquifer(fine).readings(np.sin(7 * x) + (y > 0.4), PLACES)[0] + std * noise(len(PLACES))


def groundwater(prior, side, std=0.005, dtype="f4"):
    grid = mj.Grid((side, side))
    darcy = mj.operators.Darcy(grid, PLACES, 10.0)
    return mj.Posterior(PRIORS[prior](grid), Gaussian(darcy, pressures(std).astype(dtype), std))


def excess(prior, misfit, solution):
    """Beside the nearest minimum. `misfit` gives Φ and its gradient, and x has the signs apart."""
    with jax.enable_x64():
        s, p = synthesis_of(prior), float(prior.law.p)
        start = np.ravel(solution.coefficients / prior.coefficient_scales()).astype(float)

    def objective(x):
        value, gradient = misfit(s @ np.subtract(*x.reshape(2, -1)))
        gradient = s.T @ gradient
        return value + np.sum(x**p) / p, np.r_[gradient, -gradient] + x ** (p - 1)

    start = np.maximum(np.r_[start, -start], 0)
    options = {"ftol": 1e-15, "gtol": 1e-9, "maxiter": 500, "maxcor": 50}
    bounds = [(0, None)] * len(start)
    best = scipy.optimize.minimize(objective, start, jac=True, bounds=bounds, options=options).fun
    assert solution.objective == pytest.approx(best, rel=3e-5)
    return objective(start)[0] / best - 1


@pytest.mark.parametrize(
    ("prior", "side", "std"),
    thinned(
        [
            ("besov", 10, 0.005),
            ("matern", 10, 0.005),
            ("power", 10, 0.005),
            ("matern", 48, 0.0005),
            ("besov", 32, 0.0005),
        ],
        lambda prior, side, _: (prior, side) == ("besov", 10),
    ),
)
def test_darcy_flow(prior, side, std):
    posterior = groundwater(prior, side, std)
    model, data = aquifer(posterior.prior.grid), np.array(posterior.potential.data, float)

    def misfit(u):
        readings, jacobian = model.readings(u, PLACES)
        errors = (readings - data) / std
        return errors @ errors / 2, errors @ jacobian / std

    solution = mj.solve(posterior)
    assert excess(posterior.prior, misfit, solution) < 1e-5
    assert solution.local


@pytest.mark.exhaustive
def test_darcy_flow_under_total_variation_and_bounds():
    posterior = groundwater("matern", 10)
    grid, data = posterior.prior.grid, np.array(posterior.potential.data, float)
    prior, energy = total_variation(grid, 0.2)
    solution = mj.solve(mj.Posterior(prior, posterior.potential, (-0.5, 1.5)))

    # A local minimiser also minimises the convex problem that is tangent to it.
    found, u = np.ravel(solution.value).astype(float), cp.Variable(grid.size)
    readings, jacobian = aquifer(grid).readings(found, PLACES)
    errors = (readings - data + jacobian @ (u - found)) / 0.005
    objective = cp.Minimize(cp.sum_squares(errors) / 2 + energy([u]))
    best = cp.Problem(objective, [u >= -0.5, u <= 1.5]).solve(cp.CLARABEL)
    assert solution.objective == pytest.approx(best, rel=2e-5)
    assert (solution.value.min(), solution.value.max()) == (-0.5, 1.5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("prior", "most"), [("matern", 12), ("besov", 30)])
def test_steps_do_not_grow_with_the_grid(prior, most):
    steps = [int(mj.solve(groundwater(prior, side)).steps) for side in (32, 64, 128)]
    assert max(steps) <= most, steps


@pytest.mark.exhaustive
@pytest.mark.parametrize("prior", ["matern", "besov"])
def test_the_derivative_needs_the_true_hessian(prior):
    def loss(t, dtype, **options):
        posterior = groundwater(prior, 16, dtype=dtype)
        fit = posterior.potential
        moved = fit.data + t[0] * 0.01 * noise(len(PLACES), 1).astype(dtype)
        posterior = mj.Posterior(
            posterior.prior, Gaussian(fit.forward, moved, fit.std * (1 + t[1]))
        )
        return jnp.sum((mj.solve(posterior, **options).value - 1) ** 2)

    with jax.enable_x64():
        both = jax.jit(jax.value_and_grad(lambda t: loss(t, "f8", tol=1e-8)))
        expected = np.array([(both(h)[0] - both(-h)[0]) / 2e-4 for h in 1e-4 * np.eye(2)])
        np.testing.assert_allclose(both(np.zeros(2))[1], expected, rtol=1e-5)
    np.testing.assert_allclose(jax.jacfwd(loss)(jnp.zeros(2), "f4"), expected, rtol=0.02)


LINE = mj.Grid(48)
TRUTH = np.where(LINE.axes[0] > 0.4, 1.0, -0.5)
MIXING = abs(noise((20, 48))) / 48


def mixed(u):
    return MIXING.astype(u.dtype) @ jnp.exp(u)


COUNTS = np.random.default_rng(0).poisson(300 * np.exp(-MIXING @ np.exp(TRUTH))).astype(float)
WILD = MIXING @ np.exp(TRUTH) + 0.01 * noise(20) + (np.arange(20) == 3)


def counted(rates, slopes):
    return np.sum(rates - COUNTS + COUNTS * np.log(COUNTS / rates)), (1 - COUNTS / rates) * slopes


NOISES = {
    "poisson": (
        lambda: mj.likelihoods.Poisson(lambda u: 100 * mixed(u), COUNTS, 5.0),
        lambda z: counted(100 * z + 5, 100),
    ),
    "transmission": (
        lambda: mj.likelihoods.Transmission(mixed, COUNTS, 300.0, 2.0),
        lambda z: counted(300 * np.exp(-z) + 2, -300 * np.exp(-z)),
    ),
    "student": (
        lambda: mj.likelihoods.StudentT(mixed, WILD, 0.01),
        lambda z: (
            2.5 * np.sum(np.log1p((z - WILD) ** 2 / 4e-4)),
            5 * (z - WILD) / (4e-4 + (z - WILD) ** 2),
        ),
    ),
}


@pytest.mark.parametrize(
    ("kind", "prior"),
    thinned([(k, p) for k in NOISES for p in ("matern", "besov")], lambda _, p: p == "matern"),
)
def test_other_noise(kind, prior):
    (likelihood, by_hand), prior = NOISES[kind], PRIORS[prior](LINE)

    def misfit(u):
        value, slopes = by_hand(MIXING @ np.exp(u))
        return value, np.exp(u) * (slopes @ MIXING)

    solution = mj.solve(mj.Posterior(prior, likelihood()))
    assert excess(prior, misfit, solution) < 1e-5
    assert solution.steps < 50


@pytest.mark.parametrize("prior", thinned(PRIORS, "matern".__eq__))
def test_many_data(prior):
    grid = mj.Grid((36, 36))
    data = np.exp(np.sin(5 * grid.centres).sum(-1)) + 0.05 * noise(grid.shape)

    def misfit(u):
        errors = (np.exp(u) - data.ravel()) / 0.05
        return errors @ errors / 2, errors * np.exp(u) / 0.05

    solution = mj.solve(mj.Posterior(PRIORS[prior](grid), Gaussian(jnp.exp, data, 0.05)))
    assert excess(PRIORS[prior](grid), misfit, solution) < 1e-5
    assert solution.steps < 30


def test_a_forward_map_outside_jax_with_its_own_adjoint():
    def outside(function, shape, *arguments):
        result = jax.ShapeDtypeStruct(shape, np.float32)
        return jax.pure_callback(lambda *x: function(*x).astype("f4"), result, *arguments)

    def pull(u, w):
        return (outside(lambda u, w: np.exp(u) * (np.array(w) @ MIXING), u.shape, u, w),)

    forward = jax.custom_vjp(lambda u: outside(lambda u: MIXING @ np.exp(u), (20,), u))
    forward.defvjp(lambda u: (forward(u), u), pull)

    def misfit(u):
        errors = (MIXING @ np.exp(u) - WILD) / 0.1
        return errors @ errors / 2, np.exp(u) * (errors @ MIXING) / 0.1

    prior = PRIORS["matern"](LINE)
    solution = mj.solve(mj.Posterior(prior, Gaussian(forward, WILD, 0.1)))
    assert excess(prior, misfit, solution) < 1e-5


@given(st.floats(-3, 3), st.floats(-3, 0), st.floats(-2, 2))
def test_a_curved_valley_with_a_large_residual(start, power, target):
    """No u fits the last datum, so the Hessian is far from Gauss and Newton's."""
    std = np.array([10**power, 1, 0.5])

    def forward(u, xp=jnp):
        return xp.stack([u[1] - u[0] ** 2, u[0], xp.cos(u[0])])

    def objective(u):
        return np.sum(((forward(u, np) - [0, target, 3]) / std) ** 2) / 2 + u @ u / 18

    likelihood = Gaussian(forward, [0, target, 3], std)
    solution = mj.solve(mj.Posterior(mj.priors.Gaussian([9, 9]), likelihood), init=[start, 1])
    found = np.array(solution.value, float)
    best = scipy.optimize.minimize(objective, found, method="Nelder-Mead", tol=1e-10).fun
    assert objective(found) == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize("std", [0.1, 1e-3])
def test_data_that_the_mean_fits_to_rounding(std):
    prior = mj.priors.Matern(LINE, 1.0, 0.2, 1.0, mean=1.0, boundary="neumann")
    solution = mj.solve(mj.Posterior(prior, Gaussian(mixed, MIXING.sum(1) * np.e, std)))
    np.testing.assert_allclose(solution.value, 1, atol=1e-3)


def test_a_start_on_a_ridge_is_left():
    solution = mj.solve(mj.Posterior(mj.priors.Gaussian([1.0]), Gaussian(jnp.square, [1.0], 0.1)))
    assert abs(solution.value[0]) == pytest.approx(0.995**0.5, rel=1e-3)


def test_several_starts_find_every_well_in_order():
    """Each of the two unknowns has a well near each root of its datum, and the mean tilts them."""
    prior, squares = mj.priors.Gaussian([4.0, 4.0], mean=[0.3, -0.1]), np.array([1.0, 2.0])
    posterior = mj.Posterior(prior, Gaussian(jnp.square, squares, 0.1))
    found = mj.minimisers(posterior, 24)
    signs = np.array([(1, -1), (1, 1), (-1, -1), (-1, 1)])
    np.testing.assert_allclose([s.value for s in found.solutions], signs * squares**0.5, atol=3e-3)
    assert sum(found.counts) == 24 and not found.failures
    with pytest.raises(mj.SolveError, match="ran out of steps"):
        mj.minimisers(posterior, 24, max_steps=1)
    with pytest.raises(ValueError, match=r"`starts` has shape \(3,\)"):
        mj.minimisers(posterior, np.ones(3))


@pytest.mark.exhaustive
def test_a_start_that_fails_is_set_apart():
    posterior = mj.Posterior(mj.priors.Laplace([1.0]), Gaussian(jnp.log, [1.0], 0.01))
    found = mj.minimisers(posterior, [[0.1], [-1.0], [30.0]])
    assert found.counts == [2] and found.solutions[0].value == pytest.approx(np.e, rel=1e-3)
    assert [int(failure.status) for failure in found.failures] == [mj.Status.NOT_FINITE]
