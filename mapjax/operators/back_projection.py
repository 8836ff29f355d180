"""Filtered back-projection, for any set of angles and any position of the rotation axis."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Scalar

from ..inputs import one_of
from ..transforms.trigonometric import fast_length
from .rays import Beam, Plane, smear
from .sinogram_completion import complete_sinogram
from .view_angles import compute_coverage

_EXTENSION_FACTOR = 2.5
"""The width of the virtual detector, in real detector widths. The real one and its mirror image
fit in it until the axis is a quarter of a width outside the detector."""

_TAPER_ANGLE = 0.3
"""The arc, in radians, over which a fan-beam view's weight falls to 0 at each end of a scan."""

_SLICE_BATCH_SIZE = 8
"""The number of slices that are filtered at once. It bounds the memory of the padded FFTs."""


@eqx.filter_jit
def filtered_back_projection(plane: Plane, sinogram: Array, beam: Beam, window: str) -> Array:
    """Reconstruct the image, in the layout and the units of `rays`.

    The sinogram is completed on a virtual detector that is centred on the axis. The filtered
    projections are non-zero outside the real detector, and are back-projected from there too.
    """
    one_of(window, "window", ("hann", "ramp"))
    column_count = math.ceil(_EXTENSION_FACTOR * plane.detectors) + 2
    first_index = jnp.round(beam.centre - (column_count - 1) / 2)
    first_index = jnp.clip(first_index, plane.detectors - column_count, 0)
    indices = first_index.astype(jnp.int32) + jnp.arange(column_count)

    weights = _compute_ray_weights(beam, indices)
    length = fast_length(2 * column_count)
    gains = _ramp(length, window).astype(sinogram.dtype) / beam.pitch

    def filter_slice(projections: Array) -> Array:
        spectrum = jnp.fft.rfft(complete_sinogram(projections, beam, indices) * weights, length)
        return jnp.fft.irfft(spectrum * gains, length)[:, :column_count]

    def compute_tap_weight(angle: Scalar, index: Array, offset: Array, depth: Array | int) -> Array:
        return jnp.maximum(1 - abs(offset), 0) / depth**2

    filtered = lax.map(filter_slice, jnp.moveaxis(sinogram, -1, 0), batch_size=_SLICE_BATCH_SIZE)
    virtual_plane = plane._replace(detectors=column_count)
    virtual_beam = beam._replace(centre=beam.centre - first_index)
    return smear(virtual_plane, 2, jnp.moveaxis(filtered, 0, -1), virtual_beam, compute_tap_weight)


def _ramp(length: int, window: str) -> np.ndarray:
    """Sampled in space. Sampling abs(frequency) instead would shift the level of the image."""
    lags = abs(np.fft.fftfreq(length, 1 / length).round())
    kernel = np.where(lags == 0, 1 / 4, -(lags % 2) / (np.pi * np.maximum(lags, 1)) ** 2)
    taper = np.cos(np.pi * np.fft.rfftfreq(length)) ** 2 if window == "hann" else 1
    return np.fft.rfft(kernel).real * taper


def _compute_ray_weights(
    beam: Beam, indices: Int[Array, " columns"]
) -> Float[Array, "views #columns"]:
    """Multiply the quadrature weights by redundancy weights that sum to 1 for conjugate rays."""
    if beam.convergence is None:
        return compute_coverage(beam.angles, math.pi).weights[:, None]
    coverage = compute_coverage(beam.angles, 2 * math.pi)
    fan_angles = beam.compute_fan_angles(indices)

    def compute_taper(angles: Array) -> Array:
        from_start = (angles - coverage.start) % (2 * math.pi)
        end_distance = jnp.minimum(from_start, 2 * math.pi - coverage.gap - from_start)
        taper = jnp.sin(math.pi / 2 * jnp.clip(end_distance / _TAPER_ANGLE, 0, 1)) ** 2
        return jnp.where(coverage.gap > 0, taper, 1)

    direct = compute_taper(beam.angles[:, None])
    conjugate = compute_taper(beam.angles[:, None] + math.pi - 2 * fan_angles)
    return coverage.weights[:, None] * jnp.cos(fan_angles) * direct / (direct + conjugate)
