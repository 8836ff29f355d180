"""The most likely path of dX = (X − X³) dt + σ dW, from a few noisy observations.

By Girsanov's theorem, the path has a density against Brownian motion. With the drift f = −V′,

    Φ(x) = (V(x(T)) − V(x(0))) / σ² + ½ ∫ (f(x)² / σ² + f′(x)) dt,

and with the Brownian prior this makes the Onsager–Machlup functional ½ ∫ ((x′ − f)² / σ² + f′) dt.
Its divergence term f′ favours the places where neighbouring paths are drawn together.
"""

import argparse
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import mapjax as mj

SIGMA, START, STD = 0.6, -1.0, 0.3
GRID = mj.Grid(600, 0.05, 0.025)
TIMES, STEP = GRID.axes[0], GRID.spacing[0]


def dynamics(divergence: float = 1):
    def potential(x):
        ends = x[-1] ** 4 / 4 - x[-1] ** 2 / 2
        rates = (x - x**3) ** 2 / SIGMA**2 + divergence * (1 - 3 * x**2)
        return ends / SIGMA**2 + jnp.trapezoid(rates, dx=STEP) / 2

    return potential


def posterior(times: np.ndarray, seen: np.ndarray, divergence: float = 1) -> mj.Posterior:
    likelihood = mj.likelihoods.Gaussian(mj.operators.Points(GRID, times), seen, STD)
    return mj.Posterior(mj.priors.Brownian(TIMES, SIGMA, START), likelihood + dynamics(divergence))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("double_well.png"))
    output = parser.parse_args().output

    random, x, truth = np.random.default_rng(3), START, []
    for kick in SIGMA * STEP**0.5 * random.normal(size=len(TIMES)):
        truth.append(x := x + (x - x**3) * STEP + kick)
    times, seen = TIMES[30::60], np.array(truth[30::60]) + STD * random.normal(size=10)

    found = mj.minimisers(posterior(times, seen), 32)
    for solution, count in zip(found.solutions, found.counts, strict=True):
        print(f"I = {solution.objective:.3f}, from {count} starts")
    best = found.solutions[0]
    without = mj.solve(posterior(times, seen, divergence=0), init=best)

    figure, axis = plt.subplots(figsize=(10, 4.5), layout="constrained")
    axis.plot(TIMES, truth, color="0.75", linewidth=0.8, label="the path taken")
    axis.plot(times, seen, "ko", label="observations")
    for rank, other in enumerate(found.solutions[1:3]):
        label = f"another well, I = {other.objective:.2f}"
        axis.plot(TIMES, other.value, f"C{rank + 1}:", label=label)
    axis.plot(TIMES, best.value, "C0", linewidth=2, label=f"most likely, I = {best.objective:.2f}")
    axis.plot(TIMES, without.value, "C3--", label="without the divergence term")
    axis.set(xlabel="time", ylabel="X")
    figure.legend(loc="outside lower center", ncols=3)
    figure.savefig(output)
    print(f"Wrote {output}")
