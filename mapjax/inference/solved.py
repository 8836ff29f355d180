"""The checks on a posterior that comes with its solution."""

from jaxtyping import Array

from ..inputs import check, is_traced, shaped
from ..posterior import Posterior, as_posterior
from ..solvers import Solution


def solved_value(posterior: Posterior, solution: Solution) -> Array:
    """The MAP estimate, once both are known to be concrete and sound."""
    posterior = as_posterior(posterior)
    if not isinstance(solution, Solution):
        raise TypeError(f"`solution` must come from `solve`, but got {type(solution).__name__}.")
    if is_traced((posterior, solution)):
        raise ValueError("`posterior` and `solution` must be concrete: call this outside `jit`.")
    check(posterior)
    if not solution.converged:
        raise ValueError("`solution` has not converged, so it is not the mode.")
    return shaped(solution.value, "solution.value", posterior.prior.shape)
