import jax
import jax.numpy as jnp
import numpy as np
import pytest
import pywt
from hypothesis import given
from hypothesis import strategies as st

from mapjax.transforms import Wavelet

from ..oracles import noise, wavedec


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("name", "shape", "levels"),
    [
        ("haar", (256, 8), 3),
        ("db4", (512,), 9),
        ("db4", (256, 512), 8),
        ("sym8", (256, 16), 4),
        ("coif2", (16, 8, 256), 3),
        ("db20", (512,), 5),
    ],
)
def test_periodic_equals_pywavelets(name, shape, levels):
    u = noise(shape)
    expected = pywt.coeffs_to_array(wavedec(u, name, levels))[0]
    np.testing.assert_allclose(
        Wavelet(shape, name, levels, "periodic").forward(u), expected, atol=1e-12
    )


def assert_orthonormal_without_details_in_a_constant(wavelet):
    u = noise(wavelet.shape).astype(np.float32)
    coefficients, constant = jax.vmap(wavelet.forward)(jnp.stack([u, np.ones_like(u)]))
    assert coefficients.shape == wavelet.shape
    assert np.linalg.norm(coefficients) == pytest.approx(np.linalg.norm(u), rel=1e-5)
    np.testing.assert_allclose(wavelet.inverse(coefficients), u, atol=2e-5)
    assert constant.ravel()[0] == pytest.approx(u.size**0.5, rel=1e-5)
    assert np.all(abs(constant.ravel()[1:]) < 1e-6 * u.size**0.5)


@pytest.mark.parametrize("boundary", ["free", "periodic"])
@pytest.mark.parametrize("shape", [(129, 255), (1, 307), (3,), (1,), (7, 131, 5)])
def test_awkward_shapes(shape, boundary):
    assert_orthonormal_without_details_in_a_constant(Wavelet(shape, boundary=boundary))


@given(
    st.integers(2, 600),
    st.sampled_from(["haar", "db2", "db7", "sym5", "sym12", "coif1", "coif5"]),
    st.sampled_from(["free", "periodic"]),
)
def test_any_length_and_family(length, name, boundary):
    assert_orthonormal_without_details_in_a_constant(Wavelet((length,), name, boundary=boundary))


@pytest.mark.usefixtures("x64")
def test_free_edges_annihilate_cubics():
    details = Wavelet((1001,), levels=6).forward(np.polyval([4, -3, 2, 1], np.linspace(0, 1, 1001)))
    np.testing.assert_allclose(details[1001 >> 6 :], 0, atol=1e-10)


@pytest.mark.usefixtures("x64")
def test_free_edges_are_not_joined():
    impulse = np.eye(200)[0]
    low, high = np.split(Wavelet((200,), levels=1).forward(impulse), 2)
    np.testing.assert_allclose([low[4:], high[4:]], 0, atol=1e-12)


def test_derivatives_use_the_inverse():
    wavelet, u, v = Wavelet((140, 9)), jnp.asarray(noise((140, 9))), jnp.asarray(noise((140, 9), 1))
    gradient = jax.grad(lambda u: jnp.sum(wavelet.forward(u) * v))(u)
    np.testing.assert_array_equal(gradient, wavelet.inverse(v))
    np.testing.assert_array_equal(jax.jvp(wavelet.forward, (u,), (v,))[1], wavelet.forward(v))
    hessian = jax.hessian(lambda u: jnp.sum(Wavelet((11,)).forward(u) ** 2) / 2)(jnp.ones(11))
    np.testing.assert_allclose(hessian, np.eye(11), atol=1e-6)


@pytest.mark.parametrize("name", ["bior2.2", "rbio1.3", "dmey", "db99"])
def test_other_wavelets_are_refused_with_the_valid_names(name):
    with pytest.raises(ValueError, match=r"haar, db1 to db38, sym2 to sym20, coif1 to coif17"):
        Wavelet((16,), name)
