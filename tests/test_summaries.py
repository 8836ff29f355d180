"""Models and results print briefly, and alike in a terminal and in Jupyter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from IPython.lib.pretty import pretty

import mapjax as mj

GRID = mj.Grid((30, 30))
IMAGE = np.ones(GRID.shape, "f4")  # Just small enough that NumPy would print every entry.
RECORDS = [
    item
    for module in (mj, mj.inference, mj.modes)
    for name in module.__all__
    if hasattr(item := getattr(module, name), "_fields")
] + [mj.operators.Paths]


def printed(item):
    assert pretty(item) == str(item) == repr(item)
    return repr(item)


def estimate(shape):
    ones = np.ones(shape)
    return mj.small_ball.Estimate(-2.5 * ones, 0.01 * ones, 300 * ones, ones > 0, ones < 0)


def solution(objective, status=mj.Status.CONVERGED):
    numbers = map(np.asarray, (objective, 1e-3, 7, status.value, True))
    return mj.Solution(IMAGE, IMAGE, *numbers)


@pytest.mark.parametrize("grid", [GRID, mj.Grid(7, 0.1), mj.Grid((3, 4), (1, 2), (1e6 + 0.5, 0))])
def test_a_grid_prints_as_the_call_that_makes_it(grid):
    assert eval(printed(grid), {"Grid": mj.Grid}) == grid
    assert ("spacing" in repr(grid)) == (grid is not GRID)


def test_a_model_shows_its_numbers_and_the_shapes_of_its_arrays():
    forward = mj.operators.Linear(functools.partial(jnp.multiply, IMAGE), GRID)
    likelihood = mj.likelihoods.Gaussian(forward, IMAGE, 0.5)
    text = printed(mj.Posterior(mj.priors.TotalVariation(GRID, 0.25), likelihood))
    assert "prior=TotalVariation(grid=Grid((30, 30)), scale=0.25, mean=0)" in text
    assert "fn=partial(multiply)" in text and "data=float32[30, 30]" in text
    assert len(text) < 400


@pytest.mark.parametrize("record", RECORDS)
def test_a_record_names_its_fields(record):
    text = printed(record(*[IMAGE] * len(record._fields)))
    assert text.startswith(record.__name__)
    assert all(f"{name}=float32[30, 30]" in text for name in record._fields)


def test_error_bars_print_without_computing_anything():
    laplace = mj.inference.LaplaceApproximation(IMAGE, None, None, None)
    assert printed(laplace) == "LaplaceApproximation(mean=float32[30, 30])"
    region = mj.inference.CredibleRegion(None, None, 0.95, 12.345678, 949.9)
    assert printed(region) == "CredibleRegion(level=0.95, minimum=12.35, allowance=949.9)"
    density = mj.inference.LogDensity(None, IMAGE, None, None, None, np.float32(3))
    assert printed(density) == "LogDensity(size=900, minimum=3)"


def test_results_keep_their_own_form_inside_others():
    assert printed(estimate(())) == "-2.5000 ± 0.01 (effective samples: 300)"
    curve = printed(mj.modes.RatioCurve(np.array([1, 0.1, 0.01]), estimate(3), np.float32(-2.4)))
    assert curve.count(repr(estimate(()))) == 3
    assert "radii=[1, 0.1, 0.01]" in curve and "limit=-2.4" in curve

    failures = [solution(9.0, mj.Status.STALLED)] * 50
    found = printed(mj.Minimisers([solution(1.0), solution(2.0)], [10, 6], failures))
    assert repr(solution(2.0)) in found and "counts=[10, 6]" in found
    assert found.count("STALLED") == 8 and "42 more" in found


def test_a_long_estimate_is_abridged_but_hides_no_warning():
    found = estimate(100)
    assert printed(found).count("±") == 8 and "UNRELIABLE" not in repr(found)
    found.reliable[50] = False
    assert "UNRELIABLE" in repr(found)


def test_traced_values_print_as_their_shapes():
    seen = []
    jax.eval_shape(lambda scale: seen.append(repr(mj.priors.TotalVariation(GRID, scale))), 1.0)
    assert "scale=float32[]" in seen[0]
