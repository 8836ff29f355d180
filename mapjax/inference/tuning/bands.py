"""Frequency bands of the data, within each of which stationary noise is nearly white."""

import functools
import math

import numpy as np
import scipy

from ..noise import get_spatial_axes

MIN_BAND_SIZE = 48
"""The fewest coefficients from which a band's noise level is estimated."""


class FrequencyBands:
    """A partition of the cosine coefficients of arrays of one shape into rings, coarsest first.

    The rings end at the quantiles …, ⅛, ¼, ½, ¾ and 1 of the frequency: half octaves in 2-D.

    Attributes:
        frequencies: The mean frequency in each band, where 1 is the Nyquist frequency of an axis.
    """

    def __init__(self, shape: tuple[int, ...]):
        self.axes = get_spatial_axes(shape)
        grid_shape = [size if axis in self.axes else 1 for axis, size in enumerate(shape)]
        indices = np.indices(grid_shape, np.float32, sparse=True)
        squares = [(i / n) ** 2 for i, n in zip(indices, grid_shape, strict=True)]
        radius = np.sqrt(functools.reduce(np.add, squares))
        halving_count = int(math.log2(max(radius.size / MIN_BAND_SIZE, 1)))
        quantiles = [*0.5 ** np.arange(halving_count, 0, -1), *[0.75] * (halving_count > 1)]
        self.labels = np.digitize(radius, np.quantile(radius, quantiles))
        self.frequencies = self.sum_by_band(radius) / self.sum_by_band(np.ones_like(radius))

    def compute_coefficients(self, values: np.ndarray) -> np.ndarray:
        """Return the orthonormal cosine coefficients."""
        return scipy.fft.dctn(values, axes=self.axes, norm="ortho", workers=-1)

    def sum_by_band(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, which are indexed like the coefficients, over each band."""
        channel_axes = tuple(axis for axis in range(values.ndim) if axis not in self.axes)
        return np.bincount(self.labels.ravel(), values.sum(channel_axes).ravel())
