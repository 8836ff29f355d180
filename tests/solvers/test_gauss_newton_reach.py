"""Gauss and Newton's method takes every kind of model that has a nonlinear forward map."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import mapjax as mj

from ..convex import besov, field, product, sizes, total_variation
from ..oracles import noise, synthesis_of, thinned

GRID, STD = mj.Grid((6, 7)), 0.05
TRUTH = np.ravel(np.sin(5 * GRID.centres[..., 0]) + (GRID.centres[..., 1] > 0.4))
PRIORS = {"besov": besov, "matern": field, "tv": total_variation}
ROWS = {"few": 30, "many": 1100}


def mixing(rows):
    return noise((ROWS[rows], GRID.size), 1) / GRID.size**0.5


def outside_jax(matrix):
    """It has an adjoint, and neither a forward mode nor a rule for batches."""

    def call(function, shape, *arguments):
        result = jax.ShapeDtypeStruct(shape, np.float32)
        return jax.pure_callback(
            lambda *x: function(*map(np.ravel, x)).astype("f4"), result, *arguments
        )

    def pull(u, w):
        return (call(lambda u, w: (np.exp(u) * (w @ matrix)).reshape(GRID.shape), u.shape, u, w),)

    forward = jax.custom_vjp(lambda u: call(lambda u: matrix @ np.exp(u), matrix.shape[:1], u))
    forward.defvjp(lambda u: (forward(u), u), pull)
    return forward


@pytest.mark.parametrize(
    ("name", "rows", "kind"),
    thinned(
        [
            (name, rows, kind)
            for name in PRIORS
            for rows in ROWS
            for kind in ("gaussian", "laplace", "complex", "function", "adjoint")
        ],
        lambda *case: (
            case
            in [
                ("tv", "many", "laplace"),
                ("besov", "many", "adjoint"),
                ("matern", "few", "function"),
            ]
        ),
    ),
)
def test_the_answer_minimises_the_convex_problem_that_is_tangent_to_it(name, rows, kind):
    (prior, energy), matrix, paired = PRIORS[name](GRID), mixing(rows), kind == "complex"
    data = matrix @ np.exp(TRUTH * (1 + 0.3j if paired else 1)) + STD * noise(len(matrix))

    def forward(u):
        return matrix.astype(u.real.dtype) @ jnp.exp(u.ravel())

    likelihood = mj.likelihoods.Laplace if kind == "laplace" else mj.likelihoods.Gaussian
    potential = likelihood(outside_jax(matrix) if kind == "adjoint" else forward, data, STD)
    if kind == "function":
        potential += lambda u: jnp.sum(u**4)
    solution = mj.solve(mj.Posterior(prior, potential))

    near = solution
    if (rows, kind) == ("few", "laplace"):
        # Between vertices this tangent is level only at the very minimiser, and slopes beside it.
        with jax.enable_x64():
            precise = likelihood(forward, data, STD)
            near = mj.solve(mj.Posterior(prior, precise), init=solution.value, tol=1e-5)
    found = np.ravel(near.value).astype(data.dtype)
    u = [cp.Variable(GRID.size) for _ in range(1 + paired)]
    rest = data - matrix @ (np.exp(found) * (1 - found))
    images = zip(product(matrix * np.exp(found), u), (rest.real, rest.imag), strict=False)
    errors = [(image - part) / STD for image, part in images]
    misfit = cp.sum(sizes(errors)) if kind == "laplace" else sum(map(cp.sum_squares, errors)) / 2
    extra = cp.sum_squares(cp.square(u[0])) if kind == "function" else 0
    best = cp.Problem(cp.Minimize(misfit + extra + energy(u))).solve(cp.CLARABEL)
    assert solution.objective == pytest.approx(best, rel=1e-5)
    assert solution.steps < 50


@pytest.mark.parametrize("rows", thinned(ROWS, "few".__eq__))
def test_heavy_tails(rows):
    like, matrix = besov(GRID)[0], mixing(rows)
    data, synthesis = matrix @ np.exp(TRUTH) + STD * noise(len(matrix)), synthesis_of(like)

    def objective(x):
        errors = (matrix @ np.exp(synthesis @ x) - data) / STD
        slope = np.exp(synthesis @ x) * (errors @ matrix) @ synthesis / STD
        return errors @ errors / 2 + np.sum(np.log1p(x * x)), slope + 2 * x / (1 + x * x)

    fit = mj.likelihoods.Gaussian(lambda u: matrix.astype("f4") @ jnp.exp(u.ravel()), data, STD)
    solution = mj.solve(mj.Posterior(mj.priors.Cauchy.like(like), fit))
    start = np.linalg.solve(synthesis, np.ravel(solution.value))
    best = scipy.optimize.minimize(objective, start, jac=True, tol=1e-9).fun
    assert solution.objective == pytest.approx(best, rel=1e-5)
    assert solution.steps < 50
