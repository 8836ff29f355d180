"""The compiled stages of a solve by splitting."""

from typing import Any

import equinox as eqx
from jaxtyping import Array

from ...inputs import is_valid
from ...likelihoods.base import offset_of
from ...operators.base import AbstractMap
from ...posterior import Posterior
from ...transforms.slabs import in_slabs
from ..containment import sealed
from ..derivative import Outputs, joined, saddle
from ..dispatch import lean_jit
from ..gauss_newton.choice import gauss_newton
from ..gauss_newton.method import GaussNewton
from ..loop import Limits, Run
from ..rules import THROUGH_ITERATIONS, without_derivative
from ..solution import Memory, Solution
from .composite import Composite
from .linearised import Lagrangian, Stationary
from .method import Splitting
from .start import remembered, started


@lean_jit
def begin(
    posterior: Posterior,
    value: Array | None,
    memory: Memory | None,
    also_checked: list[AbstractMap],
    linearise: bool,
) -> tuple[Splitting | GaussNewton, Run]:
    """The method and its start. If it may `linearise`, splitting can be the inner method."""
    problem, valid = Composite(posterior), is_valid((posterior, also_checked))
    x = in_slabs(problem.start(value))
    if linearise and (outer := gauss_newton(problem)) is not None:
        feasible = problem.candidate(x) if problem.whitening is None else problem.settled(x, [])
        return outer, Run.start(outer.init(feasible), valid)
    method, state = started(problem, x, memory)
    return method, Run.start(state, valid)


@lean_jit
def finish(
    method: Splitting | GaussNewton, run: Run, limits: Limits, poison: bool, thorough: bool
) -> tuple[Solution, Stationary | None]:
    """The solution, and if it is `thorough`, the point at which to differentiate it."""
    state: Any = run.state
    problem: Any = method.problem
    stationary = None
    if isinstance(method, GaussNewton):
        problem, memory = problem.problem, method.inner.handed_on(state.memory)  # type: ignore[attr-defined]
    else:
        memory = remembered(method, state)
        if thorough:
            stationary = Stationary(problem, method.metric, state.tuning, state.point)
    candidate = without_derivative(state.candidate, state.candidate, THROUGH_ITERATIONS)
    solution = Solution.of(
        problem.results(candidate),
        state.residual,
        run.steps,
        run.status(limits),
        ~problem.posterior.is_convex,
        poison,
        memory,
    )
    return solution, stationary


@eqx.filter_jit
def attach(
    moving: Posterior,
    still: Posterior,
    outputs: Outputs,
    stationary: Stationary,
    ok: Array,
    limits: Limits,
) -> Outputs:
    """A solve's value, coefficients and objective, with derivatives in the `moving` leaves."""
    posterior = eqx.combine(sealed(ok, moving), still)
    problem = Composite(posterior)
    lagrangian = Lagrangian(problem, stationary.tuning.penalties, stationary.arguments)
    (x, _), objective = saddle(lagrangian, stationary, limits, ok)
    twins = problem.value(x), problem.coefficients(x), objective + offset_of(posterior.potential)
    return joined(ok, outputs, twins, moving)
