import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mapjax as mj
from mapjax.priors import Matern

from .. import oracles
from ..oracles import noise, synthesis_of

BOUNDARIES = ["free", "periodic", "neumann", "dirichlet"]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize(
    ("shape", "smoothness", "length"),
    [((31,), 0.8, 0.15), ((9, 6), 1.5, (0.2, 0.1)), ((4, 3, 5), 2.5, 0.1)],
)
def test_covariance(shape, smoothness, length, boundary):
    grid = mj.Grid(shape)
    root = synthesis_of(Matern(grid, smoothness, length, 2.0, boundary=boundary))
    expected = oracles.matern(
        grid, smoothness, length, 2.0, boundary, images=2 if len(shape) == 3 else 3
    )
    np.testing.assert_allclose(root @ root.T, expected, atol=4e-4 if boundary == "free" else 1e-7)


@pytest.mark.parametrize("smoothness", [0.1, 0.5, 4.0, 40.0])
@pytest.mark.parametrize("length", [0.003, 0.25, 3.0])
def test_free_covariance_at_the_longest_length(smoothness, length):
    grid = mj.Grid((10, 7))
    synthesis = Matern(grid, smoothness, length, 1.0, max_length=length).synthesis()
    row = jax.jit(lambda s: s(s.adjoint(jnp.zeros(grid.shape).at[0, 0].set(1))))(synthesis)
    np.testing.assert_allclose(
        row.ravel(), oracles.matern(grid, smoothness, length, 1.0)[0], atol=1e-3
    )


def test_draws_have_the_covariance_on_every_grid():
    for n in (16, 128):
        prior = Matern(mj.Grid((n, n)), 1.5, 0.1, 2.0, mean=3.0)
        draws = np.asarray(jax.vmap(prior.sample)(jax.random.split(jax.random.key(0), 400))) - 3
        z = 3**0.5 * (1 / 8) / 0.1
        assert np.mean(draws[:, 0] ** 2) == pytest.approx(4, rel=0.08)
        assert np.mean(draws[:, n // 8 :] * draws[:, : -n // 8]) == pytest.approx(
            4 * (1 + z) * np.exp(-z), rel=0.08
        )
        assert abs(np.mean(draws[:, 0] * draws[:, -1])) < 0.3


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize(("double", "accuracy"), [(False, 1e-4), (True, 1e-6)])
def test_functional_is_that_of_the_marginal(boundary, double, accuracy):
    grid = mj.Grid((20, 14))
    covariance = oracles.matern(grid, 2.5, 0.15, 0.5, boundary, images=2)
    u = np.linalg.cholesky(covariance) @ noise(grid.size)
    with jax.enable_x64(double):
        prior = Matern(grid, 2.5, 0.15, 0.5, 1.0, boundary)
        expected = u @ np.linalg.solve(covariance, u) / 2
        assert prior.onsager_machlup(1 + u.reshape(grid.shape)) == pytest.approx(
            expected, rel=accuracy
        )
        norm = prior.cameron_martin_norm(u.reshape(grid.shape))
        assert norm == pytest.approx((2 * expected) ** 0.5, rel=accuracy)


def test_functional_of_a_large_draw_is_half_its_size():
    prior = Matern(mj.Grid((200, 150)), 1.5, 0.1, 1.0)
    assert prior.onsager_machlup(prior.sample(jax.random.key(1))) == pytest.approx(15_000, rel=0.03)


@pytest.mark.usefixtures("x64")
def test_functional_is_differentiable_in_the_parameters():
    def functional(parameters):
        return Matern(mj.Grid(12), *parameters, max_length=0.4).onsager_machlup(noise(12))

    at, direction = np.array([1.3, 0.2, 0.7]), np.array([1.0, 0.1, -0.3])
    difference = (functional(at + 1e-5 * direction) - functional(at - 1e-5 * direction)) / 2e-5
    assert jax.grad(functional)(at) @ direction == pytest.approx(float(difference), rel=1e-6)


def test_lengths_that_the_padding_cannot_hold_are_refused():
    grid = mj.Grid((16, 16))
    with pytest.raises(ValueError, match="larger `max_length`"):
        Matern(grid, 1.5, 0.5, 1.0, max_length=0.2)
    with pytest.raises(ValueError, match="give `max_length`"):
        jax.jit(lambda length: Matern(grid, 1.5, length, 1.0))(0.2)
    with pytest.raises(ValueError, match="grid's units"):
        Matern(mj.Grid((512, 512)), 1.5, 50.0, 1.0)
    likelihood = mj.likelihoods.Gaussian(mj.operators.Identity(grid), np.ones(grid.shape), 0.1)
    longer = eqx.tree_at(lambda p: p.length, Matern(grid, 1.5, 0.1, 1.0), 9.0)
    with pytest.raises(ValueError, match="larger `max_length`"):
        mj.solve(mj.Posterior(longer, likelihood))
