"""Gaussian, Besov and Cauchy priors beside total variation: draws, denoising and refinement.

The last row is Lassas and Siltanen's point. With its first value pinned, total variation in 1-D has
independent Laplace increments. At a fixed scale its draws blow up as the grid is refined. With the
scale divided by √n they turn Brownian, and the estimate flattens. Only the Besov prior has a limit
that keeps edges.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
from pictures import arguments, estimate
from skimage import data

import mapjax as mj

options = arguments(__doc__, "priors.png")
key, random = jax.random.key(0), np.random.default_rng(0)
figure = plt.figure(figsize=(18, 11), layout="constrained")
top, middle, bottom = (row.subplots(1, n) for row, n in zip(figure.subfigures(3), (3, 6, 6)))  # noqa: B905

grid = mj.Grid((128, 128))
rough = mj.priors.Besov(grid, 2.0, 1.0, wavelet="haar")
drawn = {
    "Gaussian": mj.priors.Besov(grid, 1.0, 1.0, p=2, wavelet="haar"),
    "Besov": rough,
    "Cauchy": mj.priors.Cauchy.like(rough),
}
for axis, (name, prior) in zip(top, drawn.items(), strict=True):
    axis.imshow(prior.sample(key))
    axis.set(title=f"A {name} draw", xticks=[], yticks=[])

truth = data.camera()[::2, ::2][30:158, 60:188] / 255
noisy = truth + 0.1 * random.normal(size=grid.shape)
likelihood = mj.likelihoods.Gaussian(mj.operators.Identity(grid), noisy, std=0.1)
besov = mj.priors.Besov(grid, 1.0, 6e-4, wavelet="haar")
images = {"Data": noisy}
for name, prior in {
    "Gaussian": mj.priors.Matern(grid, 0.5, 0.3, 0.4, mean=0.5, boundary="neumann"),
    "Besov": besov,
    "Cauchy": mj.priors.Cauchy.like(mj.priors.Besov(grid, 1.0, 4e-4, wavelet="haar")),
    "Total variation": mj.priors.TotalVariation(grid, 1e-3),
    "Cauchy differences": mj.priors.CauchyDifference(grid, 14.0),
}.items():
    images[name] = estimate(name, mj.Posterior(prior, likelihood), images.get("Total variation"))
for axis, (name, image) in zip(middle, images.items(), strict=True):
    axis.imshow(image, cmap="gray", vmin=0, vmax=1)
    decibels = -10 * np.log10(np.mean((image - truth) ** 2))
    axis.set(title=f"{name}: {decibels:.1f} dB", xticks=[], yticks=[])

# The data are always 32 means of a step, whatever the grid.
steps = np.repeat([0, 1, 1, 0], 8) + 0.05 * random.normal(size=32)
for n in (32, 256, 2048):
    line = mj.Grid(n)
    observed = mj.likelihoods.Gaussian(mj.operators.Downsample(line, n // 32), steps, std=0.05)
    pin = np.r_[0, np.full(n - 1, np.inf)]
    increments = np.r_[0, random.laplace(size=n - 1)]
    scales = {"fixed scale": 0.004, "scale / √n": 0.004 * (32 / n) ** 0.5}
    models = {
        f"Total variation, {name}": (
            scale * np.cumsum(increments),
            mj.Posterior(mj.priors.TotalVariation(line, scale), observed, (-pin, pin)),
        )
        for name, scale in scales.items()
    }
    prior = mj.priors.Besov(line, 1.5, 0.01, wavelet="haar")
    models["Besov"] = prior.sample(key), mj.Posterior(prior, observed)
    for (left, right), (name, (draw, posterior)) in zip(
        bottom.reshape(3, 2), models.items(), strict=True
    ):
        value = mj.solve(posterior).value
        print(f"{name}, n = {n}: the step is {np.ptp(value):.2f} high")
        left.plot(line.axes[0], draw, lw=1, zorder=-n, label=f"n = {n}")
        right.plot(line.axes[0], value, lw=1)
        left.set(title=f"{name}:\na draw")
        right.set(title="the estimate", ylim=(-0.1, 1.1))
bottom[0].legend()
figure.savefig(options.output, dpi=80)
print(f"Wrote {options.output}")
