"""Masks and dimension names of other libraries' arrays."""

import jax
import numpy as np
import pytest
import xarray as xr
from astropy import units
from astropy.nddata import CCDData, NDData
from astropy.utils.masked import Masked
from hypothesis import given
from hypothesis import strategies as st

import mapjax as mj
from mapjax.likelihoods import Gaussian, Transmission
from mapjax.operators import Blur, Identity, Mask

from .oracles import noise

GRID = mj.Grid((4, 6))
IDENTITY, ZEROS = Identity(GRID), np.zeros(GRID.shape)
VALUES, IS_MASKED = 1 + abs(noise(GRID.shape)), noise(GRID.shape, 1) > 0.5
MASKED_FORMS = {
    "numpy": np.ma.masked_array,
    "list": lambda x, mask: list(np.ma.masked_array(x, mask)),
    "nested tuple": lambda x, mask: tuple(map(tuple, np.ma.masked_array(x, mask))),
    "CCDData": lambda x, mask: CCDData(x, mask=mask, unit="adu"),
    "NDData with bit flags": lambda x, mask: NDData(x, mask=4 * mask),
    "list of NDData": lambda x, mask: [NDData(row, mask=m) for row, m in zip(x, mask, strict=True)],
    "Masked": Masked,
    "Masked quantity": lambda x, mask: Masked(x * units.Jy, mask),
    "list of Masked": lambda x, mask: list(Masked(x, mask)),
}
for_each_masked_form = pytest.mark.parametrize("form", MASKED_FORMS.values(), ids=MASKED_FORMS)


@for_each_masked_form
@pytest.mark.parametrize("factor", [1, 1 + 2j])
def test_masked_data_are_excluded(form, factor):
    data = form(np.where(IS_MASKED, -999, factor * VALUES), IS_MASKED)
    mask = np.arange(6) != 2
    expected = np.sum(abs(factor * VALUES)[~IS_MASKED & mask] ** 2) / 2
    assert Gaussian(IDENTITY, data, 1, mask=mask)(ZEROS) == pytest.approx(expected, rel=1e-5)


@for_each_masked_form
@pytest.mark.parametrize("name", ["blank", "background", "mask"])
def test_masked_parameter_excludes_datum(form, name):
    arguments = {"blank": 3 * VALUES, "background": VALUES, "mask": np.ones(GRID.shape)}
    expected = Transmission(IDENTITY, VALUES, **arguments | {"mask": ~IS_MASKED})
    arguments[name] = form(arguments[name], IS_MASKED)
    actual = Transmission(IDENTITY, VALUES, **arguments)
    assert actual(ZEROS) == expected(ZEROS)
    np.testing.assert_array_equal(actual.mask, ~IS_MASKED)


@for_each_masked_form
def test_masked_entries_elsewhere_never_become_numbers(form):
    masked = form(VALUES, IS_MASKED)
    np.testing.assert_array_equal(np.isnan(IDENTITY(masked)), IS_MASKED)
    np.testing.assert_array_equal(Mask(GRID, form(1 + ZEROS, IS_MASKED)).mask, ~IS_MASKED)
    with pytest.raises(ValueError, match="`psf` must be finite"):
        Blur(GRID, masked)
    with pytest.raises(ValueError, match="`mean` must be finite"):
        mj.priors.Gaussian(VALUES, masked)


def test_masked_scalar_is_refused():
    with pytest.raises(ValueError, match="`std` must be positive and finite"):
        Gaussian(IDENTITY, VALUES, np.ma.masked)


def test_ccd_data_without_mask():
    assert Gaussian(IDENTITY, CCDData(VALUES, unit="adu"), 1).mask is None


def test_masked_row_beside_tracer_is_nan():
    row = np.ma.masked_equal([1, -999], -999)
    stack_rows = jax.jit(lambda traced: Identity(mj.Grid((2, 2)))([traced, row]))
    np.testing.assert_array_equal(stack_rows(np.ones(2)), [[1, 1], [1, np.nan]])


DIMENSIONS = ("time", "lat", "lon")
CUBE = xr.DataArray(
    1 + abs(noise((3, 3, 3))), dict.fromkeys(DIMENSIONS, 0.1 * np.arange(1, 4)), DIMENSIONS
)
CUBE_IDENTITY = Identity(mj.Grid(CUBE.shape))


@given(st.permutations(DIMENSIONS), st.integers(0, 3))
def test_xarray_fields_are_aligned_by_name(dimensions, ndim):
    field = CUBE.max(dimensions[ndim:]).transpose(*dimensions[:ndim])
    mask = field >= field.median()
    likelihood = Transmission(CUBE_IDENTITY, CUBE, field, 2 * field, mask=mask)
    expected = field.broadcast_like(CUBE).transpose(*DIMENSIONS).values
    assert likelihood.blank.shape == (CUBE.shape if ndim else ())
    np.testing.assert_allclose(likelihood.blank, expected, rtol=1e-6)
    np.testing.assert_allclose(likelihood.background, 2 * expected, rtol=1e-6)
    np.testing.assert_array_equal(likelihood.mask, expected >= float(field.median()))


def test_lists_of_xarray_objects_are_aligned():
    frames = [CUBE[0].drop_vars("time"), CUBE[1].T, CUBE[2]]
    likelihood = Gaussian(CUBE_IDENTITY, frames, CUBE[0].T)
    np.testing.assert_allclose(likelihood.data, CUBE, rtol=1e-6)
    np.testing.assert_allclose(likelihood.std[2], CUBE[0], rtol=1e-6)
    likelihood = Gaussian(CUBE_IDENTITY, CUBE, [frame.T for frame in CUBE])
    np.testing.assert_allclose(likelihood.std, CUBE, rtol=1e-6)


def test_xarray_bounds_are_aligned_with_each_other():
    prior, likelihood = mj.priors.Gaussian(CUBE), Gaussian(CUBE_IDENTITY, CUBE, 1)
    low, high = mj.Posterior(prior, likelihood, bounds=(CUBE, CUBE.T)).bounds
    np.testing.assert_array_equal(low, high)


def test_darcy_sources_are_aligned_with_active_cells():
    grid, active = mj.Grid((3, 3)), CUBE[0] > 0
    for source in CUBE.transpose("lon", "time", "lat"), [frame.T for frame in CUBE]:
        darcy = mj.operators.Darcy(grid, [[0.5, 0.5]], source, active=active)
        np.testing.assert_allclose(darcy.experiment.source, CUBE, rtol=1e-6)
    with pytest.raises(ValueError, match="`source` has dimensions"):
        mj.operators.Darcy(grid, [[0.5, 0.5]], CUBE[0].rename(lat="y"), active=active)


def test_coordinates_match_across_precisions():
    std = CUBE.assign_coords(lat=CUBE.lat.astype("f4"))
    np.testing.assert_allclose(Gaussian(CUBE_IDENTITY, CUBE, std).std, CUBE, rtol=1e-6)


@pytest.mark.parametrize(
    ("std", "message"),
    [
        (CUBE.rename(lat="y"), r"`std` has dimensions \('time', 'y', 'lon'\), but `data` has"),
        (CUBE[:, ::-1], "different coordinates along 'lat'"),
        (CUBE.assign_coords(lon=CUBE.lon + 0.05), "different coordinates along 'lon'"),
        (CUBE[:1], r"`std` \(length 1\) and `data` \(length 3\)"),
    ],
)
def test_mismatched_labels_are_named(std, message):
    with pytest.raises(ValueError, match=message):
        Gaussian(CUBE_IDENTITY, CUBE, std)


def test_flat_and_dark_fields_are_aligned_with_counts():
    rng = np.random.default_rng(0)
    counts = xr.DataArray(rng.uniform(20, 30, (3, 4, 4)), dims=("angle", "row", "column"))
    flat = xr.DataArray(rng.uniform(40, 50, (4, 4)), dims=("row", "column"))
    dark = xr.DataArray(rng.uniform(0, 5, (2, 4, 4)), dims=("frame", "row", "column"))
    expected = -np.log((counts - dark.mean("frame")) / (flat - dark.mean("frame")))
    np.testing.assert_allclose(mj.operators.line_integrals(counts, flat.T, dark.T), expected, 1e-5)


@pytest.mark.parametrize("prior_class", [mj.priors.Gaussian, mj.priors.Laplace, mj.priors.Cauchy])
def test_prior_mean_is_aligned_with_scales(prior_class):
    mean = xr.DataArray(np.arange(9.0).reshape(3, 3), dims=("lat", "lon"))
    np.testing.assert_array_equal(prior_class(1 + mean, mean=mean.T).mean, mean)
