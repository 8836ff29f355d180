"""Completion of an offset-axis sinogram from conjugate rays.

The ray at view angle β and detector offset t measures the same line as its conjugate at
(β + π − 2γ, −t), where γ is its fan angle (0 for parallel rays). With an offset axis, the rays
beyond the detector's nearer edge are missing, but their conjugates fall on the detector.
Interpolating those gives the sinogram of a detector that is symmetric about the axis. Unlike a
redundancy weight across the overlap, this also holds when the overlap is narrower than a pixel.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .rays import Beam
from .view_angles import average_duplicates, compute_coverage


def complete_sinogram(
    sinogram: Float[Array, "views detectors"], beam: Beam, indices: Int[Array, " columns"]
) -> Float[Array, "views columns"]:
    """Evaluate `sinogram` at detector `indices`, which may lie outside the detector.

    The result is linear in `sinogram`. It is 0 where neither a ray nor its conjugate falls on the
    detector, except in a hole around an axis outside the detector, which is interpolated.
    """
    last_index = sinogram.shape[1] - 1
    extends_left = beam.centre < last_index / 2
    edge_index = jnp.where(extends_left, 0, last_index)
    edge_distance = jnp.where(extends_left, -indices, indices - last_index).astype(sinogram.dtype)
    fill_width = abs(last_index - 2 * beam.centre)

    conjugates = _interpolate_conjugates(sinogram, beam, jnp.append(indices, edge_index))
    # The ramp filter would turn a step at the detector's edge into a ring. The step decays over
    # the width of the overlap or of the hole, so the measured rays stay unchanged.
    edge_step = sinogram[:, edge_index] - conjugates[:, -1]
    decay_width = jnp.maximum(jnp.minimum(2 * abs(beam.centre - edge_index), fill_width), 1)
    decay = jnp.cos(math.pi / 2 * jnp.clip(edge_distance / decay_width, 0, 1)) ** 2
    filled = conjugates[:, :-1] + edge_step[:, None] * decay
    filled *= jnp.clip(fill_width + 1 - edge_distance, 0, 1) * (edge_distance > 0)

    is_measured = (indices >= 0) & (indices <= last_index)
    return jnp.where(is_measured, sinogram[:, jnp.clip(indices, 0, last_index)], filled)


def _interpolate_conjugates(
    sinogram: Float[Array, "views detectors"], beam: Beam, indices: Int[Array, " columns"]
) -> Float[Array, "views columns"]:
    """Interpolate the conjugate rays of detector `indices`, linearly between views."""
    period, coverage = 2 * math.pi, compute_coverage(beam.angles, 2 * math.pi)
    order = jnp.argsort(beam.angles % period)
    order = jnp.concatenate([order[-1:], order, order[:1]])
    knots = (beam.angles[order] % period).at[0].add(-period).at[-1].add(period)

    targets = (beam.angles[:, None] + math.pi - 2 * beam.compute_fan_angles(indices)) % period
    upper = jnp.clip(jnp.searchsorted(knots, targets, side="right"), 1, len(knots) - 1)
    below, above = targets - knots[upper - 1], knots[upper] - targets
    fraction = below / jnp.where(below + above > 0, below + above, 1)

    views = average_duplicates(sinogram, coverage.labels)
    mirrored = _interpolate_columns(views, 2 * beam.centre - indices.astype(sinogram.dtype))
    lower_values = jnp.take_along_axis(mirrored, order[upper - 1], 0)
    upper_values = jnp.take_along_axis(mirrored, order[upper], 0)
    values = lower_values + fraction * (upper_values - lower_values)
    return values * _is_interpolable(beam, sinogram.shape[1], jnp.minimum(below, above))


def _interpolate_columns(
    sinogram: Float[Array, "views detectors"], positions: Float[Array, " columns"]
) -> Float[Array, "views columns"]:
    """Interpolate each view with a Catmull–Rom spline. Positions are clamped to the detector."""
    last_index = sinogram.shape[1] - 1
    positions = jnp.clip(positions, 0, last_index)
    index, t = positions.astype(jnp.int32), positions % 1
    a, b, c, d = (sinogram[:, jnp.clip(index + k, 0, last_index)] for k in range(-1, 3))
    return b + t / 2 * (c - a + t * (2 * a - 5 * b + 4 * c - d + t * (3 * (b - c) + d - a)))


def _is_interpolable(
    beam: Beam, detector_count: int, view_distance: Float[Array, "..."]
) -> Bool[Array, "..."]:
    """Whether to interpolate at an angle that is `view_distance` from the nearest view.

    An unscanned arc is interpolated only if the scan covers every direction. The conjugates of the
    rays at both ends of the arc are then scanned, so untruncated projections are extended by zeros.
    """
    if beam.convergence is None:
        coverage = compute_coverage(beam.angles, math.pi)
        is_complete = coverage.gap == 0
    else:
        coverage = compute_coverage(beam.angles, 2 * math.pi)
        fan_angle = jnp.max(abs(beam.compute_fan_angles(jnp.array([0, detector_count - 1]))))
        is_complete = coverage.gap <= math.pi - 2 * fan_angle
    return is_complete | (view_distance <= coverage.max_step)
