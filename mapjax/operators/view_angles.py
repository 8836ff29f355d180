"""The view angles of a scan on a circle: their order, repetitions and quadrature weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Scalar

DUPLICATE_TOLERANCE = 1e-4
"""Views closer than this, in radians, repeat one measurement. It exceeds float32 round-off."""

_GAP_RATIO = 3
"""The widest interval between views is unscanned if it exceeds all others by this factor."""


class AngularCoverage(NamedTuple):
    """How views sample the circle of a given period. Angles are in radians."""

    weights: Float[Array, " views"]
    """Trapezoidal quadrature weights, divided equally among repeated views."""
    labels: Int[Array, " views"]
    """Equal for repeated views, and less than the number of views."""
    start: Scalar
    """The start of the scanned arc."""
    gap: Scalar
    """The length of the unscanned arc, or 0."""
    max_step: Scalar
    """The widest interval between views, other than the widest of all."""


def compute_coverage(angles: Float[Array, " views"], period: float) -> AngularCoverage:
    """Analyse `angles` modulo `period`. They may be uneven, unsorted or repeated."""
    order = jnp.argsort(angles % period)
    wrapped = angles[order] % period
    steps = jnp.diff(wrapped, append=wrapped[:1] + period)
    # Start after the widest interval, so that no group of repeated views is split by the wrap.
    shift = -1 - jnp.argmax(steps)
    order, wrapped, steps = (jnp.roll(array, shift) for array in (order, wrapped, steps))

    inner_steps, widest_step = steps[:-1], steps[-1]
    max_step = jnp.max(inner_steps, initial=0)
    is_distinct = inner_steps > jnp.minimum(DUPLICATE_TOLERANCE, 0.1 * period / len(angles))
    distinct_count = jnp.sum(is_distinct)
    has_gap = (widest_step > _GAP_RATIO * max_step) & (distinct_count > 0)
    mean_step = jnp.sum(inner_steps) / jnp.maximum(distinct_count, 1)
    end_step = jnp.where(has_gap, mean_step, widest_step)

    steps = steps.at[-1].set(end_step)
    labels = jnp.cumulative_sum(is_distinct, dtype=jnp.int32, include_initial=True)
    weights = average_duplicates((steps + jnp.roll(steps, 1)) / 2, labels)
    inverse = jnp.argsort(order)
    start, gap = wrapped[0] - end_step / 2, widest_step - end_step
    return AngularCoverage(weights[inverse], labels[inverse], start, gap, max_step)


def average_duplicates(
    values: Float[Array, "views *shape"], labels: Int[Array, " views"]
) -> Float[Array, "views *shape"]:
    """Replace each row of `values` by the mean of the rows with the same label."""
    counts = jnp.bincount(labels, length=len(labels))[labels].astype(values.dtype)
    sums = jax.ops.segment_sum(values, labels, len(labels))[labels]
    return sums / counts.reshape(-1, *[1] * (values.ndim - 1))
