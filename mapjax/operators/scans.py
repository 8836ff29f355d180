"""From an X-ray scanner's readings to a sinogram and its geometry."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..array_conversion import align_dimensions
from ..inputs import as_float, on_host
from .tomography import as_angles
from .view_angles import DUPLICATE_TOLERANCE


def line_integrals(counts: Any, flat: Any, dark: Any = 0.0) -> Array:
    """The sinogram −log((counts − dark) / (flat − dark)).

    It is NaN where either difference is not positive. Pass `mask=np.isfinite(sinogram)` to the
    likelihood, or keep the counts and use `likelihoods.Transmission`.

    Args:
        counts: The readings, with the views along the first axis.
        flat: Readings with no object: one number, one view, or a stack of views to be averaged.
        dark: Readings with no beam, in any of the same forms.
    """
    view_ndim = np.ndim(counts) - 1
    flat = align_dimensions(flat, "flat", counts, "counts", view_ndim)
    dark = align_dimensions(dark, "dark", counts, "counts", view_ndim)
    counts = as_float(counts, "counts")

    def averaged(field: Any, name: str) -> Array:
        field = as_float(field, name).astype(counts.dtype)
        if counts.shape[1:] not in (field.shape, field.shape[1:]) and field.ndim:
            raise ValueError(
                f"`{name}` has shape {field.shape}, but one view has shape {counts.shape[1:]}."
            )
        return jnp.mean(field, 0) if field.ndim == counts.ndim else field

    dark = averaged(dark, "dark")
    signal, beam = counts - dark, averaged(flat, "flat") - dark
    return jnp.where((signal > 0) & (beam > 0), jnp.log(beam / signal), jnp.nan)


def rotation_axis(sinogram: Any, angles: Any, *, many_turns: bool = False) -> float:
    """The detector that the axis falls on: the `centre` of a parallel-beam scan.

    Opposite views are mirror images about it, so the scan must cover half a turn, short of 10° at
    most. The object may reach beyond the detector. The axis must lie in the detector's middle half.

    Args:
        sinogram: Line integrals, with the shape (angle, detector) or (angle, slice, detector).
        angles: In radians.
        many_turns: Accept angles that span more than a turn, which are otherwise taken for degrees.
    """
    views = on_host(sinogram, "sinogram").astype(float)
    turns = on_host(as_angles(angles, many_turns), "angles").astype(float)
    if views.ndim not in (2, 3) or len(views) != len(turns):
        raise ValueError(f"`sinogram` has shape {views.shape}, but there are {len(turns)} angles.")

    def apart(a: Any, b: Any) -> np.ndarray:
        return np.angle(np.exp(1j * (a - b)))

    i, j = _find_opposite_views(turns)
    if abs(apart(turns[i], turns[j] + np.pi)) > np.deg2rad(10):
        raise ValueError("`angles` hold no two views within 10° of being opposite.")
    # The object moves across the gap, so each view is carried on to the middle of it.
    middle = turns[i] + apart(turns[j] + np.pi, turns[i]) / 2

    def extrapolated(k: int, angle: float) -> np.ndarray:
        offsets = apart(turns, turns[k])
        near = np.argmin(np.where(abs(offsets) > DUPLICATE_TOLERANCE, abs(offsets), np.inf))
        return views[k] + (views[near] - views[k]) * apart(angle, turns[k]) / offsets[near]

    first, second = map(np.atleast_2d, (extrapolated(i, middle), extrapolated(j, middle + np.pi)))
    return _mirror_point(first, second)


def _find_opposite_views(angles: np.ndarray) -> tuple[int, int]:
    """Find the indices of the two `angles` whose difference is nearest to π, modulo 2π."""
    period = 2 * np.pi
    order, targets = np.argsort(angles % period), (angles + np.pi) % period
    # Of the best pair, one view follows the opposite of the other, so successors suffice.
    successors = order[np.searchsorted(angles[order] % period, targets) % len(angles)]
    errors = abs((angles[successors] - angles) % period - np.pi)
    best = int(np.argmin(errors))
    return best, int(successors[best])


def _mirror_point(first: np.ndarray, second: np.ndarray) -> float:
    """The c for which first[c + t] is nearest to second[c − t], wherever both are finite."""

    def paired(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.sum(list(map(np.convolve, np.nan_to_num(a), np.nan_to_num(b))), 0)

    seen = [1.0 * np.isfinite(view) for view in (first, second)]
    squares = paired(first**2, seen[1]) + paired(seen[0], second**2)
    n = first.shape[-1]
    sums = np.arange(n // 2, n + n // 2)
    mismatch = 1 - 2 * paired(first, second)[sums] / np.maximum(squares[sums], 1e-300)
    best = int(np.argmin(mismatch))
    if best in (0, len(sums) - 1):
        raise ValueError("No axis in the middle half of the detector makes opposite views match.")
    before, here, after = mismatch[best - 1 : best + 2]
    return float(sums[best] + (before - after) / (2 * (before - 2 * here + after))) / 2
