"""The preconditioner for a stationary Gaussian prior."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..priors.synthesis import Expansion
from ..transforms import Trigonometric
from ..transforms.axes import along, pad_to
from ..transforms.trigonometric import fast_length
from .method import dot, quotient, square_norm
from .preconditioners import density, mean_over_probes
from .problem import LeastSquares

_WIDTH = 1.5  # Of a level's bumps, in its own cells, so that their spectrum ends at 1e-5.
_RATIO = 2.5  # Between the cells of successive levels.


class Coverage(NamedTuple):
    """The Hessian of Φ in u, as the product of what it is at each cell and at each frequency."""

    cells: Array
    symbol: Array
    """Its mean is 1."""
    uniform: bool
    """Whether the data are known to be equally dense over the whole of the basis's grid."""

    @staticmethod
    def of(fit: LeastSquares, expansion: Expansion) -> "Coverage":
        """For least squares."""
        return Coverage(density(fit), _symbol(fit, _waves(expansion)), is_uniform(fit, expansion))

    @staticmethod
    def probed(hessian: Callable[[Array], Array], expansion: Expansion) -> "Coverage":
        """From products alone, by the lengths of its rows in each basis."""
        basis = _waves(expansion)
        variance = jnp.mean(expansion.scales**2)  # In any other unit, squares could overflow.

        def squares(signs: Array) -> tuple[Array, Array]:
            image = variance * hessian(signs)
            return image**2, basis.forward(pad_to(image, basis.shape)) ** 2

        rows, power = mean_over_probes(squares, jnp.zeros(expansion.window, variance.dtype))
        symbol = _normalised(jnp.sqrt(_blurred(power)))
        return Coverage(jnp.sqrt(quotient(rows, jnp.mean(symbol**2))) / variance, symbol, False)


class _Level(eqx.Module):
    """Bumps of one shape at every cell of a grid."""

    basis: Trigonometric
    bump: Array
    gain: Array

    def __init__(
        self, basis: Trigonometric, shape: Array, scales: Array, curvature: Array, share: Array
    ):
        self.basis = basis
        bump = quotient(shape, scales)
        self.bump = bump / jnp.max(bump)
        stiffness = dot(self.bump**2, curvature) / dot(self.bump, self.bump)
        share = basis.inverse(shape * share)
        share = jnp.maximum(share - 2 * jnp.finfo(share.dtype).eps * jnp.max(share), 0)
        self.gain = jnp.maximum(1 / (1 + stiffness * share) - 1 / (1 + stiffness), 0)

    def __call__(self, gradient: Array) -> Array:
        return self.bump * self.basis.forward(self.gain * self.basis.inverse(self.bump * gradient))


class Multilevel(eqx.Module):
    """An approximation to (I + Bᵀ B)⁻¹, where S is diagonal in a trigonometric basis.

    If the data were equally dense everywhere, the inverse would be diagonal too, and that is the
    first term. It is far too small for a function that lives where there are no data: in a hole, or
    in the padding of a "free" prior, where only the prior resists. So each level adds
    bumps of one width at every position, each weighted by the inverse of its own curvature, less
    what the first term already gives it. Together they span such functions at all scales, and the
    step count hardly depends on the grid.
    """

    basis: Trigonometric
    diagonal: Array
    finest: _Level | None
    levels: tuple[_Level, ...]

    def __init__(self, coverage: Coverage, expansion: Expansion):
        self.basis = basis = _waves(expansion)
        scales, (cells, symbol, uniform) = expansion.scales, coverage
        if uniform:
            self.diagonal = 1 / (1 + scales**2 * jnp.mean(cells) * symbol)
            self.finest, self.levels = None, ()
            return

        # The typical density is the one that most data have around them, over a few cells.
        total = jnp.sum(cells)
        share = basis.forward(pad_to(quotient(cells, total), basis.shape))
        typical = square_norm(share * _gaussian(basis, 2 * _WIDTH, share))
        curvature = scales**2 * (typical * total) * symbol
        self.diagonal = 1 / (1 + curvature)
        share = quotient(share, typical)

        # Binomial bumps of 1, 5 and 17 cells have no tails, so they fit right up to the data.
        def binomial(order: Array) -> _Level:
            shape = _separable(basis, lambda w: jnp.cos(w / 2) ** (2 * order), share)
            return _Level(basis, shape, scales, curvature, share)

        self.finest = lax.map(binomial, jnp.array([0, 2, 8]))
        levels, coarse, width = [], basis, 3 * _WIDTH
        while 2 * width < max(basis.shape):
            size = tuple(min(n, fast_length(math.ceil(n * _WIDTH / width))) for n in basis.shape)
            share = share * math.sqrt(math.prod(size) / share.size)
            scales, curvature, share = (coarse.lowest(x, size) for x in (scales, curvature, share))
            coarse = Trigonometric(size, basis.boundary)
            shape = basis.lowest(_gaussian(basis, width, share), size)
            levels.append(_Level(coarse, shape, scales, curvature, share))
            width *= _RATIO
        self.levels = tuple(levels)

    def __call__(self, gradient: Array) -> Array:
        total = self.diagonal * gradient
        if self.finest is None:
            return total

        # Each of these costs a full transform, and matters only if the data resolve its bumps.
        def add(index: Array, total: Array) -> Array:
            return total + jax.tree.map(lambda x: x[index], self.finest)(gradient)

        needless = jnp.sum(jnp.max(self.finest.gain.reshape(len(self.finest.gain), -1), 1) < 0.9)
        total = lax.fori_loop(needless, len(self.finest.gain), add, total)
        return total + _coarse_bumps(self.basis, self.levels, gradient)


def _waves(expansion: Expansion) -> Trigonometric:
    assert isinstance(expansion.basis, Trigonometric)
    return expansion.basis


def _coarse_bumps(finer: Trigonometric, levels: tuple[_Level, ...], gradient: Array) -> Array:
    if not levels:
        return jnp.zeros_like(gradient)
    basis = levels[0].basis
    gradient = finer.lowest(gradient, basis.shape)
    return finer.padded(levels[0](gradient) + _coarse_bumps(basis, levels[1:], gradient))


def _separable(basis: Trigonometric, profile: Callable[[Array], Array], like: Array) -> Array:
    """The product of a function of each frequency. Axes of length 1 do not count."""
    factors = [
        along(profile(jnp.asarray(w * (len(w) > 1), like.dtype)), axis, like.ndim)
        for axis, w in enumerate(basis.frequencies())
    ]
    return functools.reduce(jnp.multiply, factors)


def _gaussian(basis: Trigonometric, width: float, like: Array) -> Array:
    """The spectrum of a Gaussian of this width in cells."""
    return _separable(basis, lambda w: jnp.exp(-0.5 * (width * w) ** 2), like)


def is_uniform(fit: LeastSquares, expansion: Expansion) -> bool:
    """Whether the data are equally dense over the whole of the basis's grid."""
    filterings = fit.filterings()
    return (
        expansion.square
        and filterings is not None
        and all(
            gain.ndim == 0 and (convolution is None or convolution.boundary != "valid")
            for convolution, gain in filterings
        )
    )


def _symbol(fit: LeastSquares, basis: Trigonometric) -> Array:
    """How the curvature of the data varies with frequency, scaled to have mean 1."""
    filterings = fit.filterings()
    if filterings is None:
        symbol = mean_over_probes(
            lambda signs: basis.forward(pad_to(fit.back_project(signs), basis.shape)) ** 2,
            fit.target,
        )
        return _normalised(_blurred(symbol))
    symbol, total = jnp.zeros(basis.shape, fit.dtype), jnp.zeros((), fit.dtype)
    for convolution, gain in filterings:
        precision = jnp.mean(gain**2)
        symbol += precision * (1 if convolution is None else basis.power(convolution.kernel))
        total += precision * (1 if convolution is None else square_norm(convolution.kernel))
    return quotient(symbol, total)


def _blurred(values: Array) -> Array:
    return lax.reduce_window(jnp.pad(values, 1, "edge"), 0.0, lax.add, (3,) * values.ndim)


def _normalised(values: Array) -> Array:
    return quotient(values, jnp.mean(values))
