"""Input as users have it, and input that is wrong."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from jaxtyping import Array, Float, Scalar

import mapjax as mj
from mapjax.inputs import cast
from mapjax.likelihoods import Gaussian
from mapjax.operators import Blur, Identity, Mask, Matrix, Points
from mapjax.priors import Besov, Matern

from .oracles import noise, photograph, thinned

GRID = mj.Grid((16, 16))
PSF = np.array([[1, 2, 1], [2, 4, 2], [1, 3, 0]])
PIXELS = np.round(255 * photograph(16))
FORMS = {
    "uint8": lambda x: x.astype(np.uint8),
    "uint16": lambda x: x.astype(np.uint16),
    "float16": lambda x: x.astype(np.float16),
    "bfloat16": lambda x: x.astype(jax.numpy.bfloat16),
    "big-endian": lambda x: x.astype(">f4"),
    "big-endian integers": lambda x: x.astype(">i2"),
    "Fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x[::-1], 2, 1)[::-1, ::2],
    "list": np.ndarray.tolist,
    "masked": np.ma.masked_array,
    "pandas": pd.DataFrame,
    "nullable": lambda x: pd.DataFrame(x).astype("Int64"),
    "xarray": xr.DataArray,
    "jax integers": lambda x: jax.numpy.asarray(x, "uint8"),
}


def restore(data, psf=PSF, mask=None, std=20.0):
    return mj.solve(
        mj.Posterior(Besov(GRID, 1, 0.1), Gaussian(Blur(GRID, psf), data, std, mask=mask))
    )


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_same_numbers_give_the_same_result(form):
    np.testing.assert_array_equal(restore(form(PIXELS), form(PSF)).value, restore(PIXELS).value)
    np.testing.assert_array_equal(Blur(GRID, PSF)(form(PIXELS)), Blur(GRID, PSF)(PIXELS))


def test_booleans_are_zeros_and_ones():
    bright = PIXELS > 100
    np.testing.assert_array_equal(
        restore(bright, std=0.1).value, restore(1.0 * bright, std=0.1).value
    )


def test_what_a_mask_hides_is_ignored():
    seen = noise(GRID.shape) > -1
    expected = restore(PIXELS, mask=seen, std=np.full(GRID.shape, 20.0)).value
    spoilt = restore(np.where(seen, PIXELS, np.nan), mask=1 * seen, std=np.where(seen, 20, 0))
    hidden = restore(
        np.ma.masked_array(np.where(seen, PIXELS, 1e9), ~seen), std=np.where(seen, 20, np.inf)
    )
    np.testing.assert_array_equal([spoilt.value, hidden.value], [expected] * 2)
    likelihood = Gaussian(lambda u: u, np.where(seen, PIXELS, np.nan), 2.0, mask=seen)
    np.testing.assert_allclose(jax.grad(likelihood)(PIXELS + 4), seen)


def test_the_model_keeps_its_own_copy_of_the_data():
    data = PIXELS.astype(np.float32)
    likelihood = Gaussian(Identity(GRID), data, 1.0)
    data[:] = 0
    assert likelihood(PIXELS) == 0


PRIORS = {
    "besov": lambda unit: Besov(GRID, 2.5, 3 * unit),
    "power": lambda unit: Besov(GRID, 2.5, 3 * unit, p=1.5),
    "matern": lambda unit: Matern(GRID, 1.5, 0.1, 0.3 * unit),
}
FORWARDS = {
    "blur": Blur(GRID, PSF / 16, "valid"),
    "masked": Mask(GRID, noise(GRID.shape) > -1) @ Blur(GRID, PSF / 16, "periodic"),
    "points": Points(GRID, np.random.default_rng(0).random((30, 2))),
    "function": lambda u: 2 * u,
}


@pytest.mark.parametrize("prior", PRIORS.values(), ids=PRIORS)
@pytest.mark.parametrize("name", thinned(FORWARDS, {"blur", "masked"}.__contains__))
def test_units_zero_data_and_an_overwhelming_prior(prior, name):
    forward = FORWARDS[name]
    data = np.asarray(forward(PIXELS / 255))

    def estimate(unit, gain=1.0, strength=1.0):
        posterior = mj.Posterior(
            prior(unit / strength), Gaussian(forward, gain * unit * data, 0.02 * unit)
        )
        return mj.solve(posterior), posterior

    reference, _ = estimate(1.0)
    for unit in (1e-8, 1e8):
        solution, _ = estimate(unit)
        assert solution.objective == pytest.approx(float(reference.objective), rel=1e-5)
        np.testing.assert_allclose(solution.value / unit, reference.value, atol=5e-3)

    np.testing.assert_array_equal(estimate(1.0, gain=0)[0].value, 0)
    crushed, posterior = estimate(1.0, strength=1e9)
    np.testing.assert_allclose(crushed.value, 0, atol=0 if posterior.prior.law.sparse else 1e-8)
    assert np.isfinite(jax.grad(posterior.onsager_machlup)(np.zeros(GRID.shape))).all()


@pytest.mark.usefixtures("x64")
def test_precision_follows_the_data(compilations):
    single = restore(PIXELS.astype("f4"), PSF.astype("f4"), std=np.float32(20))
    before = len(compilations)
    mixed = restore(PIXELS.astype("f4"), PSF.astype("f8"), std=np.float64(20))
    assert len(compilations) == before
    assert {x.dtype.name for x in (single.value, mixed.value, mixed.objective)} == {"float32"}
    assert restore(PIXELS.astype("u1")).value.dtype == np.float64
    assert Besov(GRID, np.float32(1), np.float32(1)).sample(jax.random.key(0)).dtype == np.float64
    for prior in PRIORS.values():
        posterior = mj.Posterior(
            prior(1.0), Gaussian(lambda u: u * np.ones(16), np.ones((16, 16), "f4"), 0.1)
        )
        assert mj.solve(posterior).value.dtype == np.float32


def replaced(where, value):
    posterior = mj.Posterior(Besov(GRID, 1, 0.1), Gaussian(Blur(GRID, PSF), PIXELS, 20.0))
    return eqx.tree_at(where, posterior, value)


def test_integers_may_be_put_into_a_model():
    whole = replaced(
        lambda p: (p.prior.mean, p.prior.smoothness, p.potential.std, p.potential.forward.psf),
        (0, 1, 20, PSF),
    )
    np.testing.assert_array_equal(mj.solve(whole).value, restore(PIXELS).value)


def build_model_parts():
    angles, entries = np.arange(3.0), np.ones(4)
    return [
        Besov(GRID, 1, 2, levels=2, level_factors=[1, 2, 3]),
        Matern(GRID, 1, 1, 2, boundary="periodic"),
        mj.priors.TotalVariation(GRID, 2),
        mj.priors.Brownian([1, 2]),
        *(prior(entries) for prior in (mj.priors.Gaussian, mj.priors.Laplace, mj.priors.Cauchy)),
        mj.operators.FanBeam(GRID, angles, 8, source=4, detector=4),
        mj.operators.Heat(GRID, 1),
        eqx.tree_at(
            lambda part: part.sides, mj.operators.Darcy(GRID, [[0.5, 0.5]], 1).experiment, []
        ),
        mj.likelihoods.StudentT(Points(GRID, [[1, 1]]), [3], 2, mask=[True]),
        mj.likelihoods.Transmission(Matrix(np.eye(4)), entries, 9, 1),
    ]


def test_integers_in_real_fields_of_built_in_parts_become_floats():
    def convert_to_integer(leaf):
        return np.asarray(leaf).astype(int) if eqx.is_inexact_array(leaf) else leaf

    for part in build_model_parts():
        converted = cast(jax.tree.map(convert_to_integer, part), np.float32)
        assert jax.tree.map(jnp.result_type, converted) == jax.tree.map(jnp.result_type, part)


@pytest.mark.parametrize("name", ["offsets", "data", "mean", "scale", "centre", "matrix", "times"])
@pytest.mark.parametrize("annotation", [jax.Array, Scalar, int])
def test_integer_field_of_user_operator_stays_integer(name, annotation):
    namespace = {
        "__module__": __name__,
        "__annotations__": {name: annotation},
        "input_shape": (5,),
        "output_shape": (),
        "apply": lambda self, u: u[getattr(self, name)],
    }
    select = type("Select", (mj.operators.AbstractOperator,), namespace)
    assert select(3 if annotation is int else jnp.array(3))(10 * np.arange(5)) == 30


def test_user_fields_are_real_only_where_declared():
    class Shifted(Blur):
        gain: Float[Array, ""]
        offsets: jax.Array

        def __init__(self):
            super().__init__(GRID, PSF)
            self.gain, self.offsets = jnp.array(2), jnp.arange(3)

    class Prior(mj.priors.AbstractPrior):
        mean: jax.Array
        length: jax.Array
        shape, synthesis = (3,), None

    class Labels(mj.likelihoods.AbstractLikelihood):
        data: jax.Array
        forward = staticmethod(jax.nn.log_softmax)

        def __call__(self, u):
            return -self.forward(u)[self.data]

    shifted = eqx.tree_at(lambda operator: operator.psf, Shifted(), PSF)
    parts = shifted, Prior(jnp.array(0), jnp.array(3)), Labels(jnp.array(1))
    shifted, prior, labels = cast(parts, np.float32)
    assert shifted.psf.dtype == shifted.gain.dtype == prior.mean.dtype == np.float32
    assert shifted.offsets.dtype == prior.length.dtype == labels.data.dtype == np.int32


MISTAKES = {
    r"\(16, 16, 3\).*\(16, 16\)": lambda: restore(np.zeros((16, 16, 3))),
    r"\(3, 1\).*\(3,\)": lambda: Gaussian(Matrix(np.eye(3)), np.ones((3, 1)), 1.0),
    r"\(2, 3\).*\(3, 2\)": lambda: Gaussian(lambda u: u, np.ones((2, 3)), 1.0)(np.ones((3, 2))),
    r"`std` has shape \(16,\), which is ambiguous": lambda: restore(PIXELS, std=np.ones(16)),
    r"`u` has shape \(16,\)": lambda: Identity(GRID)(np.ones(16)),
    r"\(16, 16\).*\(3,\)": lambda: mj.Posterior(
        Besov(GRID, 1, 1), Gaussian(Matrix(np.eye(3)), np.ones(3), 1)
    ),
    "NaN or inf.*mask=": lambda: restore(np.where(PIXELS > 100, np.inf, 0)),
    "`std` must be positive": lambda: restore(PIXELS, std=0),
    "`std` must be positive and finite": lambda: mj.solve(
        replaced(lambda p: p.potential.std, -1.0)
    ),
    "`scale` must be positive": lambda: mj.solve(replaced(lambda p: p.prior.scale, -0.1)),
    "either `std` or `covariance`": lambda: Gaussian(Identity(GRID), PIXELS),
    "`data` must be an array of real": lambda: restore(PIXELS.astype(str)),
    "`psf` must be an array of real": lambda: Blur(GRID, "psf.npy"),
    "`psf` must be finite": lambda: Blur(GRID, np.ma.masked_equal(PSF, 4)),
    r"`psf` has shape \(3,\)": lambda: Blur(GRID, np.ones(3)),
    "`boundary` must be one of": lambda: Blur(GRID, PSF, "wrap"),
    "`mask` must hold booleans": lambda: Mask(GRID, PIXELS),
    "`grid` must be a Grid": lambda: Identity((16, 16)),
    "`locations` must lie in the domain": lambda: Points(GRID, [[3, 4]]),
    r"`locations` has shape \(2, 5\)": lambda: Points(GRID, np.zeros((2, 5))),
    "1, 2 or 3 axes": lambda: mj.Grid((2, 2, 2, 2)),
    "`shape` must be an integer": lambda: mj.Grid((4.5, 4)),
    "`spacing` must be positive": lambda: mj.Grid(4, spacing=0),
    "`p` must lie between": lambda: Besov(GRID, 1, 1, p=0.5),
    "`levels` is 9": lambda: Besov(GRID, 1, 1, levels=9),
    "`wavelet` must name an orthogonal": lambda: Besov(GRID, 1, 1, wavelet="bior4.4"),
    r"`mean` has shape \(16,\)": lambda: Besov(GRID, 1, 1, mean=np.ones(16)),
    "`length` must be positive": lambda: Matern(GRID, 1.5, -1, 1),
    "`variances` must be positive": lambda: mj.priors.Gaussian([1, 0]),
    "an entry for each unknown": lambda: mj.priors.Laplace(2.0),
    "positive definite": lambda: mj.priors.Gaussian(covariance=[[1, 2], [2, 1]]),
    "symmetric": lambda: mj.priors.Gaussian(covariance=[[1, 0], [0.5, 1]]),
    "increase strictly": lambda: mj.priors.Brownian([0.2, 0.1]),
    r"lie in \[0, 1\]": lambda: mj.priors.BrownianBridge([0.5, 2]),
    "one real number": lambda: mj.solve(mj.Posterior(Besov(GRID, 1, 1), lambda u: u)),
    "`tol` must lie": lambda: mj.solve(replaced(lambda p: p.prior.scale, 0.1), tol=0),
    "`max_steps` must be": lambda: mj.solve(replaced(lambda p: p.prior.scale, 0.1), max_steps=-1),
    r"`init` has shape \(3,\)": lambda: mj.solve(
        replaced(lambda p: p.prior.scale, 0.1), init=np.ones(3)
    ),
    "`optimiser` must be": lambda: mj.solve(
        replaced(lambda p: p.prior.scale, 0.1), optimiser="adam"
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()


def test_grid_coordinates():
    grid = mj.Grid((2, 4), origin=(10, 0))
    assert grid.extent == (0.5, 1.0)
    np.testing.assert_array_equal(grid.centres[1, 2], [10.375, 0.625])


def test_models_and_solutions_print_briefly():
    likelihood = mj.likelihoods.Gaussian(mj.operators.Identity(mj.Grid(9)), np.ones(9), 0.5)
    posterior = mj.Posterior(mj.priors.Gaussian(np.ones(9)), likelihood)
    assert "data=float32[9]" in repr(posterior) and "std=0.5" in repr(posterior)
    assert repr(mj.solve(posterior)).startswith("Solution(CONVERGED after 1 steps, objective=3.6,")
