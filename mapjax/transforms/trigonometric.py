"""Orthonormal Fourier, cosine and sine transforms."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float

from .axes import along, apply_matrix, corner, pad_to
from .basis import AbstractBasis
from .linear import linear_map
from .slabs import along_lines, irfftn, is_split, rfftn

# Up to this length a matrix product is faster than a cosine transform by FFT.
_DENSE_UP_TO = 256

# An inverse FFT allocates scratch memory, which glibc hands back to the kernel and faults in again
# unless it has seen a larger block freed. That doubles the time of a 512² solve, so show it one.
np.empty(2**25 - 2**16, np.uint8)


def fast_length(n: int) -> int:
    """The least length ≥ n with no prime factor above 11."""
    return next(m for m in itertools.count(n) if pow(2 * 3 * 5 * 7 * 11, 64, m) == 0)


def is_slow_length(n: int) -> bool:
    """Whether n has a prime factor above 64, with which an FFT takes three times as long."""
    return pow(math.factorial(64), 64, n) != 0


def transfer(
    kernel: Array, origin: Sequence[int], period: Sequence[int], keep: Sequence[slice]
) -> Complex[Array, "..."]:
    """Σⱼ kernel[j] exp(−2πi k (j − origin) / period), for the frequencies k in `keep`.

    One axis at a time, so that a small kernel never fills the whole torus.
    """
    for axis in reversed(range(kernel.ndim)):
        n, size = period[axis], kernel.shape[axis]
        lines = jnp.moveaxis(kernel, axis, -1)
        lines = pad_to(lines, (*lines.shape[:-1], size + -size % n))
        lines = jnp.roll(lines.reshape(*lines.shape[:-1], -1, n).sum(-2), -origin[axis], -1)
        kernel = jnp.moveaxis(jnp.fft.fft(lines)[..., keep[axis]], -1, axis)
    return kernel


class HalfSpectrum(AbstractBasis):
    """The complex coefficients of `rfftn`, scaled to have the norm of the array."""

    shape: tuple[int, ...] = eqx.field(static=True)

    def forward(self, u: Array) -> Array:
        return rfftn(u) * self._scale().astype(u.dtype)

    def inverse(self, coefficients: Array) -> Array:
        scale = (1 / self._scale()).astype(coefficients.real.dtype)
        return irfftn(coefficients * scale, self.shape)

    def copies(self) -> np.ndarray:
        """Along the last axis, each frequency stands for its negative too, unless it is its own."""
        n = self.shape[-1]
        return np.where(2 * np.arange(n // 2 + 1) % n == 0, 1, 2)

    def _scale(self) -> np.ndarray:
        ndim = len(self.shape)
        return along(np.sqrt(self.copies() / math.prod(self.shape)), ndim - 1, ndim)


class Trigonometric(AbstractBasis):
    """The real eigenvectors of symmetric convolutions under one boundary condition.

    "periodic" is the Hartley transform (cos + sin), "neumann" the DCT-II, "dirichlet" the DST-II.
    """

    shape: tuple[int, ...] = eqx.field(static=True)
    boundary: str = eqx.field(static=True)

    def forward(self, u: Array) -> Array:
        return linear_map(*_PAIRS[self.boundary], u)

    def inverse(self, coefficients: Array) -> Array:
        return linear_map(*_PAIRS[self.boundary][::-1], coefficients)

    def frequencies(self) -> list[np.ndarray]:
        """The frequency of each index of each axis, from 0 to π radians a cell."""
        if self.boundary == "periodic":
            return [2 * np.pi * abs(np.fft.fftfreq(n)) for n in self.shape]
        return [np.pi * (np.arange(n) + self._first) / n for n in self.shape]

    def power(self, kernel: Array) -> Float[Array, "*shape"]:
        """The squared gain of a convolution on each basis vector."""
        origin = [0] * kernel.ndim
        if self.boundary == "periodic":
            return squared(transfer(kernel, origin, self.shape, [slice(None)] * kernel.ndim))
        # A product of cosines mixes the plane waves of every quadrant equally.
        period = [2 * n for n in self.shape]
        keep = [slice(self._first, self._first + n) for n in self.shape]
        signs = list(itertools.product((1, -1), repeat=kernel.ndim - 1))
        mirrored = (kernel[tuple(slice(None, None, sign) for sign in s)] for s in signs)
        powers = [squared(transfer(image, origin, period, keep)) for image in mirrored]
        return functools.reduce(jnp.add, powers) / len(signs)

    def lowest(self, coefficients: Array, shape: Sequence[int]) -> Array:
        """The frequencies that the same basis has on a coarser grid of this shape."""
        if self.boundary != "periodic":
            return corner(coefficients, shape)
        for axis, (n, m) in enumerate(zip(self.shape, shape, strict=True)):
            if m < n:
                low, _, negative = jnp.split(coefficients, [m - m // 2, n - m // 2], axis)
                coefficients = jnp.concatenate([low, negative], axis)
        return coefficients

    def padded(self, coefficients: Array) -> Array:
        """The adjoint of `lowest`: zeros at the frequencies that the coarser grid lacks."""
        if self.boundary != "periodic":
            return pad_to(coefficients, self.shape)
        for axis, (n, m) in enumerate(zip(self.shape, coefficients.shape, strict=True)):
            if m < n:
                low, negative = jnp.split(coefficients, [m - m // 2], axis)
                low = pad_to(low, (*low.shape[:axis], n - m // 2, *low.shape[axis + 1 :]))
                coefficients = jnp.concatenate([low, negative], axis)
        return coefficients

    def entries(self, eigenvalues: Array) -> Callable[[Array, Array], Array]:
        # The matrix is a sum of images of one kernel, so an entry is a few look-ups in one table.
        ndim = len(self.shape)
        if self.boundary == "periodic":
            table = self.inverse(eigenvalues) / math.sqrt(math.prod(self.shape))
            images = [(False,) * ndim]
        else:
            table = eigenvalues
            for axis, n in enumerate(self.shape):
                share = np.where((np.arange(n) + self._first) % n == 0, 0.5, 1) / n
                table = table * along(share, axis, ndim).astype(table.dtype)
                table = jnp.insert(table, 0, 0, axis) if self._first else table
                table = jnp.fft.fft(table, 2 * n, axis).real
            images = list(itertools.product((False, True), repeat=ndim))

        def look_up(rows: Array, columns: Array, mirrored: Sequence[bool]) -> Array:
            flat = jnp.zeros((), rows.dtype)
            for i, j, n, flip in zip(rows.T, columns.T, table.shape, mirrored, strict=True):
                flat = flat * n + (i[:, None] + j + 1 if flip else _wrap(i[:, None] - j, n))
            sign = (-1) ** (self._first * sum(mirrored))
            return sign * table.ravel().at[flat].get(mode="promise_in_bounds")

        return lambda i, j: functools.reduce(jnp.add, (look_up(i, j, image) for image in images))

    @property
    def _first(self) -> int:
        return int(self.boundary == "dirichlet")


def squared(x: Array) -> Array:
    """abs(x)², without the square root."""
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x


def _wrap(lag: Array, n: int) -> Array:
    return jnp.where(lag < 0, lag + n, lag)


def _hartley(x: Array) -> Array:
    """Real minus imaginary part of the Fourier transform, which is its own inverse."""
    scale, n = 1 / math.sqrt(x.size), x.shape[-1]
    if x.size <= _DENSE_UP_TO**2 and not is_split(x):  # More arithmetic, but less to compile.
        spectrum = jnp.fft.fftn(x)
        return (spectrum.real - spectrum.imag) * scale
    half = rfftn(x)
    # The half that is not stored is the conjugate of this one, at minus the frequency.
    mirrored = (half.real + half.imag)[..., 1 : (n + 1) // 2]
    mirrored = jnp.roll(jnp.flip(mirrored), 1, tuple(range(x.ndim - 1)))
    return jnp.concatenate([half.real - half.imag, mirrored], -1) * scale


@functools.lru_cache(maxsize=32)
def _cosine_matrix(n: int) -> np.ndarray:
    k = np.arange(n)[:, None]
    return np.cos(np.pi * k * (np.arange(n) + 0.5) / n) * np.sqrt(np.where(k == 0, 1, 2) / n)


def _twiddles(n: int, dtype: np.dtype) -> np.ndarray:
    k = np.arange(n // 2 + 1)
    twiddles = np.exp(-0.5j * np.pi * k / n) * np.sqrt(np.where(k == 0, 1, 2) / n)
    return twiddles.astype(np.result_type(dtype, np.complex64))


def _cosine(x: Array) -> Array:
    for axis in range(x.ndim):
        x = along_lines(_cosine_along, x, axis)
    return x


def _inverse_cosine(x: Array) -> Array:
    for axis in reversed(range(x.ndim)):
        x = along_lines(_inverse_cosine_along, x, axis)
    return x


def _cosine_along(x: Array, axis: int) -> Array:
    """Makhoul's method: a real FFT of the even samples followed by the odd ones backwards."""
    n = x.shape[axis]
    if n <= _DENSE_UP_TO:
        return apply_matrix(_cosine_matrix(n), x, axis)
    x = jnp.moveaxis(x, axis, -1)
    even, odd = (lax.slice_in_dim(x, start, n, 2, -1) for start in (0, 1))
    half = jnp.fft.rfft(jnp.concatenate([even, jnp.flip(odd, -1)], -1))
    half = half * _twiddles(n, x.dtype)
    x = jnp.concatenate([half.real, -jnp.flip(half.imag[..., 1 : (n + 1) // 2], -1)], -1)
    return jnp.moveaxis(x, -1, axis)


def _inverse_cosine_along(x: Array, axis: int) -> Array:
    n = x.shape[axis]
    if n <= _DENSE_UP_TO:
        return apply_matrix(_cosine_matrix(n).T, x, axis)
    x = jnp.moveaxis(x, axis, -1)
    lead, m = x.shape[:-1], (n + 1) // 2
    imaginary = -jnp.flip(pad_to(x[..., m:], (*lead, n // 2 + 1)), -1)
    half = lax.complex(x[..., : n // 2 + 1], imaginary) * (1 / _twiddles(n, x.dtype))
    x = jnp.fft.irfft(half, n)
    phases = [x[..., :m], pad_to(jnp.flip(x[..., m:], -1), (*lead, m))]
    return jnp.moveaxis(jnp.stack(phases, -1).reshape(*lead, 2 * m)[..., :n], -1, axis)


def _alternate(x: Array) -> Array:
    for axis, n in enumerate(x.shape):
        x = x * along((-1.0) ** np.arange(n), axis, x.ndim).astype(x.dtype)
    return x


def _sine(x: Array) -> Array:
    return jnp.flip(_cosine(_alternate(x)))


def _inverse_sine(x: Array) -> Array:
    return _alternate(_inverse_cosine(jnp.flip(x)))


_PAIRS = {
    "periodic": (_hartley, _hartley),
    "neumann": (_cosine, _inverse_cosine),
    "dirichlet": (_sine, _inverse_sine),
}
