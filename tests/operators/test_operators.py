import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st

import mapjax as mj
from mapjax import operators
from mapjax.operators import Blur, Identity, Linear, Mask, Matrix, Points

from .. import oracles
from ..oracles import noise

BOUNDARIES = ["reflect", "periodic", "zero", "valid"]


def assert_adjoint(operator):
    u, y = noise(operator.input_shape, 2), noise(operator.output_shape, 3)
    image, pulled = np.asarray(operator(u), float), np.asarray(operator.adjoint(y), float)
    assert pulled.shape == u.shape
    assert np.sum(image * y) == pytest.approx(np.sum(u * pulled), abs=1e-5 * np.linalg.norm(image))


def assert_blur_equals_scipy(shape, psf_shape, boundary):
    u, psf = noise(shape), noise(psf_shape, 1)
    blur = Blur(mj.Grid(shape), psf, boundary)
    np.testing.assert_allclose(blur(u), oracles.blur(u, psf, boundary), atol=1e-4)
    assert_adjoint(blur)


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize(
    ("shape", "psf_shape"), [((129, 255), (4, 7)), ((1, 31), (1, 6)), ((5, 7, 6), (2, 3, 4))]
)
def test_blur(shape, psf_shape, boundary):
    assert_blur_equals_scipy(shape, psf_shape, boundary)


@pytest.mark.parametrize(("shape", "psf_shape"), [((67, 71), (4, 7)), ((131, 1, 40), (2, 3, 1))])
def test_periodic_blur_on_prime_lengths(shape, psf_shape):
    assert_blur_equals_scipy(shape, psf_shape, "periodic")
    u, psf = noise(shape).astype("f4"), noise(psf_shape, 1)
    prepared = Blur(mj.Grid(shape), psf, "periodic").prepared()
    np.testing.assert_allclose(prepared(u), oracles.blur(u, psf, "periodic"), atol=1e-4)


def test_an_operator_and_its_methods_can_be_jitted():
    for seed in (0, 1):
        matrix, x = noise((3, 3), seed), noise(3, 2)
        np.testing.assert_allclose(jax.jit(Matrix(matrix))(x), matrix @ x, atol=1e-5)
        np.testing.assert_allclose(jax.jit(Matrix(matrix).adjoint)(x), x @ matrix, atol=1e-5)


def test_a_call_reads_what_a_function_closes_over():
    gains = [2.0]
    operator = Linear(lambda u: gains[-1] * u, mj.Grid(1))
    assert operator([1]) == 2
    gains.append(3.0)
    assert operator([1]) == 3


@given(st.integers(3, 20), st.integers(1, 20), st.sampled_from(BOUNDARIES[:3]))
def test_blur_with_any_size_of_psf(n, k, boundary):
    assert_blur_equals_scipy((n, 3), (k, 4), boundary)


def test_valid_blur_needs_the_psf_to_fit():
    with pytest.raises(ValueError, match=r"\(9, 2\).*\(5, 5\)"):
        Blur(mj.Grid((5, 5)), np.ones((9, 2)), "valid")


@pytest.mark.parametrize("psf_shape", [(3, 5), (4, 2)])
def test_the_enlarged_grid_lines_up_with_the_frame(psf_shape):
    frame, psf = mj.Grid((6, 7), spacing=0.5, origin=(1, 2)), np.zeros(psf_shape)
    psf[psf_shape[0] // 2, psf_shape[1] // 2] = 1
    blur = Blur.valid(frame, psf)
    u = blur.grid.centres @ [1, 10]
    np.testing.assert_allclose([blur(u), blur.crop(u)], [frame.centres @ [1, 10]] * 2, atol=1e-4)


@pytest.mark.usefixtures("x64")
def test_blur_under_every_transformation():
    def blurred(psf, u):
        return Blur(mj.Grid((6, 5)), psf)(u)

    psfs, us = noise((2, 3, 2)), noise((2, 6, 5), 1)
    expected = [oracles.blur(us[0], psf, "reflect") for psf in psfs]
    np.testing.assert_allclose(jax.vmap(blurred, (0, None))(psfs, us[0]), expected, atol=1e-12)
    tangent = jax.jvp(blurred, (psfs[0], us[0]), (psfs[1], us[1]))[1]
    np.testing.assert_allclose(
        tangent, expected[1] + oracles.blur(us[1], psfs[0], "reflect"), atol=1e-12
    )
    pulled = jax.vjp(blurred, psfs[0], us[0])[1](us[1])
    assert np.sum(pulled[0] * psfs[1]) + np.sum(pulled[1] * us[1]) == pytest.approx(
        np.sum(np.asarray(tangent) * us[1])
    )


@pytest.mark.parametrize("shape", [(9,), (1, 7), (5, 4, 6)])
def test_points_interpolate_as_scipy_does(shape):
    grid = mj.Grid(shape, spacing=2.0, origin=-3.0)
    cells = np.random.default_rng(0).random((50, len(shape))) * shape
    cells[0], cells[1] = 0, shape
    points, u = Points(grid, 2 * cells - 3), noise(shape)
    expected = scipy.ndimage.map_coordinates(u, (cells - 0.5).T, order=1, mode="nearest")
    np.testing.assert_allclose(points(u), expected, atol=1e-5)
    assert_adjoint(points)


def test_map_coordinates_lose_nothing_in_float32():
    grid, u = mj.Grid((8, 8), spacing=0.1, origin=(1e6, 5e6)), noise((8, 8))
    np.testing.assert_allclose(Points(grid, grid.centres.reshape(-1, 2))(u), u.ravel(), atol=1e-5)


def test_composition():
    grid, u, seen, a = mj.Grid((4, 5)), noise((4, 5)), noise((4, 5), 1) > 0, noise((3, 20))
    chain = Matrix(a, grid) @ Mask(grid, seen) @ Linear(jnp.flip, grid) @ Identity(grid)
    expected = a @ (seen * np.flip(u)).ravel()
    np.testing.assert_allclose(chain(u), expected, atol=1e-5)
    assert_adjoint(chain)
    np.testing.assert_allclose((jnp.tanh @ chain @ jnp.negative)(u), np.tanh(-expected), atol=1e-5)
    with pytest.raises(ValueError, match=r"\(3,\).*\(4, 5\)"):
        Identity(grid) @ chain


def test_psfs():
    np.testing.assert_allclose(operators.line_psf(37), np.full((1, 37), 1 / 37), rtol=1e-6)
    np.testing.assert_allclose(
        operators.line_psf(4, np.pi / 2).ravel(), [0.125, 0.25, 0.25, 0.25, 0.125]
    )
    np.testing.assert_allclose(
        operators.line_psf(3 * 2**0.5, np.pi / 4), np.eye(3)[::-1] / 3, atol=1e-6
    )
    impulse = np.pad([[1.0]], 6)
    np.testing.assert_allclose(
        operators.gaussian_psf(1.5),
        scipy.ndimage.gaussian_filter(impulse, 1.5, mode="constant"),
        atol=1e-7,
    )
    fine = (np.arange(700) + 0.5) / 100 - 3.5
    covered = (np.hypot(fine[:, None], fine) < 3.2).reshape(7, 100, 7, 100).mean(axis=(1, 3))
    np.testing.assert_allclose(operators.disc_psf(3.2), covered / covered.sum(), atol=1e-4)


class WrongAdjoint(operators.AbstractOperator):
    input_shape = output_shape = (50,)

    def apply(self, u):
        return jnp.cumsum(u)

    apply_adjoint = apply


def test_check_passes_what_is_right():
    errors = operators.check(Blur(mj.Grid((256, 200)), noise((4, 5))))
    assert set(errors) == {"linearity", "adjoint", "gradient"}
    assert operators.check(lambda u: jnp.exp(1e6 * u), 1e-6 * noise(30))["gradient"] < 1e-3


@pytest.mark.parametrize(
    ("forward", "fault"),
    [
        (Linear(lambda u: u + 0.1, mj.Grid(50)), "linearity"),
        (WrongAdjoint(), "adjoint"),
        (lambda u: u * jax.lax.stop_gradient(u), "gradient"),
        (lambda u: jnp.log(u), "gradient"),
    ],
)
def test_check_names_the_fault(forward, fault):
    with pytest.raises(ValueError, match=f"fails the {fault} test"):
        operators.check(forward, noise(50))
