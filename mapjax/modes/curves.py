"""Ratios of masses as the radius falls."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, Scalar

from ..inputs import as_float
from ..posterior import Posterior
from ..priors import AbstractPrior
from ..small_ball import Estimate
from ..small_ball.model import Model
from ..small_ball.norms import Norm
from ..summaries import summarised


@summarised
class RatioCurve(NamedTuple):
    """log μ(B(a)) − log μ(B(b)) at each radius, and its `limit` I(b) − I(a)."""

    radii: Array
    log_ratios: Estimate
    limit: Scalar


def ratio_curve(
    measure: AbstractPrior | Posterior, a: Any, b: Any, radii: Any, *, norm: Norm, key: PRNGKeyArray
) -> RatioCurve:
    """The evidence that I is the measure's Onsager–Machlup functional."""
    model = Model(measure, norm)
    a, b = model.as_centres(a, "a"), model.as_centres(b, "b")
    limit = measure.onsager_machlup(b) - measure.onsager_machlup(a)
    return RatioCurve(as_float(radii, "radii"), model.estimate({"a": a, "b": b}, radii, key), limit)


def m_property(
    model: Callable[[int], tuple[AbstractPrior, Any, Norm]],
    dimensions: Sequence[int],
    radii: Any,
    *,
    key: PRNGKeyArray,
) -> RatioCurve:
    """The ratio curves of a point beside the prior's mean, with a row for each dimension.

    On any one grid the limit is finite. For a point outside the Cameron–Martin space it falls
    without bound as the dimension grows, and so do the ratios at small radii: property M.

    Args:
        model: From a dimension to the prior, the point and the norm.
        dimensions: Those to try.
        radii: The same for each.
        key: A JAX random key.
    """
    curves = [
        ratio_curve(prior, point, prior.mean, radii, norm=norm, key=key)
        for prior, point, norm in map(model, dimensions)
    ]
    return jax.tree.map(lambda *rows: jnp.stack(rows), *curves)._replace(radii=curves[0].radii)
