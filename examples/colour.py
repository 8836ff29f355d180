"""Restore a colour photograph with `vmap`: one solve for brightness and two for colour."""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from skimage import data
from skimage.metrics import peak_signal_noise_ratio

import mapjax as mj

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default=Path("colour.png"))
options = parser.parse_args()

truth, std = data.astronaut()[:256, 100:356] / 255, 0.01
grid = mj.Grid(truth.shape[:2])
blur = mj.operators.Blur(grid, mj.operators.disc_psf(4))
photo = np.array(jax.vmap(blur, -1, -1)(truth))
photo += std * np.random.default_rng(0).normal(size=photo.shape)

# An orthonormal change of channels keeps the noise white. Colour varies less than brightness does.
channels = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
scales = np.array([4e-4, 1.5e-4, 1e-4])


def restore(channel: jax.Array, scale: jax.Array) -> jax.Array:
    prior = mj.priors.Besov(grid, smoothness=1.0, scale=scale)
    return mj.solve(mj.Posterior(prior, mj.likelihoods.Gaussian(blur, channel, std))).value


restored = np.array(jax.vmap(restore, -1, -1)(photo @ channels.T, scales)) @ channels

before, after = (peak_signal_noise_ratio(truth, x.astype(float)) for x in (photo, restored))
print(f"PSNR in dB: {before:.2f} -> {after:.2f}")
figure, axes = plt.subplots(1, 3, figsize=(12, 4.3), layout="constrained")
images = {"Sharp": truth, "Blurred": photo, "Restored": restored}
for axis, (title, image) in zip(axes, images.items(), strict=True):
    axis.imshow(np.clip(image, 0, 1))
    axis.set(title=title, xticks=[], yticks=[])
figure.savefig(options.output)
print(f"Wrote {options.output}")
