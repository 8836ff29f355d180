"""Ratios of ball masses tend to exp(I(b) − I(a)), for both kinds of prior and their posteriors."""

import numpy as np
from matplotlib.axes import Axes
from panels import B10, BESOV, GAUSSIAN, KEY, L2, RANKS, bars, draw
from skimage import data

import mapjax as mj


def plot(axes: Axes, curve: mj.modes.RatioCurve, label: str) -> None:
    colour = bars(axes, curve.radii, curve.log_ratios, label=label)
    axes.axhline(curve.limit, color=colour, linestyle="--", label="its I(b) − I(a)")
    axes.set_ylabel("log μ(B(a)) − log μ(B(b))")
    print(f"{label}: {curve.log_ratios.value[-1]:.3f} at the last radius, limit {curve.limit:.3f}")


def compare(
    axes: Axes, prior: mj.priors.AbstractPrior, norm: mj.small_ball.Lp, radii: np.ndarray
) -> None:
    observed = mj.operators.Matrix(np.eye(5, len(RANKS)))
    posterior = mj.Posterior(prior, mj.likelihoods.Gaussian(observed, RANKS[:5] ** -2, 0.5))
    for label, measure in [("prior", prior), ("posterior", posterior)]:
        plot(axes, mj.modes.ratio_curve(measure, RANKS**-3, 0, radii, norm=norm, key=KEY), label)


def gaussian(axes: Axes) -> None:
    """Gaussian, in ℓ²"""
    compare(axes, GAUSSIAN, L2, np.geomspace(3, 0.02, 10))


def besov(axes: Axes) -> None:
    """Besov B₁², in B₁⁰"""
    compare(axes, BESOV, B10, np.geomspace(3, 1e-7, 16))


def photograph(axes: Axes) -> None:
    """Besov deblurring: the MAP beside the truth"""
    grid, truth = mj.Grid((64, 64)), data.camera().reshape(64, 8, 64, 8).mean((1, 3)) / 255
    blur = mj.operators.Blur(grid, mj.operators.gaussian_psf(1.0))
    photo = blur(truth) + 0.01 * np.random.default_rng(0).normal(size=grid.shape)
    prior = mj.priors.Besov(grid, 1.0, 1e-3)
    posterior = mj.Posterior(prior, mj.likelihoods.Gaussian(blur, photo, 0.01))
    radii, norm = np.geomspace(3e-3, 1e-6, 8), mj.small_ball.L2(grid)
    curve = mj.modes.ratio_curve(posterior, mj.solve(posterior), truth, radii, norm=norm, key=KEY)
    plot(axes, curve, "posterior")


draw(__doc__, "ratios.png", [gaussian, besov, photograph])
