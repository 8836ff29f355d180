"""What `solve` promises, whatever the method."""

import pickle
import signal
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mapjax as mj
from mapjax.operators import Blur, Points

from ..oracles import blur, noise, photograph, thinned
from .test_besov import SKEW, SOFT

GRID = mj.Grid((64, 64))
DATA = blur(photograph(64), SOFT, "reflect") + 0.01 * noise(GRID.shape)
LOCATIONS = np.random.default_rng(0).random((60, 2))
SEEN = noise(GRID.shape, 1) > -1


def halved(u):
    return u / 2


def besov(size, **options):
    return mj.priors.Besov(GRID, 1.0, 1e-3 * size, **options)


def matern(size):
    return mj.priors.Matern(GRID, 1.5, 0.05, 0.3 * size, 0.5)


MODELS = {
    "admm": lambda y, size: (besov(size), Blur(GRID, SOFT), y, None),
    "cropped": lambda y, size: (besov(size), Blur(GRID, SOFT, "valid"), y[2:-2, 2:-2], None),
    "weighted": lambda y, size: (besov(size), Blur(GRID, SOFT, "periodic"), y, SEEN),
    "dense": lambda y, size: (
        mj.priors.Besov(GRID, 2.5, size),
        Points(GRID, LOCATIONS),
        y[9, :60],
        None,
    ),
    "proximal": lambda y, size: (besov(size), jnp.sinh, y, None),
    "primal": lambda y, size: (matern(size), Blur(GRID, SOFT), y, SEEN),
    "dual": lambda y, size: (matern(size), Points(GRID, LOCATIONS), y[9, :60], None),
    "lbfgs": lambda y, size: (matern(size / 10), halved, y, None),
}


def posterior_of(name, data=DATA, size=1.0):
    prior, forward, y, mask = MODELS[name](data, size)
    return mj.Posterior(prior, mj.likelihoods.Gaussian(forward, y, 0.01, mask=mask))


@pytest.mark.parametrize("name", thinned(MODELS, {"admm", "proximal"}.__contains__))
def test_warm_starts_and_new_values(name, compilations):
    posterior = posterior_of(name)
    cold = mj.solve(posterior)
    assert posterior.onsager_machlup(cold.value) == pytest.approx(float(cold.objective), rel=2e-4)
    for init in (cold, cold.value):
        warm = mj.solve(posterior, init=init)
        assert warm.objective == pytest.approx(float(cold.objective), rel=1e-5)
        assert warm.steps <= max(0.75 * cold.steps, 4)

    before = len(compilations)
    other = posterior_of(name, DATA.T, 1.5)
    fresh, continued = mj.solve(other, max_steps=9999, tol=1e-3), mj.solve(other, init=cold)
    assert len(compilations) == before
    assert float(continued.objective) == pytest.approx(float(fresh.objective), rel=1e-5)


@pytest.mark.parametrize("name", ["admm", "cropped", "dense", "proximal", "primal"])
def test_a_start_that_is_nearly_right_is_not_taken_for_the_answer(name):
    posterior = posterior_of(name, size=10.0)
    cold = mj.solve(posterior)
    for share in (0.3, 0.5):
        early = mj.solve(posterior, max_steps=int(share * cold.steps), throw=False)
        assert mj.solve(posterior, init=early).objective / cold.objective - 1 < 8e-6


def test_a_new_psf_compiles_nothing(compilations):
    def objective(psf):
        likelihood = mj.likelihoods.Gaussian(Blur(GRID, psf), DATA, 0.01)
        return float(mj.solve(mj.Posterior(besov(1), likelihood)).objective)

    right, before = objective(SOFT), len(compilations)
    assert objective(np.pad(SKEW, [(1, 1), (0, 0)])) > right
    assert len(compilations) == before


@pytest.mark.parametrize("name", thinned(MODELS, {"admm", "proximal", "dual"}.__contains__))
def test_bad_members_of_a_batch_spoil_no_other(name):
    data = jnp.stack([DATA, DATA.T, DATA, DATA]).at[2, 9, 9].set(np.nan)
    batch = jax.jit(jax.vmap(lambda y, size: mj.solve(posterior_of(name, y, size))))(
        data, jnp.array([1, 2, 1, -1.0])
    )
    np.testing.assert_array_equal(batch.status, [0, 0, mj.Status.INVALID, mj.Status.INVALID])
    assert all(np.isnan(x[2:]).all() for x in (batch.value, batch.coefficients, batch.objective))
    alone = [
        mj.solve(posterior_of(name, y, size)).objective for y, size in [(DATA, 1), (DATA.T, 2)]
    ]
    np.testing.assert_allclose(batch.objective[:2], alone, rtol=1e-5)


def test_running_out_of_steps():
    posterior = posterior_of("admm")
    with pytest.raises(mj.SolveError, match=r"after 5 steps.*max_steps") as caught:
        mj.solve(posterior, max_steps=5)
    last = pickle.loads(pickle.dumps(caught.value)).solution
    quiet = mj.solve(posterior, max_steps=5, throw=False)
    np.testing.assert_array_equal(last.value, quiet.value)
    assert (quiet.status, quiet.converged) == (mj.Status.MAX_STEPS, False)

    compiled = eqx.filter_jit(mj.solve)
    assert np.isnan(compiled(posterior, max_steps=5).value).all()
    np.testing.assert_allclose(
        compiled(posterior, max_steps=5, throw=False).value, last.value, atol=1e-4
    )
    assert mj.solve(posterior, init=last).objective == pytest.approx(
        float(mj.solve(posterior).objective), rel=1e-5
    )


@pytest.mark.parametrize("name", ["admm", "primal", "proximal"])
def test_a_tolerance_beyond_the_precision_is_not_claimed(name):
    with pytest.raises(mj.SolveError, match="float64"):
        mj.solve(posterior_of(name), tol=1e-12)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "build",
    [
        lambda grid: mj.priors.Matern(grid, 1.5, 0.2, 1.0),
        lambda grid: mj.priors.Besov(grid, 3.0, 1.0, wavelet="sym4"),
    ],
    ids=["matern", "besov"],
)
@pytest.mark.parametrize(
    ("sides", "fall"),
    [((32, 64, 128), 1.3), pytest.param((32, 64, 128, 256, 512), 3, marks=pytest.mark.exhaustive)],
)
def test_refining_the_grid(build, sides, fall):
    y = np.sin(4 * LOCATIONS[:, 0]) * np.cos(3 * LOCATIONS[:, 1]) + 0.05 * noise(60)
    probes, values, steps = np.random.default_rng(1).uniform(0.05, 0.95, (500, 2)), [], []
    for n in sides:
        grid = mj.Grid((n, n))
        solution = mj.solve(
            mj.Posterior(build(grid), mj.likelihoods.Gaussian(Points(grid, LOCATIONS), y, 0.05))
        )
        values.append(Points(grid, probes)(solution.value))
        steps.append(int(solution.steps))
    changes = np.linalg.norm(np.diff(values, axis=0), axis=1)
    assert changes[-1] < changes[0] / fall
    assert max(steps) <= 2 * steps[0]


def test_a_quick_solve_prints_nothing_unless_asked(capfd):
    mj.solve(posterior_of("admm"))
    assert capfd.readouterr() == ("", "")
    mj.solve(posterior_of("admm"), progress=True)
    assert "100%" in capfd.readouterr().err


ENDLESS = """
import signal, jax, numpy as np, optax
signal.signal(signal.SIGINT, signal.default_int_handler)
before = dict(jax.config.values)
import mapjax as mj
assert before.items() <= jax.config.values.items()
posterior = mj.Posterior(mj.priors.Gaussian(np.ones(3_000_000)), lambda u: ((u - 1) ** 2).sum())
try:
    mj.solve(posterior, optimiser=optax.sgd(1e-6))
except KeyboardInterrupt as stop:
    steps, value = int(stop.solution.steps), float(stop.solution.value[0])
    assert abs(value / (2 / 3 * (1 - (1 - 3e-6) ** steps)) - 1) < 1e-3
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert abs(mj.solve(posterior, init=stop.solution).value[0] - 2 / 3) < 1e-2
    raise SystemExit("resumed")
"""


def test_a_long_solve_shows_progress_and_can_be_interrupted_and_resumed():
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS], stderr=subprocess.PIPE, text=True
    ) as process:
        assert any("residual" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().endswith("resumed\n")
