"""The allowance for a PSF's error, which is relatively largest where its gain is least."""

import math
from typing import NamedTuple

import numpy as np

from ...posterior import Posterior

MAX_SIDELOBE = 0.02
"""A transfer function that rises by less than this fraction of its peak counts as monotonic."""


class Allowance(NamedTuple):
    """A step that undoes more than `trusted_amplification` must pay more, up to `max_penalty`."""

    trusted_amplification: float
    max_penalty: float

    def compute_penalty(self, amplification: float) -> float:
        excess = amplification / self.trusted_amplification
        return min(math.sqrt(max(excess, 1)), self.max_penalty)


# Both were chosen on the benchmark's development images. The caps keep the cost under 1 dB for an
# exact PSF and very low noise.
DEFAULT_ALLOWANCE = Allowance(8, 1.4)
MONOTONIC_ALLOWANCE = Allowance(6, 1.9)


def select_allowance(model: Posterior) -> Allowance | None:
    """Return the allowance for the blurs of `model`, or None if it has another forward map.

    A wrong width moves the zeros of a transfer function, which shows in the residual. One without
    zeros, such as a Gaussian's, fits the data as well with a sharper image, so it needs more.
    """
    forms = [operator.as_filtering() for operator in model.operators()]
    kernels = [np.asarray(form.convolution.kernel) for form in forms if form and form.convolution]
    if not kernels or len(kernels) < len(forms):
        return None
    return MONOTONIC_ALLOWANCE if all(map(has_monotonic_transfer, kernels)) else DEFAULT_ALLOWANCE


def has_monotonic_transfer(kernel: np.ndarray) -> bool:
    """Whether the gain falls with frequency along every axis."""
    for axis, size in enumerate(kernel.shape):
        projection = np.moveaxis(kernel, axis, 0).reshape(size, -1).sum(1)
        gains = abs(np.fft.rfft(projection, 8 * size))
        if np.max(gains - np.minimum.accumulate(gains)) > MAX_SIDELOBE * gains[0]:
            return False
    return True
