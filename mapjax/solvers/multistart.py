"""Several starts in one batch, for posteriors with more than one well."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray

from ..capacity import require_room
from ..inputs import as_count, as_number, cast, check, is_traced, shaped, without_gaps
from ..likelihoods.base import anchored, is_anchored
from ..posterior import Posterior, as_posterior
from ..summaries import summarised
from .entry import solve
from .solution import Solution, SolveError

_SHARES = 0.0, 0.382, 0.618, 1.0  # No symmetry puts a third well at both inner points.


@summarised
class Minimisers(NamedTuple):
    """What several starts have found.

    Attributes:
        solutions: One for each well, from the lowest objective up.
        counts: How many starts ended in each.
        failures: The last iterate, with its status, of each start that did not converge.
    """

    solutions: list[Solution]
    counts: list[int]
    failures: list[Solution]


def minimisers(
    posterior: Posterior,
    starts: Any = 16,
    *,
    key: PRNGKeyArray | None = None,
    tol: Any = None,
    max_steps: Any = None,
) -> Minimisers:
    """The distinct local minimisers that `solve` reaches from several starts, in one batch.

    Two results share a well if the objective is level between them, to within the tolerance. A well
    that no start falls into is missed. To differentiate one, `solve` again with it as `init`.

    Args:
        posterior: The model. It must not be traced, since the number of wells is not known.
        starts: How many draws of the prior to start from, or values of u along a leading axis.
        key: The source of the draws.
        tol: As for `solve`.
        max_steps: As for `solve`.

    Raises:
        SolveError: No start converged.
    """
    posterior = as_posterior(posterior)
    check(posterior)
    batch = jax.vmap(lambda u: solve(posterior, init=u, tol=tol, max_steps=max_steps, throw=False))(
        _starts(posterior, starts, key)
    )
    if is_traced(batch):
        raise TypeError("`minimisers` cannot be traced. Use `jax.vmap` over `solve`'s `init`.")
    fetched = jax.device_get(batch)
    ranked = [
        jax.device_put(jax.tree.map(lambda x, k=k: x[k], fetched))
        for k in np.argsort(fetched.objective)
    ]
    failures = [solution for solution in ranked if not solution.converged]
    if len(failures) == len(ranked):
        raise SolveError(failures[0])

    model, found = posterior.specialised(posterior.dtype), Minimisers([], [], failures)
    for solution in (solution for solution in ranked if solution.converged):
        wells = (k for k, well in enumerate(found.solutions) if _is_level(model, (well, solution)))
        if (index := next(wells, None)) is None:
            found.solutions.append(solution)
            found.counts.append(1)
        else:
            found.counts[index] += 1
    return found


def _starts(posterior: Posterior, starts: Any, key: PRNGKeyArray | None) -> Array:
    prior = posterior.prior
    if not isinstance(starts, numbers.Number):
        values = without_gaps(as_number(starts, "starts"), "`starts` must be finite.")
        return shaped(values, "starts", (max(len(values), 1), *prior.shape))
    if not prior.has_draws:
        raise TypeError(
            f"A {type(prior).__name__} prior has no draws: give `starts` as values of u."
        )
    count = as_count(starts, "starts", 1)
    instead = "Use fewer at a time, with a new `key` for each."
    require_room(count * prior.footprint()[0], f"A batch of {count} `starts`", instead)
    keys = jax.random.split(jax.random.key(0) if key is None else key, count)
    return cast(jax.vmap(prior.sample)(keys), posterior.dtype)


@eqx.filter_jit
def _is_level(posterior: Posterior, ends: Sequence[Solution]) -> Bool[Array, ""]:
    prior, (first, second) = posterior.prior, ends

    def parts(share: Array) -> tuple[Array, Array]:
        u = first.value + share * (second.value - first.value)
        if not prior.has_draws:
            return anchored(posterior.potential, u), prior.onsager_machlup(u)
        # A smooth prior would magnify the rounding of u.
        x = first.coefficients + share * (second.coefficients - first.coefficients)
        x /= prior.coefficient_scales()
        return anchored(posterior.potential, u), prior.law.energy(
            abs(x) if posterior.is_complex else x
        )

    misfits, energies = lax.map(parts, jnp.array(_SHARES, first.objective.dtype))
    magnitude = energies[0] + is_anchored(posterior.potential) * misfits[0]
    doubt = jnp.maximum(1e-4, 20 * jnp.maximum(first.residual, second.residual) ** 2)
    rounding = 20 * jnp.finfo(magnitude.dtype).eps * (1 + abs(misfits[0]))
    return jnp.ptp(misfits + energies) <= doubt * magnitude + rounding
