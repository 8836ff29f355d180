"""Learn a Besov prior's scale, smoothness and level weights from sharp and blurred pairs."""

import jax
import jax.numpy as jnp
import numpy as np
from common import HELD_OUT, TRAINING, noisy, parse, patches, picture, psnr, train

import mapjax as mj

options = parse(__doc__, steps=60, output="prior.png")
grid, std = mj.Grid((64, 64)), 0.02
blur = mj.operators.Blur(grid, mj.operators.gaussian_psf(1.2))
sharp, unseen = patches(TRAINING, 16, 64), patches(HELD_OUT, 16, 64)
blurred, unseen_blurred = (noisy(jax.vmap(blur)(images), std) for images in (sharp, unseen))


@jax.jit
def restore(parameters: dict, photos: jax.Array) -> jax.Array:
    scale, factors = jnp.exp(parameters["log scale"]), jnp.exp(parameters["log factors"])
    prior = mj.priors.Besov(grid, parameters["smoothness"], scale, level_factors=factors)

    def one(photo: jax.Array) -> jax.Array:
        return mj.solve(mj.Posterior(prior, mj.likelihoods.Gaussian(blur, photo, std))).value

    return jax.vmap(one)(photos)


def loss(parameters: dict) -> jax.Array:
    # The factors could stand in for the other two, so a small penalty leaves them only the rest.
    penalty = 0.01 * jnp.sum(parameters["log factors"] ** 2)
    return penalty - psnr(restore(parameters, blurred), sharp)


guess = {"smoothness": 1.5, "log scale": np.log(1e-3), "log factors": np.zeros(7)}
guess = jax.tree.map(np.float32, guess)
learned, history = train(loss, guess, 0.15, options.steps)

before, after = (restore(parameters, unseen_blurred) for parameters in (guess, learned))
print(f"smoothness {learned['smoothness']:.2f}, scale {np.exp(learned['log scale']):.1e}")
print("level factors, finest first:", np.exp(learned["log factors"]).round(2))
print(f"Held-out PSNR in dB: {psnr(before, unseen):.2f} -> {psnr(after, unseen):.2f}")
images = {"Sharp": unseen, "Blurred": unseen_blurred, "Guessed": before, "Learned": after}
busiest = np.argmax(unseen.std((1, 2)))
picture(options.output, {name: x[busiest] for name, x in images.items()}, history, "−PSNR (dB)")
