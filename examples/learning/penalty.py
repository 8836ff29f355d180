"""Train a small Equinox network as a smooth penalty, through the denoising that it regularises."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from common import HELD_OUT, TRAINING, noisy, parse, patches, picture, psnr, train

import mapjax as mj


class Penalty(eqx.Module):
    """Filters on each 3 × 3 patch, then a rounded absolute value. It is convex in the image."""

    filters: eqx.nn.Linear
    log_rounding: jax.Array

    def __init__(self, channels: int, key: jax.Array):
        self.filters = eqx.nn.Linear(9, channels, use_bias=False, key=key)
        self.log_rounding = jnp.zeros(channels)

    def __call__(self, u: jax.Array) -> jax.Array:
        padded, (rows, columns) = jnp.pad(u, 1, "edge"), u.shape
        shifts = [padded[i : i + rows, j : j + columns] for i in range(3) for j in range(3)]
        contrasts = jnp.stack(shifts, -1).reshape(-1, 9) - u.reshape(-1, 1)
        responses = jax.vmap(self.filters)(5 * contrasts)
        return jnp.sum(jnp.sqrt(responses**2 + (0.2 * jnp.exp(self.log_rounding)) ** 2))


options = parse(__doc__, steps=50, output="penalty.png")
grid, std = mj.Grid((40, 40)), 0.1
prior = mj.priors.Gaussian(np.ones(grid.shape), mean=0.5)
clean, unseen = patches(TRAINING, 12, 40), patches(HELD_OUT, 12, 40)


@eqx.filter_jit
def restore(penalty: Penalty, photos: jax.Array) -> jax.Array:
    def one(photo: jax.Array) -> jax.Array:
        likelihood = mj.likelihoods.Gaussian(mj.operators.Identity(grid), photo, std)
        return mj.solve(mj.Posterior(prior, likelihood + penalty)).value

    return jax.vmap(one)(photos)


guess, photos = Penalty(8, jax.random.key(0)), noisy(clean, std)
learned, history = train(lambda net: -psnr(restore(net, photos), clean), guess, 0.1, options.steps)

unseen_photos = noisy(unseen, std)
before, after = (restore(network, unseen_photos) for network in (guess, learned))
print(f"Held-out PSNR in dB: {psnr(before, unseen):.2f} -> {psnr(after, unseen):.2f}")
images = {"Clean": unseen, "Noisy": unseen_photos, "Untrained": before, "Trained": after}
busiest = np.argmax(unseen.std((1, 2)))
picture(options.output, {name: x[busiest] for name, x in images.items()}, history, "−PSNR (dB)")
