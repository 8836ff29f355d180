"""MAP estimates as an observation is repeated."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..inputs import as_float, on_host, shaped
from ..likelihoods import Gaussian
from ..posterior import Posterior
from ..priors import AbstractPrior
from ..small_ball.norms import Norm
from ..solvers import solve
from ..summaries import summarised


@summarised
class Consistency(NamedTuple):
    """One entry for each number of observations.

    Attributes:
        counts: Those numbers.
        estimates: The MAP estimates uₙ.
        errors: ‖uₙ − truth‖, which need tend to zero only if the forward map is injective.
        data_errors: The root mean square of forward(uₙ) − forward(truth), which tends to zero.
    """

    counts: np.ndarray
    estimates: Array
    errors: Array
    data_errors: Array


def consistency(
    prior: AbstractPrior,
    forward: Callable[[Array], Array],
    truth: Any,
    std: Any,
    counts: Any,
    *,
    norm: Norm,
    key: PRNGKeyArray,
) -> Consistency:
    """Follow the MAP estimate along one sequence of observations yⱼ = forward(truth) + noise.

    The sum of n misfits is, up to a constant, that of their mean with noise `std` / √n. So a
    large count costs no more than a small one.
    """
    counts, truth = (
        on_host(counts, "counts"),
        shaped(as_float(truth, "truth"), "truth", prior.shape),
    )
    if counts.ndim != 1 or not np.all(np.diff(counts, prepend=0) > 0):
        raise ValueError(f"`counts` must be positive and increase, but got {counts}.")
    clean, std = forward(truth), as_float(std, "std")
    noise = jax.random.normal(key, (len(counts), *clean.shape), clean.dtype)
    total, estimates = 0 * clean, []
    for n, added, draw in zip(
        counts.tolist(), np.diff(counts, prepend=0).tolist(), noise, strict=True
    ):
        total += added**0.5 * std * draw
        estimates.append(
            solve(Posterior(prior, Gaussian(forward, clean + total / n, std / n**0.5))).value
        )
    errors = [(norm(u - truth), jnp.sqrt(jnp.mean((forward(u) - clean) ** 2))) for u in estimates]
    return Consistency(counts, jnp.stack(estimates), *jnp.array(errors).T)
