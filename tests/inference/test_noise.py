import io

import numpy as np
import pytest
import xarray as xr
from astropy.nddata import CCDData
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from skimage import data, transform

import mapjax as mj
from mapjax.inference.noise import noise_level

CAMERA = data.camera() / 255


def noisy(clean, std, seed=0):
    return np.random.default_rng(seed).normal(clean, std)


@given(st.floats(0.01, 0.3), st.sampled_from([1e-8, 1, 1e8]), st.integers(0, 99))
def test_a_photograph_in_any_units(std, unit, seed):
    photo = (unit * noisy(CAMERA, std, seed)).astype(np.float32)
    assert mj.estimate_noise(photo) == pytest.approx(unit * std, rel=0.07)


def test_a_sinogram_with_stripes():
    offsets, angles = np.meshgrid(np.arange(-64, 64), np.linspace(0, np.pi, 90))
    discs = [(60, 0), (20, 30), (8, -45)]
    chords = (r**2 - (offsets - x * np.cos(angles + r)) ** 2 for r, x in discs)
    sinogram = sum(2 * np.sqrt(np.maximum(c, 0)) for c in chords) + noisy(np.zeros(128), 1, seed=1)
    assert mj.estimate_noise(noisy(sinogram, 0.1)) == pytest.approx(0.1, rel=0.07)


@pytest.mark.parametrize("shape", [(5000,), (1, 5000), (9, 701), (129, 255, 3), (31, 32, 33)])
def test_any_shape(shape):
    step = np.indices(shape).sum(0) > sum(shape) / 2
    assert mj.estimate_noise(noisy(step, 0.02)) == pytest.approx(0.02, rel=0.07)


def test_what_is_not_noise_does_not_count():
    photo, random = noisy(CAMERA, 0.05), np.random.default_rng(1).random(CAMERA.shape)
    spoilt = {
        "hot pixels": np.where(random < 0.01, 1e3, photo),
        "saturation": np.minimum(photo, 0.7),
        "padding": np.pad(photo, 300),
        "gaps": np.where(random < 0.5, np.nan, photo),
        "masked array": np.ma.masked_equal(np.where(random < 0.3, 9, photo), 9),
        "list of masked rows": list(np.ma.masked_equal(np.where(random < 0.3, 9, photo), 9)),
        "CCDData": CCDData(np.where(random < 0.3, 9, photo), mask=random < 0.3, unit="adu"),
    }
    for name, image in spoilt.items():
        assert mj.estimate_noise(image) == pytest.approx(0.05, rel=0.07), name
    seen = random < 0.4
    assert mj.estimate_noise(photo * seen, mask=seen) == pytest.approx(0.05, rel=0.07)
    assert mj.estimate_noise(np.ones((40, 40))) == 0


def test_complex_data_give_the_level_of_each_part():
    image = noisy(CAMERA, 0.05) + 1j * noisy(CAMERA.T, 0.05, seed=1)
    assert mj.estimate_noise(image) == pytest.approx(0.05, rel=0.07)
    hidden = np.ma.array(np.where(CAMERA > 0.6, 0, image), mask=CAMERA > 0.6)
    assert mj.estimate_noise(hidden) == pytest.approx(0.05, rel=0.07)


def test_arrays_as_users_have_them():
    pixels = np.clip(noisy(data.camera()[::4, ::4], 8), 0, 255).astype(np.uint8)
    expected = mj.estimate_noise(pixels.astype(float))
    for form in pixels, pixels.astype(">u2"), np.asfortranarray(pixels, ">f4"), pixels.tolist():
        assert mj.estimate_noise(form) == pytest.approx(expected)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="`data` has 5 usable values"):
        mj.estimate_noise(np.arange(5))
    with pytest.raises(ValueError, match="`data` has 0 usable values"):
        mj.estimate_noise(np.full((20, 20), np.nan))
    with pytest.raises(ValueError, match="`mask` has shape"):
        mj.estimate_noise(CAMERA, mask=np.ones(3, bool))
    for wrong in "photo.png", [[1, 2], [3]], None:
        with pytest.raises(TypeError, match="`data`"):
            mj.estimate_noise(wrong)


@pytest.mark.parametrize(
    ("offset", "std", "dtype"),
    [(1e6, 1e-3, "f8"), (-1e12, 0.05, "f8"), (3e9, 4, "u4"), (1e15, 9, "i8"), (1e5, 0.05, "f4")],
)
def test_large_offset(offset, std, dtype):
    image = noisy(offset + 20 * std * CAMERA, std).astype(dtype)
    assert mj.estimate_noise(image) == pytest.approx(std, rel=0.07)


def test_large_complex_offset():
    image = noisy(1e9 + CAMERA, 0.05) + 1j * noisy(CAMERA - 1e8, 0.05, seed=1)
    assert mj.estimate_noise(image) == pytest.approx(0.05, rel=0.07)


@given(
    st.floats(-2, 0.7),
    st.sampled_from([(40_000,), (190, 211), (33, 35, 37), (120, 120, 3)]),
    st.sampled_from([(1, 0), (0.37, 100), (-1e-8, 0)]),
    st.integers(0, 99),
)
def test_sparse_counts_with_any_gain_and_offset(log_rate, shape, calibration, seed):
    (gain, offset), rate = calibration, 10**log_rate
    image = offset + gain * np.random.default_rng(seed).poisson(rate, shape)
    level = noise_level(image)
    assert level.value == pytest.approx(abs(gain) * rate**0.5, rel=0.1)
    assert 0.7 * level.value < level.low < level.value < level.high < 1.3 * level.value


@pytest.mark.parametrize("rate", [0.02, 0.2, 1])
def test_sparse_counts_with_padding_outliers_and_gaps(rate):
    rng = np.random.default_rng(2)
    counts, uniform = rng.poisson(rate, (240, 240)), rng.random((240, 240))
    images = {
        "padding": np.pad(counts, (50, 131)),
        "hot pixels": np.where(uniform < 0.002, 4095, counts),
        "gaps": np.where(uniform < 0.3, np.nan, counts),
        "varying rate": rng.poisson(rate * CAMERA / CAMERA.mean()),
    }
    for name, image in images.items():
        assert mj.estimate_noise(image) == pytest.approx(rate**0.5, rel=0.1), name


@pytest.mark.parametrize("std", [0.25, 0.4, 0.7])
@pytest.mark.parametrize("level_count", [1, 6, 60])
def test_coarse_quantisation(std, level_count):
    clean = level_count * np.add.outer(np.linspace(0, 0.6, 200), np.linspace(0, 0.4, 230))
    image = np.round(noisy(clean, std))
    assert mj.estimate_noise(image) == pytest.approx(np.std(image - clean), rel=0.12)


def test_noise_free_piecewise_constant_data():
    phantom = data.shepp_logan_phantom()
    steps = np.repeat([0, 3, 1, 7, 2], 45)
    for image in phantom, phantom[::3, ::3], phantom - 0.2, data.horse(), np.eye(50), steps:
        assert mj.estimate_noise(image) < 1e-6
    mosaic = np.kron(np.random.default_rng(0).random((9, 9)), np.ones((11, 11)))
    assert mj.estimate_noise(mosaic) < 3e-3


@pytest.mark.parametrize("quality", [1, 10, 50, 75])
def test_jpeg_has_at_least_about_its_rounding_error(quality):
    buffer = io.BytesIO()
    Image.fromarray(ndimage.gaussian_filter(data.camera(), 2)).save(buffer, "JPEG", quality=quality)
    assert 0.2 < mj.estimate_noise(np.asarray(Image.open(buffer))) < 1


def simulate_kspace(std):
    """Eight coils' complete k-space of a 160 × 192 phantom, with noise."""
    grid = mj.Grid((160, 192))
    rows, columns = np.moveaxis(grid.centres, -1, 0)
    angles = np.arange(8)[:, None, None] * np.pi / 4
    maps = np.exp((1 + 2j) * (rows * np.sin(angles) + columns * np.cos(angles)))
    images = (
        transform.resize(data.shepp_logan_phantom(), grid.shape)
        * maps
        / np.linalg.norm(maps, axis=0)
    )
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(images, (1, 2)), norm="ortho"), (1, 2))
    return noisy(kspace.real, std) + 1j * noisy(kspace.imag, std, seed=1)


UNIFORM = np.random.default_rng(3).random((160, 192))
RADIUS = np.hypot(*np.meshgrid(np.linspace(-1, 1, 192), np.linspace(-1, 1, 160)))
KSPACE_MASKS = {
    "random": UNIFORM < 0.15,
    "rows": (UNIFORM[:, :1] < 0.25) | (RADIUS[:, 96:97] < 0.1),
    "columns": (np.arange(192) % 4 == 0) | (RADIUS[80] < 0.1),
    "variable density": UNIFORM * (1 + (RADIUS / 0.2) ** 2) < 1,
    "partial Fourier": np.arange(192) < 120,
}


@pytest.mark.parametrize("name", KSPACE_MASKS)
def test_zero_filled_kspace(name):
    kspace, mask = simulate_kspace(0.04), KSPACE_MASKS[name]
    estimate = mj.estimate_noise(mask * kspace)
    assert estimate == pytest.approx(0.04, rel=0.1)
    assert mj.estimate_noise(kspace, mask=mask) == estimate
    assert mj.estimate_noise(np.round(200 * mask * kspace)) == pytest.approx(8, rel=0.1)
    parts = mask * np.stack([kspace.real, kspace.imag])
    assert noise_level(parts).value == estimate


def test_zeros_of_signed_quantised_noise_are_data():
    image = np.round(noisy(np.zeros((128, 128)), 0.4))
    assert mj.estimate_noise(image) == pytest.approx(image.std(), rel=0.05)
    assert mj.estimate_noise(image + 1j * image.T) == pytest.approx(image.std(), rel=0.05)


def test_mask_is_aligned_by_dimension_name():
    is_valid = np.arange(512) < 100
    image = xr.DataArray(noisy(CAMERA, np.where(is_valid, 0.2, 0.02)[:, None]), dims=("y", "x"))
    estimate = mj.estimate_noise(image, mask=xr.DataArray(is_valid, dims="y"))
    assert estimate == pytest.approx(0.2, rel=0.1)


@pytest.mark.parametrize("missing_fraction", [0.1, 0.25])
def test_steep_field_with_scattered_gaps(missing_fraction):
    rng = np.random.default_rng(0)
    rows, columns = np.indices((128, 128))
    observed = rng.normal(np.sin(rows / 9) + np.cos(columns / 7), 1e-3)
    mask = rng.random(observed.shape) > missing_fraction
    assert mj.estimate_noise(observed, mask=mask) == pytest.approx(1e-3, rel=0.2)
