"""Matérn priors on a grid."""

import math
from collections.abc import Iterator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Scalar

from ..grid import Grid, as_grid, per_axis
from ..inputs import (
    Requirement,
    as_float,
    as_scalar,
    finite,
    is_traced,
    one_of,
    positive,
    replaced,
    shaped,
)
from ..transforms import Trigonometric
from ..transforms.trigonometric import fast_length
from .base import LEAST_COPIES, AbstractPrior, as_mean
from .marginal import shortest_coefficients
from .synthesis import Expansion

_REACH = 9  # Beyond this many lengths the correlation is below 1.3e-4, for any smoothness ≥ ½.
_MOST_CELLS = 2**28
_MOST_SMOOTHNESS = 50
_NODES = 128
_ADVICE = "Build the prior again, with a larger `max_length`."


class Matern(AbstractPrior):
    """The Gaussian prior with correlation 2^(1−ν)/Γ(ν) · zᵛ K_ν(z), where z = √(2ν) r / length.

    Args:
        grid: Where u lives.
        smoothness: ν, up to 50.
        length: The correlation length in the grid's units, as one number or one for each axis.
        std: The standard deviation of a value, far from any boundary that is not "free".
        mean: One number, or an array with the grid's shape.
        boundary: "free" has the covariance above up to the edges, to 1e-3 std². "periodic",
            "neumann" and "dirichlet" have the sums of its images in the sides of the domain.
        max_length: For "free", the longest `length` that this prior will be given. The field is
            part of a periodic one on a grid padded by 9 such lengths, which sets the cost. By
            default it is 1.15 to 1.63 times `length`, which must then not be traced.
    """

    grid: Grid = eqx.field(static=True)
    smoothness: Scalar
    length: Array
    std: Scalar
    mean: Array
    boundary: str = eqx.field(static=True)
    max_length: tuple[float, ...] | None = eqx.field(static=True)
    basis: Trigonometric = eqx.field(repr=False)

    def __init__(
        self,
        grid: Grid,
        smoothness: Any,
        length: Any,
        std: Any,
        mean: Any = 0.0,
        boundary: str = "free",
        max_length: Any = None,
    ):
        self.grid = as_grid(grid)
        self.smoothness = as_scalar(smoothness, "smoothness")
        self.length = shaped(as_float(length, "length"), "length", (), (grid.ndim,))
        self.std = as_scalar(std, "std")
        self.mean = as_mean(mean, grid.shape)
        self.boundary = one_of(boundary, "boundary", ("free", "periodic", "neumann", "dirichlet"))
        if boundary == "free":
            self.max_length = _max_length(grid, self.length, max_length)
            self.basis = Trigonometric(_padded(grid, self.max_length, self.smoothness), "periodic")
            if self._is_padding_too_short():
                raise ValueError(f"Matern: {self._describe_length_limit()}")
        else:
            self.max_length = None
            self.basis = Trigonometric(grid.shape, boundary)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grid.shape

    def requirements(self) -> Iterator[Requirement]:
        yield positive(self.smoothness, "smoothness")
        yield (
            self.smoothness <= _MOST_SMOOTHNESS,
            f"`smoothness` must be at most {_MOST_SMOOTHNESS}.",
        )
        yield positive(self.length, "length")
        yield positive(self.std, "std")
        yield finite(self.mean, "mean")
        if self.max_length is not None:
            prior = self._extend_padding()
            yield prior._fits_padding(), prior._describe_length_limit()
            sizes = np.array(self.shape)
            padding = np.where(sizes > 1, prior.basis.shape - sizes + 1, np.inf) * self.grid.spacing
            yield (
                (_REACH * self.length / padding) ** 2 <= 2.001 * self.smoothness,
                f"so low a `smoothness` has a longer tail than the padding holds. {_ADVICE}",
            )

    def specialised(self, dtype: DTypeLike) -> Self:
        return super().specialised(dtype)._extend_padding()

    def footprint(self) -> tuple[int, str]:
        if self.max_length is None:
            return super().footprint()
        return LEAST_COPIES * math.prod(self.basis.shape), _too_padded(self.grid, self.basis.shape)

    def synthesis(self) -> Expansion:
        return Expansion(self.basis, self._amplitudes(self.basis), self.shape)

    def standardise(self, deviation: Array) -> Array:
        synthesis = self.synthesis()
        if synthesis.square:
            return synthesis.invert(deviation)
        mirrored = Trigonometric(self.shape, "neumann")
        similar = Expansion(mirrored, lax.stop_gradient(self._amplitudes(mirrored)), self.shape)
        return shortest_coefficients(synthesis, similar, deviation)

    def kernel(self) -> Array:
        """The covariance of "free" between the first cell and each other, for any `length`."""
        weights, widths = _mixture(self.smoothness, self._lengths_in_cells)
        factors = [
            jnp.exp(-0.5 * (jnp.arange(n, dtype=width.dtype) / width[:, None]) ** 2)
            for n, width in zip(self.shape, widths, strict=True)
        ]
        axes = "ijk"[: len(factors)]
        formula = f"t,t{',t'.join(axes)}->{axes}"
        return self.std**2 * jnp.einsum(formula, weights, *factors, precision=lax.Precision.HIGHEST)

    def length_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The shortest and longest `length` worth trying, each with the shape of `length`.

        They are a fifth of a cell and 8 sides of the domain, or less where the padding of "free"
        would be dear. `max_length` is always allowed.
        """
        shortest = np.array(self.grid.spacing) / 5
        longest = np.full_like(shortest, 8 * max(self.grid.extent))
        if self.max_length is not None:
            sizes, affordable = np.array(self.shape), max(2**22, 4 * self.grid.size)
            cells = _reach(self.smoothness) * (sizes > 1) / np.array(self.grid.spacing)
            while np.prod(sizes + cells * longest) > affordable:
                longest /= 2**0.25
            longest = np.maximum(longest, self.max_length)
        if self.length.ndim:
            return shortest, longest
        return np.asarray(shortest.min()), np.asarray(longest.min())

    def with_length(self, length: np.ndarray) -> "Matern":
        """The prior with another concrete `length`, and new padding unless the old suits it."""
        limit: Any = self.max_length
        if limit is not None and not np.all((length <= limit) & (limit <= 2.5 * length)):
            limit = self._select_max_length(length)
        length = np.asarray(length, self.length.dtype)
        return Matern(self.grid, self.smoothness, length, self.std, self.mean, self.boundary, limit)

    def _select_max_length(self, length: np.ndarray) -> tuple[float, ...]:
        limit = np.minimum(_max_length(self.grid, length, None), self.length_range()[1])
        return tuple(limit.tolist())

    def _fits_padding(self) -> Array:
        return self.length <= np.array(self.max_length) * (1 + 1e-6)

    def _is_padding_too_short(self) -> bool:
        """Return whether `length` is concrete, finite and above `max_length`."""
        if self.max_length is None or is_traced(self.length):
            return False
        length = np.asarray(self.length)
        is_valid = np.all((length > 0) & (length < np.inf))
        return bool(is_valid and not np.all(replaced(self, length=length)._fits_padding()))

    def _describe_length_limit(self) -> str:
        return f"`length` must not exceed `max_length`, which is {self.max_length}. {_ADVICE}"

    def _extend_padding(self) -> Self:
        """Return the prior with a padding that holds a concrete `length`.

        The padding is static, so deserialisation and `tree_at` change `length` without it.
        """
        if not self._is_padding_too_short():
            return self
        max_length = self._select_max_length(np.asarray(self.length))
        basis = Trigonometric(_padded(self.grid, max_length, self.smoothness), "periodic")
        return replaced(self, max_length=max_length, basis=basis)

    @property
    def _lengths_in_cells(self) -> Array:
        return self.length / np.array(self.grid.spacing, self.length.dtype)

    def _amplitudes(self, basis: Trigonometric) -> Array:
        return self.std * jnp.sqrt(_spectrum(self.smoothness, self._lengths_in_cells, basis))


def _max_length(grid: Grid, length: Any, given: Any) -> tuple[float, ...]:
    if given is not None:
        lengths = per_axis(given, "max_length", grid.ndim)
        if min(lengths) <= 0:
            raise ValueError(f"Matern: `max_length` must be positive, but got {given}.")
        return lengths
    if is_traced(length):
        raise ValueError(
            "Matern: `length` is traced, so give `max_length`, which sets the padding."
        )
    lengths = per_axis(length, "length", grid.ndim)
    if min(lengths) <= 0:
        raise ValueError(f"Matern: `length` must be positive, but got {length}.")
    # Steps of √2, with room to spare, let nearby lengths share a shape and a compiled program.
    side = max(grid.extent)
    return tuple(side * 2 ** (math.ceil(2 * math.log2(1.15 * x / side)) / 2) for x in lengths)


def _reach(smoothness: Array) -> int:
    """The padding, in lengths."""
    if not is_traced(smoothness) and 0 < float(smoothness) < 0.5:
        return _REACH * 2 ** math.ceil(-math.log2(2 * float(smoothness)) / 2)
    return _REACH


def _padded(grid: Grid, max_length: tuple[float, ...], smoothness: Array) -> tuple[int, ...]:
    reach = _reach(smoothness)
    axes = zip(grid.shape, grid.spacing, max_length, strict=True)
    shape = [1 if n == 1 else n + math.ceil(reach * length / h) for n, h, length in axes]
    if math.prod(shape) > _MOST_CELLS:
        raise ValueError(
            f"Matern: lengths up to {max_length} need more than the limit of {_MOST_CELLS} cells. "
            + _too_padded(grid, tuple(shape))
        )
    return tuple(map(fast_length, shape))


def _too_padded(grid: Grid, shape: tuple[int, ...]) -> str:
    return (
        f'With boundary="free" the padded grid has shape {shape}. Check that `length` is in the '
        f'grid\'s units (its sides are {grid.extent}), lower `max_length`, or use "neumann".'
    )


def _mixture(smoothness: Scalar, lengths: Array) -> tuple[Array, Array]:
    """The weights, and the widths on each axis, of Gaussians that add up to the correlation.

    The Matérn kernel is the mean of the Gaussians exp(−ν r² / (2 t length²)) over t ~ Gamma(ν).
    This is the trapezoid rule in log t, for lengths in cells.
    """
    # Below the first node a Gaussian is narrower than 0.15 cells, which is white noise.
    first = jnp.minimum(0.15**2 * smoothness / jnp.max(lengths) ** 2, 1e-6)
    last = smoothness + 10 * jnp.sqrt(smoothness) + 25
    nodes = lax.stop_gradient(jnp.linspace(jnp.log(first), jnp.log(last), _NODES))
    log_weights = smoothness * nodes - jnp.exp(nodes)
    tail = -jnp.log(-jnp.expm1(-smoothness * (nodes[1] - nodes[0])))
    weights = jax.nn.softmax(log_weights.at[0].add(tail))
    return weights, lengths[:, None] * jnp.sqrt(jnp.exp(nodes) / smoothness)


def _spectrum(smoothness: Scalar, lengths: Array, basis: Trigonometric) -> Array:
    """The eigenvalues of the correlation sampled at the cells, for lengths in cells.

    Gaussians are separable and their sampled spectra are known, so the mixture gives every
    eigenvalue as a sum of positive terms. That is accurate for the smallest of them, in float32
    too, where the FFT of the kernel is not; and it is differentiable in ν.
    """
    axes = [axis for axis, n in enumerate(basis.shape) if n > 1]
    if not axes:
        return jnp.ones(basis.shape, lengths.dtype)
    weights, widths = _mixture(smoothness, lengths)
    longest = max(axes, key=lambda axis: basis.shape[axis])
    frequencies = [jnp.asarray(w, lengths.dtype) for w in basis.frequencies()]
    others = weights
    for axis in axes:
        if axis != longest:
            factor = jax.vmap(_gaussian_spectrum, (None, 0))(widths[axis], frequencies[axis])
            others = others[..., None, :] * factor

    def line(frequency: Scalar) -> Array:
        factor = _gaussian_spectrum(widths[longest], frequency)
        return jnp.dot(others, factor, precision=lax.Precision.HIGHEST)

    spectrum = lax.map(line, frequencies[longest], batch_size=8192)
    spectrum = jnp.moveaxis(spectrum, 0, axes.index(longest)).reshape(basis.shape)
    return spectrum + jnp.finfo(spectrum.dtype).tiny ** 0.75


def _gaussian_spectrum(width: Array, frequency: Scalar) -> Array:
    """Σₘ exp(−m² / (2 width²)) cos(m ω): summed over lags if narrow, and over aliases if wide."""
    narrow = jnp.minimum(width, 0.5)
    lags = sum(2 * jnp.exp(-0.5 * (m / narrow) ** 2) * jnp.cos(m * frequency) for m in (1, 2, 3))
    aliases = sum(jnp.exp(-0.5 * (width * (frequency + 2 * np.pi * k)) ** 2) for k in range(-2, 3))
    return jnp.where(width < 0.5, 1 + lags, math.sqrt(2 * math.pi) * width * aliases)
