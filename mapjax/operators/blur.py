"""Blur by a point-spread function."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from ..grid import Grid, as_grid
from ..inputs import Requirement, as_float, finite, is_traced, one_of, shaped
from .base import AbstractOperator, Filtering
from .convolution import Convolution


class Blur(AbstractOperator):
    """Convolution with a point-spread function, which is used as given and not normalised.

    Args:
        grid: Where u lives.
        psf: An array with as many axes as the grid. Its centre is at index `size // 2`.
        boundary: "reflect", "periodic" and "zero" equal `scipy.ndimage.convolve` with "reflect",
            "wrap" and "constant". "valid" equals `scipy.signal.convolve(…, "valid")`: it assumes
            nothing about the scene outside the frame, which suits real photographs. `Blur.valid`
            builds it from the grid of the photograph.
    """

    grid: Grid = eqx.field(static=True)
    psf: Array
    boundary: str = eqx.field(static=True)

    def __init__(self, grid: Grid, psf: Any, boundary: str = "reflect"):
        self.grid = as_grid(grid)
        self.psf = _as_psf(psf, grid)
        self.boundary = one_of(boundary, "boundary", ("reflect", "periodic", "zero", "valid"))
        if min(self.output_shape) < 1:
            raise ValueError(
                f'`psf` has shape {self.psf.shape}, but "valid" blur needs it to fit in the grid, '
                f"of shape {grid.shape}. Use Blur.valid(grid, psf), which enlarges the grid."
            )

    @classmethod
    def valid(cls, frame: Grid, psf: Any) -> "Blur":
        """The "valid" blur whose output fills `frame`.

        Its `grid`, on which the prior belongs, is larger than the frame by the cells whose light
        reaches it. `crop` cuts a result back to the frame.
        """
        psf = _as_psf(psf, as_grid(frame))
        extra = np.array(psf.shape) - 1
        origin = frame.origin - extra // 2 * np.array(frame.spacing)
        return cls(Grid(frame.shape + extra, frame.spacing, origin), psf, "valid")

    def crop(self, u: ArrayLike) -> Array:
        """The part of `u` that lines up with the data: all of it unless the blur is "valid"."""
        u = shaped(as_float(u, "u"), "u", self.input_shape)
        sizes = zip(self.input_shape, self.output_shape, strict=True)
        return u[tuple(slice((n - m) // 2, (n - m) // 2 + m) for n, m in sizes)]

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.grid.shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self._convolution.output_shape

    @property
    def output_grid(self) -> Grid:
        grid, margins = self.grid, np.subtract(self.input_shape, self.output_shape) // 2
        return Grid(self.output_shape, grid.spacing, grid.origin + margins * grid.spacing)

    def requirements(self) -> Iterator[Requirement]:
        yield finite(self.psf, "psf")

    def apply(self, u: Array) -> Array:
        return self._convolution.fastest()(u)

    def apply_adjoint(self, y: Array) -> Array:
        return self._convolution.fastest().adjoint(y)

    def specialised(self, dtype: DTypeLike) -> AbstractOperator:
        # A solve keeps one form for symmetric PSFs and one for the rest, so that no PSF compiles
        # anew. On a large grid the memory of the unused form costs more than compiling does.
        if self.grid.size <= 2**22 or is_traced(mirrored := self._convolution.is_mirrored()):
            return self
        return _Factored(
            Convolution(self.psf, self.grid.shape, self.boundary, bool(mirrored)), None
        )

    def prepared(self) -> AbstractOperator:
        return _Factored(self._convolution, None).prepared()

    def as_filtering(self) -> Filtering:
        return Filtering(self._convolution)

    @property
    def _convolution(self) -> Convolution:
        return Convolution(self.psf, self.grid.shape, self.boundary)


class _Factored(AbstractOperator):
    """A blur as a solve holds it, with its transfer function once that has been computed."""

    convolution: Convolution
    gains: Array | None

    def requirements(self) -> Iterator[Requirement]:
        yield finite(self.convolution.kernel, "psf")

    def prepared(self) -> AbstractOperator:
        return _Factored(self.convolution, self.convolution.fastest().gains())

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.convolution.shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.convolution.output_shape

    def apply(self, u: Array) -> Array:
        return self.convolution.fastest()(u, self.gains)

    def apply_adjoint(self, y: Array) -> Array:
        return self.convolution.fastest().adjoint(y, self.gains)

    def as_filtering(self) -> Filtering:
        return Filtering(self.convolution)


def _as_psf(psf: Any, grid: Grid) -> Array:
    psf = as_float(psf, "psf")
    if psf.ndim != grid.ndim or psf.size == 0:
        raise ValueError(
            f"`psf` has shape {psf.shape}, but it needs one axis for each axis of the grid, which "
            f"has shape {grid.shape}."
        )
    return psf
