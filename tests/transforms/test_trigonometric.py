import numpy as np
import pytest
import scipy.fft

from mapjax.transforms import HalfSpectrum, Trigonometric

from ..oracles import noise

REFERENCES = {
    "periodic": lambda u: ((1 + 1j) * scipy.fft.fftn(u, norm="ortho")).real,
    "neumann": lambda u: scipy.fft.dctn(u, norm="ortho"),
    "dirichlet": lambda u: scipy.fft.dstn(u, norm="ortho"),
}


@pytest.mark.parametrize("boundary", REFERENCES)
@pytest.mark.parametrize("shape", [(7,), (70_001,), (259, 300), (1, 5), (3, 258, 101)])
def test_equals_scipy(shape, boundary):
    u, basis = noise(shape).astype(np.float32), Trigonometric(shape, boundary)
    np.testing.assert_allclose(basis.forward(u), REFERENCES[boundary](u), atol=2e-5)
    np.testing.assert_allclose(basis.inverse(basis.forward(u)), u, atol=2e-5)


@pytest.mark.parametrize("shape", [(8,), (6, 7)])
def test_the_half_spectrum_keeps_lengths(shape):
    u = noise(shape).astype(np.float32)
    assert np.linalg.norm(HalfSpectrum(shape).forward(u)) == pytest.approx(
        np.linalg.norm(u), rel=1e-5
    )
