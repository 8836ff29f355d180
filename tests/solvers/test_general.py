"""Nonlinear models, functions as potentials, and optax optimisers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import mapjax as mj

from ..oracles import Penalised, gaussian_optimum, noise, synthesis_of, thinned

GRID = mj.Grid(64)
A = noise((40, 64)) / 8
TRUTH = np.where(GRID.axes[0] > 0.4, 1.0, -0.5)
Y = A @ TRUTH + 0.05 * noise(40, 1)
PRIORS = {
    "matern": lambda: mj.priors.Matern(GRID, 1.5, 0.2, 1.0, boundary="neumann"),
    "besov": lambda: mj.priors.Besov(GRID, 1.0, 0.1),
    "power": lambda: mj.priors.Besov(GRID, 1.0, 0.1, p=1.5),
}
OPTIMISERS = {
    "lbfgs": optax.lbfgs(),
    "adam": optax.adam(optax.exponential_decay(0.05, 2000, 0.3)),
    "momentum": optax.chain(optax.clip_by_global_norm(100.0), optax.sgd(2e-4, momentum=0.95)),
}


def oracle_for(prior):
    return Penalised(A @ synthesis_of(prior) / 0.05, Y / 0.05, float(prior.law.p))


def misfit(u):
    return jnp.sum((A @ u - Y) ** 2) / (2 * 0.05**2)


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("name", thinned(OPTIMISERS, "adam".__eq__))
def test_any_optax_optimiser(prior, name):
    prior = PRIORS[prior]()
    likelihood = mj.likelihoods.Gaussian(mj.operators.Matrix(A), Y, 0.05)
    solution = mj.solve(mj.Posterior(prior, likelihood), optimiser=OPTIMISERS[name])
    assert abs(oracle_for(prior).excess(prior, solution)) < 1e-5
    assert (np.count_nonzero(solution.coefficients) <= 40) == prior.law.sparse


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("constant", thinned([0.0, -50.0, 1e6], lambda constant: constant > 0))
def test_a_function_with_any_constant_as_the_potential(prior, constant):
    prior = PRIORS[prior]()
    solution = mj.solve(mj.Posterior(prior, lambda u: misfit(u) + constant))
    assert abs(oracle_for(prior).excess(prior, solution)) < 1e-5


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("prior", ["matern", "besov"])
def test_a_nonlinear_forward_map(prior):
    prior, counts = PRIORS[prior](), np.exp(TRUTH) + 0.05 * noise(64)
    s, sparse = synthesis_of(prior), prior.law.sparse

    def objective(x):  # For ℓ¹, x holds the positive and the negative parts.
        c = x[:64] - x[64:]
        residual = (np.exp(s @ c) - counts) / 0.05
        gradient = s.T @ (np.exp(s @ c) * residual / 0.05)
        energy, slope = (x.sum(), 1) if sparse else (x @ x / 2, x)
        return residual @ residual / 2 + energy, np.r_[gradient, -gradient] + slope

    options = {"ftol": 0, "gtol": 1e-10, "maxiter": 50_000, "maxfun": 100_000, "maxcor": 50}
    best = scipy.optimize.minimize(
        objective, np.zeros(128), jac=True, bounds=[(0, None)] * 128, options=options
    )
    posterior = mj.Posterior(prior, mj.likelihoods.Gaussian(jnp.exp, counts, 0.05))
    assert mj.solve(posterior).objective == pytest.approx(best.fun, rel=1e-5)
    assert mj.solve(posterior, tol=1e-9).objective == pytest.approx(best.fun, rel=1e-9)


@pytest.mark.parametrize("prior", [mj.priors.Gaussian, mj.priors.Laplace])
def test_the_solver_backs_away_from_nan(prior):
    likelihood = mj.likelihoods.Gaussian(lambda u: jnp.log(u), np.log([1e-3, 0.05, 2.0]), 0.01)
    solution = mj.solve(mj.Posterior(prior(np.ones(3), mean=1.0), likelihood))
    np.testing.assert_allclose(solution.value, [1e-3, 0.05, 2.0], rtol=1e-3)


def test_a_start_on_a_maximum_is_left():
    solution = mj.solve(
        mj.Posterior(mj.priors.Gaussian([1.0]), lambda u: 5 * jnp.sum((u**2 - 1) ** 2))
    )
    assert abs(solution.value[0]) == pytest.approx(0.95**0.5, rel=1e-3)


def test_a_likelihood_plus_a_function():
    likelihood = mj.likelihoods.Gaussian(mj.operators.Matrix(A), Y, 0.05)
    solution = mj.solve(
        mj.Posterior(mj.priors.Gaussian(np.ones(64)), (lambda u: 1.5 * u @ u) + likelihood)
    )
    assert solution.objective == pytest.approx(
        gaussian_optimum(A, np.eye(64) / 4, Y, 0.05)[1], rel=1e-5
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("prior", ["matern", "besov"])
@pytest.mark.parametrize(
    "optimiser", [optax.adam(1e-9), optax.adam(optax.linear_schedule(0.05, 0, 60))]
)
def test_small_steps_are_not_convergence(prior, optimiser):
    posterior = mj.Posterior(PRIORS[prior](), misfit)
    assert not mj.solve(posterior, optimiser=optimiser, init=TRUTH, throw=False).converged


def test_a_diverging_optimiser_fails_with_a_finite_iterate():
    with pytest.raises(mj.SolveError, match="learning rate") as caught:
        mj.solve(mj.Posterior(PRIORS["matern"](), misfit), optimiser=optax.sgd(1.0))
    assert np.isfinite(caught.value.solution.coefficients).all()


@pytest.mark.parametrize("prior", ["matern", "besov"])
@pytest.mark.parametrize(
    "potential", [lambda u: jnp.sum(jnp.log(u - 1)), lambda u: -jnp.sum(jnp.exp(u))]
)
def test_a_potential_that_is_undefined_or_unbounded_fails(prior, potential):
    with pytest.raises(mj.SolveError):
        mj.solve(mj.Posterior(PRIORS[prior](), potential))


def test_what_a_function_closes_over_is_read_at_each_solve(compilations):
    def potential(u):
        return weight * jnp.sum((u - target) ** 2) / 2

    posterior = mj.Posterior(mj.priors.Gaussian(np.ones(2)), potential)
    weight, target = 1.0, np.array([2.0, 4.0])
    np.testing.assert_allclose(mj.solve(posterior).value, [1, 2], rtol=1e-3)
    target, before = np.array([6.0, 8.0]), len(compilations)
    np.testing.assert_allclose(mj.solve(posterior).value, [3, 4], rtol=1e-3)
    assert len(compilations) == before
    weight = 3.0
    np.testing.assert_allclose(mj.solve(posterior).value, [4.5, 6], rtol=1e-3)


@pytest.mark.parametrize("linear", [False, True])
def test_a_forward_map_may_close_over_traced_values(linear):
    def estimate(gain):
        forward = (
            mj.operators.Linear(lambda u: gain * u, mj.Grid(3)) if linear else lambda u: gain * u
        )
        likelihood = mj.likelihoods.Gaussian(forward, np.ones(3), 1.0)
        return mj.solve(mj.Posterior(mj.priors.Gaussian(np.ones(3)), likelihood)).value[0]

    gains = jnp.array([0.5, 2.0, 3.0])
    np.testing.assert_allclose(jax.vmap(estimate)(gains), gains / (1 + gains**2), rtol=1e-3)
    assert jax.jit(estimate)(2.0) == pytest.approx(0.4, rel=1e-3)


@pytest.mark.parametrize("rate", [1 / 17, 1e-4])
@pytest.mark.parametrize("init", [None, [0.1]])
def test_a_wide_prior_does_not_freeze_a_steep_forward_map(rate, init):
    likelihood = mj.likelihoods.Gaussian(jnp.exp, [2.0], std=0.1)
    solution = mj.solve(mj.Posterior(mj.priors.Laplace([rate]), likelihood), init=init)
    assert solution.value[0] == pytest.approx(np.log(1 + (1 - 0.01 * rate) ** 0.5), rel=1e-3)


def test_a_start_on_a_ridge_is_left_whatever_the_constant():
    def potential(u):
        return u[0] ** 4 - 2 * u[0] ** 2 - u[1]

    solution = mj.solve(mj.Posterior(mj.priors.Gaussian(np.ones(2)), potential))
    np.testing.assert_allclose(abs(solution.value), [0.75**0.5, 1], rtol=3e-3)


def test_arrays_inside_an_inner_jit_are_read_at_each_solve():
    def potential(u):
        return jnp.sum(residual(u) ** 2) / 2

    for target in (np.array([2.0, 4.0]), np.array([6.0, 8.0])):
        residual = jax.jit(lambda u, target=target: u - target)
        solution = mj.solve(mj.Posterior(mj.priors.Gaussian(np.ones(2)), potential))
        np.testing.assert_allclose(solution.value, target / 2, rtol=1e-3)


def test_a_batch_of_exponents_may_include_one():
    def objective(p):
        return mj.solve(mj.Posterior(mj.priors.Besov(GRID, 1.0, 0.1, p=p), misfit)).objective

    expected = [oracle_for(PRIORS[name]()).minimum() for name in ("besov", "power")]
    np.testing.assert_allclose(jax.vmap(objective)(jnp.array([1.0, 1.5])), expected, rtol=1e-5)


def test_a_batch_of_learning_rates():
    posterior = mj.Posterior(mj.priors.Gaussian([1.0]), lambda u: jnp.sum((u - 2) ** 2) / 2)
    values = jax.vmap(lambda rate: mj.solve(posterior, optimiser=optax.sgd(rate)).value)
    np.testing.assert_allclose(values(jnp.array([0.1, 0.4])), 1, rtol=3e-3)


def test_an_operator_composed_with_a_function_is_still_checked():
    def status(location):
        forward = mj.operators.Points(GRID, location) @ jnp.exp
        likelihood = mj.likelihoods.Gaussian(forward, [2.0], 0.1)
        return mj.solve(mj.Posterior(PRIORS["matern"](), likelihood)).status

    np.testing.assert_array_equal(
        jax.vmap(status)(jnp.array([[0.5], [7.0]])), [0, mj.Status.INVALID]
    )


def test_functions_that_differ_only_in_a_batched_transform():
    target = noise((2, 16))
    for name in ("haar", "db2"):
        wavelet = mj.transforms.Wavelet((16,), name)

        def potential(u, wavelet=wavelet):
            return jnp.sum((jax.vmap(wavelet.forward)(u) - target) ** 2) / 2

        value = mj.solve(mj.Posterior(mj.priors.Gaussian(np.ones((2, 16))), potential)).value
        np.testing.assert_allclose(value, jax.vmap(wavelet.inverse)(target) / 2, atol=1e-2)


def test_a_cauchy_prior_ends_in_a_local_minimum_with_its_derivative():
    a, scales = noise((8, 12)), np.geomspace(0.05, 1, 12)
    y = a[:, 3] * 4 - a[:, 9] + 0.1 * noise(8, 1)

    def objective(u, std=0.1):
        return np.sum((a @ u - y) ** 2) / (2 * std**2) + np.sum(np.log1p((u / scales) ** 2))

    def estimate(std):
        likelihood = mj.likelihoods.Gaussian(mj.operators.Matrix(a), y, std)
        return mj.solve(mj.Posterior(mj.priors.Cauchy(scales), likelihood)).value

    def nearest(std):
        return scipy.optimize.minimize(objective, value, (std,), jac="3-point", tol=1e-10).x

    value, slope = (
        np.array(x, float) for x in jax.jit(lambda: jax.jvp(estimate, (0.1,), (1.0,)))()
    )
    assert objective(value) == pytest.approx(objective(nearest(0.1)), rel=1e-5)
    np.testing.assert_allclose(
        slope, (nearest(0.101) - nearest(0.099)) / 0.002, atol=0.02 * abs(slope).max()
    )
