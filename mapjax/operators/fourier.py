"""Samples of k-space, through one coil or several."""

import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex

from ..array_conversion import ArrayInput, align_dimensions
from ..broadcasting import broadcast_mask
from ..capacity import require_room
from ..grid import Grid, as_grid
from ..inputs import Requirement, as_count, as_mask, as_number, finite, replaced, without_gaps
from ..transforms.axes import along
from .base import AbstractOperator


class Fourier(AbstractOperator):
    """The orthonormal DFT, with both origins at index n // 2, and zero outside `mask`.

    That is `fftshift(fftn(ifftshift(u), norm="ortho"))`. The unknown is complex.

    Args:
        grid: Where u lives.
        mask: True where k-space is sampled, broadcast to the grid's shape. By default, everywhere.
    """

    grid: Grid = eqx.field(static=True)
    mask: Bool[Array, "*shape"] | None

    def __init__(self, grid: Grid, mask: ArrayInput | None = None):
        self.grid = as_grid(grid)
        self.mask = None if mask is None else broadcast_mask(mask, grid.shape, "the grid")

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.grid.shape

    output_shape = input_shape

    @property
    def is_complex(self) -> bool:
        return True

    wraps = is_complex

    def apply(self, u: Array) -> Array:
        """Any leading axes of `u` are carried through."""
        before, after = _phases(self.grid.shape, u.dtype)
        after = after if self.mask is None else after * self.mask
        return after * jnp.fft.fftn(before * u, axes=range(-self.grid.ndim, 0))


class Sense(AbstractOperator):
    """`Fourier` of the image as each coil sees it, with the shape (coil, *grid.shape).

    Args:
        grid: Where u lives.
        maps: Each coil's sensitivity, with the shape (coil, *grid.shape): see `coil_maps`.
        mask: True where k-space is sampled, broadcast to the grid's shape; or, if it has an axis
            of coils, to that of `maps`. By default, everywhere.
    """

    fourier: Fourier
    maps: Complex[Array, "coils *shape"]

    def __init__(self, grid: Grid, maps: ArrayInput, mask: ArrayInput | None = None):
        shape = getattr(maps, "shape", ())  # Before conversion, which copies a lazy array.
        remedy = "Compress the coils, or solve slice by slice."
        # The maps, and their complex products with the image before and after the FFT.
        require_room(5 * math.prod(shape), f"Sense with `maps` of shape {shape}", remedy)
        self.fourier, self.maps = Fourier(grid), as_number(maps, "maps")
        if self.maps.shape[1:] != grid.shape:
            raise ValueError(
                f"`maps` has shape {self.maps.shape}, but it must have the coils first, and then "
                f"the grid's shape {grid.shape}."
            )
        if mask is not None:
            mask = as_mask(align_dimensions(mask, "mask", maps, "maps"), "mask")
            if mask.ndim == self.maps.ndim and len(mask) == 1:  # One copy serves all the coils.
                with jax.ensure_compile_time_eval():
                    mask = mask[0]
            shape = grid.shape if mask.ndim <= grid.ndim else self.maps.shape
            self.fourier = replaced(self.fourier, mask=broadcast_mask(mask, shape, "k-space"))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.fourier.input_shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.maps.shape

    @property
    def is_complex(self) -> bool:
        return True

    wraps = is_complex

    def requirements(self) -> Iterator[Requirement]:
        yield finite(self.maps, "maps")

    def apply(self, u: Array) -> Array:
        return self.fourier.apply(self.maps * u)


def coil_maps(kspace: Any, calibration: int = 24) -> Complex[Array, "coils *shape"]:
    """Sensitivities from the centre of k-space: each coil's blurred image, over their joint size.

    The squares of the maps sum to 1, and they take up the image's slowly varying phase.

    Args:
        kspace: With the shape (coil, *shape) and zero frequency at index n // 2.
        calibration: The width of the fully sampled block about that frequency.
    """
    kspace, width = as_number(kspace, "kspace"), as_count(calibration, "calibration", 1)
    if kspace.ndim < 2:
        raise ValueError(f"`kspace` has shape {kspace.shape}, but it needs an axis of coils first.")
    shape, window = kspace.shape[1:], np.ones(())
    for axis, n in enumerate(shape):
        place = (np.arange(n) - n // 2) / (2 * ((width + 1) // 2))
        window = window * along(np.cos(np.pi * place) ** 2 * (abs(place) < 0.5), axis, len(shape))
    centre = jnp.where(window > 0, kspace, 0) * window.astype(kspace.real.dtype)
    without_gaps(centre, f"`kspace` has NaN, inf or masked entries within {width} of its middle.")
    if jnp.any(centre) and jnp.mean(jnp.any(centre != 0, 0), where=window > 0) < 0.95:
        raise ValueError(
            f"`kspace` is not fully sampled within {width} of its middle. Lower `calibration`, and "
            "check that the coils come first and that zero frequency is at index n // 2."
        )
    images = eqx.filter_vmap(Fourier(Grid(shape)).adjoint)(centre / jnp.max(abs(centre)))
    return images / jnp.maximum(jnp.linalg.norm(images, axis=0), 1e-12)


def _phases(shape: tuple[int, ...], dtype: np.dtype) -> tuple[Array, Array]:
    """Products with these do the work of the two shifts, and need no pass of their own."""
    before = after = jnp.ones((), dtype)
    for axis, n in enumerate(shape):
        turns = np.exp(2j * np.pi * (n // 2 * np.arange(n) % n) / n)
        before *= along(turns.astype(dtype), axis, len(shape))
        after *= along((turns / turns[n // 2] / n**0.5).astype(dtype), axis, len(shape))
    return before, after
