"""MAP estimates for Bayesian inverse problems on function spaces, in JAX."""

from . import inference, likelihoods, modes, operators, plot, priors, small_ball, transforms
from .grid import Grid
from .inference import credible_region, estimate_noise, laplace_approximation, log_density, tune
from .posterior import Posterior
from .solvers import Minimisers, Solution, SolveError, SolveInterrupt, Status, minimisers, solve

__all__ = [
    "Grid",
    "Minimisers",
    "Posterior",
    "Solution",
    "SolveError",
    "SolveInterrupt",
    "Status",
    "credible_region",
    "estimate_noise",
    "inference",
    "laplace_approximation",
    "likelihoods",
    "log_density",
    "minimisers",
    "modes",
    "operators",
    "plot",
    "priors",
    "small_ball",
    "solve",
    "transforms",
    "tune",
]
