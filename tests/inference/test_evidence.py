import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import mapjax as mj

from ..oracles import matern, noise, synthesis_of, thinned
from .gaussian_oracles import (
    LENGTH,
    MEAN,
    NOISE,
    STD,
    blurred,
    greatest,
    holed,
    log_density,
    points,
)

ALL = ("std", "length", "mean", "noise")
CASES = {
    "diagonal": lambda: blurred((12, 14), "neumann"),
    "few data": lambda: points((12, 14), 60),
    "few blurred data": lambda: blurred((12, 14), "free", mask=holed((12, 14))),
    "points in a box": lambda: points((12, 14), 60, "dirichlet"),
}


def best_of(case):
    def log_evidence(x):
        return case.log_evidence(*np.exp(x[:2]), x[2], np.exp(x[3]))

    return greatest(log_evidence, [np.log(LENGTH), np.log(STD), MEAN, np.log(NOISE)])


@pytest.mark.parametrize("name", thinned(CASES, lambda name: name == "diagonal"))
def test_any_start_finds_the_greatest_dense_evidence(name):
    case = CASES[name]()
    best = best_of(case)
    for length, factor in (1e-3 * LENGTH, 1e3), (10 * LENGTH, 1e-3):
        start = case.posterior(length, factor * STD, factor * MEAN, NOISE / factor)
        tuned = mj.tune(start, free=ALL, progress=False)
        assert case.log_evidence_of(tuned) == pytest.approx(best, abs=0.02)
    assert mj.solve(tuned).converged


@pytest.mark.exhaustive
def test_double_precision(x64):
    case = CASES["diagonal"]()
    tuned = mj.tune(case.posterior(), free=ALL)
    assert tuned.prior.std.dtype == tuned.potential.std.dtype == np.float64
    assert case.log_evidence_of(tuned) == pytest.approx(best_of(case), abs=0.01)


@given(st.floats(-8, 8), st.floats(-3, 3))
def test_units_and_offsets_of_the_data_pass_into_the_parameters(decades, offset):
    case, unit = CASES["diagonal"](), 10**decades
    plain = mj.tune(case.posterior(), free=ALL)
    case.data = unit * (case.data + offset)
    tuned = mj.tune(case.posterior(level=unit), free=ALL)
    np.testing.assert_allclose(tuned.prior.length, plain.prior.length, 0.01)
    np.testing.assert_allclose(tuned.prior.std / unit, plain.prior.std, 0.01)
    np.testing.assert_allclose(tuned.prior.mean / unit, plain.prior.mean + offset, atol=0.01)
    np.testing.assert_allclose(tuned.potential.std / unit, plain.potential.std, 0.01)


@pytest.mark.exhaustive
@pytest.mark.parametrize("boundary", ["neumann", "free"])
def test_many_data_with_gaps_are_tuned_without_a_matrix(boundary):
    case = blurred(
        (1100,), boundary, mask=np.arange(1100) % 275 > 15, psf=np.array([0.2, 0.5, 0.3])
    )
    tuned = mj.tune(case.posterior(1e-4, 1e3, 0.0, 1e-3), free=ALL, progress=False)
    # The best that one Newton step on the dense evidence could gain.
    prior, step = tuned.prior, 0.01
    here = np.array([*np.log([prior.length, prior.std, tuned.potential.std]), prior.mean], float)

    def at(change):
        length, std, level = np.exp((here + change)[:3])
        return case.log_evidence(length, std, here[3] + change[3], level)

    directions = step * np.array([[1, 1.5, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 10]])
    centre, sides = at(np.zeros(4)), np.array([[at(d), at(-d)] for d in directions])
    gains = np.diff(sides)[:, 0] ** 2 / 8 / (2 * centre - sides.sum(1))
    assert np.all(gains >= 0) and gains.sum() < 0.7
    assert centre > case.log_evidence() - 0.7


@pytest.mark.exhaustive
def test_a_large_image_gives_back_the_parameters_it_was_drawn_with():
    grid = mj.Grid((256, 256))
    blur = mj.operators.Blur(grid, mj.operators.gaussian_psf(1.5))
    truth = mj.priors.Matern(grid, 1.5, 0.02, 0.3, 0.5).sample(jax.random.key(0))
    data, seen = blur(truth) + 0.01 * noise(grid.shape), holed(grid.shape)
    start = mj.Posterior(
        mj.priors.Matern(grid, 1.5, 1e-4, 100.0), mj.likelihoods.Gaussian(blur, data, 1, mask=seen)
    )
    tuned = mj.tune(start, free=ALL, progress=False)
    prior = tuned.prior
    np.testing.assert_allclose([prior.length, prior.std, prior.mean], [0.02, 0.3, 0.5], rtol=0.1)
    assert tuned.potential.std == pytest.approx(0.01, rel=0.02)


def test_a_trend_a_nugget_and_two_lengths_on_a_map():
    case, levels = points((12, 14), 60), np.linspace(0.02, 0.1, 60)
    x, y = np.moveaxis(case.grid.centres, -1, 0)
    case.seen = case.data = case.seen + case.matrix @ np.ravel(9 * x - 4 * y) + 0.5 * noise(60, 5)
    grid = mj.Grid((12, 14), 1000 / 14, (3e5, 5e6))
    places = grid.origin + 1000 * np.asarray(case.operator.offsets, float)
    start = mj.Posterior(
        mj.priors.Matern(grid, 1.5, (1.0, 1.0), 1.0),
        mj.likelihoods.Gaussian(mj.operators.Points(grid, places), case.data, levels),
    )
    tuned = mj.tune(start, free=("std", "length", "trend", "nugget"))
    added = np.square(tuned.potential.std) - levels**2
    np.testing.assert_allclose(added, added.mean(), rtol=1e-4)

    def log_evidence(v):
        mean = v[3] + v[4] * x + v[5] * y
        return case.log_evidence(np.exp(v[:2]), np.exp(v[2]), mean, np.hypot(levels, v[6]))

    prior = jax.tree.map(lambda leaf: np.asarray(leaf, float), tuned.prior)
    found = case.log_evidence(prior.length / 1000, prior.std, prior.mean, tuned.potential.std)
    assert found == pytest.approx(greatest(log_evidence, [-2, -2, 0.7, 3, 9, -4, 0.5]), abs=0.03)


@pytest.mark.exhaustive
@pytest.mark.parametrize("rows", [20, 3000])
@pytest.mark.parametrize(
    "prior",
    [
        mj.priors.Brownian(np.linspace(0, 1, 16), 1e3),
        mj.priors.Gaussian(1e-6 / np.arange(1, 17)),
        mj.priors.Gaussian(covariance=np.eye(16) + 1),
        mj.priors.Besov(mj.Grid(16), 1.0, 1e-3, p=2, wavelet="haar"),
    ],
    ids=["Brownian", "diagonal", "dense", "Besov"],
)
def test_the_size_of_other_priors_and_the_noise_of_two_likelihoods(prior, rows):
    a, first = noise((rows, 16)), np.arange(rows) < rows // 2
    y = a @ np.cumsum(noise(16, 1)) + np.where(first, 3, 10) * noise(rows, 2)
    parts = [mj.likelihoods.Gaussian(mj.operators.Matrix(a[s]), y[s], 1) for s in (first, ~first)]
    tuned = mj.tune(mj.Posterior(prior, sum(parts)), free=("scale", "noise"), progress=False)
    root, levels = synthesis_of(tuned.prior), [float(t.std) for t in tuned.potential.terms]

    def log_evidence(v):
        weights = 1 / np.where(first, *(levels * np.exp(v[1:])))
        b, target = np.exp(v[0]) * weights[:, None] * a @ root, weights * y
        hessian = np.eye(16) + b.T @ b
        twice = target @ target - target @ b @ np.linalg.solve(hessian, b.T @ target)
        return np.log(weights).sum() - (twice + np.linalg.slogdet(hessian)[1]) / 2

    assert log_evidence(np.zeros(3)) == pytest.approx(greatest(log_evidence, np.zeros(3)), abs=0.05)
    assert tuned.prior.mean == 0


@pytest.mark.exhaustive
def test_complex_data():
    grid, a = mj.Grid(30), noise((20, 30)) + 1j * noise((20, 30), 1)
    u = np.linalg.cholesky(matern(grid, 1.5, 0.2, 1)) @ (noise(30, 2) + 1j * noise(30, 3))
    y, real = (
        a @ u + noise(20, 4) + 1j * noise(20, 5),
        np.block([[a.real, -a.imag], [a.imag, a.real]]),
    )
    likelihood = mj.likelihoods.Gaussian(mj.operators.Matrix(a), y, 0.01)
    start = mj.Posterior(mj.priors.Matern(grid, 1.5, 0.01, 100), likelihood)
    tuned = mj.tune(start, free=("std", "length", "noise"))

    def log_evidence(v):
        prior = np.kron(np.eye(2), matern(grid, 1.5, *np.exp(v[:2])))
        return log_density(np.append(y.real, y.imag), real @ prior @ real.T, np.exp(v[2]))

    found = np.log([tuned.prior.length, tuned.prior.std, tuned.potential.std], dtype=float)
    assert log_evidence(found) == pytest.approx(greatest(log_evidence, [-1.6, 0, 0]), abs=0.02)


@pytest.mark.exhaustive
def test_what_a_mask_operator_hides_is_no_evidence_about_the_noise():
    grid, seen = mj.Grid((12, 14)), holed((12, 14))
    data = seen * blurred(grid.shape, "free").data
    prior, likelihoods = mj.priors.Matern(grid, 1.5, 0.1, 1), mj.likelihoods
    by_operator = likelihoods.Gaussian(mj.operators.Mask(grid, seen), data, 1)
    by_keyword = likelihoods.Gaussian(mj.operators.Identity(grid), data, 1, mask=seen)
    first, second = (mj.tune(mj.Posterior(prior, x), free=ALL) for x in (by_operator, by_keyword))
    np.testing.assert_allclose(first.potential.std, second.potential.std, 1e-3)


@pytest.mark.parametrize("kind", thinned(["exp", "counts", "function"], lambda kind: kind == "exp"))
def test_nonlinear_problems_maximise_the_laplace_evidence(kind):
    grid = mj.Grid(60)
    rates = np.exp(1 + np.linalg.cholesky(matern(grid, 1.5, 0.1, 1)) @ noise(60))
    if kind == "exp":
        y = rates + 0.5 * noise(60, 1)
        potential = mj.likelihoods.Gaussian(jnp.exp, y, 0.5)
    else:
        y = np.random.default_rng(1).poisson(rates)
        counts = mj.likelihoods.Poisson(jnp.exp, y)
        potential = counts if kind == "counts" else lambda u: counts(u)

    def derivatives(u):
        f = np.exp(u)
        if kind == "exp":
            return 2 * np.sum((f - y) ** 2), 4 * (f - y) * f, 4 * (2 * f - y) * f
        return np.sum(f - y * u), f - y, f

    def log_evidence(v):
        root = np.linalg.cholesky(matern(grid, 1.5, *np.exp(v[:2])))

        def objective(x):
            value, slope, _ = derivatives(v[2] + root @ x)
            return value + x @ x / 2, root.T @ slope + x

        def hessian(x):
            return np.eye(60) + root.T * derivatives(v[2] + root @ x)[2] @ root

        mode = scipy.optimize.minimize(objective, np.zeros(60), (), "trust-ncg", True, hessian)
        return -mode.fun - np.linalg.slogdet(hessian(mode.x))[1] / 2

    best = greatest(log_evidence, [np.log(0.1), 0, 1])
    for std in 1e-3, 1e3:
        start = mj.Posterior(mj.priors.Matern(grid, 1.5, 1e-4, std), potential)
        prior = mj.tune(start, progress=False).prior
        found = np.array([np.log(prior.length), np.log(prior.std), prior.mean], float)
        assert log_evidence(found) == pytest.approx(best, abs=0.03)


@pytest.mark.exhaustive
def test_only_what_is_free_changes():
    start = CASES["diagonal"]().posterior(0.3, 1.0, 1.0, 0.2)
    bounded = mj.Posterior(start.prior, start.potential, (0, None))
    tuned = mj.tune(bounded, free="std")
    assert tuned.prior.std != 1 and tuned.bounds[0] == 0
    assert (tuned.prior.length, tuned.prior.mean) == (start.prior.length, start.prior.mean)
    assert tuned.potential.std == start.potential.std


@pytest.mark.parametrize("value", [0.0, 7.0])
def test_constant_data_give_a_model_that_solves(value):
    case = CASES["diagonal"]()
    case.data = np.full(case.grid.shape, value)
    tuned = mj.tune(case.posterior(), free=ALL)
    np.testing.assert_allclose(mj.solve(tuned).value, value, atol=1e-4)


def test_the_progress_bar_obeys_its_switch(capsys):
    mj.tune(CASES["diagonal"]().posterior(), free=ALL, progress=False)
    assert not capsys.readouterr().err
    mj.tune(CASES["diagonal"]().posterior(), free=ALL, progress=True)
    assert "tune" in capsys.readouterr().err


def test_bad_requests_are_named():
    posterior = CASES["diagonal"]().posterior()
    likelihood, grid = posterior.potential, posterior.prior.grid
    white = mj.Posterior(mj.priors.Gaussian(np.ones(grid.shape)), likelihood)
    counts = mj.Posterior(posterior.prior, mj.likelihoods.Poisson(jnp.exp, np.ones(grid.shape)))
    for model, free, cause in (
        (posterior, ("smoothness",), "must be one of"),
        (posterior, ("noise", "nugget"), "cannot be told from"),
        (white, ("length",), "has none"),
        (white, ("trend",), "no coordinates"),
        (counts, ("noise",), "no likelihood has Gaussian noise"),
    ):
        with pytest.raises(ValueError, match=f"`free`.*{cause}"):
            mj.tune(model, free=free)
    with pytest.raises(TypeError, match="`free`"):
        mj.tune(posterior, free=())
    with pytest.raises(ValueError, match="`method`"):
        mj.tune(posterior, method="gcv")
    with pytest.raises(ValueError, match="`jit`"):
        jax.jit(mj.tune)(posterior)
    nothing = mj.likelihoods.Gaussian(
        likelihood.forward, likelihood.data, 1, mask=0 * likelihood.data
    )
    with pytest.raises(ValueError, match="`mask` leaves no data"):
        mj.tune(mj.Posterior(posterior.prior, nothing))


@pytest.mark.exhaustive
def test_a_forward_map_that_is_flat_at_the_given_mean():
    grid = mj.Grid(40)
    truth = 2 + np.sin(6 * grid.axes[0])
    likelihood = mj.likelihoods.Gaussian(jnp.square, truth**2 + 0.05 * noise(40), 0.05)
    prior = mj.priors.Matern(grid, 1.5, 0.1, 1.0, boundary="neumann")
    tuned = mj.tune(mj.Posterior(prior, likelihood), progress=False)
    assert abs(tuned.prior.mean) == pytest.approx(2, abs=0.1)


@pytest.mark.exhaustive
def test_darcy_flow_is_tuned_and_its_intervals_cover_the_field():
    grid, key = mj.Grid((48, 48)), jax.random.key(0)
    flow = mj.operators.Darcy(grid, np.random.default_rng(0).uniform(0.05, 0.95, (100, 2)), 10.0)
    truth = mj.priors.Matern(grid, 1.5, 0.2, 0.7, 1.0, "neumann").sample(key)
    std = 0.01 * np.mean(flow(truth))
    likelihood = mj.likelihoods.Gaussian(flow, flow(truth) + std * noise(100), std)
    start = mj.priors.Matern(grid, 1.5, 1e-3, 1e3, boundary="neumann")
    tuned = mj.tune(mj.Posterior(start, likelihood), progress=False)
    np.testing.assert_allclose([tuned.prior.length, tuned.prior.std], [0.2, 0.7], rtol=0.25)
    solution = mj.solve(tuned, progress=False)
    found = mj.laplace_approximation(tuned, solution, key=key, progress=False)
    assert 0.9 < np.mean(abs(found.mean - truth) < 1.96 * found.std) < 0.99
