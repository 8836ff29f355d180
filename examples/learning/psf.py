"""Calibrate the widths of a PSF: find those that best restore a photograph of a known target."""

import jax
import jax.numpy as jnp
import numpy as np
from common import noisy, parse, picture, psnr, train
from skimage import data

import mapjax as mj

options = parse(__doc__, steps=40, output="psf.png")
grid, std, true_widths = mj.Grid((128, 128)), 0.005, np.array([1.2, 2.0])
target = data.page()[30:158, 150:278] / 255
photo = noisy(mj.operators.Blur(grid, mj.operators.gaussian_psf(true_widths))(target), std)
prior = mj.priors.Besov(grid, smoothness=1.0, scale=1e-3)


@jax.jit
def restore(log_widths: jax.Array) -> jax.Array:
    blur = mj.operators.Blur(grid, mj.operators.gaussian_psf(jnp.exp(log_widths), radius=8))
    return mj.solve(mj.Posterior(prior, mj.likelihoods.Gaussian(blur, photo, std))).value


guess = jnp.log(jnp.array([0.7, 0.7]))
learned, history = train(lambda widths: -psnr(restore(widths), target), guess, 0.1, options.steps)

before, after = restore(guess), restore(learned)
print(f"Widths in pixels: {np.exp(learned).round(2)}; the true ones are {true_widths}")
print(f"PSNR in dB: {psnr(before, target):.2f} -> {psnr(after, target):.2f}")
images = {"Target": target, "Photograph": photo, "Guessed PSF": before, "Calibrated": after}
picture(options.output, images, history, "−PSNR (dB)")
