"""Deconvolve Hyper Suprime-Cam galaxies with their measured PSFs and variances, under two priors.

The file is `data/hsc_cosmos_35.npz` of github.com/pmelchior/scarlet (MIT; Moolekamp and Melchior).
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import AsinhNorm

import mapjax as mj

PRIORS = {
    "Matérn": lambda grid, size: mj.priors.Matern(grid, smoothness=0.5, length=0.03, std=size),
    "Besov": lambda grid, size: mj.priors.Besov(grid, 1.0, scale=size / 1000, wavelet="haar"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="hsc_cosmos_35.npz")
    parser.add_argument("--output", type=Path, default=Path("galaxies.png"))
    options = parser.parse_args()
    with np.load(options.file) as survey:
        bands = list(zip(survey["images"], survey["variance"], survey["psfs"], strict=True))

    figure, axes = plt.subplots(
        1 + len(PRIORS), len(bands), figsize=(2.4 * len(bands), 9), layout="constrained"
    )
    for band, (image, variance, psf) in enumerate(bands):
        # Light from outside the frame reaches it, and the PSF is nearly as large as the image.
        blur = mj.operators.Blur.valid(mj.Grid(image.shape), psf)
        likelihood = mj.likelihoods.Gaussian(blur, image, std=np.sqrt(variance))
        panels = {"Observed": image}
        for name, prior in PRIORS.items():
            solution = mj.solve(mj.Posterior(prior(blur.grid, image.std()), likelihood))
            panels[name] = blur.crop(solution.value)
            misfit = 2 * likelihood(solution.value) / image.size
            print(f"band {band}, {name}: {solution.steps} steps, chi-squared {misfit:.2f} a pixel")

        stretch = AsinhNorm(image.max() / 20, vmin=0, vmax=2 * image.max())
        for axis, (name, panel) in zip(axes[:, band], panels.items(), strict=True):
            axis.imshow(panel, cmap="magma", norm=stretch, origin="lower")
            axis.set_title(f"{name}, band {band}")
            axis.set_axis_off()
    figure.savefig(options.output)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
