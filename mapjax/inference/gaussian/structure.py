"""The two cases in which I + B Bᵀ is known exactly: it is diagonal, or it is small."""

from collections.abc import Callable
from typing import Any, TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ...draws import random_signs
from ...priors import AbstractPrior, Matern
from ...priors.synthesis import AbstractSynthesis
from ...transforms import AbstractBasis, Cells, Trigonometric
from ...transforms.axes import corner
from ...transforms.trigonometric import HalfSpectrum, fast_length
from .linearisation import FEW_CELLS, Linearisation

_DIAGONALISED_BY = {"periodic": "periodic", "reflect": "neumann"}


def diagonal_gains(model: Linearisation) -> Array | None:
    """The squared gain of W A on each vector of the prior's basis, if it mixes none of them."""
    found = _gains(model)
    return found[0] if found is not None and found[1] else None


@eqx.filter_jit
def _gains(model: Linearisation) -> tuple[Array, Any] | None:
    fit = model.fit()
    expansion, (misfit, *others) = fit.synthesis.as_expansion(), fit.misfits
    if others or expansion is None or not expansion.square or fit.rows != fit.columns:
        return None
    basis, filterings = expansion.basis, fit.filterings()
    if filterings is None:
        return _probed(lambda u: misfit.whitening(misfit.operator.apply(u)), basis, fit.dtype)
    ((convolution, gain),) = filterings
    if convolution is None:
        return jnp.broadcast_to(gain**2, basis.shape), gain.ndim == 0 or isinstance(basis, Cells)
    if gain.ndim or not isinstance(basis, Trigonometric):
        return None
    if _DIAGONALISED_BY.get(convolution.boundary) != basis.boundary:
        return None
    holds = basis.boundary == "periodic" or (
        convolution.may_be_mirrored and convolution.is_mirrored()
    )
    return gain**2 * basis.power(convolution.kernel), holds


def _probed(product: Callable[[Array], Array], basis: AbstractBasis, dtype: Any) -> tuple[Any, Any]:
    """Two probes give the same gains, to rounding, only if the map is diagonal."""

    def gains(key: Array) -> Array:
        signs = random_signs(key, basis.shape, dtype)
        return signs * basis.forward(product(basis.inverse(signs)).reshape(basis.shape))

    first, second = jax.lax.map(gains, jax.random.split(jax.random.key(0)))
    rounding = 100 * jnp.finfo(dtype).eps * jnp.max(abs(first))
    # With very few cells, two probes may agree by chance.
    return first**2, (jnp.max(abs(first - second)) <= rounding) & (first.size >= 32)


class _Stationary(AbstractSynthesis):
    """C = S Sᵀ, split unevenly: S is all of C, and "Sᵀ" does nothing.

    A product with C is exact on a torus of twice the grid's sides, where a square root is not. Only
    results in which both maps meet have a meaning.
    """

    kernel: Array
    spectrum: Array
    period: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, kernel: Array):
        self.kernel, self.period = kernel, tuple(fast_length(2 * n) for n in kernel.shape)
        lags = [np.minimum(np.arange(n), n - np.arange(n)) for n in self.period]
        self.spectrum = jnp.fft.rfftn(kernel.at[np.ix_(*lags)].get(mode="fill", fill_value=0)).real

    @property
    def size(self) -> tuple[int, ...]:
        return self.kernel.shape

    def __call__(self, u: Array) -> Array:
        product = self.spectrum * jnp.fft.rfftn(u, self.period)
        return corner(jnp.fft.irfftn(product, self.period), self.size)

    def adjoint(self, u: Array) -> Array:
        return u

    def invert(self, u: Array) -> Array:
        raise TypeError("A covariance has no coefficients.")

    def entries(self) -> Callable[[Array, Array], Array]:
        def look_up(rows: Array, columns: Array) -> Array:
            lags = [abs(i[:, None] - j) for i, j in zip(rows.T, columns.T, strict=True)]
            return self.kernel.ravel()[jnp.ravel_multi_index(lags, self.size, "clip")]

        return look_up


def covariance_of(prior: AbstractPrior) -> AbstractSynthesis:
    """Something whose S Sᵀ is the covariance, with no padding that grows with a length."""
    return _Stationary(prior.kernel()) if is_padded(prior) else prior.synthesis()


def eigensystem(prior: Any) -> tuple[AbstractBasis, Array]:
    """A basis, and eigenvalues in it that give a Matérn covariance as the leading block."""
    halves: Any = covariance_of(prior)
    if is_padded(prior):
        return HalfSpectrum(halves.period), halves.spectrum
    return halves.basis, halves.scales**2


def is_padded(prior: AbstractPrior) -> TypeGuard[Matern]:
    """Whether the prior is a window on a larger periodic one."""
    return isinstance(prior, Matern) and prior.boundary == "free"


def has_few_data(model: Linearisation) -> bool:
    """Whether to hold B Bᵀ as a matrix."""
    rows = model.rows
    if rows <= 512 or (rows <= 1024 and rows * model.cells <= 2**24):
        return True
    return rows <= FEW_CELLS and _has_cheap_gram(model)


@eqx.filter_jit
def _has_cheap_gram(model: Linearisation) -> bool:
    return model.fit().has_cheap_gram
