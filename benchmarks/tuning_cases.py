"""Seeded reconstruction problems with realistic data errors, in two sets that share no image."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage import transform

import mapjax as mj
from mapjax.operators import disc_psf, gaussian_psf, line_psf

from . import degradations
from .photographs import photograph
from .study import PRIORS

SIDE = 128
PSF_SIDE = 17  # One PSF shape means one compilation.
IMAGES = {
    "development": [
        "camera",
        "chelsea",
        "coins",
        "brick",
        "immunohistochemistry",
        "text",
        "cell",
        "grass",
        "horse",
    ],
    "test": [
        "astronaut",
        "coffee",
        "moon",
        "rocket",
        "gravel",
        "retina",
        "hubble_deep_field",
        "page",
        "shepp_logan_phantom",
    ],
}
_NOISE_ERRORS = ["white", "correlated", "resampled", "quantised", "saturated"]
_PSF_ERRORS = ["wide PSF", "narrow PSF", "measured PSF"]
# Deblurring is the most common task and the most sensitive one, so it is listed twice.
OPERATORS_AND_ERRORS = [
    *itertools.product(["denoising"], [*_NOISE_ERRORS, "JPEG", "demosaiced"]),
    *itertools.product(["blur"] * 2, [*_NOISE_ERRORS, "JPEG", "demosaiced", *_PSF_ERRORS]),
    *itertools.product(["CT"], [*_NOISE_ERRORS, "geometry"]),
    *itertools.product(["MRI"], ["white", "correlated", "quantised"]),
]


class Case(NamedTuple):
    """A problem, its truth, and the `baseline` that a user has without solving it."""

    operator: str
    error: str
    prior: str
    description: str
    truth: np.ndarray
    baseline: np.ndarray
    likelihood: mj.likelihoods.Gaussian

    def build_posterior(self, scale: float) -> mj.Posterior:
        return mj.Posterior(PRIORS[self.prior](mj.Grid(self.truth.shape), scale), self.likelihood)

    def compute_psnr(self, estimate: np.ndarray) -> float:
        return float(-10 * np.log10(np.mean(abs(np.asarray(estimate) - self.truth) ** 2)))


def generate_cases(split: str, seed: int = 0) -> Iterator[Case]:
    """Yield one case for each prior and each entry of OPERATORS_AND_ERRORS."""
    combinations = itertools.product(PRIORS, OPERATORS_AND_ERRORS)
    for index, (prior, (operator, error)) in enumerate(combinations):
        rng = np.random.default_rng([list(IMAGES).index(split), seed, index])
        name = str(rng.choice(IMAGES[split]))
        truth = crop_image(name, rng)
        description, truth, baseline, forward, data = _SIMULATORS[operator](truth, error, rng)
        data = data.astype(np.complex64 if np.iscomplexobj(data) else np.float32)
        likelihood = mj.likelihoods.Gaussian(forward, data, mj.estimate_noise(data))
        yield Case(operator, error, prior, f"{name}, {description}", truth, baseline, likelihood)


def crop_image(name: str, rng: np.random.Generator) -> np.ndarray:
    """Return a random square of the image, downscaled to 160 to 320 pixels on its shorter side."""
    image = photograph(name)
    factor = max(round(min(image.shape) / rng.uniform(160, 320)), 1)
    rows, columns = np.array(image.shape) // factor * factor
    image = transform.downscale_local_mean(image[:rows, :columns], factor)
    top, left = rng.integers(np.array(image.shape) - SIDE + 1)
    return image[top : top + SIDE, left : left + SIDE]


def draw_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _degrade(
    clean: np.ndarray, error: str, std: float, rng: np.random.Generator
) -> tuple[str, np.ndarray]:
    """Return a description, and `clean` with noise of level `std` and this kind of `error`."""
    label, noisy = f"noise {std:.2g}", rng.normal(clean, std)
    match error:
        case "correlated":
            width = rng.uniform(0.5, 1.5)
            noisy = degradations.add_correlated_noise(clean, std, width, rng)
            return f"{label}, width {width:.2f}", noisy
        case "resampled":
            zoom, order = rng.uniform(1, 2), int(rng.choice([1, 3]))
            noisy = degradations.add_resampled_noise(clean, std, zoom, order, rng)
            return f"{label}, zoom {zoom:.2f}, order {order}", noisy
        case "demosaiced":
            return f"{label}, demosaiced", degradations.add_demosaiced_noise(clean, std, rng)
        case "JPEG":
            quality = int(rng.integers(50, 96))
            return f"{label}, quality {quality}", degradations.compress_jpeg(noisy, quality)
        case "quantised":
            step = std * rng.uniform(2, 6)
            return f"{label}, step {step:.2g}", degradations.quantise(noisy, step)
        case "saturated":
            fraction = rng.uniform(0.01, 0.05)
            return f"{label}, {fraction:.0%} clipped", degradations.saturate(noisy, fraction)
    return label, noisy


def _simulate_denoising(truth: np.ndarray, error: str, rng: np.random.Generator) -> tuple:
    description, data = _degrade(truth, error, draw_log_uniform(0.02, 0.1, rng), rng)
    return description, truth, data, mj.operators.Identity(mj.Grid(truth.shape)), data


def _simulate_blur(truth: np.ndarray, error: str, rng: np.random.Generator) -> tuple:
    kind = "shake" if error == "measured PSF" else str(rng.choice(["Gaussian", "disc", "line"]))
    size, angle = rng.uniform(1, 2), rng.uniform(0, np.pi)
    if kind == "shake":
        deviation = rng.uniform(0.1, 0.3)
        true_psf, psf = degradations.simulate_camera_shake(PSF_SIDE, deviation, rng)
        error = str(rng.choice(["white", "demosaiced"]))
    else:
        deviation = {"wide PSF": 1, "narrow PSF": -1}.get(error, 0) * rng.uniform(0.05, 0.2)
        true_psf, psf = (_build_psf(kind, s, angle) for s in (size, size * (1 + deviation)))
    blurred = ndimage.convolve(truth, true_psf)
    std = draw_log_uniform(0.003, 0.01 if kind == "shake" else 0.03, rng)
    description, data = _degrade(blurred, error, std, rng)
    description = f"{kind} {size:.1f}, PSF error {deviation:+.0%}, {description}"
    return description, truth, data, mj.operators.Blur(mj.Grid(truth.shape), psf), data


def _build_psf(kind: str, size: float, angle: float) -> np.ndarray:
    match kind:
        case "Gaussian":
            psf = gaussian_psf(size, radius=PSF_SIDE // 2)
        case "disc":
            psf = disc_psf(2.25 * size)
        case _:
            psf = line_psf(6 * size, angle)
    return np.pad(np.asarray(psf, float), [((PSF_SIDE - n) // 2,) * 2 for n in psf.shape])


def _simulate_ct(truth: np.ndarray, error: str, rng: np.random.Generator) -> tuple:
    """45 views, projected on a finer grid so that the model is never exact."""
    angles, detector_count = np.arange(45) * np.pi / 45, 3 * SIDE // 2
    axis_shift = rng.uniform(0.2, 0.6) if error == "geometry" else 0
    fine_centre = detector_count - 0.5 + 2 * axis_shift
    fine = mj.operators.Radon(
        mj.Grid((2 * SIDE,) * 2), angles, 2 * detector_count, centre=fine_centre
    )
    views = np.asarray(fine(np.kron(truth, np.ones((2, 2)))), float)
    sinogram = views.reshape(len(angles), detector_count, 2).mean(-1)
    description, data = _degrade(sinogram, error, draw_log_uniform(0.001, 0.01, rng), rng)
    radon = mj.operators.Radon(mj.Grid(truth.shape), angles, detector_count)
    baseline = np.asarray(radon.fbp(data))
    return f"axis error {axis_shift:.1f}, {description}", truth, baseline, radon, data


def _simulate_mri(truth: np.ndarray, error: str, rng: np.random.Generator) -> tuple:
    """Variable-density samples of a field with a smooth phase."""
    grid = mj.Grid(truth.shape)
    radius = np.linalg.norm(grid.centres - 0.5, axis=-1)
    mask = rng.random(grid.shape) < 1 / (1 + (radius / 0.22) ** 2) ** 1.2 + 0.05
    fourier, truth = mj.operators.Fourier(grid, mask), truth * np.exp(1j * grid.centres.sum(-1))
    kspace, std = np.asarray(fourier(truth)), draw_log_uniform(0.01, 0.05, rng)

    description, real = _degrade(kspace.real, error, std, rng)
    data = mask * (real + 1j * _degrade(kspace.imag, error, std, rng)[1])
    return description, truth, np.asarray(fourier.adjoint(data)), fourier, data


_SIMULATORS = {
    "denoising": _simulate_denoising,
    "blur": _simulate_blur,
    "CT": _simulate_ct,
    "MRI": _simulate_mri,
}
