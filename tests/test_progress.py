"""Progress bars without a console, and under TQDM_DISABLE."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import mapjax as mj
from mapjax import progress

SHOW_BARS = """
from mapjax import progress
with progress.gauge("first", True) as bar:
    bar.update(0.5)
print(list(progress.counted(range(2), "second", True)))
"""


@pytest.mark.parametrize("value", ["1", pytest.param("0", marks=pytest.mark.exhaustive)])
def test_environment_variable_disables_bars(value):
    environment = os.environ | {"TQDM_DISABLE": value}
    result = subprocess.run(
        [sys.executable, "-c", SHOW_BARS], env=environment, capture_output=True, check=True
    )
    assert result.stdout.strip() == b"[0, 1]"
    assert (b"first" in result.stderr) == (b"second" in result.stderr) == (value == "0")


def test_iteration_without_stderr(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert list(progress.counted(range(3), "label", True)) == [0, 1, 2]


def test_solve_without_stderr(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    likelihood = mj.likelihoods.Gaussian(mj.operators.Identity(mj.Grid(4)), np.ones(4), 1)
    solution = mj.solve(mj.Posterior(mj.priors.Gaussian(np.ones(4)), likelihood), progress=True)
    np.testing.assert_allclose(solution.value, 0.5, atol=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_gaussian", [False, True])
def test_tune_without_stderr(is_gaussian, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    grid = mj.Grid(128)
    truth = np.sin(6 * grid.axes[0])
    data = np.random.default_rng(0).normal(truth, 0.1)
    prior = (
        mj.priors.Matern(grid, 1.5, 0.1, 1) if is_gaussian else mj.priors.TotalVariation(grid, 1)
    )
    likelihood = mj.likelihoods.Gaussian(mj.operators.Identity(grid), data, 0.1)
    tuned = mj.tune(mj.Posterior(prior, likelihood), progress=True)
    assert np.std(mj.solve(tuned).value - truth) < np.std(data - truth)


@pytest.mark.exhaustive
def test_small_ball_without_stderr(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    prior, norm = mj.priors.Gaussian(np.ones(2)), mj.small_ball.Lp(2)
    mass = mj.small_ball.log_mass(prior, 0.0, 1.0, norm=norm, key=jax.random.key(0), progress=True)
    assert mass.value == pytest.approx(np.log(1 - np.exp(-0.5)), abs=0.05)
