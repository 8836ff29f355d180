"""Where does a spill go? Infer an aquifer from pumping tests, and follow the water through it."""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import mapjax as mj

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default=Path("contamination.png"))
output = parser.parse_args().output

# Metres and days. The head falls by 2 m from left to right, between two walls.
WIDTH, LENGTH, POROSITY, STD = 200, 400, 0.25, 0.01
random = np.random.default_rng(0)
boreholes = np.stack(np.meshgrid(np.linspace(15, 185, 6), np.linspace(25, 375, 8)), -1).reshape(
    -1, 2
)
boreholes += random.uniform(-8, 8, boreholes.shape)
wells = [(50, 100), (150, 100), (100, 200), (50, 300), (150, 300)]
rates = np.vstack([np.zeros(5), -5 * np.eye(5)])  # The natural flow, then each well in turn.
spill = np.stack([np.linspace(70, 130, 9), np.full(9, 30)], -1)


def aquifer(grid: mj.Grid) -> mj.operators.Darcy:
    sides = {"pressure": {"left": 2.0}, "flux": {"top": 0, "bottom": 0}}
    return mj.operators.Darcy(grid, boreholes, wells=wells, rates=rates, **sides)


# The truth is a winding gravel channel in sand, on a finer grid than the inversion has.
fine, grid = mj.Grid((100, 200), 2.0), mj.Grid((32, 64), 6.25)
y, x = np.moveaxis(fine.centres, -1, 0)
truth = np.where(abs(y - 100 - 55 * np.sin(x / 60)) < 22, np.log(30.0), np.log(2.0))
heads = aquifer(fine)(truth) + STD * random.normal(size=(len(rates), len(boreholes)))

likelihood = mj.likelihoods.Gaussian(aquifer(grid), heads, STD)
priors = {
    "Matérn": mj.priors.Matern(grid, 1.0, length=60, std=1.5, mean=np.log(4)),
    "Besov": mj.priors.Besov(grid, 1.5, scale=0.2, wavelet="db2", mean=np.log(4)),
}
fields = {"Truth": (fine, truth)}
for name, prior in priors.items():
    began = time.perf_counter()
    solution = mj.solve(mj.Posterior(prior, likelihood))
    print(f"{name}: {solution.steps} steps, {time.perf_counter() - began:.0f} s")
    fields[name] = grid, solution.value

figure, axes = plt.subplots(3, 1, figsize=(8, 10.5), layout="constrained")
for axis, (name, (grid, u)) in zip(axes, fields.items(), strict=True):
    paths = aquifer(grid).paths(u, spill, POROSITY)
    years = np.array(paths.travel_time[0]) / 365  # Those of the natural flow.
    summary = f"{name}: first arrival after {years.min():.2f} years, median {np.median(years):.2f}"
    print(summary)
    shown = axis.imshow(u, extent=(0, LENGTH, WIDTH, 0), vmin=0, vmax=4, cmap="YlGnBu")
    axis.plot(paths.positions[0, ..., 1].T, paths.positions[0, ..., 0].T, "r", linewidth=0.8)
    axis.plot(*boreholes.T[::-1], "k.", *np.transpose(wells)[::-1], "k^", markersize=5)
    axis.set(title=summary, ylabel="metres")
figure.colorbar(shown, ax=axes, label="log transmissivity, m² a day", shrink=0.6)
figure.savefig(output)
print(f"Wrote {output}")
