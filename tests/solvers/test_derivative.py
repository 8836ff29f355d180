"""Derivatives of the MAP estimate, against central differences and dense formulas."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mapjax as mj
from mapjax.likelihoods import Gaussian
from mapjax.operators import Blur, Identity, Linear, Mask, Matrix, Points
from mapjax.priors import Besov, Brownian, BrownianBridge, Laplace, Matern

from ..oracles import blur, matrix_of, noise, photograph, synthesis_of, thinned
from .test_besov import SKEW, SOFT

# More than 256 unknowns, so that no factorisation takes the place of the method's own solve.
GRID, TRUTH = mj.Grid((20, 18)), photograph(32)[4:24, 6:24]
SEEN = noise(GRID.shape, 5) > -0.8
LOCATIONS = np.random.default_rng(0).uniform(0.05, 0.85, (25, 2))
TIMES = np.linspace(0.02, 0.98, 30)
KERNEL = np.exp(-abs(TIMES[:, None] - TIMES) / 0.2)
MATRIX = noise((12, 30), 3)


def besov(t, **options):
    return Besov(GRID, t["smoothness"], t["scale"], mean=t["mean"], **options)


def matern(t, boundary):
    return Matern(GRID, t["smoothness"], t["length"], t["size"], t["mean"], boundary, 0.15)


def blurred(t, boundary, mask=None):
    return Gaussian(Blur(GRID, t["psf"], boundary), t["data"], t["std"], mask=mask)


def sensed(t):
    return Gaussian(Points(GRID, t["locations"]), t["data"], t["std"])


def mixed(t):
    return Gaussian(Matrix(t["matrix"]), t["data"], covariance=t["noise"] * KERNEL[:12, :12])


def bent(t):
    return Gaussian(lambda u: Blur(GRID, SKEW)(jnp.sinh(t["gain"] * u)), t["data"], t["std"])


def images(psf, boundary):
    clean = blur(TRUTH, psf, boundary)
    return {"psf": psf, "data": clean + 0.02 * noise(clean.shape), "std": 0.02}


BESOV = {"smoothness": 1.0, "scale": 2e-3, "mean": 0.1 * TRUTH[::-1]}
MATERN = {"smoothness": 1.5, "length": np.array([0.1, 0.08]), "size": 0.3, "mean": 0.4}
SENSED = {"locations": LOCATIONS, "data": np.sin(4 * LOCATIONS.sum(1)), "std": np.full(25, 0.05)}
MIXED = {"matrix": MATRIX, "data": MATRIX @ np.sin(6 * TIMES), "noise": 0.1}
PIXELS = {"data": TRUTH + 0.05 * noise(GRID.shape), "std": 0.05}
MODELS = {
    "besov-periodic": (
        lambda t: (besov(t, boundary="periodic"), blurred(t, "periodic")),
        BESOV | images(SKEW, "periodic"),
    ),
    "besov-reflect": (
        lambda t: (besov(t, level_factors=t["factors"]), blurred(t, "reflect")),
        BESOV | images(SOFT, "reflect") | {"factors": np.linspace(0.8, 1.3, 5)},
    ),
    "besov-valid": (lambda t: (besov(t), blurred(t, "valid")), BESOV | images(SKEW, "valid")),
    "besov-zero-masked": (
        lambda t: (besov(t, weights="index"), blurred(t, "zero", SEEN)),
        BESOV | images(SKEW, "zero"),
    ),
    "besov-exponent": (
        lambda t: (besov(t, p=t["p"]), blurred(t, "periodic")),
        BESOV | images(SKEW, "periodic") | {"p": 1.5, "scale": 0.01},
    ),
    "besov-denoising": (
        lambda t: (besov(t), Gaussian(Identity(GRID), t["data"], t["std"])),
        BESOV | PIXELS,
    ),
    "besov-points": (
        lambda t: (besov(t), sensed(t)),
        BESOV | SENSED | {"smoothness": 2.5, "scale": 1.0},
    ),
    "besov-nonlinear": (lambda t: (besov(t), bent(t)), BESOV | PIXELS | {"gain": 0.9}),
    "laplace": (
        lambda t: (Laplace(t["rates"], t["mean"]), mixed(t)),
        MIXED | {"rates": np.geomspace(2, 9, 30), "mean": 0.1},
    ),
    "matern-free": (lambda t: (matern(t, "free"), sensed(t)), MATERN | SENSED),
    "matern-periodic": (
        lambda t: (matern(t, "periodic"), blurred(t, "periodic")),
        MATERN | images(SKEW, "periodic"),
    ),
    "matern-neumann": (
        lambda t: (matern(t, "neumann"), blurred(t, "valid")),
        MATERN | images(SKEW, "valid"),
    ),
    "matern-dirichlet": (
        lambda t: (matern(t, "dirichlet"), bent(t)),
        MATERN | PIXELS | {"gain": 0.9},
    ),
    "diagonal-masked": (
        lambda t: (
            mj.priors.Gaussian(t["variances"], t["mean"]),
            Gaussian(Mask(GRID, SEEN), t["data"], t["std"]),
        ),
        PIXELS | {"variances": 0.01 * np.exp(noise(GRID.shape)), "mean": 0.4},
    ),
    "dense": (
        lambda t: (mj.priors.Gaussian(covariance=KERNEL ** t["power"], mean=t["mean"]), mixed(t)),
        MIXED | {"power": 1.2, "mean": TIMES},
    ),
    "brownian": (
        lambda t: (
            Brownian(t["times"], t["size"]),
            Gaussian(Linear(lambda u: t["matrix"] @ u, mj.Grid((30,))), t["data"], t["noise"]),
        ),
        MIXED | {"times": TIMES, "size": 2.0},
    ),
    "bridge": (
        lambda t: (
            BrownianBridge(t["times"], t["size"]),
            lambda u: jnp.sum(jnp.cosh(t["gain"] * u - np.sin(6 * TIMES))),
        ),
        {"times": TIMES, "size": 2.0, "gain": 1.5},
    ),
}
USUAL = {"besov-reflect", "laplace", "matern-free", "dense"}


def loss_of(build, **options):
    """A function of every output, with weights that let each of them count."""

    def loss(parameters):
        solution = mj.solve(mj.Posterior(*build(parameters)), **options)
        value, coefficients = solution.value, solution.coefficients
        spread = jnp.sum(noise(coefficients.shape, 2) * coefficients) / coefficients.size**0.5
        return jnp.sum((value - noise(value.shape, 1)) ** 2) + spread + jnp.log(solution.objective)

    return loss


def arrays(parameters):
    return {name: jnp.asarray(np.array(x, float)) for name, x in parameters.items()}


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


def assert_near(found, expected, share, name=""):
    assert np.linalg.norm(flat(found) - flat(expected)) <= share * np.linalg.norm(flat(expected)), (
        name
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", thinned(MODELS, USUAL.__contains__))
def test_both_modes_and_second_order_against_differences(name):
    build, point = MODELS[name][0], arrays(MODELS[name][1])
    first = jax.value_and_grad(loss_of(build, tol=1e-11))
    expand = jax.jit(lambda point, direction: jax.jvp(first, (point,), (direction,)))
    for key, entry in point.items():
        direction = jax.tree.map(jnp.zeros_like, point) | {key: entry * noise(entry.shape, 3)}
        (_, gradient), (slope, bend) = expand(point, direction)
        above, below = (
            expand(point | {key: entry + step * direction[key]}, direction)[0]
            for step in (2e-6, -2e-6)
        )
        differences = jax.tree.map(lambda a, b: (a - b) / 4e-6, above, below)
        assert_near(slope, differences[0], 1e-5, key)
        assert_near(np.vdot(gradient[key], direction[key]), differences[0], 1e-5, key)
        assert_near(bend, differences[1], 1e-5, key)


@jax.jit
def lasso(matrix, data, rates):
    def estimate(data):
        posterior = mj.Posterior(Laplace(rates), Gaussian(Matrix(matrix), data, 0.1))
        return mj.solve(posterior, tol=1e-8).value

    return estimate(data), jax.jacfwd(estimate)(data), jax.jacrev(estimate)(data)


@given(st.integers(0, 1000), st.floats(0.01, 300))
def test_the_lasso_is_least_squares_on_its_support(seed, rate):
    with jax.enable_x64():
        matrix, rates = noise((12, 30), seed), np.full(30, rate)
        value, *jacobians = map(np.asarray, lasso(matrix, noise(12, seed + 1), rates))
    expected = np.linalg.pinv(matrix * (value != 0))
    for jacobian in jacobians:
        np.testing.assert_allclose(jacobian, expected, atol=1e-6 * (1 + abs(expected).max()))


@pytest.mark.parametrize("kind", thinned(["points", "holes", "diagonal"], "holes".__eq__))
def test_gaussian_priors_in_float32_against_the_kriging_formula(kind):
    """With low noise, Bᵀ B is too ill-conditioned for float32 to solve with it directly."""
    hidden = np.ones(GRID.shape, bool)
    hidden[5:12, 6:13] = False
    operator = {
        "points": lambda: Points(GRID, LOCATIONS),
        "holes": lambda: Mask(GRID, hidden) @ Blur(GRID, SOFT),
        "diagonal": lambda: Blur(GRID, SKEW, "valid"),
    }[kind]

    def prior(size):
        if kind == "diagonal":
            return mj.priors.Gaussian(jnp.full(GRID.shape, size**2))
        return Matern(GRID, 1.5, 0.15, size, boundary="neumann")

    a = matrix_of(jax.jit(operator().__call__), GRID.shape).astype(float)
    root, shape = synthesis_of(prior(1.0)), operator().output_shape
    y, weights = a @ TRUTH.ravel() + 1e-3 * noise(len(a)), noise(GRID.shape, 1)
    inverse = np.linalg.inv(a @ root @ root.T @ a.T + 1e-6 * np.eye(len(a)))
    gain = root @ root.T @ a.T @ inverse

    def estimate(data, size):
        likelihood = Gaussian(operator(), data.reshape(shape), 1e-3)
        return mj.solve(mj.Posterior(prior(size), likelihood)).value

    @jax.jit
    def derivatives(data):
        _, push = jax.linearize(estimate, data, 1.0)
        return push(data[::-1], 0.0), jax.linear_transpose(push, data, 1.0)(weights.astype("f4"))

    pushed, (pulled, by_size) = derivatives(jnp.array(y))
    assert_near(pushed, gain @ y[::-1], 0.02)
    assert_near(pulled, weights.ravel() @ gain, 0.02)
    assert_near(by_size, 2e-6 * weights.ravel() @ gain @ inverse @ y, 0.02)


@pytest.mark.parametrize("kind", thinned(["besov", "matern"], "besov".__eq__))
def test_a_photograph_in_float32_with_default_settings(kind):
    grid, truth = mj.Grid((256, 256)), photograph(256)
    psf = np.array(mj.operators.gaussian_psf(2.0))
    data = blur(truth, psf, "periodic") + 0.01 * noise(grid.shape)
    point = {"psf": psf, "data": data, "std": 0.01, "smoothness": 1.0, "scale": 1e-3}

    def loss(t, tol):
        if kind == "besov":
            prior = Besov(grid, t["smoothness"], t["scale"], boundary="periodic")
        else:
            prior = Matern(grid, t["smoothness"], 50 * t["scale"], 0.3, 0.5, "periodic")
        likelihood = Gaussian(Blur(grid, t["psf"], "periodic"), t["data"], t["std"])
        solution = mj.solve(mj.Posterior(prior, likelihood), tol=tol)
        return jnp.sum((solution.value - truth.copy()) ** 2)

    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    single = gradient(arrays(point), None)
    with jax.enable_x64():
        double = gradient(arrays(point), 1e-7)
    for key in point:
        assert_near(single[key], double[key], 0.02, key)


@pytest.mark.exhaustive
def test_a_stock_optimiser_has_the_same_derivative():
    build, point = MODELS["laplace"][0], arrays(MODELS["laplace"][1])
    adam = optax.adam(optax.exponential_decay(0.05, 1000, 0.5))
    gradients = [jax.jit(jax.grad(loss_of(build, optimiser=o)))(point) for o in (adam, None)]
    assert_near(*gradients, 1e-3)


@pytest.mark.parametrize(
    "name", thinned(["besov-periodic", "matern-periodic"], "matern-periodic".__eq__)
)
def test_units_and_degenerate_data(name):
    build, point = MODELS[name][0], arrays(MODELS[name][1])
    weights = noise(GRID.shape, 1)

    @jax.jit
    @jax.grad
    def gradient(t, unit):
        sized = {k: unit * t[k] for k in ("data", "std", "mean", "scale", "size") if k in t}
        return jnp.sum(weights * mj.solve(mj.Posterior(*build(t | sized))).value) / unit

    plain = gradient(point, 1.0)
    for unit in (1e-8, 1e8):
        assert_near(gradient(point, unit), plain, 5e-3)
    empty = point | {"data": 0 * point["data"], "mean": 0 * point["mean"]}
    assert np.isfinite(flat(gradient(empty, 1.0))).all()
    if "scale" in point:  # So strong a prior leaves the mean, whatever the data.
        strong = gradient(point | {"scale": 1e-9 * point["scale"]}, 1.0)
        np.testing.assert_allclose(strong.pop("mean"), weights, rtol=1e-6)
        assert not flat(strong).any()

        def estimate(data):
            return mj.solve(mj.Posterior(*build(point | {"scale": 1e-12, "data": data}))).value

        push = jax.jit(lambda change: jax.jvp(estimate, (point["data"],), (change,))[1])
        assert not any(push(noise(GRID.shape, seed)).any() for seed in range(20))


def test_the_backward_pass_keeps_no_iterates():
    build, point = MODELS["besov-periodic"][0], arrays(MODELS["besov-periodic"][1])
    kept = jax.eval_shape(lambda point: jax.vjp(loss_of(build), point)[1], point)
    assert sum(x.size for x in jax.tree.leaves(kept)) < 60 * GRID.size


@pytest.mark.parametrize("p", [1.0, 1.05])
@pytest.mark.exhaustive
def test_a_traced_exponent_at_and_near_one(p):
    point = arrays(MODELS["besov-periodic"][1])

    def loss(scale, p):
        prior = besov(point | {"scale": scale}, p=p)
        return jnp.sum(mj.solve(mj.Posterior(prior, blurred(point, "periodic"))).value[3:9, 4] ** 2)

    both = jax.jit(lambda p: jax.jvp(lambda s: jax.grad(loss)(s, p), (2e-3,), (1.0,)))
    with jax.enable_x64():
        step, exact = 1e-9, arrays(MODELS["besov-periodic"][1])

        def tight(scale):
            posterior = mj.Posterior(
                besov(exact | {"scale": scale}, p=p), blurred(exact, "periodic")
            )
            return np.sum(np.array(mj.solve(posterior, tol=1e-12).value)[3:9, 4] ** 2)

        expected = (tight(2e-3 + step) - tight(2e-3 - step)) / (2 * step)
    slope, bend = both(p)
    assert_near(slope, expected, 0.02)
    assert np.isfinite(bend)


@jax.custom_vjp
def sinh(u):
    return jnp.sinh(u)


sinh.defvjp(lambda u: (sinh(u), u), lambda u, cotangent: (cotangent * jnp.cosh(u),))


def test_a_forward_map_with_no_forward_mode_a_mask_a_start_and_a_penalty():
    data = np.where(TIMES < 0.8, np.sin(6 * TIMES), np.nan)

    def loss(std, forward):
        likelihood = Gaussian(forward, data, std, mask=np.isfinite(data))
        posterior = mj.Posterior(Brownian(TIMES), likelihood + (lambda u: jnp.sum(u**4)))
        return jnp.sum(mj.solve(posterior, init=std * TIMES, tol=1e-4).value)

    expected = (loss(0.31, jnp.sinh) - loss(0.29, jnp.sinh)) / 0.02
    assert_near(jax.jit(jax.grad(loss), static_argnums=1)(0.3, sinh), expected, 0.02)


def test_a_covariance_that_is_singular_to_rounding():
    def kernel(length):
        return jnp.exp(-((TIMES[:, None] - TIMES) ** 2) / length**2)

    def ours(length):
        likelihood = Gaussian(Identity(mj.Grid((30,))), np.sin(6 * TIMES), 0.1)
        return mj.solve(
            mj.Posterior(mj.priors.Gaussian(covariance=kernel(length)), likelihood)
        ).value

    def formula(length):
        return -0.01 * jnp.linalg.solve(kernel(length) + 0.01 * np.eye(30), np.sin(6 * TIMES))

    found = jax.jit(jax.jacfwd(ours))(0.3)
    with jax.enable_x64():
        assert_near(found, jax.jacfwd(formula)(0.3), 0.02)


@pytest.mark.parametrize("prior", [Brownian, BrownianBridge])
def test_pinned_times_count_as_fixed(prior):
    def estimate(times):
        likelihood = Gaussian(Identity(mj.Grid((4,))), np.array([0, 1, 2, 0]), 0.5)
        return mj.solve(mj.Posterior(prior(times), likelihood)).value

    def formula(times):
        times = times.at[0].set(0) if prior is Brownian else times.at[0].set(0).at[3].set(1)
        kernel = jnp.minimum(times[:, None], times) - (prior is not Brownian) * jnp.outer(
            times, times
        )
        return kernel @ jnp.linalg.solve(kernel + 0.25 * np.eye(4), jnp.array([0, 1, 2, 0.0]))

    found, expected = (
        jax.jit(jax.jacrev(f))(jnp.array([0, 0.3, 0.6, 1])) for f in (estimate, formula)
    )
    assert_near(found, expected, 1e-3)


@pytest.mark.exhaustive
def test_a_nonlinear_map_with_low_noise_in_float32():
    def loss(data, tol):
        likelihood = Gaussian(lambda u: Points(GRID, LOCATIONS)(jnp.sinh(u)), data, 1e-3)
        prior = Matern(GRID, 1.5, 0.15, 0.5, boundary="neumann")
        return jnp.sum(mj.solve(mj.Posterior(prior, likelihood), tol=tol).value[::3])

    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    single = gradient(SENSED["data"].astype("f4"), None)
    with jax.enable_x64():
        assert_near(single, gradient(SENSED["data"].copy(), 1e-6), 2e-3)


def test_a_minimiser_that_is_not_unique():
    """Two equal columns share their coefficient in any proportion. Their sum is determined."""
    matrix = np.hstack([MATRIX[:, :4], MATRIX[:, :1]])

    def outputs(data):
        solution = mj.solve(mj.Posterior(Laplace(np.ones(5)), Gaussian(Matrix(matrix), data, 0.1)))
        value = solution.value
        return jnp.array([value[0], value[0] + value[4], solution.objective]), value

    data = MATRIX[:, :4] @ np.array([3, -2, 1, 2])
    (one, both, objective), value = jax.jit(jax.jacrev(outputs, has_aux=True))(jnp.array(data))
    assert value[0] > 0 and value[4] > 0 and np.isnan(one).all()
    assert_near(both, np.linalg.pinv(MATRIX[:, :4])[0], 1e-3)
    assert_near(objective, (data - matrix @ value) / 0.01, 1e-3)


def test_at_a_kink_the_zero_stays():
    def estimate(data):
        likelihood = Gaussian(Identity(mj.Grid((3,))), data, 1.0)
        return mj.solve(mj.Posterior(Laplace(np.ones(3)), likelihood)).value

    jacobian = jax.jacfwd(estimate)(jnp.array([0.5, 1.0, 2.0]))
    np.testing.assert_allclose(jacobian, np.diag([0, 0, 1]), atol=1e-5)


def test_a_saddle_has_no_derivative():
    def estimate(depth):
        def potential(u):
            return (u[0] - 1) ** 2 + (u[1] ** 2 - depth) ** 2 + 1e-12 * u[1]

        posterior = mj.Posterior(mj.priors.Gaussian(np.ones(2)), potential)
        return mj.solve(posterior, init=np.array([0.6, 0.0])).value[1]

    try:
        slope = jax.grad(estimate)(3.0)
    except mj.SolveError as error:
        assert error.solution.status == mj.Status.UNVERIFIED
    else:
        assert np.isnan(slope)


class Squashed(eqx.Module):
    layer: eqx.nn.Linear

    def __call__(self, u):
        return jnp.tanh(self.layer(u))


@pytest.mark.usefixtures("x64")
@pytest.mark.exhaustive
def test_equinox_transformations_reach_a_network_and_a_whole_posterior():
    network = Squashed(eqx.nn.Linear(30, 12, key=jax.random.key(0)))
    posterior = mj.Posterior(Brownian(TIMES), Gaussian(network, 0.3 * noise(12), 0.1))

    def loss(posterior):
        return jnp.sum(mj.solve(posterior, tol=1e-9).value ** 2)

    gradient = eqx.filter_jit(eqx.filter_grad(loss))(posterior)
    direction = jax.tree.map(lambda x: x * noise(x.shape, 3), posterior)
    above, below = (
        loss(jax.tree.map(lambda x, d, step=step: x + step * d, posterior, direction))
        for step in (1e-5, -1e-5)
    )
    expected = (above - below) / 2e-5
    assert_near(flat(gradient) @ flat(direction), expected, 1e-5)
    assert_near(eqx.filter_jvp(loss, (posterior,), (direction,))[1], expected, 1e-5)
