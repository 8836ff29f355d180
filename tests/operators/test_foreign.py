"""Other libraries' operators as forward maps."""

import gc
import weakref
from types import SimpleNamespace

import jax
import lineax
import numpy as np
import pylops
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import mapjax as mj
from mapjax.operators import Foreign

from ..oracles import gaussian_optimum, noise

A = noise((12, 20)) * (noise((12, 20), 1) > 0)
FORMS = {
    "sparse": scipy.sparse.csc_matrix,
    "scipy": aslinearoperator,
    "lineax": lambda matrix: lineax.MatrixLinearOperator(jax.numpy.asarray(matrix)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_solve_on_a_grid(form):
    prior, data = mj.priors.Gaussian(np.ones((4, 5))), noise((3, 4), 2)
    solution = mj.solve(mj.Posterior(prior, mj.likelihoods.Gaussian(FORMS[form](A), data, 0.1)))
    expected = gaussian_optimum(A, np.eye(20), data.ravel(), 0.1)[0]
    np.testing.assert_allclose(solution.value, expected.reshape(4, 5), atol=1e-3)


@pytest.mark.parametrize("form", FORMS)
def test_a_complex_adjoint(form):
    matrix, y = A + 1j * A[::-1], noise(12) + 1j * noise(12, 3)
    found = mj.operators.Foreign(FORMS[form](matrix)).adjoint(y)
    np.testing.assert_allclose(found, matrix.conj().T @ y, atol=1e-5)


def test_other_sizes_are_refused():
    with pytest.raises(ValueError, match=r"`data` has shape \(5,\)"):
        mj.likelihoods.Gaussian(FORMS["sparse"](A), np.ones(5), 0.1)
    likelihood = mj.likelihoods.Gaussian(FORMS["sparse"](A), np.ones(12), 0.1)
    with pytest.raises(ValueError, match=r"`prior` has shape \(7,\)"):
        mj.Posterior(mj.priors.Gaussian(np.ones(7)), likelihood)


def test_functions_that_differ_only_in_a_hosted_operator():
    for gain in (1.0, 3.0):
        operator = mj.operators.Foreign(aslinearoperator(gain * np.eye(2)))
        fit = mj.likelihoods.Gaussian(lambda u, operator=operator: operator(u), np.ones(2), 1)
        value = mj.solve(mj.Posterior(mj.priors.Gaussian(np.ones(2)), fit)).value
        np.testing.assert_allclose(value, gain / (1 + gain**2), rtol=3e-3)


def test_a_matrix_is_freed_with_its_posterior():
    fit = mj.likelihoods.Gaussian(FORMS["sparse"](A), np.ones((3, 4)), 1)
    entries = weakref.ref(fit.forward.product.matrix)
    mj.Posterior(mj.priors.Gaussian(np.ones((4, 5))), fit)
    del fit
    gc.collect()
    assert entries() is None


COMPLEX_MATRIX = A + 1j * A[::-1]
COMPLEX_DATA = noise(12, 4) + 1j * noise(12, 5)
REAL_TO_COMPLEX = {
    "scipy": lambda: LinearOperator(
        A.shape, COMPLEX_MATRIX.dot, lambda y: (COMPLEX_MATRIX.conj().T @ y).real, dtype=float
    ),
    "lineax": lambda: lineax.FunctionLinearOperator(
        lambda x: COMPLEX_MATRIX.astype("c8") @ x, jax.ShapeDtypeStruct((20,), np.float32)
    ),
}


@pytest.mark.parametrize("dtype", [np.float32, float, int, complex])
def test_complex_results_are_kept_for_any_declared_dtype(dtype):
    operator = LinearOperator(A.shape, COMPLEX_MATRIX.dot, COMPLEX_MATRIX.conj().T.dot, dtype=dtype)
    foreign, u = Foreign(operator), noise(20) + 1j * noise(20, 1)
    np.testing.assert_allclose(foreign(u), COMPLEX_MATRIX @ u, atol=1e-5)
    expected = COMPLEX_MATRIX.conj().T @ COMPLEX_DATA
    np.testing.assert_allclose(foreign.adjoint(COMPLEX_DATA), expected, atol=1e-5)


def test_imaginary_roundoff_does_not_make_operator_complex():
    gain = np.exp(-9 * np.fft.fftfreq(30) ** 2)

    def convolve_signal(x):
        return np.fft.ifft(gain * np.fft.fft(x))

    foreign = Foreign(LinearOperator((30, 30), convolve_signal, convolve_signal, dtype=float))
    assert not foreign.is_complex
    np.testing.assert_allclose(foreign(noise(30)), convolve_signal(noise(30)).real, atol=1e-6)


@pytest.mark.parametrize("form", REAL_TO_COMPLEX)
def test_real_to_complex_products(form):
    foreign = Foreign(REAL_TO_COMPLEX[form]())
    np.testing.assert_allclose(foreign(noise(20)), COMPLEX_MATRIX @ noise(20), atol=1e-5)
    expected = (COMPLEX_MATRIX.conj().T @ COMPLEX_DATA).real
    np.testing.assert_allclose(foreign.adjoint(COMPLEX_DATA), expected, atol=1e-5)


@pytest.mark.parametrize("form", ["lineax", pytest.param("scipy", marks=pytest.mark.exhaustive)])
def test_real_to_complex_solve(form):
    likelihood = mj.likelihoods.Gaussian(REAL_TO_COMPLEX[form](), COMPLEX_DATA, 1.0)
    solution = mj.solve(mj.Posterior(mj.priors.Gaussian(np.ones(20)), likelihood))
    matrix = np.vstack([COMPLEX_MATRIX.real, COMPLEX_MATRIX.imag])
    data = np.concatenate([COMPLEX_DATA.real, COMPLEX_DATA.imag])
    expected = gaussian_optimum(matrix, np.eye(20), data, 1.0)[0]
    np.testing.assert_allclose(solution.value, expected, atol=5e-3)


def test_complex_multiple_of_real_lineax_operator():
    np.testing.assert_allclose(
        Foreign(FORMS["lineax"](A) * 2j)(noise(20)), 2j * A @ noise(20), atol=1e-5
    )


def test_lineax_operator_on_pytree_is_refused():
    structure = {"a": jax.ShapeDtypeStruct((2,), np.float32)}
    with pytest.raises(TypeError, match="one array to one array"):
        Foreign(lineax.IdentityLinearOperator(structure))


PYLOPS_OPERATORS = {
    "gradient": lambda: pylops.Gradient((4, 6)),
    "restriction": lambda: pylops.Restriction((4, 6), [0, 2, 5], axis=1),
    "fft": lambda: pylops.signalprocessing.FFT2D((4, 6), dtype="complex64", engine="scipy"),
    "real fft": lambda: pylops.signalprocessing.FFT((4, 6), real=True, dtype="f4", engine="scipy"),
}


@pytest.mark.parametrize("name", PYLOPS_OPERATORS)
def test_pylops_dims_and_dimsd(name):
    operator, u = PYLOPS_OPERATORS[name](), noise((4, 6))
    foreign, expected = Foreign(operator), operator @ u
    assert (foreign.input_shape, foreign.output_shape) == (operator.dims, operator.dimsd)
    np.testing.assert_allclose(foreign(u), expected, atol=1e-5)
    np.testing.assert_allclose(foreign.adjoint(expected), operator.H @ expected, atol=1e-5)


def test_pylops_shapes_may_be_flattened_but_not_transposed():
    operator, u = PYLOPS_OPERATORS["restriction"](), noise((4, 6))
    likelihood = mj.likelihoods.Gaussian(operator, (operator @ u).ravel(), 1.0)
    assert mj.Posterior(mj.priors.Gaussian(np.ones(24)), likelihood).potential(u.ravel()) == 0
    with pytest.raises(ValueError, match=r"`data` has shape \(3, 4\).*\(4, 3\)"):
        mj.likelihoods.Gaussian(operator, np.ones((3, 4)), 1.0)
    with pytest.raises(ValueError, match=r"`prior` has shape \(6, 4\).*\(4, 6\)"):
        mj.Posterior(mj.priors.Gaussian(np.ones((6, 4))), likelihood)
    with pytest.raises(ValueError, match=r"\(4, 6\), but `grid` has shape \(6, 4\)"):
        Foreign(operator, mj.Grid((6, 4)))


INVALID_OPERATORS = {
    "missing": lambda: LinearOperator(A.shape, A.dot),
    "no attribute": lambda: SimpleNamespace(shape=A.shape, matvec=A.dot),
    "missing in pylops": lambda: pylops.FunctionOperator(A.dot, *A.shape),
    "not conjugated": lambda: LinearOperator(A.shape, COMPLEX_MATRIX.dot, COMPLEX_MATRIX.T.dot),
    "inverse": lambda: LinearOperator((8, 8), np.fft.fft, np.fft.ifft),
    "wrong size": lambda: LinearOperator(A.shape, A.dot, np.copy),
    "NaN": lambda: LinearOperator(A.shape, A.dot, lambda y: np.full(20, np.nan)),
    "affine": lambda: LinearOperator(A.shape, lambda x: A @ x + 1, A.T.dot),
}


@pytest.mark.parametrize("name", INVALID_OPERATORS)
def test_missing_or_wrong_rmatvec_is_named(name):
    with pytest.raises(ValueError, match=r"^`rmatvec` of"):
        mj.likelihoods.Gaussian(INVALID_OPERATORS[name](), np.ones(12), 1.0)


@given(st.integers(1, 200_000), st.sampled_from([1e-8, 1, 1e8]))
def test_dot_product_test_separates_roundoff_from_small_error(size, gain):
    def build_operator(adjoint_gain):
        return LinearOperator(
            (size, size),
            lambda x: gain * np.cumsum(x, dtype="f4"),
            lambda y: adjoint_gain * np.cumsum(y[::-1], dtype="f4")[::-1],
        )

    assert Foreign(build_operator(gain)).input_shape == (size,)
    with pytest.raises(ValueError, match="not the adjoint"):
        Foreign(build_operator(1.01 * gain))


def test_operator_is_probed_only_at_construction():
    operator = pylops.MatrixMult(A)
    foreign = Foreign(operator)
    counts = operator.matvec_count, operator.rmatvec_count
    likelihood = mj.likelihoods.Gaussian(foreign, np.ones((3, 4)), 1.0)
    mj.Posterior(mj.priors.Gaussian(np.ones((4, 5))), likelihood).specialised(np.float32)
    assert (operator.matvec_count, operator.rmatvec_count) == counts == (2, 2)
