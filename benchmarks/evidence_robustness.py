"""How `tune` chooses a Matérn prior when the errors of the data are not white noise."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import equinox as eqx
import numpy as np
from scipy import ndimage, optimize

import mapjax as mj
from mapjax.operators import disc_psf, gaussian_psf, line_psf

from . import degradations
from .timing import print_header, print_row
from .tuning_cases import IMAGES, crop_image, draw_log_uniform

PSF_SIDE = 21  # One PSF shape means one compilation.
ANGLES = np.arange(60) * np.pi / 60
NOISE_ERRORS = ["white", "correlated", "resampled", "quantised"]
ERRORS = {
    "denoising": [*NOISE_ERRORS, "JPEG"],
    "blur": 2 * [*NOISE_ERRORS, "JPEG", "wide PSF", "narrow PSF"],
    "CT": NOISE_ERRORS[:3],
    "sky": [*NOISE_ERRORS[:3], "wide PSF", "narrow PSF"],
}
NOISE_LEVELS = ["stated", "estimated", "free"]
REPEAT_COUNTS = {"denoising": 4, "blur": 4, "CT": 2, "sky": 3}


class Case(NamedTuple):
    """A problem, its truth, and the `baseline` that a user has without solving it."""

    operator: str
    error: str
    noise_level: str
    truth: np.ndarray
    baseline: np.ndarray
    posterior: mj.Posterior

    def tune(self, method: str | None) -> mj.Posterior:
        free = ("std", "length", "mean", "noise") if self.noise_level == "free" else None
        return mj.tune(self.posterior, free=free, method=method, progress=False)

    def compute_psnr(self, estimate: np.ndarray) -> float:
        return float(-10 * np.log10(np.mean((np.asarray(estimate) - self.truth) ** 2)))


def generate_cases(split: str, operator: str, repeat_count: int) -> Iterator[Case]:
    """Yield `repeat_count` cases for each error of `operator` and each kind of noise level."""
    combinations = itertools.product(range(repeat_count), ERRORS[operator], NOISE_LEVELS)
    for index, (_, error, noise_level) in enumerate(combinations):
        rng = np.random.default_rng(
            [list(IMAGES).index(split), list(ERRORS).index(operator), index]
        )
        truth = crop_image(str(rng.choice(IMAGES[split])), rng)
        if operator == "CT":
            truth = truth.reshape(len(truth) // 2, 2, -1, 2).mean((1, 3))
        elif operator == "sky":
            truth = _simulate_sky(truth.shape, rng)
        grid = mj.Grid(truth.shape)
        forward, clean, std = _simulate_measurement(operator, error, grid, truth, rng)
        data = _add_error(clean, error, std, rng).astype(np.float32)
        # A user who states the level knows that of the sensor, not that of later processing.
        std = mj.estimate_noise(data) if noise_level == "estimated" else std
        prior = mj.priors.Matern(grid, rng.choice([0.5, 1.0, 1.5]), 0.1, 1.0, boundary="neumann")
        likelihood = mj.likelihoods.Gaussian(forward, data, max(std, 1e-4 * data.std()))
        baseline = forward.fbp(data) if operator == "CT" else data
        yield Case(operator, error, noise_level, truth, baseline, mj.Posterior(prior, likelihood))


def _simulate_measurement(
    operator: str, error: str, grid: mj.Grid, truth: np.ndarray, rng: np.random.Generator
) -> tuple[mj.operators.AbstractOperator, np.ndarray, float]:
    """Return the operator that the user assumes, the noiseless data, and the noise level."""
    if operator == "denoising":
        return mj.operators.Identity(grid), truth, draw_log_uniform(0.02, 0.1, rng)
    if operator == "CT":
        radon = mj.operators.Radon(grid, ANGLES, round(1.5 * len(truth)))
        clean = np.asarray(radon(truth), float)
        return radon, clean, draw_log_uniform(0.005, 0.05, rng) * clean.std()
    build_psf = [
        lambda width: gaussian_psf(width, radius=PSF_SIDE // 2),
        lambda width: disc_psf(2 * width),
        lambda width: line_psf(5 * width, 0.0),
        _build_moffat_psf,
    ][3 if operator == "sky" else rng.choice(3, p=[0.5, 0.3, 0.2])]
    width = rng.uniform(1, 2.2)
    factor = 1 + rng.uniform(0.05, 0.2) * {"wide PSF": 1, "narrow PSF": -1}.get(error, 0)
    true_psf, psf = (np.asarray(build_psf(x), float) for x in (width, factor * width))
    psf = np.pad(psf, [((PSF_SIDE - n) // 2,) * 2 for n in psf.shape])
    clean = ndimage.convolve(truth, true_psf)
    return mj.operators.Blur(grid, psf), clean, draw_log_uniform(0.002, 0.03, rng)


def _simulate_sky(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return 30 exponential profiles, from unresolved to 4 pixels in scale length."""
    sky = np.zeros(shape)
    for _ in range(30):
        offsets = np.indices(shape) - rng.integers(shape)[:, None, None]
        profile = np.exp(-np.hypot(*offsets) / draw_log_uniform(0.4, 4, rng))
        sky += draw_log_uniform(1, 100, rng) * profile / profile.sum()
    return sky


def _build_moffat_psf(width: float) -> np.ndarray:
    radius = np.hypot(*(np.indices((PSF_SIDE, PSF_SIDE)) - PSF_SIDE // 2))
    psf = (1 + (radius / (2.3 * width)) ** 2) ** -3
    return psf / psf.sum()


def _add_error(clean: np.ndarray, error: str, std: float, rng: np.random.Generator) -> np.ndarray:
    if error == "correlated":
        return degradations.add_correlated_noise(clean, std, rng.uniform(0.5, 1.5), rng)
    if error == "resampled":
        zoom, order = rng.uniform(1, 2), int(rng.choice([1, 3]))
        return degradations.add_resampled_noise(clean, std, zoom, order, rng)
    noisy = clean + std * rng.normal(size=clean.shape)
    if error == "JPEG":
        return degradations.compress_jpeg(noisy, int(rng.integers(50, 96)))
    return degradations.quantise(noisy, rng.uniform(1, 5) * std) if error == "quantised" else noisy


def score_case(case: Case) -> tuple[float, float, float, float]:
    """Return the PSNR of the baseline, of the evidence, of the default, and of the best `std`."""
    plain, default = case.tune("evidence"), case.tune(None)

    def compute_psnr(posterior: mj.Posterior, log_factor: float = 0.0) -> float:
        std = np.float32(np.exp(log_factor)) * np.asarray(posterior.prior.std)
        scaled = eqx.tree_at(lambda p: p.prior.std, posterior, std)
        return case.compute_psnr(mj.solve(scaled, max_steps=500, throw=False, progress=False).value)

    def find_best_psnr(posterior: mj.Posterior) -> float:
        result = optimize.minimize_scalar(
            lambda log_factor: -compute_psnr(posterior, log_factor),
            bounds=(-9, 4),
            options={"xatol": 0.1},
        )
        return -result.fun

    scores = [compute_psnr(plain), compute_psnr(default)]
    # The reference has the best `std` at either of the two lengths, so neither rule can game it.
    is_changed = bool(default.prior.length != plain.prior.length)
    best = max(*scores, *map(find_best_psnr, [default, plain][: 1 + is_changed]))
    return case.compute_psnr(case.baseline), *scores, best


def measure_robustness(split: str = "test") -> None:
    print("\nTuning a Matérn prior: dB below the best `std` (median / 95th percentile / worst),")
    print("and cases that are worse than the input although some `std` gains 1 dB\n")
    rows = [
        (case.operator, case.error, case.noise_level, score_case(case))
        for operator, repeat_count in REPEAT_COUNTS.items()
        for case in generate_cases(split, operator, repeat_count)
    ]
    print_header("Cases", "Count", '`method="evidence"`', "Worse", "Default", "Worse")
    errors = dict.fromkeys(ERRORS["blur"])
    for label in (*ERRORS, *errors, *NOISE_LEVELS, "all"):
        baseline, *scores, best = np.transpose(
            [row[3] for row in rows if label in (*row[:3], "all")]
        )
        cells = []
        for score in scores:
            losses = np.quantile(best - score, [0.5, 0.95, 1])
            worse_count = np.sum((score < baseline) & (best > baseline + 1))
            cells += [" / ".join(f"{loss:.2f}" for loss in losses), worse_count]
        print_row(label, len(best), *cells)
