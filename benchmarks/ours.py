"""The deblurring problem in mapjax. Run as a script, it is the fresh process that is timed."""

import pickle
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import mapjax as mj

if TYPE_CHECKING:
    from .problem import Deblurring


def posterior_of(problem: "Deblurring", dtype: type = np.float32) -> mj.Posterior:
    grid = mj.Grid(problem.shape)
    boundary = "periodic" if problem.boundary == "periodic" else "free"
    prior = mj.priors.Besov(grid, 1.0, problem.scale, boundary=boundary)
    blur = mj.operators.Blur(grid, problem.psf, problem.boundary)
    return mj.Posterior(
        prior, mj.likelihoods.Gaussian(blur, problem.data.astype(dtype), problem.std)
    )


if __name__ == "__main__":
    mj.solve(posterior_of(pickle.loads(Path(sys.argv[1]).read_bytes()))).value.block_until_ready()
