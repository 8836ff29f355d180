"""A forward model of your own, in Diffrax: the contact rate of an epidemic, from weekly cases."""

import argparse
from pathlib import Path

import diffrax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import mapjax as mj

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default=Path("epidemic.png"))
output = parser.parse_args().output

PEOPLE, RECOVERY = 1e6, 0.2
grid, weeks = mj.Grid(140, 1.0), np.arange(0, 141, 7)  # Days.


def cases(u):
    """The new infections of each week, if exp(u) is the contact rate of each day."""

    def change(t, state, _):
        log_infected, total = state
        infecting = jnp.exp(jnp.interp(t, grid.axes[0], u)) * (1 - total / PEOPLE)
        return infecting - RECOVERY, infecting * jnp.exp(log_infected)

    start, save = (jnp.log(20.0), 0.0), diffrax.SaveAt(ts=weeks)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(change), diffrax.Tsit5(), 0, 140, 0.5, start, saveat=save, max_steps=280
    )
    return jnp.diff(solution.ys[1])


days = grid.axes[0]
truth = np.log(0.36 - 0.11 * np.tanh((days - 35) / 5) + 0.06 * np.tanh((days - 85) / 8) - 0.05)
counts = np.random.default_rng(0).poisson(cases(jnp.asarray(truth)))

prior = mj.priors.Matern(grid, 1.5, length=25, std=0.5, mean=np.log(0.22))
solution = mj.solve(mj.Posterior(prior, mj.likelihoods.Poisson(cases, counts)))
error = np.sqrt(np.mean((solution.value - truth) ** 2))
print(f"{solution.steps} steps. The log of the contact rate has an RMS error of {error:.3f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left.semilogy(weeks[1:], counts, "ko", weeks[1:], cases(solution.value))
left.set(xlabel="day", ylabel="cases in the week")
left.legend(["counted", "fitted"])
right.plot(days, np.exp(truth), "k--", days, np.exp(solution.value))
right.set(xlabel="day", ylabel="contacts a day")
right.legend(["true", "estimated"])
figure.savefig(output)
print(f"Wrote {output}")
