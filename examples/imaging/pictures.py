"""What the imaging examples share: their arguments, a timed solve and a row of pictures."""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import mapjax as mj


def arguments(description: str, output: str, **files: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    for name, meaning in files.items():
        parser.add_argument(name, type=Path, help=meaning)
    parser.add_argument("--output", type=Path, default=Path(output))
    return parser.parse_args()


def estimate(name: str, posterior: mj.Posterior, init: np.ndarray | None = None) -> np.ndarray:
    began = time.perf_counter()
    solution = mj.solve(posterior, init=init)
    print(f"{name}: {solution.steps} steps, {time.perf_counter() - began:.0f} s")
    return np.asarray(solution.value)


def draw(path: Path, rows: list[dict[str, np.ndarray]], white: float, units: str) -> None:
    """Every image has the same grey scale."""
    size = 4 * len(rows[0]) + 1, 4.2 * len(rows)
    figure, axes = plt.subplots(len(rows), len(rows[0]), figsize=size, layout="constrained")
    images = [item for row in rows for item in row.items()]
    for axis, (title, image) in zip(axes.flat, images, strict=True):
        shown = axis.imshow(image, cmap="gray", vmin=0, vmax=white)
        axis.set_title(title)
        axis.set_axis_off()
    figure.colorbar(shown, ax=axes, label=units, shrink=0.8)
    figure.savefig(path)
    print(f"Wrote {path}")
