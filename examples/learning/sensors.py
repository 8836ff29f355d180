"""Place twelve sensors by gradient descent, so that they best recover a random field."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from common import noisy, parse, train

import mapjax as mj

options = parse(__doc__, steps=60, output="sensors.png")
grid, std = mj.Grid((32, 32)), 0.05
prior = mj.priors.Matern(grid, smoothness=2.5, length=0.3, std=1.0, boundary="neumann")
fields, unseen = jax.vmap(jax.vmap(prior.sample))(jax.random.split(jax.random.key(0), (2, 256)))


@jax.jit
def squared_errors(logits: jax.Array, fields: jax.Array) -> jax.Array:
    """The mean over the fields, in each cell. The sigmoid keeps the sensors in the domain."""
    sensors = mj.operators.Points(grid, jax.nn.sigmoid(logits))

    def recover(readings: jax.Array) -> jax.Array:
        return mj.solve(mj.Posterior(prior, mj.likelihoods.Gaussian(sensors, readings, std))).value

    return jnp.mean((jax.vmap(recover)(noisy(jax.vmap(sensors)(fields), std)) - fields) ** 2, 0)


guess = jnp.array(np.random.default_rng(0).normal(-1, 0.5, (12, 2)))
learned, history = train(lambda at: jnp.mean(squared_errors(at, fields)), guess, 0.2, options.steps)

figure, (curve, *axes) = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
curve.plot(np.sqrt(history))
curve.set(xlabel="step", ylabel="RMS error")
scores = []
for axis, title, logits in zip(axes, ("Start", "Placed"), (guess, learned), strict=True):
    errors = squared_errors(logits, unseen)
    scores.append(np.sqrt(errors.mean()))
    shown = axis.imshow(np.sqrt(errors), extent=(0, 1, 1, 0), vmin=0, vmax=1.5)
    axis.plot(*jax.nn.sigmoid(logits).T[::-1], "wo")
    axis.set_title(title)
figure.colorbar(shown, ax=axes, label="RMS error on new fields")
figure.savefig(options.output)
print(f"Held-out RMS error: {scores[0]:.3f} -> {scores[1]:.3f}\nWrote {options.output}")
