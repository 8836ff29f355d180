"""Broadcasting of the likelihoods' per-datum parameters and masks."""

import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes

import mapjax as mj
from mapjax.likelihoods import Gaussian, Laplace, Poisson, StudentT, Transmission, WhiteNoise

from .oracles import noise

SHAPE = (3, 4, 5)
IDENTITY, DATA = mj.operators.Identity(mj.Grid(SHAPE, 1.0)), 1 + abs(noise(SHAPE))
LIKELIHOODS = [Gaussian, Laplace, StudentT, WhiteNoise, Poisson, Transmission]


@pytest.mark.parametrize("likelihood_class", LIKELIHOODS)
@pytest.mark.parametrize("shape", [(5,), (3, 1, 1), (4, 5)])
def test_parameters_and_mask_equal_their_expansion(likelihood_class, shape):
    field, mask = 1 + abs(noise(shape, 1)), noise((4, 1), 2) > 0
    expanded_field, expanded_mask = (np.broadcast_to(x, SHAPE) for x in (field, mask))
    actual = likelihood_class(IDENTITY, DATA, field, mask=mask)
    expected = likelihood_class(IDENTITY, DATA, expanded_field, mask=expanded_mask)
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(*leaves, strict=True)


def test_white_noise_with_level_for_each_column():
    std, u = np.ma.masked_equal([1.0, 2.0, 0.0, 4.0, 5.0], 0), noise(SHAPE, 3)
    value, gradient = jax.value_and_grad(WhiteNoise(IDENTITY, DATA, std))(u)
    assert value == pytest.approx(np.sum((u**2 / 2 - DATA * u) / std**2), rel=1e-5)
    np.testing.assert_allclose(gradient, ((u - DATA) / std**2).filled(0), atol=1e-6)


def test_solve_is_differentiable_in_broadcast_std_under_jit():
    def sum_estimate(std, mask):
        likelihood = Gaussian(IDENTITY, DATA, std, mask=mask)
        return mj.solve(mj.Posterior(mj.priors.Gaussian(np.ones(SHAPE)), likelihood)).value.sum()

    std, mask = np.float32([0.5, 1, 2])[:, None, None], np.arange(5) != 1
    # The estimate is mask · data / (1 + std²).
    expected = np.sum(-2 * std * mask * DATA / (1 + std**2) ** 2, axis=(1, 2), keepdims=True)
    np.testing.assert_allclose(jax.jit(jax.grad(sum_estimate))(std, mask), expected, rtol=1e-3)


def test_concrete_parameters_are_checked_inside_jit():
    std = np.ma.masked_equal([1.0, -2.0, 0.0, 4.0, 5.0], 0)
    with pytest.raises(ValueError, match="`std` must be positive"):
        jax.jit(lambda u: Gaussian(IDENTITY, DATA, std, mask=np.ones((4, 1)))(u))(DATA)


@given(array_shapes(min_dims=2, max_dims=4, max_side=3), array_shapes(max_dims=4, max_side=3))
def test_accepted_shapes_follow_numpy(data_shape, std_shape):
    data, std = np.ones(data_shape), 1 + abs(noise(std_shape))
    is_ambiguous = std.ndim == 1 < std.size and data_shape.count(std.size) > 1
    try:
        expected = None if is_ambiguous else np.broadcast_to(std, data_shape)
    except ValueError:
        expected = None
    if expected is None:
        with pytest.raises(ValueError, match="`std` has shape"):
            Gaussian(lambda u: u, data, std)
    else:
        np.testing.assert_allclose(Gaussian(lambda u: u, data, std).std, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("data_shape", "std_shape", "message"),
    [
        ((4, 2, 4), (4,), "`std[:, None, None]` for axis 0 or `std[None, None, :]` for axis 2"),
        ((3, 4, 5), (3,), "of shape (3, 4, 5). Pass `std[:, None, None]` for axis 0."),
        ((4, 1), (4, 5), "does not broadcast to `data` of shape (4, 1)"),
        ((4,), (1, 4), "does not broadcast to `data` of shape (4,)"),
    ],
)
def test_refusal_names_each_alternative(data_shape, std_shape, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Gaussian(lambda u: u, np.ones(data_shape), np.ones(std_shape))


def test_traced_mask_combines_with_masked_data():
    data, mask = np.ma.masked_greater(DATA, 2), np.arange(5) != 3
    potential = jax.jit(lambda mask: Gaussian(IDENTITY, data, 1, mask=mask)(np.zeros(SHAPE)))
    assert potential(mask) == pytest.approx(np.sum(mask * data**2) / 2, rel=1e-5)
