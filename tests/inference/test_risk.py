"""`tune` under priors that keep edges, beside the scale that the truth would pick."""

import equinox as eqx
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import data, restoration, transform
from tqdm import tqdm

import mapjax as mj
from mapjax.inference.tuning.scaling import ScaleFamily
from mapjax.inference.tuning.search import find_crossing
from mapjax.inference.tuning.trials import Probe, TrialSequence
from mapjax.likelihoods import Gaussian

GRID = mj.Grid((128, 128))
TRUTH = transform.downscale_local_mean(data.camera() / 255, 2)[30:158, 60:188]
PSF = np.asarray(mj.operators.gaussian_psf(1.5, radius=7))
LINE = mj.Grid(2000)
STEPS = np.repeat(np.random.default_rng(0).normal(size=20), 100)


def noisy(clean, std):
    return np.random.default_rng(1).normal(clean, std).astype(np.float32)


def deblurring(scale=1e-4, std=0.01, psf=PSF):
    photo = noisy(ndimage.convolve(TRUTH, PSF, mode="wrap"), 0.01)
    likelihood = Gaussian(mj.operators.Blur(GRID, psf, "periodic"), photo, std=std)
    return mj.Posterior(mj.priors.TotalVariation(GRID, scale), likelihood)


def denoising(scale=1.0, std=0.3, signal=None):
    signal = noisy(STEPS, 0.3) if signal is None else signal
    prior = mj.priors.Besov(LINE, 0.5, scale, wavelet="haar", levels=5)
    return mj.Posterior(prior, Gaussian(mj.operators.Identity(LINE), signal, std=std))


def decibels(estimate, truth):
    return -10 * np.log10(np.mean(abs(np.asarray(estimate) - truth) ** 2))


def loss(posterior, truth):
    """In dB, beside the best of the scales within a factor of 8."""

    def score(factor):
        other = eqx.tree_at(lambda p: p.prior.scale, posterior, factor * posterior.prior.scale)
        return decibels(mj.solve(other, progress=False).value, truth)

    return max(map(score, (1 / 8, 1 / 2, 2, 8))) - score(1)


def weight(posterior):
    """Of the prior beside the data, which is all that the estimate depends on."""
    return float(posterior.potential.std**2 / posterior.prior.scale)


@given(st.floats(-15, 15), st.floats(0.01, 0.5))
def test_search_finds_crossing(position, slope):
    index, is_root = find_crossing(lambda i: np.exp(np.arcsinh(slope * (position - i))))
    assert is_root
    assert index == pytest.approx(position, abs=0.05)


def test_search_leaves_initial_plateau_and_stops_at_final_one():
    assert find_crossing(lambda i: np.nan if i < 3 else 2.0 ** (5.25 - i)) == (5.25, True)
    assert find_crossing(lambda i: np.nan if i > 3 else 2) == (3.5, False)
    assert find_crossing(lambda i: np.nan) == (0, False)


def test_degrees_of_freedom_of_threshold_count_nonzero_coefficients():
    family = ScaleFamily(denoising(), 1, jax.random.key(0))
    nonzero_count = np.count_nonzero(mj.solve(family.build_posterior(1)).coefficients)
    probes = (Probe(denoising(), jax.random.key(seed)) for seed in range(20))
    trials = (TrialSequence(family, probe, tqdm(disable=True)).get_trial(1) for probe in probes)
    assert 200 < nonzero_count < 1800
    # The finite perturbation adds a few.
    assert np.mean([trial.dof.sum() for trial in trials]) == pytest.approx(nonzero_count, rel=0.1)


def test_deblurring_finds_the_best_scale_and_beats_the_wiener_filter():
    posterior = mj.tune(deblurring(scale=1.0, std=1.0), free=("scale", "noise"))
    assert posterior.potential.std == pytest.approx(0.01, rel=0.05)
    assert loss(posterior, TRUTH) < 0.3
    peer = restoration.unsupervised_wiener(np.asarray(posterior.potential.data), PSF, rng=0)[0]
    assert decibels(mj.solve(posterior).value, TRUTH) > decibels(peer, TRUTH) + 1.5


def test_the_given_scale_and_noise_play_no_part():
    starts = (1e-4, 0.01), (1e-10, 0.005), (1e2, 0.02)
    weights = [weight(mj.tune(deblurring(*start))) for start in starts]
    np.testing.assert_allclose(weights, weights[0], rtol=0.05)


def test_a_wrong_psf_is_survived():
    posterior = mj.tune(deblurring(psf=mj.operators.gaussian_psf(1.65, radius=7)))
    assert loss(posterior, TRUTH) < 0.5


def test_tuning_takes_the_steps_of_a_few_solves(monkeypatch):
    steps = []

    def counting(*arguments, **options):
        solution = mj.solve(*arguments, **options)
        steps.append(int(solution.steps))
        return solution

    monkeypatch.setattr("mapjax.inference.tuning.solution_path.solve", counting)
    posterior = mj.tune(deblurring(scale=1e2))
    assert 0 < sum(steps) < 6 * mj.solve(posterior).steps


@pytest.mark.parametrize("stated", [0.15, 0.3, 0.6])
def test_denoising_survives_a_wrong_noise_level(stated):
    assert loss(mj.tune(denoising(std=stated)), STEPS) < 0.3


@given(st.sampled_from([1e-8, 1e8]), st.floats(-3, 3))
def test_units_do_not_matter(unit, decades):
    other = denoising(unit * 10**decades, 0.3 * unit, unit * noisy(STEPS, 0.3))
    expected = unit * float(mj.tune(denoising()).prior.scale)
    assert float(mj.tune(other).prior.scale) == pytest.approx(expected, rel=0.01)


def test_each_method_meets_its_definition():
    posterior = mj.tune(denoising(), method="discrepancy")
    assert posterior.potential(mj.solve(posterior).value) == pytest.approx(1000, rel=0.03)

    def stein(posterior):
        solution = mj.solve(posterior)
        return posterior.potential(solution.value) + np.count_nonzero(solution.coefficients)

    lowest = min(stein(denoising(scale)) for scale in np.geomspace(1e-3, 1e-1, 30))
    assert stein(mj.tune(denoising(), method="sure")) < 1.02 * lowest
    assert loss(mj.tune(denoising(), method="gcv"), STEPS) < 0.5


def test_only_what_is_free_changes():
    posterior = mj.tune(denoising(scale=0.125, std=30), free="noise")
    assert posterior.prior.scale == 0.125
    assert posterior.potential.std == pytest.approx(0.3, rel=0.1)
    assert mj.tune(denoising(std=0.25)).potential.std == 0.25


def test_counts_are_held_out():
    rates = 30 * np.exp(STEPS / 2)
    counts = np.random.default_rng(2).poisson(rates)
    likelihood = mj.likelihoods.Poisson(mj.operators.Identity(LINE), counts)
    assert loss(mj.tune(mj.Posterior(mj.priors.TotalVariation(LINE, 1e4), likelihood)), rates) < 0.7


def test_exact_data_are_restored():
    blur = deblurring().potential.forward
    disc = 1.0 * (np.linalg.norm(GRID.centres - 0.5, axis=-1) < 0.3)
    posterior = mj.Posterior(deblurring().prior, Gaussian(blur, blur(disc), std=0.01))
    assert decibels(mj.solve(mj.tune(posterior)).value, disc) > decibels(blur(disc), disc) + 6
    np.testing.assert_allclose(mj.solve(mj.tune(denoising(signal=STEPS))).value, STEPS, atol=0.01)


def test_data_without_signal_give_the_mean():
    posterior = mj.tune(denoising(signal=noisy(0 * STEPS, 0.3)))
    assert np.std(mj.solve(posterior).value) < 0.03
    assert not np.any(mj.solve(mj.tune(denoising(signal=np.zeros(2000, "f")))).value)


def test_bad_input_is_named():
    posterior, identity = denoising(), mj.operators.Identity(LINE)
    prior, gaussian = posterior.prior, posterior.potential
    counts = mj.Posterior(prior, mj.likelihoods.Poisson(identity, np.ones(2000)))
    hidden = mj.Posterior(prior, Gaussian(identity, STEPS, 1, mask=np.zeros(2000)))
    calls = {
        "`free` must": (posterior, {"free": "length"}),
        "`method` must": (posterior, {"method": "evidence"}),
        "needs Gaussian noise": (counts, {"method": "sure"}),
        "every term is a Gaussian": (counts, {"free": "noise"}),
        "`potential` must": (mj.Posterior(prior, lambda u: u @ u), {}),
        "CauchyDifference": (mj.Posterior(mj.priors.CauchyDifference(LINE, 1), gaussian), {}),
        "leaves no data": (hidden, {}),
        "Correct `std`": (denoising(std=30), {"method": "discrepancy"}),
        "show no noise": (denoising(signal=np.zeros(2000, "f")), {"free": "noise"}),
    }
    for message, (model, options) in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mj.tune(model, **options)


def _kspace():
    radius = np.linalg.norm(GRID.centres - 0.5, axis=-1)
    fourier = mj.operators.Fourier(GRID, np.random.default_rng(0).random(GRID.shape) < 0.1 / radius)
    noise = noisy(np.zeros((2, 128, 128)), 0.03)
    kspace = fourier(TRUTH) + fourier.mask * (noise[0] + 1j * noise[1])
    return mj.Posterior(mj.priors.TotalVariation(GRID, 1), Gaussian(fourier, kspace, 0.03)), TRUTH


def _scan():
    radon = mj.operators.Radon(GRID, np.arange(30) * np.pi / 30, 192)
    likelihood = Gaussian(radon, noisy(radon(TRUTH), 0.005), 0.005)
    return mj.Posterior(mj.priors.TotalVariation(GRID, 1), likelihood, (0, None)), TRUTH


def _on_a_line(potential, prior=None):
    return mj.Posterior(prior or mj.priors.TotalVariation(LINE, 1e3), potential), STEPS


def _correlated():
    grid, lags = mj.Grid(400), abs(np.subtract.outer(np.arange(400), np.arange(400)))
    covariance, truth = 0.1 * 0.6**lags, STEPS[::5]
    signal = np.random.default_rng(0).multivariate_normal(truth, covariance)
    likelihood = Gaussian(mj.operators.Identity(grid), signal, covariance=covariance)
    return mj.Posterior(mj.priors.TotalVariation(grid, 1e3), likelihood), truth


def _photons():
    counts = np.random.default_rng(0).poisson(50 * TRUTH)
    likelihood = mj.likelihoods.Poisson(mj.operators.Identity(GRID), counts)
    return mj.Posterior(mj.priors.Besov(GRID, 1.0, 1.0), likelihood), 50 * TRUTH


def _two_sensors():
    identity, seen = mj.operators.Identity(LINE), np.arange(2000) % 3 == 0
    gappy = np.where(seen, np.random.default_rng(5).normal(STEPS, 0.1), np.nan)
    return _on_a_line(denoising().potential + Gaussian(identity, gappy, 0.1, mask=seen))


MODELS = {
    "k-space": _kspace,
    "bounded scan": _scan,
    "correlated noise": _correlated,
    "two sensors": _two_sensors,
    "photons": _photons,
    "white noise": lambda: _on_a_line(
        mj.likelihoods.WhiteNoise(mj.operators.Identity(LINE), noisy(STEPS, 0.3), 0.3 / 2000**0.5)
    ),
    "nonlinear": lambda: _on_a_line(
        Gaussian(lambda u: u + 0.3 * jax.numpy.sin(u), noisy(STEPS + 0.3 * np.sin(STEPS), 0.3), 0.3)
    ),
    "shift-invariant": lambda: _on_a_line(
        denoising().potential, mj.priors.ShiftInvariant(denoising().prior)
    ),
    "p = 1.5": lambda: _on_a_line(
        denoising().potential, mj.priors.Besov(LINE, 1.0, 1e3, p=1.5, wavelet="haar", levels=5)
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODELS)
def test_other_models(name):
    posterior, truth = MODELS[name]()
    assert loss(mj.tune(posterior), truth) < 0.7


@pytest.mark.exhaustive
def test_sparse_regression_in_float64(x64):
    random = np.random.default_rng(0)
    matrix, truth = random.normal(size=(500, 800)), 1.0 * (np.arange(800) < 15)
    likelihood = Gaussian(mj.operators.Matrix(matrix), random.normal(matrix @ truth, 0.1), 1e3)
    posterior = mj.Posterior(mj.priors.Laplace(np.ones(800)), likelihood)
    posterior = mj.tune(posterior, free=("scale", "noise"))
    assert posterior.prior.rates.dtype == np.float64
    assert posterior.potential.std == pytest.approx(0.1, rel=0.3)
    np.testing.assert_allclose(mj.solve(posterior).value, truth, atol=0.05)
