"""`tune` under convex priors, with errors that are not white, offsets, and users' own priors."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from skimage import color, data, transform

import mapjax as mj
from benchmarks import degradations
from mapjax.inference.tuning.bands import FrequencyBands
from mapjax.inference.tuning.block_spectrum import estimate_block_spectrum
from mapjax.inference.tuning.holdout import _assign_folds
from mapjax.inference.tuning.psf_error import has_monotonic_transfer
from mapjax.likelihoods import Gaussian
from mapjax.operators import Blur, Identity, gaussian_psf

from ..oracles import thinned

GRID = mj.Grid((96, 96))
TRUTH = transform.downscale_local_mean(color.rgb2gray(data.astronaut()), 2)[20:116, 60:156]
PSF = np.asarray(gaussian_psf(1.4, radius=7), float)
BLURRED = ndimage.convolve(TRUTH, PSF)
LINE = mj.Grid(1024)
STEPS = np.repeat(np.random.default_rng(0).normal(size=16), 64)
NOISY_STEPS = np.random.default_rng(1).normal(STEPS, 0.3)
PRIORS = {
    "total variation": mj.priors.TotalVariation(LINE, 1),
    "Besov": mj.priors.Besov(LINE, 0.5, 1, wavelet="haar", levels=4),
    "shift-invariant": mj.priors.ShiftInvariant(
        mj.priors.Besov(LINE, 0.5, 1, wavelet="haar", levels=4)
    ),
}
USUAL_PRIORS = thinned(PRIORS, lambda name: name != "shift-invariant")


def compute_psnr(estimate, truth=TRUTH):
    return -10 * np.log10(np.mean((np.asarray(estimate, float) - truth) ** 2))


def compute_loss(tuned, truth=TRUTH, get_scale=lambda posterior: posterior.prior.scale):
    """Return the dB below the best of the octaves around the tuned scale."""
    scores = {}
    for factor in 1, 1 / 2, 1 / 4, 2, 4:
        posterior = eqx.tree_at(get_scale, tuned, factor * get_scale(tuned))
        scores[factor] = compute_psnr(mj.solve(posterior, tol=5e-3).value, truth)
    return max(scores.values()) - scores[1]


def tune_total_variation(forward, observed):
    likelihood = Gaussian(forward, observed, mj.estimate_noise(observed))
    return mj.tune(mj.Posterior(mj.priors.TotalVariation(GRID, 1), likelihood))


def simulate_blur(error, rng):
    """Return the assumed PSF and the data."""
    match error:
        case "JPEG":
            return PSF, degradations.compress_jpeg(rng.normal(BLURRED, 0.005), 60)
        case "correlated":
            return PSF, degradations.add_correlated_noise(BLURRED, 0.01, 0.9, rng)
        case "resampled":
            return PSF, degradations.add_resampled_noise(BLURRED, 0.02, 1.5, 3, rng)
        case "demosaiced":
            return PSF, degradations.add_demosaiced_noise(BLURRED, 0.01, rng)
    true_psf, measured_psf = degradations.simulate_camera_shake(15, 0.25, rng)
    blurred = ndimage.convolve(TRUTH, true_psf)
    return measured_psf, degradations.add_demosaiced_noise(blurred, 0.004, rng)


@pytest.mark.parametrize("error", ["JPEG", "correlated", "resampled", "demosaiced", "camera shake"])
def test_deblurring_allows_for_error(error):
    psf, observed = simulate_blur(error, np.random.default_rng(2))
    tuned = tune_total_variation(Blur(GRID, psf), observed)
    assert compute_loss(tuned) < 1
    assert compute_psnr(mj.solve(tuned).value) > compute_psnr(observed) + 1


def test_exact_psf_and_low_noise_are_trusted():
    psf = np.asarray(mj.operators.disc_psf(7), float)
    observed = np.random.default_rng(2).normal(ndimage.convolve(TRUTH, psf), 5e-4)
    assert compute_loss(tune_total_variation(Blur(GRID, psf), observed)) < 0.7


@pytest.mark.parametrize("std", [0.002, 0.01])
@pytest.mark.parametrize("image", [data.camera, data.coins, data.text])
def test_wide_psf_does_no_harm(image, std):
    truth = transform.resize(image() / 255, GRID.shape)
    observed = np.random.default_rng(2).normal(ndimage.convolve(truth, PSF), std)
    tuned = tune_total_variation(Blur(GRID, gaussian_psf(1.65, radius=7)), observed)
    assert compute_psnr(mj.solve(tuned).value, truth) > compute_psnr(observed, truth)


@given(st.floats(1.5, 4), st.floats(0, np.pi))
def test_only_gaussian_transfer_is_monotonic(size, angle):
    psfs = gaussian_psf(size), mj.operators.disc_psf(size), mj.operators.line_psf(4 * size, angle)
    assert [has_monotonic_transfer(np.asarray(psf)) for psf in psfs] == [True, False, False]


@pytest.mark.parametrize("error", ["JPEG", "correlated", "demosaiced", "quantised"])
def test_denoising_allows_for_error(error):
    rng = np.random.default_rng(3)
    observed = {
        "JPEG": degradations.compress_jpeg(rng.normal(TRUTH, 0.08), 70),
        "correlated": degradations.add_correlated_noise(TRUTH, 0.08, 0.8, rng),
        "demosaiced": degradations.add_demosaiced_noise(TRUTH, 0.06, rng),
        "quantised": degradations.quantise(rng.normal(TRUTH, 0.04), 0.16),
    }[error]
    assert compute_loss(tune_total_variation(Identity(GRID), observed)) < 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("likelihood_class", [mj.likelihoods.Laplace, mj.likelihoods.StudentT])
@pytest.mark.parametrize("error", ["JPEG", "correlated"])
def test_holdout_allows_for_correlated_error(error, likelihood_class):
    psf, observed = simulate_blur(error, np.random.default_rng(2))
    likelihood = likelihood_class(Blur(GRID, psf), observed, 0.01)
    tuned = mj.tune(mj.Posterior(mj.priors.TotalVariation(GRID, 1), likelihood))
    assert compute_psnr(mj.solve(tuned).value) > compute_psnr(observed) + 1


@pytest.mark.parametrize("error", ["white", "JPEG", "correlated", "resampled", "demosaiced"])
def test_only_correlated_noise_is_held_out_in_blocks(error):
    rng = np.random.default_rng(2)
    observed = rng.normal(BLURRED, 0.02) if error == "white" else simulate_blur(error, rng)[1]
    likelihood = mj.likelihoods.Laplace(Blur(GRID, PSF), observed, 0.01)
    folds = _assign_folds(likelihood, np.ones(GRID.shape, bool), jax.random.key(0))
    is_blockwise = np.array_equal(folds, np.kron(folds[::4, ::4], np.ones((4, 4))))
    assert is_blockwise == (error != "white")


@given(st.integers(0, 2**16), st.floats(0.6, 1.2))
def test_block_spectrum_separates_white_from_correlated_noise(seed, width):
    rng = np.random.default_rng(seed)
    white = estimate_block_spectrum(rng.normal(TRUTH, 0.1), 1e-6)
    assert white.is_white
    assert white.variances[-3:].mean() == pytest.approx(0.01, rel=0.3)
    correlated = degradations.add_correlated_noise(TRUTH, 0.2, width, rng)
    assert not estimate_block_spectrum(correlated, 1e-6).is_white


def test_clipped_texture_with_white_noise_is_white():
    texture = transform.downscale_local_mean(data.grass() / 255, 2)[:128, :128]
    noisy = (np.random.default_rng(seed).normal(texture, 0.05) for seed in range(10))
    spectra = (estimate_block_spectrum(degradations.saturate(y, 0.03), 1e-6) for y in noisy)
    assert sum(spectrum.is_white for spectrum in spectra) >= 9


@pytest.mark.parametrize("shape", [(1, 5), (2, 700), (1, 31, 57), (2, 3, 16, 9, 20)])
def test_bands_partition_energy(shape):
    values, bands = np.random.default_rng(0).normal(size=shape), FrequencyBands(shape)
    assert bands.sum_by_band(bands.compute_coefficients(values) ** 2).sum() == pytest.approx(
        np.sum(values**2)
    )
    assert np.all(np.diff(bands.frequencies) > 0)


def restore_steps(prior, offset=0.0, unit=1.0):
    likelihood = Gaussian(Identity(LINE), unit * (NOISY_STEPS + offset), 0.3 * unit)
    estimate = mj.solve(mj.tune(mj.Posterior(prior, likelihood))).value
    return np.asarray(estimate, float) / unit - offset


@pytest.mark.parametrize("name", USUAL_PRIORS)
@given(offset=st.floats(-3e3, 3e3), unit=st.sampled_from([1e-8, 1, 1e8]))
def test_result_is_invariant_to_offset_and_unit(name, offset, unit):
    difference = restore_steps(PRIORS[name], offset, unit) - restore_steps(PRIORS[name])
    assert np.sqrt(np.mean(difference**2)) < 0.01


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PRIORS)
def test_result_is_invariant_to_large_offset_in_float64(name, x64):
    prior = jax.tree.map(lambda x: jnp.asarray(x, float) if eqx.is_array(x) else x, PRIORS[name])
    difference = restore_steps(prior, 1e8) - restore_steps(prior)
    assert np.sqrt(np.mean(difference**2)) < 0.01


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_free_noise_level_is_found_in_any_unit(unit):
    likelihood = Gaussian(Identity(LINE), unit * NOISY_STEPS, 1.0)
    tuned = mj.tune(mj.Posterior(PRIORS["total variation"], likelihood), free=("scale", "noise"))
    assert tuned.potential.std / unit == pytest.approx(0.3, rel=0.1)
    assert compute_psnr(mj.solve(tuned).value / unit, STEPS) > compute_psnr(NOISY_STEPS, STEPS) + 8


def test_mean_moves_only_if_free_and_never_under_sparse_prior():
    likelihood = Gaussian(Identity(LINE), NOISY_STEPS + 50, 0.3)
    posterior = mj.Posterior(PRIORS["Besov"], likelihood)
    expected = stats.mstats.winsorize(NOISY_STEPS, 0.1).mean() + 50
    assert mj.tune(posterior).prior.mean == pytest.approx(expected, abs=0.01)
    assert mj.tune(posterior, free="scale").prior.mean == 0
    assert mj.tune(posterior, free="mean").prior.scale == 1
    sparse = mj.Posterior(mj.priors.Laplace(np.ones(1024)), likelihood)
    assert mj.tune(sparse).prior.mean == 0
    with pytest.raises(ValueError, match='`free` has "mean"'):
        mj.tune(sparse, free="mean")


@pytest.mark.parametrize("name", USUAL_PRIORS)
def test_tuned_posterior_deserialises_into_template(name, tmp_path):
    template = mj.Posterior(PRIORS[name], Gaussian(Identity(LINE), NOISY_STEPS, 1.0))
    tuned = mj.tune(template, free=("scale", "mean", "noise"))
    eqx.tree_serialise_leaves(tmp_path / "posterior.eqx", tuned)
    assert eqx.tree_equal(eqx.tree_deserialise_leaves(tmp_path / "posterior.eqx", template), tuned)
    assert tuned.prior.scale != 1


@pytest.mark.parametrize("free", [None, ("scale", "noise")])
def test_elastic_net_is_tuned(free):
    prior = mj.priors.Independent.like(PRIORS["Besov"], lambda x: abs(x) + x**2 / 200)
    tuned = mj.tune(mj.Posterior(prior, Gaussian(Identity(LINE), NOISY_STEPS, 0.3)), free=free)
    assert compute_loss(tuned, STEPS, lambda posterior: posterior.prior.scales) < 0.3


def test_nonconvex_custom_law_is_refused():
    prior = mj.priors.Independent.like(PRIORS["Besov"], lambda x: 2 * jnp.log1p(abs(x)))
    with pytest.raises(TypeError, match=r"Independent.* is not convex"):
        mj.tune(mj.Posterior(prior, Gaussian(Identity(LINE), NOISY_STEPS, 0.3)))


class SparseWavelets(mj.priors.AbstractPrior):
    """A user's prior, whose scale has an unusual name and comes after another parameter."""

    decay: jax.Array
    inverse_width: jax.Array | None
    mean: jax.Array
    shape = LINE.shape
    law = PRIORS["Besov"].law

    def synthesis(self):
        basis = PRIORS["Besov"].transform
        scales = self.decay ** basis.depth().astype(self.decay.dtype)
        rate = 1 if self.inverse_width is None else self.inverse_width
        return mj.priors.Expansion(basis, scales / rate, self.shape)


def test_scale_of_user_prior_is_found():
    likelihood = Gaussian(Identity(LINE), NOISY_STEPS, 0.3)
    prior = SparseWavelets(jnp.asarray(1.5), jnp.asarray(1e4), jnp.asarray(0.0))
    tuned = mj.tune(mj.Posterior(prior, likelihood))
    assert tuned.prior.decay == 1.5
    assert compute_loss(tuned, STEPS, lambda posterior: posterior.prior.inverse_width) < 0.3
    with pytest.raises(TypeError, match="no field that scales"):
        mj.tune(mj.Posterior(SparseWavelets(prior.decay, None, prior.mean), likelihood))
