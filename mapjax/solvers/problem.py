"""The one internal problem: minimise f(ξ) + Σ energy(ξᵢ), where f(ξ) = Φ(mean + S ξ)."""

import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Scalar

from ..likelihoods.base import (
    AbstractLikelihood,
    Misfit,
    Potential,
    anchored,
    is_anchored,
    terms_of,
)
from ..operators.convolution import Convolution
from ..priors.laws import AbstractLaw
from ..priors.synthesis import AbstractSynthesis
from ..transforms.axes import pad_to
from ..transforms.slabs import in_slabs

_BATCH_ENTRIES = 2**20


def images(function: Callable[[Array], Array], rows: Array, cost: int) -> Array:
    """The flat image of each row, in equal batches. Each needs `cost` entries of memory."""
    count = len(rows)
    batches = min(count, math.ceil(count * cost / _BATCH_ENTRIES))
    rows = pad_to(rows, (count + -count % batches, *rows.shape[1:]))
    found = lax.map(jax.vmap(function), rows.reshape(batches, -1, *rows.shape[1:]))
    # XLA's FFT on a CPU fails if a later transpose is allowed to choose its layout.
    return lax.optimization_barrier(found.ravel()).reshape(len(rows), -1)[:count]


def tabulate(
    product: Callable[[Array], Array], indices: Array, length: int, cost: int, dtype: np.dtype
) -> Array:
    """The `images` of these unit vectors."""
    return images(lambda index: product(jax.nn.one_hot(index, length, dtype=dtype)), indices, cost)


class LeastSquares(eqx.Module):
    """f(ξ) = ½ ‖B ξ − target‖², where B = W A S, with every misfit stacked in one vector."""

    synthesis: AbstractSynthesis
    misfits: tuple[Misfit, ...]
    target: Float[Array, " m"]
    """The whitened data, less what the prior's mean predicts."""

    @property
    def rows(self) -> int:
        """The number of data."""
        return sum(misfit.data.size for misfit in self.misfits)

    @property
    def size(self) -> tuple[int, ...]:
        """The shape of the coefficients."""
        return self.synthesis.size

    @property
    def columns(self) -> int:
        """The number of coefficients."""
        return math.prod(self.synthesis.size)

    @property
    def dtype(self) -> np.dtype:
        """The precision of the solve."""
        return self.target.dtype

    def targets(self) -> list[Array]:
        """The parts of `target`, each with the shape of its data."""
        parts = zip(self.misfits, self._split(self.target), strict=True)
        return [part.reshape(misfit.data.shape) for misfit, part in parts]

    def __call__(self, coefficients: Array) -> Float[Array, " m"]:
        u = self.synthesis(coefficients)
        return jnp.concatenate([m.whitening(m.operator.apply(u)) for m in self.misfits])

    def adjoint(self, residual: Float[Array, " m"]) -> Array:
        """Bᵀ r."""
        return self.synthesis.adjoint(self.back_project(residual))

    def back_project(self, residual: Float[Array, " m"]) -> Array:
        """Aᵀ Wᵀ r, which has the shape of u."""
        pulled = [
            m.operator.apply_adjoint(m.whitening.adjoint(part, m.data.shape))
            for m, part in zip(self.misfits, self._split(residual), strict=True)
        ]
        return functools.reduce(jnp.add, pulled)

    def filterings(self) -> list[tuple[Convolution | None, Array]] | None:
        """Each W A as a convolution and a gain, if they all have that form."""
        found = []
        for operator, _, (weights, root) in self.misfits:
            filtering = operator.as_filtering()
            if filtering is None or root is not None:
                return None
            gain = weights if filtering.gain is None else weights * filtering.gain
            found.append((filtering.convolution, gain))
        return found

    @property
    def has_cheap_gram(self) -> bool:
        """Whether `gram` looks its entries up, instead of applying B to every row."""
        stencils = (misfit.operator.as_stencil() for misfit in self.misfits)
        return all(s is not None for s in stencils) and self.synthesis.entries() is not None

    def gram(self) -> Float[Array, "m m"]:
        """B Bᵀ."""
        if not self.has_cheap_gram:
            return self._tabulate(lambda r: self(self.adjoint(r)), self.rows)
        entries = self.synthesis.entries()
        stencils = [misfit.operator.as_stencil() for misfit in self.misfits]
        cells, weights = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), *stencils)

        def add_pair(pair: Array, total: Array) -> Array:
            i, j = divmod(pair, len(cells))
            return total + weights[i][:, None] * weights[j] * entries(cells[i], cells[j])  # type: ignore[misc]

        gram = lax.fori_loop(0, len(cells) ** 2, add_pair, jnp.zeros((self.rows,) * 2, self.dtype))
        return jax.vmap(self._whiten, 1, 1)(jax.vmap(self._whiten)(gram))

    def transpose(self) -> Float[Array, "n m"]:
        """Bᵀ, as a matrix."""
        return self._tabulate(lambda c: self(c.reshape(self.synthesis.size)), self.columns)

    def _tabulate(self, product: Callable[[Array], Array], count: int) -> Array:
        return tabulate(product, jnp.arange(count), count, max(self.rows, self.columns), self.dtype)

    def _whiten(self, values: Array) -> Array:
        parts = zip(self.misfits, self._split(values), strict=True)
        return jnp.concatenate([m.whitening(part.reshape(m.data.shape)) for m, part in parts])

    def _split(self, stacked: Array) -> list[Array]:
        return jnp.split(stacked, np.cumsum([misfit.data.size for misfit in self.misfits])[:-1])


class Problem(eqx.Module):
    """A posterior in the standardised coefficients ξ of its prior."""

    law: AbstractLaw
    synthesis: AbstractSynthesis
    mean: Array
    potential: Potential

    def value(self, coefficients: Array) -> Array:
        """u."""
        return self.mean + self.synthesis(coefficients)

    def smooth(self, coefficients: Array) -> Scalar:
        """f(ξ), less the likelihoods' offsets."""
        return anchored(self.potential, self.value(coefficients)).astype(coefficients.dtype)

    def zeros(self) -> Array:
        """The coefficients of the prior's mean."""
        return in_slabs(jnp.zeros(self.synthesis.size, self.mean.dtype))

    def magnitude(self, smooth: Scalar, energy: Scalar) -> Scalar:
        """What errors in the objective are relative to: itself, or else the prior's part alone."""
        return (
            smooth + energy if is_anchored(self.potential) else energy + jnp.finfo(energy.dtype).eps
        )

    def least_squares(self) -> LeastSquares | None:
        """f, if it is linear least squares."""
        misfits, targets = [], []
        for term in terms_of(self.potential):
            misfit = term.as_misfit() if isinstance(term, AbstractLikelihood) else None
            if misfit is None:
                return None
            operator = misfit.operator.prepared()
            offset = operator.apply(jnp.broadcast_to(self.mean, operator.input_shape))
            misfits.append(misfit._replace(operator=operator))
            targets.append(misfit.whitening(misfit.data - offset))
        return LeastSquares(self.synthesis, tuple(misfits), jnp.concatenate(targets))
