"""`solve` under JAX's transformations in any order, and failures within a batch."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mapjax as mj
from mapjax.likelihoods import Gaussian
from mapjax.operators import Blur, Identity, Matrix

from ..oracles import noise, photograph, thinned
from .test_besov import SOFT
from .test_derivative import MODELS, arrays, assert_near, flat

MATRIX, DATA = noise((9, 4)), 3 * noise(9, 1)
POINTS = np.array([[4.0, 0.7], [5.0, 0.8]])


def ours(point, **options):
    likelihood = Gaussian(Matrix(MATRIX.copy()), DATA, point[1])
    solution = mj.solve(
        mj.Posterior(mj.priors.Laplace(jnp.full(4, point[0])), likelihood), **options
    )
    return jnp.sum(solution.value**3) + solution.objective


def formula(point):
    """The same, given the signs that CVXPY finds at both points."""
    rate, std = point
    signs = np.array([1, 0, 0, 1])
    seen = MATRIX * abs(signs)
    value = np.linalg.pinv(seen) @ DATA - rate * std**2 * (np.linalg.pinv(seen.T @ seen) @ signs)
    objective = jnp.sum((seen @ value - DATA) ** 2) / (2 * std**2) + rate * signs @ value
    return jnp.sum(value**3) + objective


def summed(function):
    return lambda points: jnp.sum(jax.vmap(function)(points))


def scanned(function):
    return lambda points: jnp.sum(jax.lax.map(jax.checkpoint(function), points))


ORDERS = {
    "grad": lambda f: jax.grad(f)(POINTS[0]),
    "jacfwd": lambda f: jax.jacfwd(f)(POINTS[0]),
    "grad-jit": lambda f: jax.grad(jax.jit(f))(POINTS[0]),
    "vmap-grad": lambda f: jax.vmap(jax.grad(f))(POINTS),
    "grad-vmap-jit": lambda f: jax.grad(summed(jax.jit(f)))(POINTS),
    "grad-jit-vmap": lambda f: jax.grad(jax.jit(summed(f)))(POINTS),
    "grad-scan-checkpoint": lambda f: jax.grad(scanned(f))(POINTS),
    "hessian": lambda f: jax.hessian(f)(POINTS[0]),
    "hessian-scan": lambda f: jax.jit(jax.hessian(scanned(f)))(POINTS),
    "filter-vmap-hessian": lambda f: eqx.filter_jit(eqx.filter_vmap(eqx.filter_hessian(f)))(
        jnp.array(POINTS)
    ),
    "reverse-reverse": lambda f: jax.jit(jax.jacrev(jax.jacrev(jax.jit(f))))(POINTS[0]),
    "forward-forward": lambda f: jax.jit(jax.jacfwd(jax.jacfwd(f)))(POINTS[0]),
    "reverse-forward": lambda f: jax.jit(jax.jacrev(jax.jacfwd(f)))(POINTS[0]),
}


@pytest.mark.parametrize("order", thinned(ORDERS, {"grad-vmap-jit", "hessian-scan"}.__contains__))
def test_any_order(order):
    assert_near(ORDERS[order](ours), ORDERS[order](formula), 1e-4)


def test_new_values_compile_nothing_outside_jit(compilations):
    def gradient(gain):
        def loss(gain):
            likelihood = Gaussian(lambda u: jnp.tanh(gain * u), DATA / 5, 0.5)
            return mj.solve(mj.Posterior(mj.priors.Gaussian(np.ones(9)), likelihood)).value.sum()

        return float(jax.grad(loss)(gain))

    first, before = gradient(1.0), len(compilations)
    assert gradient(2.0) != first
    assert len(compilations) == before


def test_a_failure_outside_jit_raises():
    with pytest.raises(mj.SolveError, match="max_steps"):
        jax.grad(ours)(POINTS[0], max_steps=2)
    with pytest.raises(ValueError, match="`std` must be positive"):
        jax.grad(ours)(np.array([1.0, -1.0]))
    assert np.isnan(jax.grad(ours)(POINTS[0], max_steps=2, throw=False)).all()


@pytest.mark.parametrize("output", thinned(["value", "coefficients", "objective"], "value".__eq__))
def test_a_failure_under_jit_has_no_derivative_of_any_order(output):
    def linear(std):
        posterior = mj.Posterior(mj.priors.Laplace(np.ones(9)), Gaussian(jnp.sinh, DATA, std))
        return np.resize([1, -1], 1 if output == "objective" else 9) @ jnp.atleast_1d(
            getattr(mj.solve(posterior, max_steps=1), output)
        )

    orders = jax.jit(lambda std: jax.jvp(jax.value_and_grad(linear), (std,), (1.0,)))(0.1)
    assert np.isnan(flat(orders)).all()


@pytest.mark.parametrize(
    "name", thinned(["besov-periodic", "matern-free", "dense"], "dense".__eq__)
)
def test_failed_members_of_a_batch(name):
    """The third member has a NaN in its data, the fourth bad noise, the fifth too few steps."""
    build, shared = MODELS[name][0], arrays(MODELS[name][1])
    data, level = shared.pop("data"), "noise" if name == "dense" else "std"
    members = {
        "data": jnp.stack([data, data[::-1], data * np.nan, data, data]),
        "factor": jnp.array([1, 2, 1, -1.0, 1]),
        "steps": jnp.array([9999, 9999, 9999, 9999, 0]),
    }

    def loss(shared, member, kept):
        own = {"data": member["data"], level: member["factor"] * shared[level]}
        solution = mj.solve(mj.Posterior(*build(shared | own)), max_steps=member["steps"])
        outputs = jnp.append(solution.value.ravel(), solution.objective / 100)
        return jnp.sum(jnp.where(kept, outputs, 0) ** 2), solution.converged

    def total(shared, members, kept):
        losses, converged = jax.vmap(loss, (None, 0, 0))(shared, members, kept)
        return jnp.sum(losses), converged

    @jax.jit
    def derivatives(members, kept):
        gradient = jax.grad(total, has_aux=True)
        return jax.jvp(lambda t: gradient(t, members, kept), (shared,), (shared,), has_aux=True)

    good = np.arange(5) < 2
    *masked, converged = derivatives(members, good)
    np.testing.assert_array_equal(converged, good)
    healthy = jax.tree.map(lambda x: x[np.array([0, 1, 0, 0, 0])], members)
    np.testing.assert_array_equal(flat(masked), flat(derivatives(healthy, good)[:2]))
    assert np.isfinite(flat(masked)).all() and flat(masked).any()
    for bad in (2, 3, 4):
        assert np.isnan(flat(derivatives(members, good | (np.arange(5) == bad))[:2])).all()


def test_a_masked_member_adds_nothing_to_a_mixed_derivative():
    def divergence(variance, data):
        def total(data):
            likelihood = Gaussian(Identity(mj.Grid((9,))), data, 0.5)
            solution = mj.solve(mj.Posterior(mj.priors.Gaussian(jnp.full(9, variance)), likelihood))
            return jnp.sum(jnp.where(solution.converged, solution.value, 0))

        return jax.jvp(total, (data,), (jnp.ones(9),))[1]

    data = jnp.stack([DATA, DATA * np.nan])
    slope = jax.jit(jax.grad(lambda v: jax.vmap(divergence, (None, 0))(v, data).sum()))(1.0)
    assert slope == pytest.approx(9 * 0.25 / 1.25**2, rel=1e-4)


@pytest.mark.exhaustive
def test_large_members_take_turns_with_the_same_derivatives():
    grid = mj.Grid((32, 32))
    data = jnp.array([photograph(32), photograph(32).T]) + 0.01 * noise((2, 32, 32))

    def loss(data, scale):
        likelihood = Gaussian(Blur(grid, SOFT, "periodic"), data, 0.01)
        return mj.solve(mj.Posterior(mj.priors.Besov(grid, 1.0, scale), likelihood)).value[5, 7]

    gradient = jax.jit(jax.grad(loss, (0, 1)))
    looped = jax.tree.map(lambda *x: np.stack(x), *(gradient(member, 1e-3) for member in data))
    for found, expected in zip(jax.vmap(gradient, (0, None))(data, 1e-3), looped, strict=True):
        assert_near(found, expected, 5e-3)


def test_the_iterations_are_never_differentiated():
    with pytest.raises(NotImplementedError, match="stop_gradient"):
        jax.jvp(lambda rate: ours(POINTS[0], optimiser=optax.sgd(rate)), (1e-3,), (1.0,))
