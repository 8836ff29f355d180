"""Warm-started solves along a lattice of scales."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Scalar
from tqdm import tqdm

from ...posterior import Posterior
from ...solvers import Solution, SolveError, solve

TRIAL_TOL = 1.5e-2
"""A trial needs only its prediction, and that only to a small fraction of the residual."""

RETAINED_COUNT = 3
"""The search continues from beside its latest trials, so older solutions are released."""


class SolutionPath:
    """Solves that each start from the solution at the nearest index.

    Attributes:
        solutions: The latest solutions, by index.
    """

    def __init__(self, progress_bar: tqdm):
        self.progress_bar = progress_bar
        self.solutions: dict[float, Solution] = {}

    def solve_at(
        self, index: float, posterior: Posterior, tol: float, default_init: Solution | None = None
    ) -> Solution:
        """Solve `posterior`, the member of the family at `index`."""
        nearest = sorted(self.solutions, key=lambda known: abs(known - index))
        init = self.solutions[nearest[0]] if nearest else default_init
        if init is not None and int(init.steps) <= 1:  # A closed form needs no start.
            init = None
        try:
            solution = solve(posterior, init=init, tol=tol, progress=False)
        except SolveError as error:
            # Roundoff may forbid a tighter `tol` under a weak prior, where TRIAL_TOL suffices.
            if not error.solution.residual <= TRIAL_TOL:
                raise
            solution = error.solution
        self.progress_bar.update()
        self.solutions = {known: self.solutions[known] for known in nearest[: RETAINED_COUNT - 1]}
        self.solutions[index] = solution
        return solution


@eqx.filter_jit
def compute_distance(first: Array, second: Array) -> Scalar:
    """Return the Euclidean distance, without overflow or underflow."""
    difference = abs(first - second)
    largest = jnp.maximum(jnp.max(difference), jnp.finfo(difference.dtype).tiny)
    return largest * jnp.sqrt(jnp.sum((difference / largest) ** 2))
