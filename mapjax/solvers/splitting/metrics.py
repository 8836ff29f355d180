"""Matrices Mᵢ near Kᵢᵀ Kᵢ whose weighted sums are cheap to invert. The last one stands for ∇²f."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ...draws import normals
from ...pairs import as_pair, from_pair
from ...transforms import Cells, HalfSpectrum, Trigonometric
from ...transforms.axes import apply_matrix
from ...transforms.slabs import in_slabs
from ...transforms.trigonometric import squared
from ..method import dot
from ..preconditioners import cholesky
from ..problem import tabulate
from .composite import MOST_DENSE, Composite

_ALWAYS_DENSE = 256
_PROBES = 10


class Spectral(eqx.Module):
    """Each Mᵢ is diagonal in one basis."""

    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]
    symbols: list[Array]
    bounding: tuple[bool, ...] = eqx.field(static=True)
    """Whether each is known to lie above the matrix that it stands for."""

    def factor(self, weights: Array) -> Array:
        """What `solve` needs of Σ weights · Mᵢ."""
        total = sum(w * symbol for w, symbol in zip(weights, self.symbols, strict=True))
        return jnp.where(total > 1e-12 * jnp.max(total), 1 / total, 0)

    def solve(self, factor: Array, x: Array) -> Array:
        """(Σ weights · Mᵢ)⁻¹ x."""
        return self.inverse(factor * self.forward(x))

    def norms(self, x: Array) -> Array:
        """Each xᵀ Mᵢ x."""
        power = squared(self.forward(x))
        return jnp.stack([dot(symbol, power) for symbol in self.symbols])

    def means(self) -> Array:
        """The mean eigenvalue of each."""
        return jnp.stack([jnp.mean(symbol) for symbol in self.symbols])


class Dense(eqx.Module):
    """Each Mᵢ is exact."""

    matrices: Float[Array, "terms n n"]
    bounding: tuple[bool, ...] = eqx.field(static=True)

    def factor(self, weights: Array) -> Callable[[Array], Array]:
        total = jnp.sum(weights[:, None, None] * self.matrices, 0)
        return cholesky(total, 1e-12 * jnp.max(total))

    def solve(self, factor: Callable[[Array], Array], x: Array) -> Array:
        return factor(x)

    def norms(self, x: Array) -> Array:
        products = apply_matrix(x.reshape(1, -1), self.matrices, 2)[..., 0]
        rounding = jnp.finfo(x.dtype).eps * self.means() * dot(x, x)
        return abs(jnp.sum(products * x.ravel(), 1)) + rounding

    def means(self) -> Array:
        return jnp.mean(jnp.diagonal(self.matrices, axis1=1, axis2=2), 1)


Metric = Spectral | Dense


class _Plain(eqx.Module):
    """The unitary DFT of a pair."""

    def forward(self, x: Array) -> Array:
        return jnp.fft.fftn(from_pair(x), norm="ortho")

    def inverse(self, spectrum: Array) -> Array:
        return as_pair(jnp.fft.ifftn(spectrum, norm="ortho"))


class _Each(eqx.Module):
    """A real basis, on both parts of a pair."""

    basis: Trigonometric

    def forward(self, x: Array) -> Array:
        return jax.vmap(self.basis.forward)(x)

    def inverse(self, coefficients: Array) -> Array:
        return jax.vmap(self.basis.inverse)(coefficients)


def metric_for(problem: Composite, x: Array) -> Metric:
    """Exact matrices for few unknowns, and otherwise symbols, as offered or as probed."""
    (own, bounds, data), products = problem.groups(), _normal_products(problem, x)
    splits, whitening = [own, *bounds, *data], problem.whitening
    offered = whitening is None and not problem.has_smooth and all(s.symbols for s in splits)
    if x.size <= (_ALWAYS_DENSE if offered else MOST_DENSE):
        return _dense(products, x, problem.has_smooth, problem.has_linear_images)

    posterior = problem.posterior
    wraps = own.bounding == ["periodic"] or any(op.wraps for op in posterior.operators())
    wraps &= len(posterior.prior.shape) <= 3
    waves = Trigonometric(posterior.prior.shape, "periodic" if wraps else "neumann")
    basis, guess = _fastest_form(waves, posterior.is_complex), jnp.ones((), x.dtype)
    if whitening is not None:  # x holds frequencies already, and the offered symbols are for u.
        basis, guess = Cells(x.shape), whitening.as_expansion().scales ** 2  # type: ignore[union-attr]
    if whitening is not None or problem.pinned is not None:  # A pin spreads over all frequencies.
        splits = [own, *(split._replace(symbols=None) for split in splits[1:])]

    symbols: list[Array] = []
    bounding: list[bool] = []
    for split in splits:
        offer = split.symbols(waves) if split.symbols else None
        bounding += [bool(offer) and waves.boundary in split.bounding] * len(split.penalties)
        if offer is None:
            symbols += [_probed(p, basis, x, guess) for p in products[len(symbols) : len(bounding)]]
        else:
            symbols += [_laid_out(jnp.asarray(symbol, x.dtype), basis) for symbol in offer]
    smooth = problem.has_smooth
    symbols.append(_probed(products[-1], basis, x, guess) if smooth else jnp.zeros((), x.dtype))
    return Spectral(basis.forward, basis.inverse, symbols, (*bounding, not smooth))


def _fastest_form(waves: Trigonometric, paired: bool) -> Any:
    """A transform that is diagonal wherever `waves` is."""
    if waves.boundary == "periodic":
        return _Plain() if paired else HalfSpectrum(waves.shape)
    return _Each(waves) if paired else waves


def _laid_out(symbol: Array, basis: Any) -> Array:
    if symbol.ndim == 0 or not isinstance(basis, HalfSpectrum):
        return symbol
    return in_slabs(jnp.broadcast_to(symbol, basis.shape))[..., : basis.shape[-1] // 2 + 1]


def _normal_products(problem: Composite, x: Array) -> list[Callable[[Array], Array]]:
    """With each Kᵢᵀ Kᵢ and with ∇²f, in reverse mode, since some functions have no other."""

    def normal(index: int, direction: Array) -> Array:
        image, pull = jax.vjp(lambda x: problem.images(x)[index], x)
        return pull(jax.vjp(pull, jnp.zeros_like(image))[1]((direction,))[0])[0]

    def hessian(direction: Array) -> Array:
        return jax.vjp(problem.gradient, x)[1](direction)[0]

    return [*(functools.partial(normal, i) for i in range(len(problem.penalties()))), hessian]


def _dense(products: list[Callable[[Array], Array]], x: Array, smooth: bool, linear: bool) -> Dense:
    def matrix(product: Callable[[Array], Array]) -> Array:
        def column(unit: Array) -> Array:
            return product(unit.reshape(x.shape))

        return tabulate(column, jnp.arange(x.size), x.size, 16 * x.size, x.dtype)

    matrices = list(map(matrix, products[:-1]))
    hessian = jnp.zeros_like(matrices[0])
    if smooth:
        values, vectors = jnp.linalg.eigh(matrix(products[-1]))
        hessian = apply_matrix(vectors * _floored(abs(values)), vectors.T, 0)
    return Dense(jnp.stack([*matrices, hessian]), (linear,) * len(matrices) + (not smooth,))


def _probed(product: Callable[[Array], Array], basis: Any, x: Array, guess: Array) -> Array:
    """Near each frequency, the largest eigenvalue of a matrix that mostly couples near ones.

    It is the power method, with each neighbourhood of frequencies normalised by itself.
    """

    def level(v: Array) -> Array:
        top = jnp.max(_floored(abs(v)))
        return _floored(top * jnp.sqrt(_smoothed(_smoothed(squared(v / top)))))

    def improve(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        symbol, v = state
        root = jnp.sqrt(symbol)
        image = basis.forward(product(basis.inverse(v / root))) / root
        size = level(image)
        return symbol * size / level(v), image / size

    signs = jnp.sign(basis.forward(normals(jax.random.key(0), x.shape, x.dtype)))
    start = jnp.broadcast_to(jnp.maximum(guess, jnp.finfo(x.dtype).tiny ** 0.75), signs.shape)
    return start * _floored(lax.fori_loop(0, _PROBES, improve, (start, signs))[0] / start)


def _smoothed(values: Array) -> Array:
    for axis, n in enumerate(values.shape):
        padded = jnp.pad(values, [(int(a == axis),) * 2 for a in range(values.ndim)], "edge")
        left, middle, right = (lax.slice_in_dim(padded, k, k + n, axis=axis) for k in range(3))
        values = (left + middle + right) / 3
    return values


def _floored(values: Array) -> Array:
    """Positive, even if they were all zero."""
    top = jnp.max(values)
    return jnp.maximum(values, jnp.where(top > 0, 1e-5 * top, 1))
