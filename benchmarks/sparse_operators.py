"""The peers' wavelet transform and CT projector as CSR matrices. This module does not use JAX."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pywt
from numpy.typing import DTypeLike
from scipy.sparse import csr_array

THREAD_COUNT = os.process_cpu_count()
_EXECUTOR = ThreadPoolExecutor(THREAD_COUNT)


class SparseWavelet:
    """An orthonormal 2-D wavelet transform of real or complex images.

    `levels` has the matrices for axis 0 and axis 1 of each level, finest first. Each level leaves
    its block transposed, which saves a transposition. The flat coefficients are therefore a
    permutation of those of `pywt.coeffs_to_array`, and have the same ℓ¹ norm.
    """

    def __init__(self, levels: list[tuple[csr_array, csr_array]]):
        self.matrices = levels[0]
        self.transposes = tuple(matrix.T.tocsr() for matrix in self.matrices)
        self.shape = tuple(matrix.shape[0] for matrix in self.matrices)
        self.coarser = SparseWavelet([pair[::-1] for pair in levels[1:]]) if levels[1:] else None

    def analyse(self, image: np.ndarray) -> np.ndarray:
        block = _multiply_axes(*self.matrices, image.reshape(self.shape))
        if self.coarser:
            corner = block[tuple(map(slice, self.coarser.shape))]
            corner[...] = self.coarser.analyse(corner).reshape(corner.shape)
        return block.ravel()

    def synthesise(self, coefficients: np.ndarray) -> np.ndarray:
        block = coefficients.reshape(self.shape[::-1]).copy()
        if self.coarser:
            corner = block[tuple(map(slice, self.coarser.shape))]
            corner[...] = self.coarser.synthesise(corner)
        return _multiply_axes(*self.transposes[::-1], block)

    def from_nested_layout(self, coefficients: np.ndarray) -> np.ndarray:
        """Permute `coefficients` from the layout of `pywt.coeffs_to_array` and of mapjax."""
        block = coefficients.reshape(self.shape).T.copy()
        if self.coarser:
            corner = block[tuple(map(slice, self.coarser.shape))]
            corner[...] = self.coarser.from_nested_layout(corner).reshape(corner.shape)
        return block.ravel()


def _multiply_axes(first: csr_array, second: csr_array, block: np.ndarray) -> np.ndarray:
    """Return `second @ (first @ block).T`. Complex entries are multiplied as pairs of reals."""
    dtype = np.result_type(block, first.dtype)
    real_dtype = np.finfo(dtype).dtype
    block = (first @ np.ascontiguousarray(block, dtype).view(real_dtype)).view(dtype)
    return (second @ np.ascontiguousarray(block.T).view(real_dtype)).view(dtype)


def build_periodic_wavelet(
    shape: tuple[int, int], level_count: int, dtype: DTypeLike = np.float32
) -> SparseWavelet:
    """Return db4 in PyWavelets' "periodization" mode. 2^`level_count` must divide `shape`."""
    filters = np.array([pywt.Wavelet("db4").rec_lo, pywt.Wavelet("db4").rec_hi])

    def build_matrix(length: int) -> csr_array:
        rows, taps = np.indices((length, filters.shape[1])).reshape(2, -1)
        columns = (2 * rows + taps - filters.shape[1] // 2 + 1) % length
        values = filters[rows // (length // 2), taps]
        return csr_array((values, (rows, columns)), (length, length)).astype(dtype)

    levels = [tuple(build_matrix(n >> level) for n in shape) for level in range(level_count)]
    return SparseWavelet(levels)


class SparseProjector:
    """A projection matrix and its transpose, each in CSR row blocks with one thread per block."""

    def __init__(self, matrix: csr_array, dtype: DTypeLike = np.float32):
        matrix = matrix.astype(dtype)
        self._blocks, self._transpose_blocks = _split_rows(matrix), _split_rows(matrix.T.tocsr())

    def project(self, image: np.ndarray) -> np.ndarray:
        return _multiply_blocks(self._blocks, image.ravel())

    def back_project(self, sinogram: np.ndarray) -> np.ndarray:
        return _multiply_blocks(self._transpose_blocks, sinogram.ravel())


def _split_rows(matrix: csr_array) -> list[csr_array]:
    bounds = np.linspace(0, matrix.shape[0], THREAD_COUNT + 1).astype(int)
    return [matrix[start:stop] for start, stop in itertools.pairwise(bounds)]


def _multiply_blocks(blocks: list[csr_array], vector: np.ndarray) -> np.ndarray:
    """SciPy releases the GIL in a sparse product, so the blocks run in parallel."""
    futures = [_EXECUTOR.submit(block.dot, vector) for block in blocks[1:]]
    return np.concatenate([blocks[0] @ vector, *(future.result() for future in futures)])


def build_astra_matrix(
    side: int, angles: np.ndarray, fan_distances: tuple[float, float] | None = None
) -> csr_array:
    """Return ASTRA's matrix for `side`² unit cells and `side` detectors, 1 apart at the axis.

    `fan_distances` are those from the axis to the source and to the detector.
    """
    import astra

    if fan_distances is None:
        kind, geometry = "linear", astra.create_proj_geom("parallel", 1.0, side, angles)
    else:
        spacing = sum(fan_distances) / fan_distances[0]
        geometry = astra.create_proj_geom("fanflat", spacing, side, angles, *fan_distances)
        kind = "line_fanflat"
    projector_id = astra.create_projector(kind, geometry, astra.create_vol_geom(side, side))
    matrix_id = astra.projector.matrix(projector_id)
    matrix = csr_array(astra.matrix.get(matrix_id))
    astra.matrix.delete(matrix_id)
    astra.projector.delete(projector_id)
    return matrix
