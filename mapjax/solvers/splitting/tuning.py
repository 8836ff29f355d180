"""How the penalties start and change, and how M is kept above what it stands for."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Scalar

from ..method import dot, quotient, square_norm
from .composite import Composite
from .metrics import Metric


class Tuning(NamedTuple):
    """The ρᵢ, and the `margin` that raises the Mᵢ that are not known to be bounds."""

    penalties: Array
    margin: Scalar
    size: Scalar
    """xᵀ M x at the last review, which tells what is only rounding."""
    grainy: Array
    """Whether the steps are near rounding, which relaxation would amplify."""

    def weights(self, metric: Metric) -> Array:
        """Of each Mᵢ in M."""
        raised = jnp.where(jnp.array(metric.bounding[:-1]), 1, jnp.maximum(self.margin, 1))
        return jnp.append(raised * self.penalties, self.margin)


class Visit(NamedTuple):
    """A point, with ∇f and with the images whose Mᵢ are in doubt."""

    x: Array
    images: list[Array | None]
    gradient: Array


def first_tuning(problem: Composite, metric: Metric, x: Array) -> Tuning:
    """Below each term's curvature, which for the prior is that at the size of the noise."""
    (own, bounds, data), means = problem.groups(), metric.means()
    first = len(own.penalties) + len(bounds)
    stiff = jnp.array([g.stiffness() for split in data for g in split.penalties], means.dtype)
    stiff = jnp.where(jnp.isfinite(stiff), stiff, 1)
    precision = dot(jnp.append(stiff, 1), means[first:])
    noise = jnp.sqrt(jnp.where(means > 0, means, 1)) / jnp.sqrt(
        jnp.where(precision > 0, precision, 1)
    )
    soft = [0.2 * g.stiffness(size) for g, size in zip(own.penalties, noise, strict=False)]
    if bounds:
        soft.append(0.3 * dot(jnp.stack(soft), noise[: first - 1] ** 2) / noise[first - 1] ** 2)
    penalties = jnp.maximum(jnp.append(jnp.stack(soft), 0.3 * stiff), 4 * problem.concavities())
    size = dot(jnp.append(penalties, 1), metric.norms(x))
    return Tuning(penalties, jnp.ones_like(size), size, jnp.array(False))


def balanced(penalties: Array, dual_travels: Array, travels: Array, lags: Array) -> Array:
    """Nearer to where the primal and dual variables move equally far.

    A term whose excess `lags` behind the rest of the residual is pressed harder. While the excesses
    lag, no penalty falls: a slow drift of x would carry them all far too low.
    """
    ratio = quotient(dual_travels, travels, 1) * jnp.clip(lags, 1, 10)
    return penalties * jnp.clip(ratio, jnp.where(jnp.sum(lags) > 1, 1, 0.1), 30) ** 0.3


def tested(tuning: Tuning, metric: Metric, last: Visit, now: Visit) -> tuple[Tuning, Array]:
    """With the margin that the last step has shown to be needed; and whether it may stand.

    Where M is too small the error grows, and soon makes up the step. So no eigenvalue is sought.
    """
    step = now.x - last.x
    terms = zip(tuning.penalties, now.images, last.images, strict=True)
    met = abs(dot(now.gradient - last.gradient, step))
    for rho, new, old in terms:
        if new is not None and old is not None:
            met += rho * square_norm(new - old)
    doubtful = jnp.where(jnp.array(metric.bounding), 0, tuning.weights(metric))
    rounding = (30 * jnp.finfo(step.dtype).eps) ** 2 * tuning.size
    ratio = quotient(met, dot(doubtful, metric.norms(step)) + rounding, 0 * met)
    margin = tuning.margin * jnp.where(ratio <= 1.001, 1, 1.1 * jnp.fmin(ratio, 4))
    return tuning._replace(margin=margin), ratio < 4
