"""Map the zinc in the flood plain of the Meuse, with error bars, under a tuned Matérn prior.

The files are `meuse` and `meuse.grid` of the R package sp, written as CSV (GPL ≥ 2; Rikken and van
Rijn; E. Pebesma).
"""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import LogNorm

import mapjax as mj

CELL = 40.0  # Metres, as in `meuse.grid`.
LIMIT = 500.0  # Parts per million.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, help="meuse.csv")
    parser.add_argument("plain", type=Path, help="meuse_grid.csv")
    parser.add_argument("--output", type=Path, default=Path("zinc.png"))
    options = parser.parse_args()
    soil, plain = (
        np.genfromtxt(path, delimiter=",", names=True) for path in (options.samples, options.plain)
    )
    places, centres = (np.stack([table["y"], table["x"]], 1) for table in (soil, plain))
    cells = np.rint((centres - centres.min(0)) / CELL).astype(int)
    grid = mj.Grid(cells.max(0) + 1, CELL, centres.min(0) - CELL / 2)
    inside = np.zeros(grid.shape, bool)
    inside[tuple(cells.T)] = True

    # Every number but the smoothness is a placeholder, which `tune` replaces.
    posterior = mj.Posterior(
        mj.priors.Matern(grid, smoothness=1.5, length=1.0, std=1.0),
        mj.likelihoods.Gaussian(mj.operators.Points(grid, places), np.log(soil["zinc"]), std=1.0),
    )
    posterior = mj.tune(posterior, free=("std", "length", "mean", "noise"))
    laplace = mj.laplace_approximation(posterior, mj.solve(posterior), key=jax.random.key(0))
    area = laplace.spread(lambda u: np.sum(inside & (u > np.log(LIMIT))) * CELL**2 / 1e4)

    prior, noise = posterior.prior, posterior.potential.std
    print(f"length {prior.length:.0f} m, std {prior.std:.2f}, mean {prior.mean:.2f}, ", end="")
    print(f"noise {noise:.2f}, log evidence {laplace.log_evidence:.1f}")
    print(f"above {LIMIT:.0f} ppm: {area.mean:.0f} ± {area.std:.0f} hectares")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 6), sharey=True, layout="constrained")
    north, east = (axis / 1000 for axis in grid.axes)
    zinc = {"cmap": "viridis", "norm": LogNorm(100, 2000)}
    for axis, values, label, style in (
        (left, np.exp(laplace.mean), "Median zinc (ppm)", zinc),
        (right, laplace.std, "Standard deviation of ln(zinc)", {"cmap": "magma"}),
    ):
        figure.colorbar(axis.pcolormesh(east, north, np.where(inside, values, np.nan), **style))
        axis.set(title=label, xlabel="East (km)", aspect="equal")
    left.scatter(soil["x"] / 1000, soil["y"] / 1000, 18, soil["zinc"], edgecolors="white", **zinc)
    right.scatter(soil["x"] / 1000, soil["y"] / 1000, 3, "white")
    left.set_ylabel("North (km)")
    figure.savefig(options.output)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
