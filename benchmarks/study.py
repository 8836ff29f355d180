"""Problems with a known answer, on which a choice of the prior's scale can be scored."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import interpolate, ndimage
from skimage import data, transform

import mapjax as mj
from mapjax.operators import disc_psf, gaussian_psf, line_psf

from .photographs import photograph

PRIORS: dict[str, Callable[[mj.Grid, float], Any]] = {
    "total variation": mj.priors.TotalVariation,
    "Besov": lambda grid, scale: mj.priors.Besov(grid, 1.0, scale),
    "shift-invariant Haar": lambda grid, scale: mj.priors.ShiftInvariant(
        mj.priors.Besov(grid, 1.0, scale, wavelet="haar", levels=3)
    ),
}
PHOTOGRAPHS = ["camera", "astronaut", "brick", "chelsea", "coffee", "coins", "moon", "rocket"]
# Each PSF, with a relative error in its size. The line also turns, by 2.9° for each 10%.
BLURS: dict[str, Callable[[float], Any]] = {
    "Gaussian": lambda error: gaussian_psf(1.5 * (1 + error), radius=7),
    "disc": lambda error: disc_psf(4 * (1 + error)),
    "line": lambda error: line_psf(11 * (1 + error), 0.5 + error / 2),
}
NOISES = [0.003, 0.01, 0.03]


class Problem(NamedTuple):
    family: str
    label: str
    truth: np.ndarray
    likelihood: Any

    def posterior(self, prior: str, scale: float) -> mj.Posterior:
        return mj.Posterior(PRIORS[prior](mj.Grid(self.truth.shape), scale), self.likelihood)

    def decibels(self, estimate: Any) -> float:
        """The peak signal-to-noise ratio."""
        return float(-10 * np.log10(np.mean(abs(np.asarray(estimate) - self.truth) ** 2)))


def find_best_psnr(
    build_posterior: Callable[[float], mj.Posterior],
    compute_psnr: Callable[[np.ndarray], float],
    start_scale: float,
) -> float:
    """Sweep half octaves of the scale each way until the PSNR has fallen, and return its peak."""
    scores, start = {}, None
    for indices in range(20), range(-1, -28, -1):
        solution = start
        for index in indices:
            posterior = build_posterior(start_scale * 2 ** (index / 2))
            solution = mj.solve(posterior, init=solution, progress=False)
            scores[index], start = compute_psnr(solution.value), start or solution
            if scores[index] < max(scores.values()) - 0.15:
                break
    curve = interpolate.CubicSpline(*np.transpose(sorted(scores.items())))
    return float(curve(np.linspace(min(scores), max(scores), 500)).max())


@functools.cache
def picture(name: str, side: int) -> np.ndarray:
    """The middle of a photograph, at half its resolution if that fills the square."""
    if name == "phantom":
        return transform.resize(data.shepp_logan_phantom(), (side, side), anti_aliasing=True)
    image = photograph(name)
    if min(image.shape) >= 2 * side:
        image = transform.downscale_local_mean(image, 2)
    top, left = (np.array(image.shape) - side) // 2
    return image[top : top + side, left : left + side]


def blurred(name: str, blur: str, std: float, side: int, boundary: str, error: float) -> Problem:
    # One shape of PSF means one compilation.
    psfs = BLURS[blur](0), BLURS[blur](error)
    true, believed = (np.pad(psf, [((15 - n) // 2,) * 2 for n in psf.shape]) for psf in psfs)
    truth, mode = picture(name, side), "wrap" if boundary == "periodic" else "reflect"
    photo = _noisy(ndimage.convolve(truth, true, mode=mode), std)
    forward = mj.operators.Blur(mj.Grid(truth.shape), believed, boundary)
    likelihood = mj.likelihoods.Gaussian(forward, photo, std)
    family = f"blur, PSF off by {error:+.0%}" if error else "blur"
    return Problem(family, f"{name}, {blur}, {std}", truth, likelihood)


def unblurred(name: str, std: float, side: int) -> Problem:
    truth = picture(name, side)
    identity = mj.operators.Identity(mj.Grid(truth.shape))
    likelihood = mj.likelihoods.Gaussian(identity, _noisy(truth, std), std)
    return Problem("noise", f"{name}, {std}", truth, likelihood)


def photographs(side: int, boundary: str, shift: int = 0, error: float = 0) -> Iterator[Problem]:
    """Each photograph once, with blurs and noise levels in turn from the `shift`th on."""
    for i, name in enumerate(PHOTOGRAPHS):
        blur, std = list(BLURS)[(i + shift) % 3], NOISES[(i + i // 3 + 2 * shift) % 3]
        yield blurred(name, blur, std, side, boundary, error)


def problems(side: int = 128) -> Iterator[Problem]:
    """Those with Gaussian noise."""
    grid, gaussian = mj.Grid((side, side)), mj.likelihoods.Gaussian
    yield from photographs(side, "reflect")
    yield from photographs(side, "periodic", 1)
    for shift, error in enumerate([-0.1, 0.05, 0.1]):
        yield from photographs(side, "reflect", shift, error)
    for name, std in ("camera", 0.1), ("chelsea", 0.05), ("coffee", 0.02):
        yield unblurred(name, std, side)
    for name, std in ("phantom", 0.002), ("phantom", 0.01), ("camera", 0.002), ("coins", 0.005):
        radon, sinogram = _scan(name, side)
        likelihood = gaussian(radon, _noisy(sinogram, std), std)
        yield Problem("CT", f"{name}, {std}", picture(name, side), likelihood)
    radius = np.linalg.norm(grid.centres - 0.5, axis=-1)
    mask = (
        np.random.default_rng(0).random(grid.shape) < 1 / (1 + (radius / 0.22) ** 2) ** 1.2 + 0.05
    )
    fourier = mj.operators.Fourier(grid, mask)
    for name, std in ("phantom", 0.01), ("phantom", 0.05), ("camera", 0.02), ("chelsea", 0.03):
        truth = picture(name, side) * np.exp(1j * grid.centres.sum(-1))
        kspace = mask * _noisy(np.asarray(fourier(truth)), std)
        yield Problem("MRI", f"{name}, {std}", truth, gaussian(fourier, kspace, std))


def counts(side: int = 128) -> Iterator[Problem]:
    """Those with Poisson noise."""
    grid, random = mj.Grid((side, side)), np.random.default_rng(0)
    blur = mj.operators.Blur(grid, gaussian_psf(1.5))
    for name, peak in ("camera", 30), ("coffee", 1000):
        truth, forward = picture(name, side), mj.operators.Blur(grid, peak * blur.psf)
        likelihood = mj.likelihoods.Poisson(forward, random.poisson(forward(truth)))
        yield Problem("counts", f"{name}, blur, peak {peak}", truth, likelihood)
    truth, forward = picture("astronaut", side), mj.operators.Blur(grid, [[50]])
    likelihood = mj.likelihoods.Poisson(forward, random.poisson(50 * truth))
    yield Problem("counts", "astronaut, peak 50", truth, likelihood)
    for name, blank in ("phantom", 3000), ("camera", 30_000):
        radon, sinogram = _scan(name, side)
        readings = random.poisson(blank * np.exp(-sinogram))
        likelihood = mj.likelihoods.Transmission(radon, readings, blank)
        yield Problem("counts", f"{name}, CT, blank {blank}", picture(name, side), likelihood)


def _scan(name: str, side: int) -> tuple[Any, np.ndarray]:
    """45 views. The data come from a finer grid, so that the model is not exact."""
    angles, detectors = np.arange(45) * np.pi / 45, 3 * side // 2
    fine = mj.operators.Radon(mj.Grid((2 * side,) * 2), angles, 2 * detectors)
    views = np.asarray(fine(np.kron(picture(name, side), np.ones((2, 2)))))
    radon = mj.operators.Radon(mj.Grid((side, side)), angles, detectors)
    return radon, views.reshape(45, detectors, 2).mean(-1)


def _noisy(clean: np.ndarray, std: float) -> np.ndarray:
    real, imaginary = std * np.random.default_rng(clean.size + round(1e3 * std)).normal(
        size=(2, *clean.shape)
    )
    if np.iscomplexobj(clean):
        return (clean + real + 1j * imaginary).astype(np.complex64)
    return (clean + real).astype(np.float32)
