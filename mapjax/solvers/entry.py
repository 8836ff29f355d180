"""The entry point."""

from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array

from ..inputs import (
    as_count,
    as_float,
    as_number,
    as_scalar,
    cast,
    check,
    detached,
    is_traced,
    shaped,
    without_gaps,
)
from ..likelihoods.base import terms_of
from ..operators.base import AbstractMap
from ..posterior import Posterior, as_posterior
from .loop import Limits
from .placement import run_where_placed
from .solution import Solution, SolveError, Status
from .splitting.composite import needs_splitting
from .stages import Request, Settings

# The residual's square estimates the relative excess of the objective, so these aim at 2e-6 and,
# where rounding forbids that, settle for 1e-5.
_TOL, _FALLBACK = 1.5e-3, 3e-3
_MAX_STEPS = 100_000


def solve(
    posterior: Posterior,
    *,
    optimiser: optax.GradientTransformation | None = None,
    init: Any = None,
    tol: Any = None,
    max_steps: Any = None,
    throw: bool = True,
    progress: bool | None = None,
    history: bool = False,
) -> Solution:
    """Find the MAP estimate: the minimiser of the posterior's Onsager–Machlup functional I.

    The method, its preconditioner and its steps follow from the model. Where Φ is not convex, the
    result is a local minimiser. The solve runs in the precision of the data, and under `jit` and
    `vmap`. Its results have the derivatives of the exact minimiser, in both modes and of any order.

    Args:
        posterior: The model.
        optimiser: Any optax optimiser, to use in place of the built-in methods.
        init: Where to start: a value of u, or an earlier `Solution`. By default, the prior's mean.
        tol: A bound on the residual, whose square estimates (I − min I) / I. By default it is
            1.5e-3, which leaves I within 1e-5 of its minimum.
        max_steps: The most steps to take, 100,000 by default.
        throw: If false, a solve that fails returns its last iterate, with its status.
        progress: Whether to show a progress bar outside `jit`. By default one appears after two
            seconds.
        history: Whether to record the residuals on the way, outside `jit` and `vmap`.

    Raises:
        SolveError: The solve did not converge. Under `jit` or `vmap` nothing can be raised, so the
            failed solve's `value`, `coefficients` and `objective` are NaN instead.
        SolveInterrupt: The `KeyboardInterrupt` of Ctrl-C, with the last iterate.
        ValueError: A parameter is invalid. Under `jit` or `vmap` this too gives NaN.
    """
    posterior = as_posterior(posterior)
    if optimiser is not None and not isinstance(optimiser, optax.GradientTransformation):
        raise TypeError(f"`optimiser` must be like optax.adam(1e-2), but got {optimiser!r}.")
    if optimiser is not None and needs_splitting(posterior):
        raise ValueError(
            "`optimiser` cannot handle bounds, complex values, a prior without draws, or Laplace "
            "or linear Poisson data. Leave it out, and `solve` uses its own method."
        )
    dtype = posterior.dtype
    limits = _limits(tol, max_steps, dtype)
    request = Request(
        posterior=posterior.specialised(dtype),
        start=cast(_start(init, posterior), dtype),
        memory=cast(init.memory, dtype) if isinstance(init, Solution) else None,
        also_checked=_operators_in_functions(posterior, dtype),
        limits=limits,
    )
    solution = run_where_placed(request, Settings(optimiser, throw, progress, history))
    if throw and not is_traced(solution.status) and int(solution.status) != Status.CONVERGED:
        check(detached(cast(posterior, dtype)))
        raise SolveError(detached(solution))
    return solution


def _limits(tol: Any, max_steps: Any, dtype: np.dtype) -> Limits:
    fallback: Any = _FALLBACK
    if tol is None:
        tol = _TOL
    else:
        tol = fallback = as_scalar(tol, "tol")
        if not is_traced(tol) and not 0 < float(tol) < 1:
            raise ValueError(f"`tol` must lie between 0 and 1, but got {tol}.")
    if not isinstance(max_steps, jax.Array):
        max_steps = min(
            as_count(_MAX_STEPS if max_steps is None else max_steps, "max_steps", 0), 2**27
        )

    def array(value: Any, dtype: Any) -> Any:
        return value.astype(dtype) if is_traced(value) else np.array(value, dtype)

    return Limits(array(tol, dtype), array(fallback, dtype), array(max_steps, np.int32))


def _start(init: Any, posterior: Posterior) -> tuple[Array, Array | None] | None:
    """The value to start from, and its coefficients where they are known."""
    if init is None:
        return None
    value, coefficients = (
        (init.value, init.coefficients) if isinstance(init, Solution) else (init, None)
    )
    value = shaped(
        (as_number if posterior.is_complex else as_float)(value, "init"),
        "init",
        posterior.prior.shape,
    )
    return without_gaps(value, "`init` must be finite, but it has NaN or inf."), coefficients


def _operators_in_functions(posterior: Posterior, dtype: np.dtype) -> list[AbstractMap]:
    """The operators composed with a function, whose requirements tracing that function hides."""

    def is_operator(node: Any) -> bool:
        return isinstance(node, AbstractMap)

    forwards = [getattr(term, "forward", term) for term in terms_of(posterior.potential)]
    nodes = jax.tree.leaves([f for f in forwards if not is_operator(f)], is_leaf=is_operator)
    return [cast(node, dtype).specialised(dtype) for node in nodes if is_operator(node)]
