"""A Besov deblurring problem in NumPy and SciPy alone, as the peers are given it."""

import dataclasses
import functools

import numpy as np
import scipy.fft


@dataclasses.dataclass
class Blurring:
    """Convolution by FFT on both cores, with its adjoint, in the precision of the PSF."""

    psf: np.ndarray
    shape: tuple[int, int]
    boundary: str

    def __post_init__(self) -> None:
        self.margins = [
            (k // 2,) * 2 if self.boundary == "reflect" else (0, 0) for k in self.psf.shape
        ]
        self.padded = tuple(n + sum(m) for n, m in zip(self.shape, self.margins, strict=True))
        centre = np.array(self.psf.shape) // 2
        if self.boundary == "periodic":
            self.period, self.output, origin = self.shape, self.shape, centre
        else:
            self.period = tuple(scipy.fft.next_fast_len(n, real=True) for n in self.padded)
            self.output, origin = tuple(self.padded - 2 * centre), 2 * centre
        kernel = np.pad(self.psf, [(0, n) for n in np.subtract(self.period, self.psf.shape)])
        self.gains = scipy.fft.rfft2(np.roll(kernel, -origin, (0, 1)))

    def __call__(self, u: np.ndarray) -> np.ndarray:
        u = u.reshape(self.shape)
        u = np.pad(u, self.margins, "symmetric") if self.boundary == "reflect" else u
        return self.filter(u, self.gains)[: self.output[0], : self.output[1]]

    def adjoint(self, y: np.ndarray) -> np.ndarray:
        x = self.filter(y.reshape(self.output), self.gains.conj())[
            : self.padded[0], : self.padded[1]
        ]
        for margin, _ in self.margins:
            if margin:
                x[margin : 2 * margin] += x[margin - 1 :: -1]
                x[-2 * margin : -margin] += x[: -margin - 1 : -1]
                x = x[margin:-margin]
            x = x.T
        return x

    def apply_normal(self, u: np.ndarray) -> np.ndarray:
        """Return AᵀA u, which takes one pair of transforms if `is_diagonalisable`."""
        if self.is_diagonalisable:
            spectrum = self.transform(u.reshape(self.shape))
            return self.invert_transform(self.normal_eigenvalues * spectrum)
        return self.adjoint(self(u))

    @functools.cached_property
    def is_diagonalisable(self) -> bool:
        """Whether the FFT or the DCT diagonalises the blur."""
        is_symmetric = all(np.allclose(self.psf, np.flip(self.psf, axis)) for axis in (0, 1))
        return self.boundary == "periodic" or (self.boundary == "reflect" and is_symmetric)

    def transform(self, u: np.ndarray) -> np.ndarray:
        """Apply the orthonormal transform that diagonalises the blur."""
        function = scipy.fft.rfft2 if self.boundary == "periodic" else scipy.fft.dctn
        return function(u, norm="ortho", workers=-1)

    def invert_transform(self, spectrum: np.ndarray) -> np.ndarray:
        function = scipy.fft.irfft2 if self.boundary == "periodic" else scipy.fft.idctn
        return function(spectrum, s=self.shape, norm="ortho", workers=-1)

    @functools.cached_property
    def normal_eigenvalues(self) -> np.ndarray:
        """The eigenvalues of AᵀA in the basis of `transform`, if `is_diagonalisable`."""
        if self.boundary == "periodic":
            return abs(self.gains) ** 2
        row_cosines, column_cosines = (
            np.cos(np.pi / n * np.outer(np.arange(n), np.arange(k) - k // 2))
            for n, k in zip(self.shape, self.psf.shape, strict=True)
        )
        return ((row_cosines @ self.psf @ column_cosines.T) ** 2).astype(self.psf.dtype)

    def filter(self, x: np.ndarray, gains: np.ndarray) -> np.ndarray:
        spectrum = scipy.fft.rfft2(x, self.period, workers=-1)
        return scipy.fft.irfft2(spectrum * gains, self.period, workers=-1)


@dataclasses.dataclass
class Deblurring:
    """Minimise ½ ‖A Wᵀ c − data‖² + weight ‖c‖₁, with db4 wavelets W."""

    data: np.ndarray
    psf: np.ndarray
    boundary: str
    std: float
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        extra = np.array(self.psf.shape) - 1 if self.boundary == "valid" else 0
        return tuple(int(n) for n in np.add(self.data.shape, extra))

    @property
    def weight(self) -> float:
        return self.std**2 / (max(self.shape) * self.scale)

    @property
    def levels(self) -> int:
        return max(self.shape).bit_length() - 1

    def blurring(self, dtype: type = np.float32) -> Blurring:
        return Blurring(self.psf.astype(dtype), self.shape, self.boundary)
