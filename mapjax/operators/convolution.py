"""Convolution under a boundary condition, as a product on a torus."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from ..transforms import linear_map
from ..transforms.axes import corner, pad_to
from ..transforms.trigonometric import fast_length, is_slow_length, transfer


class Convolution(eqx.Module):
    """A u = the leading corner of (kernel ⊛ extend(u)), where ⊛ is circular on a torus.

    Solvers use these factors apart: the circular part is diagonal in the Fourier basis.
    """

    kernel: Array
    shape: tuple[int, ...] = eqx.field(static=True)
    boundary: str = eqx.field(static=True)
    mirrored: bool | None = eqx.field(static=True, default=None)
    """What `is_mirrored` gives, where that is known before compiling."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of A u."""
        if self.boundary != "valid":
            return self.shape
        return tuple(n - k + 1 for n, k in zip(self.shape, self.kernel.shape, strict=True))

    @property
    def period(self) -> tuple[int, ...]:
        """The shape of the torus."""
        if self.boundary == "periodic":
            return self.shape
        sizes = zip(self.output_shape, self.kernel.shape, strict=True)
        return tuple(n if k == 1 else fast_length(n + k - 1) for n, k in sizes)

    @property
    def layout(self) -> tuple[Any, ...]:
        """Equal for convolutions that extend u in the same way."""
        return self.boundary, self.period, *self._margins

    def fastest(self) -> "Convolution":
        """The same map. If its own torus has slow FFTs, u is wrapped onto a larger one."""
        if self.boundary != "periodic" or not any(map(is_slow_length, self.shape)):
            return self
        wrapped = Convolution(self.kernel, self.shape, "wrap")
        return wrapped if math.prod(wrapped.period) < 1.5 * math.prod(self.shape) else self

    def squared(self) -> "Convolution":
        """The convolution with the square of the kernel."""
        return Convolution(self.kernel**2, self.shape, self.boundary)

    @property
    def overlap(self) -> int:
        """The most copies that `extend` makes of one cell."""
        if self.boundary != "reflect":
            return 1
        axes = zip(self.shape, self._margins, strict=True)
        return math.prod(
            int(np.bincount(np.pad(np.arange(n), m, "symmetric")).max()) for n, m in axes
        )

    def extend(self, u: Array) -> Array:
        """`u` on the torus, with what the boundary condition puts around it."""
        mode = {"reflect": "symmetric", "wrap": "wrap"}.get(self.boundary, "constant")
        return pad_to(jnp.pad(u, self._margins, mode), self.period)

    def fold(self, x: Array) -> Array:
        """The adjoint of `extend`."""
        return jax.linear_transpose(self.extend, jax.ShapeDtypeStruct(self.shape, x.dtype))(x)[0]

    def gains(self) -> Complex[Array, "..."]:
        """The eigenvalues of the circular convolution, in the layout of `rfftn`."""
        origin = [k // 2 if self.boundary == "periodic" else k - 1 for k in self.kernel.shape]
        keep = [slice(None)] * (len(self.shape) - 1) + [slice(self.period[-1] // 2 + 1)]
        return transfer(self.kernel, origin, self.period, keep)

    @property
    def may_be_mirrored(self) -> bool:
        """Whether some kernel of this shape would make `is_mirrored` true."""
        odd = all(k % 2 for k in self.kernel.shape)
        return self.boundary == "reflect" and odd and self.mirrored is not False

    def is_mirrored(self) -> Bool[Array, ""]:
        """Whether the kernel is even along every axis, to rounding: then the DCT diagonalises A."""
        rounding = 4 * jnp.finfo(self.kernel.dtype).eps * jnp.sum(abs(self.kernel))
        flips = [jnp.flip(self.kernel, axis) for axis in range(self.kernel.ndim)]
        return jnp.max(jnp.array([jnp.sum(abs(self.kernel - f)) for f in flips])) <= rounding

    def cosine_gains(self) -> Float[Array, "*shape"]:
        """The eigenvalues of A in the DCT basis, for a kernel that `is_mirrored`."""
        origin = [k // 2 for k in self.kernel.shape]
        period = [2 * n for n in self.shape]
        return transfer(self.kernel, origin, period, [slice(n) for n in self.shape]).real

    def __call__(self, u: Array, gains: Array | None = None) -> Array:
        gains = self.gains() if gains is None else gains
        return corner(_circular(self.extend(u), gains), self.output_shape)

    def adjoint(self, y: Array, gains: Array | None = None) -> Array:
        """Aᵀ y."""
        gains = self.gains() if gains is None else gains
        return self.fold(_circular(pad_to(y, self.period), gains.conj()))

    @property
    def _margins(self) -> list[tuple[int, int]]:
        padded = self.boundary in ("reflect", "zero", "wrap")
        return [((k - 1) // 2, k // 2) if padded else (0, 0) for k in self.kernel.shape]


def _circular(x: Array, gains: Array) -> Array:
    return linear_map(_convolve, _correlate, x, gains)


def _convolve(x: Array, gains: Array) -> Array:
    return jnp.fft.irfftn(jnp.fft.rfftn(x) * gains, x.shape)


def _correlate(x: Array, gains: Array) -> Array:
    return _convolve(x, gains.conj())
