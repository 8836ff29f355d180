"""`tune` under a Gaussian prior: users' operators, serialisation, units and duplicated rows."""

import io

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse.linalg import aslinearoperator

import mapjax as mj
from mapjax.inference.gaussian import promotion

from ..oracles import noise, thinned

GRID = mj.Grid((12, 14))
LOCATIONS = np.random.default_rng(3).random((60, 2)) * GRID.extent
FIELD = np.sin(3 * LOCATIONS[:, 0]) + LOCATIONS[:, 1]
READINGS = FIELD + 0.1 * noise(60)
FREE_NOISE = ("std", "length", "mean", "noise")


def build_kriging(locations=LOCATIONS, readings=READINGS, std=0.1, **options):
    prior = mj.priors.Matern(GRID, 1.5, **{"length": 0.05, "std": 1.0, **options})
    likelihood = mj.likelihoods.Gaussian(mj.operators.Points(GRID, locations), readings, std)
    return mj.Posterior(prior, likelihood)


def reload_posterior(tuned, template):
    buffer = io.BytesIO()
    eqx.tree_serialise_leaves(buffer, tuned)
    buffer.seek(0)
    return eqx.tree_deserialise_leaves(buffer, template)


@pytest.mark.parametrize(
    "kind", thinned(["function", "composed", "scipy", "tall", "untabulated"], lambda _: False)
)
def test_float32_operators_match_their_matrix(kind, monkeypatch):
    grid, row_count = mj.Grid(40), 600 if kind == "tall" else 25
    matrix = np.float32(noise((row_count, 40)))
    observed = matrix @ np.cos(5 * grid.axes[0]) + 0.2 * noise(row_count, 1)
    operator = mj.operators.Linear(lambda u: jnp.asarray(matrix) @ u, grid)
    if kind == "composed":
        operator = operator @ mj.operators.Identity(grid)
    elif kind == "scipy":
        operator = aslinearoperator(matrix)
    elif kind == "untabulated":
        monkeypatch.setattr(promotion, "_MAX_TABLE_SIZE", 0)

    def compute_std(forward):
        prior = mj.priors.Matern(grid, 0.5, 0.1, 1.0, boundary="neumann")
        tuned = mj.tune(mj.Posterior(prior, mj.likelihoods.Gaussian(forward, observed, 0.2)))
        return mj.laplace_approximation(tuned, mj.solve(tuned), key=jax.random.key(0)).std

    np.testing.assert_allclose(
        compute_std(operator), compute_std(mj.operators.Matrix(matrix)), 1e-3
    )


def test_float32_function_matches_the_posterior_formula():
    grid = mj.Grid(12)
    likelihood = mj.likelihoods.Gaussian(mj.operators.Linear(jnp.diff, grid), noise(11), 0.3)
    posterior = mj.Posterior(mj.priors.Gaussian(np.full(12, 2.0)), likelihood)
    actual = mj.laplace_approximation(posterior, mj.solve(posterior), key=jax.random.key(0)).std
    matrix = np.diff(np.eye(12), axis=0) / 0.3
    expected = np.sqrt(np.linalg.inv(np.eye(12) / 2 + matrix.T @ matrix).diagonal())
    np.testing.assert_allclose(actual, expected, 1e-5)


SERIALISED = {
    "padding grows": lambda: (build_kriging(), None),
    "padding shrinks": lambda: (build_kriging(length=8.0), None),
    "given max_length": lambda: (build_kriging(length=(0.05, 0.05), max_length=0.1), FREE_NOISE),
    "trend": lambda: (build_kriging(mean=np.zeros(GRID.shape)), ("std", "trend", "nugget")),
    "Python scalars": lambda: (
        eqx.tree_at(lambda p: (p.prior.std, p.potential.std), build_kriging(), (2.0, 0.5)),
        FREE_NOISE,
    ),
}


@pytest.mark.parametrize("name", thinned(SERIALISED, lambda name: name == "padding grows"))
def test_tuned_posterior_is_deserialised_into_its_template(name):
    template, free = SERIALISED[name]()
    tuned = mj.tune(template, free=free)
    loaded = reload_posterior(tuned, template)
    np.testing.assert_allclose(mj.solve(loaded).value, mj.solve(tuned).value, atol=2e-3)


@pytest.mark.exhaustive
def test_float64_parameters_with_float32_data_are_deserialised(x64):
    template = build_kriging(readings=np.float32(READINGS), boundary="neumann")
    tuned = mj.tune(template, free=FREE_NOISE)
    assert eqx.tree_equal(reload_posterior(tuned, template), tuned)


@pytest.mark.exhaustive
@pytest.mark.parametrize("route", ["dense", "probed"])
@pytest.mark.parametrize("unit, offset", [(1e-8, 0), (1e8, 0), (1, 288), (1e-8, 1e3), (1e8, -1e3)])
def test_estimate_is_invariant_to_units_and_offset(route, unit, offset):
    def solve_tuned(unit, offset):
        if route == "dense":
            posterior = build_kriging(readings=unit * (READINGS + offset), boundary="neumann")
        else:
            grid = mj.Grid((40, 40))
            prior = mj.priors.Matern(grid, 1.5, 0.1, 1.0, boundary="neumann")
            observed = np.asarray(prior.sample(jax.random.key(1)), float) + 0.1 * noise(grid.shape)
            likelihood = mj.likelihoods.Gaussian(
                mj.operators.Identity(grid),
                unit * (observed + offset),
                1,
                mask=noise(grid.shape, 1) < 1,
            )
            posterior = mj.Posterior(prior, likelihood)
        tuned = mj.tune(posterior, free=FREE_NOISE, progress=False)
        return np.asarray(mj.solve(tuned).value, float) / unit - offset

    np.testing.assert_allclose(solve_tuned(unit, offset), solve_tuned(1, 0), atol=0.01)


@pytest.mark.parametrize("name", thinned(["noise", "nugget"], lambda name: name == "noise"))
def test_duplicated_rows_leave_the_noise_level_unchanged(name):
    free = ("std", "length", "mean", name)
    expected = float(mj.tune(build_kriging(std=1e-3), free=free).potential.std)
    rows = np.r_[:60, 59:-1:-1]
    tuned = mj.tune(build_kriging(LOCATIONS[rows], READINGS[rows], 1e-3), free=free)
    assert tuned.potential.std == pytest.approx(expected, rel=0.03)
    assert tuned.potential.mask is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("step, copy_count", [(1e-6, 1), (1e-6, 2), (0.1, 1)])
def test_true_replicates_determine_the_noise_level(step, copy_count):
    matrix = np.tile(noise((100, 150)), (2, 1))
    observed = step * np.round((matrix @ noise(150, 1) + 0.1 * noise(200, 2)) / step)
    operator = mj.operators.Matrix(np.tile(matrix, (copy_count, 1)))
    likelihood = mj.likelihoods.Gaussian(operator, np.tile(observed, copy_count), 1)
    posterior = mj.Posterior(mj.priors.Gaussian(np.ones(150)), likelihood)
    expected = np.sqrt(np.mean((observed[:100] - observed[100:]) ** 2) / 2)
    actual = mj.tune(posterior, free=("std", "noise")).potential.std
    assert actual == pytest.approx(expected, rel=0.03)


def test_duplicated_likelihood_is_named():
    posterior = build_kriging()
    doubled = mj.Posterior(posterior.prior, posterior.potential + posterior.potential)
    with pytest.raises(ValueError, match=r"likelihood 1 .* duplicates"):
        mj.tune(doubled, free="noise")
