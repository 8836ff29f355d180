"""Sample a posterior with BlackJAX from its MAP estimate, and compare the two.

Under the Gaussian prior the chain must agree with `laplace_approximation`, which is exact here.
Under the Besov prior the MAP estimate is sparse and the draws are not: at the scale that suits the
estimate, they are far rougher than it.
"""

import argparse
from pathlib import Path

import blackjax
import jax
import matplotlib.pyplot as plt
import numpy as np

import mapjax as mj


def sample(
    posterior: mj.Posterior, solution: mj.Solution, key: jax.Array, count: int
) -> np.ndarray:
    """Values of u, by the no-U-turn sampler."""
    density, (adapting, sampling) = mj.log_density(posterior, solution), jax.random.split(key)
    warmup = blackjax.window_adaptation(blackjax.nuts, density)
    (state, parameters), _ = warmup.run(adapting, density.start, num_steps=300)
    _, chain = blackjax.util.run_inference_algorithm(
        sampling,
        blackjax.nuts(density, **parameters),
        count,
        initial_state=state,
        transform=lambda state, _: density.value(state.position),
    )
    return np.asarray(chain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=2000)
    parser.add_argument("--output", type=Path, default=Path("sampling.png"))
    options = parser.parse_args()

    grid, key = mj.Grid(128), jax.random.key(0)
    x = grid.axes[0]
    truth = 1.0 * (abs(x - 0.3) < 0.13) + 0.5 * (abs(x - 0.7) < 0.08)
    blur = mj.operators.Blur(grid, mj.operators.gaussian_psf(3, ndim=1))
    data = np.random.default_rng(0).normal(blur(truth), 0.03)
    likelihood = mj.likelihoods.Gaussian(blur, data, std=0.03)
    priors = {
        "Matérn": mj.priors.Matern(grid, 0.5, length=0.2, std=1.0, boundary="neumann"),
        "Besov": mj.priors.Besov(grid, 1.0, scale=1.0, wavelet="haar"),
    }

    figure, axes = plt.subplots(1, 2, figsize=(13, 4.5), sharey=True, layout="constrained")
    for axis, (name, prior) in zip(axes, priors.items(), strict=True):
        posterior = mj.tune(mj.Posterior(prior, likelihood), free="scale")
        solution = mj.solve(posterior)
        chain = sample(posterior, solution, key, options.draws)
        inside = jax.vmap(mj.credible_region(posterior, solution).contains)(chain).mean()
        print(f"{name}: the 95% credible region holds {inside:.1%} of the draws")

        axis.fill_between(
            x, *np.quantile(chain, [0.025, 0.975], 0), alpha=0.25, label="95% of draws"
        )
        axis.plot(x, chain.mean(0), label="their mean")
        axis.plot(x, solution.value, "C3", lw=1, label="MAP estimate")
        axis.plot(x, truth, "k:", lw=1, label="truth")
        if name == "Matérn":
            std = mj.laplace_approximation(posterior, solution, key=key).std
            print(f"{name}: sampled std / exact std = {np.mean(chain.std(0) / std):.3f}")
            axis.plot(x, solution.value + 1.96 * std, "C3--", lw=0.7, label="exact 95%")
            axis.plot(x, solution.value - 1.96 * std, "C3--", lw=0.7)
        axis.set_title(f"{name} prior")
        axis.legend()
    figure.savefig(options.output)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
