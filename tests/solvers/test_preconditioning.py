"""Preconditioners that are found by probing, where Φ offers no structure."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mapjax as mj
from mapjax.inference.gaussian.linearisation import linearise
from mapjax.solvers.choice import choose

from ..oracles import matrix_of, noise, photograph, synthesis_of, thinned

STD = 0.003
PLANE, LINE = mj.Grid((36, 30)), mj.Grid(1080)
PRIORS = {
    "free": lambda: mj.priors.Matern(PLANE, 1.5, 0.1, 0.5),
    "neumann": lambda: mj.priors.Matern(PLANE, 1.5, 0.1, 0.5, boundary="neumann"),
    "wavelets": lambda: mj.priors.Besov(PLANE, 2.0, 1.0, p=2),
    "Brownian": lambda: mj.priors.Brownian(LINE.axes[0]),
}


def blurred(prior):
    """The operator, its data, and the minimum of I from the data's covariance."""
    grid = PLANE if len(prior.shape) == 2 else LINE
    blur = mj.operators.Blur(grid, mj.operators.gaussian_psf(1.0, grid.ndim))
    truth = photograph(64)[:36, 15:45] if grid is PLANE else np.cumsum(noise(1080)) / 33
    data = np.asarray(blur(truth) + STD * noise(grid.shape, 1), np.float32)
    b = matrix_of(blur, grid.shape) @ synthesis_of(prior)
    covariance = b @ b.T + STD**2 * np.eye(grid.size)
    return blur, data, data.ravel() @ np.linalg.solve(covariance, data.ravel()) / 2


@pytest.mark.parametrize("name", thinned(PRIORS, "neumann".__eq__))
def test_a_plain_function_with_precise_data_takes_few_steps(name):
    """With no preconditioner each takes over a thousand."""
    prior = PRIORS[name]()
    blur, data, least = blurred(prior)
    solution = mj.solve(mj.Posterior(prior, lambda u: jnp.sum(((blur(u) - data) / STD) ** 2) / 2))
    assert solution.objective == pytest.approx(least, rel=1e-5)
    assert solution.steps < 350


@pytest.mark.exhaustive
def test_gauss_newton_needs_few_products_in_spite_of_padding():
    prior = PRIORS["free"]()
    blur, data, least = blurred(prior)
    # The inner steps of a model may only double, so few outer ones mean few inner ones.
    solution = mj.solve(mj.Posterior(prior, mj.likelihoods.Gaussian(lambda u: blur(u), data, STD)))
    assert solution.objective == pytest.approx(least, rel=1e-5)
    assert solution.steps < 9


@pytest.mark.parametrize(
    ("name", "plain"),
    thinned(
        [(name, plain) for name in ("neumann", "free", "Brownian") for plain in (False, True)],
        lambda name, plain: (name, plain) == ("Brownian", False),
    ),
)
def test_the_gradient_with_many_precise_data(name, plain):
    """Its linear solve needs a preconditioner, for the curvature at the minimiser."""
    prior = PRIORS[name]()
    blur, data, _ = blurred(prior)

    def potential(data):
        if plain:
            return lambda u: jnp.sum(jnp.sqrt(1 + ((blur(u) - data) / STD) ** 2))
        return mj.likelihoods.Gaussian(lambda u: jnp.sinh(blur(u)), jnp.sinh(data), STD)

    def total(data):
        solution = mj.solve(mj.Posterior(prior, potential(data)))
        return jnp.sum(solution.value), solution

    gradient, solution = jax.jit(jax.grad(total, has_aux=True))(data)
    a, s = matrix_of(blur, prior.shape), synthesis_of(prior)
    z, y = a @ np.asarray(solution.value, float).ravel(), data.ravel().astype(float)
    curvature = coupling = (1 + ((z - y) / STD) ** 2) ** -1.5 / STD**2
    if not plain:
        curvature = (np.cosh(z) ** 2 + np.sinh(z) * (np.sinh(z) - np.sinh(y))) / STD**2
        coupling = np.cosh(z) * np.cosh(y) / STD**2
    covariance = s @ s.T
    seen = np.eye(len(z)) + a @ covariance @ a.T * curvature
    expected = coupling * np.linalg.solve(seen, a @ covariance.sum(1))
    assert np.linalg.norm(gradient.ravel() - expected) < 0.02 * np.linalg.norm(expected)
    assert solution.steps < 400


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["neumann", "Brownian"])
def test_any_unit_and_the_gradient(name):
    """The same model as a likelihood takes another method, and another linear solve."""
    blur, data, least = blurred(PRIORS[name]())

    def misfit_and_objective(unit, std, plain):
        prior = eqx.tree_at(lambda prior: prior.std, PRIORS[name](), replace_fn=unit.__mul__)
        likelihood = mj.likelihoods.Gaussian(blur, unit * data, unit * std)
        posterior = mj.Posterior(prior, (lambda u: likelihood(u)) if plain else likelihood)
        solution = mj.solve(posterior)
        return jnp.sum((solution.value / unit - data) ** 2), solution.objective

    slope = jax.jit(jax.grad(misfit_and_objective, 1, has_aux=True), static_argnums=2)
    expected, _ = slope(1.0, STD, False)
    for unit in (1e-8, 1.0, 1e8):
        found, objective = slope(unit, STD, True)
        assert objective == pytest.approx(least, rel=1e-5)
        assert found == pytest.approx(float(expected), rel=0.02)


@pytest.mark.exhaustive
def test_a_potential_with_no_curvature_or_with_a_wall_nearby():
    prior = mj.priors.Matern(PLANE, 1.5, 0.1, 0.5, boundary="neumann")
    s = synthesis_of(prior)
    tilted = mj.solve(mj.Posterior(prior, jnp.mean))
    np.testing.assert_allclose(tilted.value.ravel(), -s @ s.mean(0), rtol=1e-3)

    def walled(u):
        return -0.1 * jnp.sum(jnp.sqrt(1e-3 + u[0, :3]))

    cells = s[:3] @ s[:3].T
    u = np.asarray(mj.solve(mj.Posterior(prior, walled), tol=1e-4).value)[0, :3]
    np.testing.assert_allclose(u, cells @ (0.05 / np.sqrt(1e-3 + u)), rtol=1e-3)


@pytest.mark.exhaustive
def test_a_complex_field_needs_few_products_in_spite_of_padding():
    """The solves inside `tune` and `laplace_approximation`. A diagonal takes thousands of steps."""
    prior, lines = PRIORS["free"](), np.broadcast_to(noise(30) > -0.5, PLANE.shape)
    fourier = mj.operators.Fourier(PLANE, lines)
    data = np.asarray(fourier(photograph(64)[:36, 15:45].astype("f4")))
    posterior = mj.Posterior(prior, mj.likelihoods.Gaussian(fourier, data, 0.02))
    problem = linearise(
        posterior.specialised(posterior.dtype), np.zeros(PLANE.shape, "c8")
    ).problem()

    @eqx.filter_jit
    def after_some_steps(problem):
        method = choose(problem, None, None)
        x = jax.lax.fori_loop(0, 300, lambda _, s: method.step(s), method.init(None)).candidate
        return problem.smooth(x) + problem.law.energy(x)

    a = np.stack([np.asarray(fourier(e.reshape(PLANE.shape))).ravel() for e in np.eye(1080)], 1)
    b = a @ synthesis_of(prior)
    covariance = b @ b.conj().T + 0.02**2 * np.eye(len(b))
    least = np.vdot(data.ravel(), np.linalg.solve(covariance, data.ravel())).real / 2
    assert after_some_steps(problem) == pytest.approx(least, rel=1e-5)
