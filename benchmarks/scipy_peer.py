"""The MAP estimate under a stationary Gaussian prior, with NumPy and SciPy.

The prior is u = H (scales · c), cropped to the image, for the orthonormal Hartley transform H and
standard normal coefficients c. Each `solve` includes its set-up, and the synthesis of u.
"""

import abc
import itertools

import numpy as np
import scipy.fft
import scipy.linalg
import scipy.sparse.linalg

from .problem import Blurring
from .timing import Callback


def apply_hartley(x: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the orthonormal Hartley transform of `x`, padded with zeros to `shape`."""
    half = scipy.fft.rfft2(x, shape, norm="ortho", workers=-1)
    mirrored = (half.real + half.imag)[:, (shape[1] - 1) // 2 : 0 : -1]
    result, width = np.empty(shape, mirrored.dtype), half.shape[1]
    np.subtract(half.real, half.imag, out=result[:, :width])
    result[0, width:], result[1:, width:] = mirrored[0], mirrored[:0:-1]
    return result


class WhitenedField(abc.ABC):
    """Minimise ½ ‖A u − data‖² / std² + ½ ‖c‖²."""

    def __init__(self, shape: tuple[int, int], data: np.ndarray, std: float, scales: np.ndarray):
        self.shape, self.data, self.std, self.scales = shape, np.float32(data), std, scales

    @abc.abstractmethod
    def apply_forward(self, u: np.ndarray) -> np.ndarray:
        """Return A u."""

    @abc.abstractmethod
    def solve(self, step_count: int, callback: Callback | None) -> np.ndarray:
        """Return u. The `callback` receives the coefficients c of each iterate."""

    def synthesise(self, coefficients: np.ndarray) -> np.ndarray:
        spectrum = self.scales * coefficients.reshape(self.scales.shape)
        return apply_hartley(spectrum, self.scales.shape)[: self.shape[0], : self.shape[1]]

    def analyse(self, u: np.ndarray) -> np.ndarray:
        """The adjoint of `synthesise`."""
        return (self.scales * apply_hartley(u, self.scales.shape)).ravel()

    def compute_objective(self, coefficients: np.ndarray) -> float:
        coefficients = np.asarray(coefficients, np.float64)
        residual = (self.apply_forward(self.synthesise(coefficients)) - self.data) / self.std
        return (np.sum(residual**2) + np.sum(coefficients**2)) / 2


class BlurredField(WhitenedField):
    """A blur with missing pixels, by CG with the Fourier preconditioner 1 + coverage · |gain|²."""

    def __init__(
        self, blurring: Blurring, mask: np.ndarray, data: np.ndarray, std: float, scales: np.ndarray
    ):
        super().__init__(blurring.shape, data, std, scales)
        self.blurring, self.mask = blurring, mask.astype(np.float32)

    def apply_forward(self, u: np.ndarray) -> np.ndarray:
        return self.mask * self.blurring(u)

    def apply_adjoint(self, residual: np.ndarray) -> np.ndarray:
        return self.analyse(self.blurring.adjoint(residual)) / self.std**2

    def solve(self, step_count: int, callback: Callback | None) -> np.ndarray:
        gains = compute_gains(self.blurring.psf, self.scales.shape)
        coverage = self.mask.sum() / self.scales.size
        diagonal = 1 + (coverage * (gains * self.scales / self.std) ** 2).ravel()
        shape = (self.scales.size,) * 2
        hessian = scipy.sparse.linalg.LinearOperator(
            shape,
            lambda c: c + self.apply_adjoint(self.apply_forward(self.synthesise(c))),
            dtype=np.float32,
        )
        preconditioner = scipy.sparse.linalg.LinearOperator(
            shape, lambda residual: residual / diagonal, dtype=np.float32
        )
        rhs = self.apply_adjoint(self.data)
        coefficients, _ = scipy.sparse.linalg.cg(
            hessian, rhs, rtol=0, maxiter=step_count, M=preconditioner, callback=callback
        )
        return self.synthesise(coefficients)


def compute_gains(psf: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the transfer function on a periodic grid, for a `psf` that is even in each axis."""
    row_cosines, column_cosines = (
        np.cos(2 * np.pi / n * np.outer(np.arange(n), np.arange(k) - k // 2), dtype=np.float32)
        for n, k in zip(shape, psf.shape, strict=True)
    )
    return row_cosines @ psf @ column_cosines.T


class SampledField(WhitenedField):
    """Bilinear interpolation at points, by kriging: a dense Cholesky solve for the weights.

    `cells` has shape (4, point_count, 2) and `weights` (4, point_count), with the corners of each
    point in row-major order.
    """

    BLOCK_SIZE = 32

    def __init__(
        self,
        shape: tuple[int, int],
        cells: np.ndarray,
        weights: np.ndarray,
        data: np.ndarray,
        std: float,
        scales: np.ndarray,
    ):
        super().__init__(shape, data, std, scales)
        self.cells, self.weights = cells, weights

    def apply_forward(self, u: np.ndarray) -> np.ndarray:
        return np.sum(self.weights * u[self.cells[..., 0], self.cells[..., 1]], axis=0)

    def build_covariance(self) -> np.ndarray:
        """Return the upper triangle of the covariance of the noiseless data."""
        period = self.scales.shape
        kernel = scipy.fft.irfft2(self.scales[:, : period[1] // 2 + 1] ** 2, period, workers=-1)
        axis_lags = [np.arange(-n, n) % p for n, p in zip(self.shape, period, strict=True)]
        table = kernel[np.ix_(*axis_lags)]
        corner_offsets = self.cells[:, 0] - self.cells[0, 0]
        strides = np.array([table.shape[1], 1])
        indices, origin = self.cells[0] @ strides, np.array(self.shape) @ strides
        # Pairs of corners with the same offset share one lookup in the table.
        pairs_by_offset = {}
        for a, b in itertools.product(range(4), repeat=2):
            offset = (corner_offsets[a] - corner_offsets[b]) @ strides
            pairs_by_offset.setdefault(offset, []).append((a, b))
        factors = {
            offset: [self.weights[list(corners)] for corners in zip(*pairs, strict=True)]
            for offset, pairs in pairs_by_offset.items()
        }
        covariance = np.zeros((len(indices),) * 2, np.float32)
        for start in range(0, len(indices), self.BLOCK_SIZE):
            rows = slice(start, start + self.BLOCK_SIZE)
            lags = origin + indices[rows, None] - indices[start:]
            for offset, (left, right) in factors.items():
                pair_weights = left[:, rows].T @ right[:, start:]
                covariance[rows, start:] += pair_weights * table.take(lags + offset)
        return covariance

    def solve(self, step_count: int, callback: Callback | None) -> np.ndarray:
        """The solve is direct, so `step_count` has no effect."""
        covariance = self.build_covariance()
        covariance[np.diag_indices_from(covariance)] += self.std**2
        factor = scipy.linalg.cho_factor(covariance.T, True, overwrite_a=True, check_finite=False)
        dual = scipy.linalg.cho_solve(factor, self.data, check_finite=False)
        image = np.zeros(self.shape, np.float32)
        np.add.at(image, (self.cells[..., 0], self.cells[..., 1]), self.weights * dual)
        coefficients = self.analyse(image)
        if callback:
            callback(coefficients)
        return self.synthesise(coefficients)
