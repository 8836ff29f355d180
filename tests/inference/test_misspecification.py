"""`tune` under a Gaussian prior, when the errors of the data are not white noise."""

import equinox as eqx
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage import data, transform

import mapjax as mj
from mapjax.inference.gaussian.periodogram import measure_convolution

from ..oracles import noise, thinned

GRID = mj.Grid((96, 96))
TRUTH = transform.downscale_local_mean(data.coins() / 255, 2)[20:116, 40:136]
PSF = np.asarray(mj.operators.gaussian_psf(1.4, radius=6), float)
BLURRED = ndimage.convolve(TRUTH, PSF)
CORRELATED_NOISE = ndimage.gaussian_filter(noise(GRID.shape), 0.8)
CORRELATED_NOISE *= 0.01 / CORRELATED_NOISE.std()
FREE_NOISE = ("std", "length", "mean", "noise")


def build_posterior(observed, std, psf=PSF, smoothness=1.0, mask=None):
    prior = mj.priors.Matern(GRID, smoothness, 0.1, 1.0, boundary="neumann")
    blur = mj.operators.Blur(GRID, psf)
    return mj.Posterior(prior, mj.likelihoods.Gaussian(blur, observed, std, mask=mask))


def compute_psnr(estimate):
    return -10 * np.log10(np.mean((np.asarray(estimate) - TRUTH) ** 2))


def compute_loss(tuned):
    """Return how many dB the best factor on the prior's `std` gains."""
    stds = np.asarray(tuned.prior.std) * np.float32(2) ** np.arange(-4, 5, dtype=np.float32)
    scores = [
        compute_psnr(mj.solve(eqx.tree_at(lambda p: p.prior.std, tuned, std)).value) for std in stds
    ]
    return max(scores) - scores[4]


@pytest.mark.parametrize(
    "noise_level", thinned(["stated", "estimated", "free", "nugget"], lambda x: x == "estimated")
)
def test_correlated_noise_is_not_taken_for_signal(noise_level):
    observed = BLURRED + CORRELATED_NOISE
    std = 0.01 if noise_level == "stated" else mj.estimate_noise(observed)
    free = {"free": FREE_NOISE, "nugget": ("std", "length", "mean", "nugget")}.get(noise_level)
    tuned = mj.tune(build_posterior(observed, std), free=free)
    assert compute_psnr(mj.solve(tuned).value) > compute_psnr(observed) + 1
    assert compute_loss(tuned) < 0.3
    if free:
        assert tuned.potential.std == pytest.approx(0.01, rel=0.3)


def test_explicit_evidence_method_is_not_corrected():
    observed = BLURRED + CORRELATED_NOISE
    posterior = build_posterior(observed, mj.estimate_noise(observed))

    def compute_log_evidence(tuned):
        return mj.laplace_approximation(tuned, mj.solve(tuned), key=jax.random.key(0)).log_evidence

    plain, default = mj.tune(posterior, method="evidence"), mj.tune(posterior)
    assert compute_log_evidence(plain) > compute_log_evidence(default) + 1000


def test_overestimated_psf_width():
    observed = BLURRED + 0.002 * noise(GRID.shape)
    tuned = mj.tune(build_posterior(observed, 0.002, mj.operators.gaussian_psf(1.68, radius=6)))
    assert compute_psnr(mj.solve(tuned).value) > compute_psnr(observed) + 1
    assert compute_loss(tuned) < 0.5


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["mask", "white prior", "free boundary", "fixed std"])
def test_correlated_noise_in_other_models(variant):
    observed, free = BLURRED + CORRELATED_NOISE, None
    mask = noise(GRID.shape, 3) < 2 if variant == "mask" else None
    posterior = build_posterior(observed, 0.001, mask=mask)
    if variant == "white prior":
        posterior = mj.Posterior(mj.priors.Gaussian(np.ones(GRID.shape)), posterior.potential)
    elif variant == "free boundary":
        posterior = mj.Posterior(mj.priors.Matern(GRID, 1.5, 0.1, 1.0), posterior.potential)
    elif variant == "fixed std":
        free = ("mean", "noise")
    tuned = mj.tune(posterior, free=free, progress=False)
    assert compute_psnr(mj.solve(tuned, progress=False).value) > compute_psnr(observed) + 1


@settings(max_examples=10)
@given(
    st.sampled_from([0.5, 1.5, 2.5]), st.floats(0.02, 0.2), st.floats(-3, -1), st.integers(0, 99)
)
def test_well_specified_models_keep_the_evidence_maximum(smoothness, length, log_std, seed):
    prior = mj.priors.Matern(GRID, smoothness, length, 1.0, boundary="neumann")
    clean = ndimage.convolve(np.asarray(prior.sample(jax.random.key(seed)), float), PSF)
    std = 10**log_std
    posterior = build_posterior(clean + std * noise(GRID.shape, seed), std, smoothness=smoothness)
    assert eqx.tree_equal(mj.tune(posterior), mj.tune(posterior, method="evidence"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("free", [None, FREE_NOISE])
def test_scattered_gaps_do_not_reject_a_well_specified_model(free):
    prior = mj.priors.Matern(GRID, 1.5, 0.1, 1.0, boundary="neumann")
    clean = ndimage.convolve(np.asarray(prior.sample(jax.random.key(7)), float), PSF)
    mask = noise(GRID.shape, 4) < 0.8
    posterior = build_posterior(clean + 0.01 * noise(GRID.shape), 0.01, smoothness=1.5, mask=mask)
    default, plain = (
        mj.tune(posterior, free=free, method=method, progress=False)
        for method in (None, "evidence")
    )
    assert eqx.tree_equal(default, plain)


@pytest.mark.exhaustive
@pytest.mark.parametrize("density", [0.003, 1])
def test_band_limited_signal_is_not_taken_for_noise(density):
    sources = noise(GRID.shape, 1) * (np.random.default_rng(2).random(GRID.shape) < density)
    truth = ndimage.gaussian_filter(sources, 1.5)
    observed = truth / truth.std() + 0.1 * noise(GRID.shape)
    tuned = mj.tune(build_posterior(observed, 0.1, np.ones((1, 1)), 2.5))
    assert np.std(mj.solve(tuned).value - truth / truth.std()) < 0.07


@settings(max_examples=5)
@given(st.floats(-8, 8), st.floats(-300, 300))
def test_correction_is_invariant_to_units_and_offset(log_unit, offset):
    observed, unit = BLURRED + CORRELATED_NOISE, 10**log_unit
    expected = mj.solve(mj.tune(build_posterior(observed, 0.002))).value
    tuned = mj.tune(build_posterior(unit * (observed + offset), unit * 0.002))
    np.testing.assert_allclose(mj.solve(tuned).value / unit - offset, expected, atol=0.005)


def test_periodogram_of_filtered_white_noise_equals_the_gain():
    kernel = np.array([[0.5, 0.3, 0.0], [0.1, 0.0, 0.1], [0.0, 0.0, 1.2]])
    observed = ndimage.convolve(3 * noise((300, 260)), kernel, mode="wrap")
    spectrum = measure_convolution(observed, kernel, [])
    z_scores = (spectrum.power / (9 * spectrum.gain) - 1) * np.sqrt(spectrum.sample_counts / 2)
    assert abs(z_scores.mean()) < 0.4
    assert 0.6 < z_scores.std() < 1.3
