"""What the examples on modes share: two sequence priors, error bars and a page of panels."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

import mapjax as mj

KEY = jax.random.key(0)
RANKS = np.arange(1.0, 1001)
GAUSSIAN, L2 = mj.priors.Gaussian(RANKS**-2), mj.small_ball.Lp(2)
# B₁² in sequence space, and the norm of B₁⁰.
BESOV, B10 = mj.priors.Laplace(RANKS**1.5), mj.small_ball.Lp(1, RANKS**-0.5)


def two_wells(u: jax.Array) -> jax.Array:
    """A potential with wells near u₁ = −1 and, less deep, near u₁ = 1."""
    return 8 * (u[0] ** 2 - 1) ** 2 + 0.4 * u[0]


def bars(axes: Axes, radii: Any, estimate: mj.small_ball.Estimate, **style: Any) -> str:
    """Plot the reliable estimates and 95% intervals against a falling radius. Gives the colour."""
    values = np.where(estimate.reliable, estimate.value, np.nan)
    style = {"marker": "o", "markersize": 4, "capsize": 3} | style
    line = axes.errorbar(radii, values, 1.96 * estimate.std_error, **style).lines[0]
    axes.set(xscale="log", xlabel="radius")
    axes.xaxis.set_inverted(True)
    return line.get_color()


def draw(description: str, output: str, panels: list[Callable[[Axes], None]]) -> None:
    """Draw the panels that the command line names, or all of them. Docstrings are their titles."""
    named = {panel.__name__: panel for panel in panels}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=named, default=named)
    parser.add_argument("--output", type=Path, default=Path(output))
    options = parser.parse_args()
    columns = min(len(options.only), 4 if len(options.only) % 3 else 3)
    rows = -(-len(options.only) // columns)
    figure = plt.figure(figsize=(4.4 * columns, 3.6 * rows), layout="constrained")
    for index, name in enumerate(options.only):
        axes = figure.add_subplot(rows, columns, index + 1)
        named[name](axes)
        axes.set_title(named[name].__doc__, fontsize=10)
        axes.legend(fontsize=8)
    figure.savefig(options.output, dpi=110)
    plt.close(figure)
    print(f"Wrote {options.output}")
