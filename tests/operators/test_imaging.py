"""Fourier samples, resampling and heat."""

import jax
import numpy as np
import pytest
import scipy.ndimage
import xarray as xr
from skimage import transform

import mapjax as mj
from mapjax.operators import Blur, Downsample, Fourier, Heat, Sense, Upsample, check, coil_maps

from ..oracles import noise, photograph


def complex_noise(shape, seed=0):
    return noise(shape, seed) + 1j * noise(shape, seed + 1)


def centred(u, ndim):
    axes = range(-ndim, 0)
    return np.fft.fftshift(np.fft.fftn(np.fft.ifftshift(u, axes), axes=axes, norm="ortho"), axes)


@pytest.mark.parametrize("shape", [(6, 7), (3, 10, 5)])
def test_fourier_and_sense(shape):
    grid, u, maps = mj.Grid(shape), complex_noise(shape), complex_noise((2, *shape), 2)
    mask = noise(shape) > 0
    np.testing.assert_allclose(Fourier(grid)(u.astype(">c16")), centred(u, u.ndim), atol=1e-5)
    sense, y = Sense(grid, maps, mask), complex_noise(maps.shape, 4)
    np.testing.assert_allclose(sense(u), mask * centred(maps * u, u.ndim), atol=1e-5)
    assert np.vdot(y, sense(u)) == pytest.approx(np.vdot(sense.adjoint(y), u), rel=1e-4)
    check(sense)


def test_a_real_operator_acts_on_both_parts():
    grid, u, psf = mj.Grid((6, 7)), complex_noise((6, 7)), noise((3, 2))
    both = Fourier(grid) @ Blur(grid, psf)
    np.testing.assert_allclose(both(u), centred(scipy.ndimage.convolve(u, psf), 2), atol=1e-5)
    check(both, at=u)


def test_coil_maps():
    grid = mj.Grid((64, 64))
    rows, columns = np.moveaxis(grid.centres, -1, 0)
    maps = np.stack([np.cos(rows) * np.exp(1j * columns), np.sin(rows) * np.exp(-2j * rows)])
    kspace = centred(maps * (1 + photograph(64)), 2)
    assert np.median(abs(coil_maps(1e-9 * kspace) - maps)) < 2e-3
    with pytest.raises(ValueError, match="not fully sampled"):
        coil_maps(kspace * (np.arange(64) % 2))


def test_resampling():
    grid, u = mj.Grid((6, 8), 0.5, 1.0), noise((6, 8))
    down, up = Downsample(grid, (3, 2)), Upsample(grid, 2)
    np.testing.assert_allclose(down(u), transform.downscale_local_mean(u, (3, 2)), atol=1e-6)
    np.testing.assert_allclose(up(u), np.kron(u, np.ones((2, 2))), atol=1e-6)
    assert down.output_grid == mj.Grid((2, 4), (1.5, 1), 1.0)
    check(Downsample(up.output_grid, 4) @ up)
    with pytest.raises(ValueError, match="does not divide"):
        Downsample(grid, 4)


@pytest.mark.parametrize(("boundary", "mode"), [("neumann", "reflect"), ("periodic", "wrap")])
def test_heat_is_a_gaussian_blur(boundary, mode):
    grid, u = mj.Grid((32, 40), (0.1, 0.05)), noise((32, 40))
    expected = scipy.ndimage.gaussian_filter(u, (2, 4), mode=mode, truncate=7)
    np.testing.assert_allclose(Heat(grid, 0.02, boundary)(u), expected, atol=1e-5)


def test_heat_leaks_through_cold_edges():
    grid = mj.Grid(50)
    u = np.sin(np.pi * grid.axes[0])
    np.testing.assert_allclose(Heat(grid, 0.1, "dirichlet")(u), np.exp(-0.1 * np.pi**2) * u, 1e-4)


@pytest.mark.parametrize("mask_shape", [(7,), (6, 1), (1, 6, 7), (3, 6, 7), (3, 1, 7), ()])
def test_kspace_masks_broadcast(mask_shape):
    grid, u, maps = mj.Grid((6, 7)), complex_noise((6, 7)), complex_noise((3, 6, 7), 2)
    mask = np.random.default_rng(1).random(mask_shape) < 0.6
    expected = mask * centred(maps * u, 2)
    np.testing.assert_allclose(Sense(grid, maps, mask)(u), expected, atol=1e-5)
    apply_traced = jax.jit(lambda mask: Sense(grid, maps, mask)(u))
    np.testing.assert_allclose(apply_traced(mask), expected, atol=1e-5)
    if mask.ndim <= 2:
        np.testing.assert_array_equal(Fourier(grid, mask).mask, np.broadcast_to(mask, grid.shape))


def test_phase_encode_mask_on_square_grid_needs_axis():
    grid, lines = mj.Grid((6, 6)), np.arange(6) % 2
    message = r"`mask\[:, None\]` for axis 0 or `mask\[None, :\]` for axis 1"
    with pytest.raises(ValueError, match=message):
        Fourier(grid, lines)
    with pytest.raises(ValueError, match=message):
        Sense(grid, np.ones((2, 6, 6)), lines)
    maps = xr.DataArray(np.ones((2, 6, 6)), dims=("coil", "y", "x"))
    sense = Sense(grid, maps, xr.DataArray(lines, dims="y"))
    np.testing.assert_array_equal(sense.fourier.mask, np.tile(lines[:, None], 6))


def test_masked_calibration_sample_is_named():
    kspace = np.ma.masked_array(complex_noise((2, 8, 8)))
    kspace[1, 4, 4] = np.ma.masked
    with pytest.raises(ValueError, match="`kspace` has NaN, inf or masked entries"):
        coil_maps(list(kspace), 4)
