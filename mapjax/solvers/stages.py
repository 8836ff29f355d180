"""The compiled stages of a solve, and what changes when it is differentiated."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Scalar

from ..inputs import detached, is_traced, is_valid
from ..likelihoods.base import evaluate, offset_of, terms_of
from ..operators.base import AbstractMap
from ..posterior import Posterior
from ..priors.synthesis import AbstractSynthesis
from .centring import has_additive_data, restore_mean, subtract_mean
from .choice import choose
from .derivative import attach, perturbed
from .descent import Descent
from .dispatch import lean_jit
from .gauss_newton.method import GaussNewton
from .loop import Limits, Run, advance
from .method import AbstractMethod
from .polish import Polished, polish
from .problem import Problem
from .quasi_newton import LBFGS
from .rules import THROUGH_ITERATIONS, without_derivative
from .solution import Memory, Solution, SolveInterrupt, Status
from .splitting import stages as splitting
from .splitting.composite import needs_splitting
from .watching import Watched, advance_in_chunks

# By this residual few zeros are still wrong, and each of those would cost the polish a round.
_TOL_BEFORE_POLISH = 1e-4
_TOL_WITHOUT_POLISH = 1e-5  # Splitting must find all its zeros by itself.
# With kinked noise the problem is nearly a linear programme. Short of its vertex, on an edge that
# may be almost level, the linearised condition has no solution.
_TOL_AT_VERTEX = 1e-7


class Request(NamedTuple):
    """The arrays that a solve takes."""

    posterior: Posterior
    start: tuple[Array, Array | None] | None
    memory: Memory | None
    also_checked: list[AbstractMap]
    limits: Limits


class Settings(NamedTuple):
    """The rest of what it takes."""

    optimiser: optax.GradientTransformation | None
    throw: bool
    progress: bool | None
    history: bool


def run(request: Request, settings: Settings) -> Solution:
    """The solution, with its derivative rule wherever one could be asked for."""
    if is_traced(request):
        return _differentiable(request, settings=settings)
    posterior = request.posterior
    # Splitting iterates on u itself, whereas the other methods iterate on u − mean.
    is_centred = needs_splitting(posterior) and has_additive_data(posterior)
    if is_centred and not posterior.has_complex_data and np.any(np.asarray(posterior.prior.mean)):
        return _run_centred(request, settings)
    return _plain(request, settings=settings)


def _run_centred(request: Request, settings: Settings) -> Solution:
    model, centred = request.posterior, subtract_mean(request.posterior)
    start = request.start and (request.start[0] - model.prior.mean, request.start[1])
    try:
        solution = _plain(request._replace(posterior=centred, start=start), settings=settings)
    except SolveInterrupt as interrupt:
        raise SolveInterrupt(restore_mean(interrupt.solution, model, centred)) from None
    return restore_mean(solution, model, centred)


def _plain(request: Request, *, settings: Settings) -> Solution:
    return _search(request, settings, thorough=False)[0]


_differentiable = eqx.filter_custom_jvp(_plain)


@_differentiable.def_jvp
def _rule(primals: Any, tangents: Any, *, settings: Settings) -> tuple[Solution, Solution]:
    (request,), (changes,) = primals, tangents
    solution, polished = _search(detached(request), settings, True)
    outputs = _outputs(solution)

    # The answer does not depend on where the search starts or when it stops.
    moving, still = eqx.partition(
        request.posterior, perturbed(request.posterior, changes.posterior)
    )
    converged, limits = solution.converged, lax.stop_gradient(request.limits)
    # An outer derivative may move other leaves. Each that is watched is copied for each member.
    most = sum(x.size for x in jax.tree.leaves(polished.point))
    watched, still = eqx.partition(
        still, lambda x: eqx.is_inexact_array(x) and is_traced(x) and x.size <= most
    )

    def attached(moving: Posterior) -> Any:
        join = attach if isinstance(polished, Polished) else splitting.attach
        return join(eqx.combine(moving, watched), still, outputs, polished, converged, limits)

    outputs, slopes = jax.jvp(attached, (moving,), (changes.posterior,))
    unchanged = jax.tree.map(lambda _: None, solution)
    return (
        eqx.tree_at(_outputs, solution, outputs),
        eqx.tree_at(_outputs, unchanged, slopes, is_leaf=lambda x: x is None),
    )


def _outputs(solution: Solution) -> tuple[Array, Array, Array]:
    return solution.value, solution.coefficients, solution.objective


def _search(request: Request, settings: Settings, thorough: bool) -> tuple[Solution, Any]:
    """The solution and, if the search is `thorough` enough for a derivative, its polished point."""
    posterior, start, memory, also_checked, limits = request
    law, optimiser = posterior.prior.law, settings.optimiser
    splits = needs_splitting(posterior)
    method: AbstractMethod
    if splits:
        method, run = splitting.begin(posterior, start and start[0], memory, also_checked, True)
        # A derivative needs splitting's own duals.
        if thorough and isinstance(method, GaussNewton):
            run, _, interrupted = _ended(method, run, limits, settings)
            near = splitting.finish(method, run, limits, False, False)[0]
            if interrupted:
                raise SolveInterrupt(near)
            method, run = splitting.begin(posterior, near.value, near.memory, also_checked, False)
    else:
        synthesis, method, run = _begin(posterior, optimiser, start, also_checked)
    goal = limits
    if thorough and optimiser is None and (splits or not law.quadratic):
        tight = _TOL_WITHOUT_POLISH if splits else _TOL_BEFORE_POLISH
        if any(getattr(term, "fits_exactly", False) for term in terms_of(posterior.potential)):
            tight = _TOL_AT_VERTEX
        goal = limits._replace(tol=jnp.minimum(limits.tol, tight))
        if splits or law.heavy_tailed:  # Nor may it settle for a plateau, unless that is rounding.
            plateau = max(10 * tight, 1e3 * jnp.finfo(limits.tol.dtype).eps)
            goal = goal._replace(fallback=jnp.minimum(limits.fallback, plateau))
    run, history, interrupted = _ended(method, run, goal, settings)
    poison, thorough = settings.throw and is_traced(run), thorough and not interrupted
    point: Any
    if splits:
        solution, point = splitting.finish(method, run, limits, poison, thorough)  # type: ignore[arg-type]
    else:
        polisher = method if thorough or (method.is_dense and law.sparse) else None
        state: Any = run.state
        misfit = method.known_misfit(state) if polisher is None else None
        solution, point = _finish(
            posterior, synthesis, polisher, run, misfit, limits, poison, thorough
        )
    if history is not None:
        solution = dataclasses.replace(solution, history=history)
    if interrupted:
        raise SolveInterrupt(solution)
    return solution, point


def _ended(method: AbstractMethod, run: Run, limits: Limits, settings: Settings) -> Watched:
    if not is_traced((run, limits)):
        return advance_in_chunks(method, run, limits, settings.progress, settings.history)
    if settings.history:
        raise ValueError("`history` is recorded only outside `jit` and `vmap`.")
    return Watched(_advance(method.transformation(), run, limits, limits.max_steps))


@lean_jit
def _begin(
    posterior: Posterior,
    optimiser: optax.GradientTransformation | None,
    start: tuple[Array, Array | None] | None,
    also_checked: list[AbstractMap],
) -> tuple[AbstractSynthesis, AbstractMethod, Run]:
    prior = posterior.prior
    problem = Problem(prior.law, prior.synthesis(), prior.mean, posterior.potential)
    coefficients = None if start is None else prior.starting_point(*start)
    method = choose(problem, optimiser, coefficients)
    valid = is_valid((posterior, also_checked))
    return problem.synthesis, method, Run.start(method.init(coefficients), valid)


_advance = eqx.filter_jit(advance)


@lean_jit
def _finish(
    posterior: Posterior,
    synthesis: AbstractSynthesis,
    method: AbstractMethod | None,
    run: Run,
    misfit: Scalar | None,
    limits: Limits,
    poison: bool,
    thorough: bool,
) -> tuple[Solution, Polished | None]:
    prior, state = posterior.prior, run.state
    candidate, steps, status, polished = state.candidate, run.steps, run.status(limits), None

    candidate = without_derivative(candidate, candidate, THROUGH_ITERATIONS)

    def unless(holds: Array, failure: Status) -> Array:
        return jnp.where((status == Status.CONVERGED.value) & ~holds, failure.value, status)

    if method is not None:
        problem = Problem(prior.law, synthesis, prior.mean, posterior.potential)
        if isinstance(method, Descent) and method.optimiser is not LBFGS:
            method = choose(problem, None, candidate)
            state = method.init(candidate)
        budget = jnp.minimum(limits.max_steps - steps, 10_000 + 10 * steps)
        polished = polish(problem, method, state, status == Status.CONVERGED.value, budget)
        candidate, steps = polished.coefficients, steps + polished.steps
        status = unless(polished.verified | (steps < limits.max_steps), Status.MAX_STEPS)
        status = unless(polished.verified, Status.UNVERIFIED)

    value = prior.mean + synthesis(candidate)
    if misfit is None:
        misfit = evaluate(posterior.potential, value)
    else:
        misfit += offset_of(posterior.potential)
    objective = misfit.astype(value.dtype) + prior.law.energy(candidate)
    results = value, candidate * prior.coefficient_scales(), objective
    solution = Solution.of(results, run.state.residual, steps, status, ~posterior.is_convex, poison)
    return solution, polished if thorough else None
