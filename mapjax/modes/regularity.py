"""Which Besov spaces hold the draws of a Besov prior."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ..inputs import as_float
from ..priors import Besov
from ..small_ball import BesovNorm
from ..summaries import summarised


@summarised
class Regularity(NamedTuple):
    """The Bₚᵗ norm of one draw, level by level, with a row for each t.

    Attributes:
        level_sums: What each level adds to the p-th power of the norm, from coarse to fine.
        growth: log₂ of the ratio of the last two. Its expectation tends to p (t − s) + d.
        finite: Whether t < s − d/p, which is when the norm stays finite as the grid is refined.
    """

    level_sums: Float[Array, "t levels"]
    growth: Float[Array, " t"]
    finite: Bool[Array, " t"]


def draw_regularity(prior: Besov, smoothness: Any, *, key: PRNGKeyArray) -> Regularity:
    """Measure a draw in Bₚᵗ, for each t in `smoothness` and the prior's own p."""
    if not isinstance(prior, Besov) or prior.transform.levels < 2:
        raise TypeError("`prior` must be a Besov prior with two levels or more.")
    orders, p = jnp.atleast_1d(as_float(smoothness, "smoothness")), float(prior.p)
    levels, d = prior.transform.levels, sum(n > 1 for n in prior.shape)
    depth = jnp.minimum(prior.transform.depth(), levels)
    # In coefficients, since the fine levels of a smooth draw are lost in the rounding of values.
    coefficients = prior.synthesis().scales * prior.law.sample(key, prior.shape)

    def sums(t: Array) -> Array:
        terms = abs(coefficients / BesovNorm(prior, t, p).expansion(prior.shape).scales) ** p
        return jax.ops.segment_sum(terms.ravel(), levels - depth.ravel(), levels)

    found = jax.vmap(sums)(orders)
    return Regularity(
        found, jnp.log2(found[:, -1] / found[:, -2]), orders < prior.smoothness - d / p
    )
