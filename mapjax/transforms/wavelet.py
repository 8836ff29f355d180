"""The orthonormal discrete wavelet transform, for any shape."""

import functools
import math
from collections.abc import Iterator

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..grid import Grid
from ..inputs import as_count, as_float, one_of, shaped
from .axes import along, apply_matrix, corner
from .basis import AbstractBasis
from .filters import level_matrices, taps
from .linear import linear_map
from .slabs import along_lines, in_slabs, with_corner

# Up to this length a matrix product runs as fast as the filter and takes no time to compile.
_DENSE_UP_TO = 128
# Once so few coefficients are left, all the remaining levels are one matrix.
_FEW = 256


class Wavelet(AbstractBasis):
    """A square orthonormal wavelet transform in 1, 2 or 3 dimensions.

    The coefficients have the shape of the input, nested as in `pywt.coeffs_to_array`: each level
    replaces the leading block by its approximation (the first n // 2 entries of each axis) and its
    details. A constant has no details, whatever the shape and the boundary.

    Args:
        shape: The shape of the arrays to transform.
        name: "haar", or a Daubechies wavelet, symlet or coiflet under its PyWavelets name.
        levels: How many times to halve. By default, until one coefficient is left.
        boundary: "free" adapts the filters at each edge. "periodic" joins opposite edges, and
            equals PyWavelets' "periodization" mode wherever every level has even lengths.
    """

    shape: tuple[int, ...] = eqx.field(static=True)
    name: str = eqx.field(static=True)
    levels: int = eqx.field(static=True)
    boundary: str = eqx.field(static=True)

    def __init__(
        self,
        shape: tuple[int, ...],
        name: str = "db4",
        levels: int | None = None,
        boundary: str = "free",
    ):
        self.shape = Grid(shape).shape
        taps(name)
        self.name = name
        self.boundary = one_of(boundary, "boundary", ("free", "periodic"))
        deepest = max(self.shape).bit_length() - 1
        self.levels = deepest if levels is None else as_count(levels, "levels", 0)
        if self.levels > deepest:
            raise ValueError(f"`levels` is {levels}, but shape {self.shape} has {deepest} at most.")

    def forward(self, u: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return linear_map(*_pair(self), shaped(as_float(u, "u"), "u", self.shape))

    def inverse(self, coefficients: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        coefficients = shaped(as_float(coefficients, "coefficients"), "coefficients", self.shape)
        return linear_map(*_pair(self)[::-1], coefficients)

    def bands(self) -> tuple[Int[Array, "*shape"], int]:
        depths = self.depths()
        label = depth = in_slabs(self.depth())
        for along_axis in depths:
            label = 2 * label + (depth == along_axis)
        return in_slabs(label), (self.levels + 2) << len(depths)

    def blocks(self) -> list[tuple[int, ...]]:
        """The shape of the input, then of the approximation that each level leaves."""
        return [tuple(max(n >> k, 1) for n in self.shape) for k in range(self.levels + 1)]

    def depth(self) -> Int[Array, "*shape"]:
        """1 for the finest details, `levels` for the coarsest, and one more for the rest."""
        return functools.reduce(jnp.minimum, map(jnp.asarray, self.depths()))

    def depths(self) -> list[np.ndarray]:
        """For each axis, how many of the `blocks` reach each index, shaped to broadcast."""
        return [
            along(np.sum([np.arange(sizes[0]) < n for n in sizes], 0), axis, len(self.shape))
            for axis, sizes in enumerate(zip(*self.blocks(), strict=True))
        ]

    def _passes(self, level: int) -> Iterator[tuple[int, np.ndarray]]:
        periodic = self.boundary == "periodic"
        for axis, n in enumerate(self.shape):
            if n >> level > 1:
                yield axis, level_matrices(self.name, n, self.levels, periodic, _DENSE_UP_TO)[level]


@functools.lru_cache(maxsize=64)
def _pair(wavelet: Wavelet) -> tuple[functools.partial[Array], functools.partial[Array]]:
    """The same two functions for equal transforms, so that JAX's caches recognise them."""
    return functools.partial(_analyse, wavelet, 0), functools.partial(_synthesise, wavelet, 0)


def _analyse(wavelet: Wavelet, level: int, x: Array) -> Array:
    if level == wavelet.levels:
        return x
    if _is_few(x):
        return apply_matrix(_remaining_levels(wavelet, level), x.ravel(), 0).reshape(x.shape)
    for axis, matrix in wavelet._passes(level):
        x = along_lines(_split, x, axis, matrix, taps(wavelet.name))
    coarse = _analyse(wavelet, level + 1, corner(x, wavelet.blocks()[level + 1]))
    return with_corner(x, coarse)


def _synthesise(wavelet: Wavelet, level: int, x: Array) -> Array:
    if level == wavelet.levels:
        return x
    if _is_few(x):
        return apply_matrix(_remaining_levels(wavelet, level).T, x.ravel(), 0).reshape(x.shape)
    coarse = _synthesise(wavelet, level + 1, corner(x, wavelet.blocks()[level + 1]))
    x = with_corner(x, coarse)
    for axis, matrix in wavelet._passes(level):
        x = along_lines(_merge, x, axis, matrix, taps(wavelet.name))
    return x


def _is_few(x: Array) -> bool:
    return x.size <= _FEW and max(x.shape) <= _DENSE_UP_TO


@functools.lru_cache(maxsize=64)
def _remaining_levels(wavelet: Wavelet, first: int) -> np.ndarray:
    blocks = wavelet.blocks()
    size = math.prod(blocks[first])
    images = np.eye(size).reshape(*blocks[first], size)
    for level in range(first, wavelet.levels):
        block = images[tuple(map(slice, blocks[level]))]
        for axis, matrix in wavelet._passes(level):
            block[...] = np.moveaxis(np.tensordot(matrix, block, (1, axis)), 0, axis)
    return images.reshape(size, size)


def _split(x: Array, axis: int, matrix: np.ndarray, filters: np.ndarray) -> Array:
    """One level along one axis: `matrix` at the ends, sums of shifted slices between them."""
    n, half = x.shape[axis], filters.shape[1] // 2
    if len(matrix) == n:
        return apply_matrix(matrix, x, axis)
    cut = functools.partial(lax.slice_in_dim, axis=axis)
    ends = lax.concatenate([cut(x, 0, 4 * half), cut(x, -4 * half - n % 2, n)], axis)
    ends = apply_matrix(matrix, ends, axis)
    span = 2 * (n // 2 - 2 * half)
    shifts = [cut(x, start, start + span, 2) for start in range(half + 1, 3 * half + 1)]
    low, high = (_weighted_sum(f, shifts) for f in filters)
    pieces = [
        cut(ends, 0, half),
        low,
        cut(ends, 3 * half, 5 * half),
        high,
        cut(ends, 7 * half, None),
    ]
    return lax.concatenate(pieces, axis)


def _merge(x: Array, axis: int, matrix: np.ndarray, filters: np.ndarray) -> Array:
    """The inverse of `_split`."""
    n, half = x.shape[axis], filters.shape[1] // 2
    if len(matrix) == n:
        return apply_matrix(matrix.T, x, axis)
    cut = functools.partial(lax.slice_in_dim, axis=axis)
    m = n // 2
    near = [cut(x, 0, 2 * half), cut(x, m - 2 * half, m + 2 * half), cut(x, 2 * m - 2 * half, n)]
    ends = apply_matrix(matrix.T, lax.concatenate(near, axis), axis)
    # Sample 3N − 1 + 2j + r takes tap 2t + r from coefficient 2N − 1 + j − t of each half.
    count = m - 3 * half + 1
    starts = [band + 2 * half - 1 - t for band in (0, m) for t in range(half)]
    shifts = [cut(x, start, start + count) for start in starts]
    phases = [_weighted_sum(filters[:, r::2].ravel(), shifts) for r in (0, 1)]
    interior = jnp.stack(phases, axis + 1).reshape(*x.shape[:axis], 2 * count, *x.shape[axis + 1 :])
    pieces = [cut(ends, 0, 3 * half - 1), interior, cut(ends, 5 * half + 1, None)]
    return lax.concatenate(pieces, axis)


def _weighted_sum(weights: np.ndarray, terms: list[Array]) -> Array:
    weights = weights.astype(terms[0].dtype)
    return functools.reduce(lax.add, map(lax.mul, terms, weights))
