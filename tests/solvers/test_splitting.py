"""Bounds, differences, frames, kinked noise and complex values."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from skimage.restoration import denoise_tv_chambolle

import mapjax as mj
from mapjax.likelihoods import Gaussian
from mapjax.operators import Blur, Identity
from mapjax.priors import TotalVariation

from ..convex import BOUNDS, NOISES, OPERATORS, PRIORS, PSF, Model
from ..oracles import noise, photograph, thinned

# Up to 16² the metric is always dense, and beyond 32² it never is.
USUAL = [
    ("tv", "radon", "transmission", "positive", 34),
    ("tv", "reflect", "function", "box", 12),
    ("besov", "valid", "laplace", "free", 20),
    ("besov", "sense", "gaussian", "free", 12),
    ("invariant", "reflect", "poisson", "positive", 20),
    ("matern", "downsample", "masked", "box", 20),
]


def combinations():
    """Every prior with every operator, and the rest in rotation."""
    rest = zip(
        *map(itertools.cycle, (NOISES, [*BOUNDS, "positive"], (12, 20, 12, 20, 24))), strict=False
    )
    for (operator, prior), (kind, bounds, n) in zip(
        itertools.product(OPERATORS, PRIORS), rest, strict=False
    ):
        counted = kind in ("poisson", "transmission") and operator in ("fourier", "sense")
        yield prior, operator, "laplace" if counted else kind, bounds, n


@pytest.mark.parametrize(
    ("prior", "operator", "kind", "bounds", "n"),
    thinned(dict.fromkeys([*USUAL, *combinations()]), lambda *case: case in USUAL[:4]),
)
def test_beside_cvxpy(prior, operator, kind, bounds, n):
    model = Model(prior, operator, kind, bounds, n)
    solution, minimum = mj.solve(model.posterior), model.minimum()
    assert model.at(solution.value) == pytest.approx(minimum, rel=1e-5)
    assert solution.objective == pytest.approx(minimum, rel=1e-5)
    assert model.posterior.onsager_machlup(solution.value) == pytest.approx(minimum, rel=2e-5)
    assert solution.local == (kind == "function")


@pytest.mark.usefixtures("x64")
def test_a_small_tolerance_in_float64():
    model = Model("tv", "periodic", "gaussian", "box", 20, float)
    solution = mj.solve(model.posterior, tol=1e-5)
    assert model.at(solution.value) == pytest.approx(model.minimum(), rel=2e-8)
    assert (solution.value.min(), solution.value.max()) == (0.1, 0.7)


@pytest.mark.exhaustive
def test_few_views_where_high_penalties_hide_a_slow_drift():
    grid = mj.Grid((128, 128), 1.0)
    radon = mj.operators.Radon(grid, np.arange(15) * np.pi / 15, 128)
    views = radon(0.02 * photograph(128).astype("f4")) + 0.008 * noise((15, 128)).astype("f4")
    posterior = mj.Posterior(TotalVariation(grid, 5e-4), Gaussian(radon, views, 0.008), (0, None))
    found = mj.solve(posterior)
    with jax.enable_x64():
        best = mj.solve(mj.inputs.cast(posterior, float), init=found, tol=2e-4)
    assert float(found.objective) == pytest.approx(float(best.objective), rel=1e-5)


PHOTO = (photograph(128) + 0.05 * noise((128, 128))).astype("f4")


def denoising(photo=PHOTO, scale=1e-3, unit=1.0, std=0.05):
    grid = mj.Grid(photo.shape)
    likelihood = Gaussian(Identity(grid), unit * photo, unit * std)
    return mj.Posterior(TotalVariation(grid, unit * scale), likelihood)


def test_denoising_beside_scikit_image():
    expected = denoise_tv_chambolle(PHOTO.astype(float), 0.05**2 / 128 / 1e-3, 1e-12, 2000)
    np.testing.assert_allclose(mj.solve(denoising()).value, expected, atol=2e-3)


@given(st.floats(-8, 8))
def test_any_units(power):
    found = mj.solve(denoising(unit=10**power))
    assert found.objective == pytest.approx(float(mj.solve(denoising()).objective), rel=1e-5)


@pytest.mark.parametrize(
    ("photo", "scale"),
    [(0 * PHOTO, 1e-3), (0 * PHOTO + 0.3, 1e-3), (PHOTO, 1e-9)],
    ids=["zero", "level", "strong"],
)
def test_a_level_answer(photo, scale):
    np.testing.assert_allclose(mj.solve(denoising(photo, scale)).value, photo.mean(), atol=1e-4)


@pytest.mark.parametrize(("level", "scale"), [(1, 0.1), (0.37, 10), (300, 1e-3)])
def test_a_flat_field_without_noise_has_the_objective_zero(level, scale):
    blur = Blur(mj.Grid((20, 20)), PSF, "zero")
    likelihood = Gaussian(blur, blur(np.full((20, 20), level)), 0.01)
    solution = mj.solve(mj.Posterior(TotalVariation(blur.grid, scale), likelihood))
    np.testing.assert_allclose(solution.value, level, rtol=1e-4)


@pytest.mark.exhaustive
def test_one_pinned_end_of_a_long_signal():
    """Its minimum is that of the same problem on the grid of the data."""

    def objective(n):
        grid, pin = mj.Grid(n), np.r_[0, np.full(n - 1, np.inf)]
        data = np.repeat([0, 1, 1, 0], 8) + 0.05 * noise(32) * (np.arange(32) > 0)
        likelihood = Gaussian(mj.operators.Downsample(grid, n // 32), data, 0.05)
        return mj.solve(
            mj.Posterior(TotalVariation(grid, 0.004), likelihood, (-pin, pin))
        ).objective

    assert objective(2048) == pytest.approx(float(objective(32)), rel=2e-3)


@pytest.mark.exhaustive
def test_a_pin_whose_dual_step_is_below_rounding():
    grid, pin = mj.Grid(2048), np.r_[0, np.full(2047, np.inf)]
    data = (np.repeat([0, 1, 1, 0], 8) + 0.05 * noise(32)).astype("f4")
    likelihood = Gaussian(mj.operators.Downsample(grid, 64), data, 0.05)
    posterior = mj.Posterior(TotalVariation(grid, 1e-3), likelihood, (-pin, pin))
    found = mj.solve(posterior, max_steps=20_000)
    with jax.enable_x64():
        best = mj.solve(mj.inputs.cast(posterior, float))
    # One rounding of each cell costs 2048 · 6e-8 / scale, which is 8e-5 of the objective.
    assert float(found.objective) == pytest.approx(float(best.objective), rel=1e-4)


def test_a_solution_is_a_warm_start(compilations):
    cold = mj.solve(denoising(scale=3e-4))
    assert mj.solve(denoising(scale=3e-4), init=cold).steps <= cold.steps / 3
    compilations.clear()
    near = mj.solve(denoising(scale=3.1e-4), init=cold)
    assert near.objective == pytest.approx(float(mj.solve(denoising(scale=3.1e-4)).objective), 1e-5)
    assert not compilations


def test_a_batch_with_an_invalid_member():
    grid, data = mj.Grid(6), jnp.array([-1.0, 0.2, 0.3, 2, 2, 2])

    def value(high):
        likelihood = Gaussian(Identity(grid), data, 1.0)
        return mj.solve(mj.Posterior(mj.priors.Laplace([0.1] * 6), likelihood, (0, high))).value

    good, bad = jax.vmap(value)(jnp.array([1.0, -1.0]))
    np.testing.assert_allclose(good, [0, 0.1, 0.2, 1, 1, 1], atol=3e-3)
    assert np.all(np.isnan(bad))


def test_what_cannot_be_done_is_refused():
    posterior = denoising()
    with pytest.raises(ValueError, match="`optimiser` cannot"):
        mj.solve(posterior, optimiser=optax.adam(1e-2))
    with pytest.raises(ValueError, match="low ≤ high"):
        mj.Posterior(posterior.prior, posterior.potential, (1, 0))
    with pytest.raises(TypeError, match="no draws"):
        mj.small_ball.log_mass(posterior, 0, 1, norm=mj.small_ball.Sup(), key=jax.random.key(0))


LINE = mj.Grid(48)
STEP = np.where(LINE.axes[0] > 0.4, 1.0, 0.0) + 0.05 * noise(48) + 2 * (np.arange(48) % 11 == 3)
ROUGH = mj.priors.Besov(LINE, 1.0, 0.05, wavelet="haar")
NOT_CONVEX = {
    "differences": lambda: (
        mj.priors.CauchyDifference(LINE, 3.0),
        Gaussian(Identity(LINE), STEP, 0.1),
    ),
    "student": lambda: (
        mj.priors.Matern(LINE, 0.5, 0.3, 1.0, boundary="neumann"),
        mj.likelihoods.StudentT(Identity(LINE), STEP, 0.05),
    ),
    "own law": lambda: (
        mj.priors.Independent.like(ROUGH, lambda x: jnp.log1p(x * x / 3) * 2),
        Gaussian(Blur(LINE, [0.25, 0.5, 0.25]), STEP, 0.1),
    ),
    "kinked exponential": lambda: (
        TotalVariation(LINE, 1.0),
        mj.likelihoods.Laplace(jnp.exp, np.exp(STEP), 0.1),
    ),
    "exponential": lambda: (
        mj.priors.Brownian(LINE.axes[0]),
        Gaussian(jnp.exp, np.exp(3 * STEP.clip(0, 1)), 0.1),
    ),
}


@pytest.mark.parametrize(
    ("name", "bounds"),
    thinned(
        itertools.product(NOT_CONVEX, [None, (0, 2)]),
        lambda name, bounds: (name, bounds) in [("differences", (0, 2)), ("exponential", (0, 2))],
    ),
)
def test_a_local_minimiser(name, bounds):
    solution = mj.solve(mj.Posterior(*NOT_CONVEX[name](), bounds))
    with jax.enable_x64():
        objective = jax.jit(jax.value_and_grad(mj.Posterior(*NOT_CONVEX[name]()).onsager_machlup))
        start = np.array(solution.value, float)
        best = scipy.optimize.minimize(objective, start, jac=True, bounds=bounds and [bounds] * 48)
        assert float(objective(start)[0]) == pytest.approx(best.fun, rel=2e-5)
    assert solution.local


def loss_of(model, **options):
    """Of the prior's scale, the data and the bounds."""

    def parameters(posterior):
        prior = getattr(posterior.prior, "besov", posterior.prior)
        scale = prior.scale if hasattr(prior, "scale") else prior.length
        return scale, posterior.potential.data, *(posterior.bounds or ())[:1]

    def loss(t):
        scale, data, *low = parameters(model.posterior)
        pattern = abs(noise(data.shape, 5)).astype(t.dtype)
        moved = scale * (1 + t[0]), data * (1 + t[1] * pattern), *(x + t[2] for x in low)
        solution = mj.solve(eqx.tree_at(parameters, model.posterior, moved), **options)
        return jnp.sum(abs(solution.value - model.truth) ** 2) + 1e-3 * solution.objective

    return loss


DIFFERENTIATED = [
    ("tv", "reflect", "gaussian", "positive", 20),
    ("besov", "sense", "gaussian", "free", 12),
    ("tv", "radon", "transmission", "box", 12),
    ("tv", "reflect", "function", "box", 12),
    ("tv", "identity", "laplace", "free", 12),
    ("besov", "reflect", "laplace", "positive", 20),
    ("besov", "periodic", "laplace", "free", 12),  # Its last edge is almost level.
    ("invariant", "periodic", "poisson", "box", 12),
    ("matern", "downsample", "gaussian", "box", 12),
    ("power", "fan", "masked", "box", 12),
]


@pytest.mark.parametrize(
    "case", thinned([[case] for case in DIFFERENTIATED], lambda c: c == DIFFERENTIATED[:1])
)
def test_gradients(case):
    with jax.enable_x64():
        both = jax.jit(jax.value_and_grad(loss_of(Model(*case[0], float), tol=1e-7)))
        expected = np.array([(both(h)[0] - both(-h)[0]) / 2e-6 for h in 1e-6 * np.eye(3)])
        np.testing.assert_allclose(both(np.zeros(3))[1], expected, atol=1e-5 * max(abs(expected)))
    found = jax.grad(loss_of(Model(*case[0])))(jnp.zeros(3))
    np.testing.assert_allclose(found, expected, atol=0.02 * max(abs(expected)))


@pytest.mark.exhaustive
@pytest.mark.usefixtures("x64")
def test_a_hessian():
    loss = loss_of(Model("tv", "periodic", "gaussian", "box", 12, float), tol=1e-8)
    gradient = jax.jit(jax.jacfwd(loss))
    expected = np.array([(gradient(h) - gradient(-h)) / 2e-5 for h in 1e-5 * np.eye(3)])
    np.testing.assert_allclose(
        jax.hessian(loss)(np.zeros(3)), expected, atol=1e-4 * abs(expected).max()
    )


@pytest.mark.exhaustive
def test_a_derivative_under_a_redundant_frame():
    """Its minimiser has entries of every size down to zero, and none may be held by mistake."""
    grid = mj.Grid((32, 32))
    blur = Blur(grid, mj.operators.gaussian_psf(1))
    photo = np.asarray(blur(photograph(32)) + 0.01 * noise(grid.shape), "f4")

    def estimate(t, **options):
        scale = 0.05 / 32 * jnp.exp(t)
        prior = mj.priors.ShiftInvariant(mj.priors.Besov(grid, 1.0, scale, wavelet="haar"))
        fit = Gaussian(blur, photo.astype(scale.dtype), 0.01)
        return mj.solve(mj.Posterior(prior, fit), **options).value

    found = jax.jvp(estimate, (0.0,), (1.0,))[1]
    with jax.enable_x64():
        above, below = (np.asarray(estimate(t, tol=1e-8)) for t in (1e-5, -1e-5))
    expected = (above - below) / 2e-5
    assert np.linalg.norm(np.asarray(found) - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.exhaustive
def test_a_gradient_at_256():
    def slope(dtype, **options):
        grid, truth = mj.Grid((256, 256)), photograph(256).astype(dtype)
        blur = Blur(grid, PSF, "periodic")
        photo = blur(truth) + (0.02 * noise(grid.shape)).astype(dtype)

        def loss(scale):
            posterior = mj.Posterior(
                TotalVariation(grid, scale), Gaussian(blur, photo, 0.02), (0.05, 1)
            )
            return jnp.sum((mj.solve(posterior, **options).value - truth) ** 2)

        return float((loss(1.01e-4) - loss(0.99e-4)) / 2e-6 if options else jax.grad(loss)(1e-4))

    with jax.enable_x64():
        expected = slope(float, tol=1e-4)
    assert slope("f4") == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("likelihood_class", [mj.likelihoods.Gaussian, mj.likelihoods.WhiteNoise])
def test_large_mean_costs_no_precision(likelihood_class):
    grid, offset = mj.Grid(256), 1000.0
    signal = np.random.default_rng(0).normal(np.arange(256) // 64, 0.25)
    signal = np.round(1024 * signal) / 1024  # Exact in float32, with or without the offset.
    std = 0.25 if likelihood_class is mj.likelihoods.Gaussian else 0.25 / 16

    def build_posterior(offset):
        prior = mj.priors.TotalVariation(grid, 0.1, mean=offset)
        likelihood = likelihood_class(mj.operators.Identity(grid), signal + offset, std)
        return mj.Posterior(prior, likelihood, (offset + 0.3, None))

    posterior = build_posterior(offset)
    actual, expected = mj.solve(posterior), mj.solve(build_posterior(0.0))
    np.testing.assert_allclose(actual.value - offset, expected.value, atol=2e-3)
    assert actual.value.min() == np.float32(offset + 0.3)
    np.testing.assert_allclose(actual.objective, posterior.onsager_machlup(actual.value), 1e-3)
    assert mj.solve(posterior, init=actual).steps < actual.steps
