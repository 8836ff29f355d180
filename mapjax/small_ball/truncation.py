"""Whether the grid, and not the measure on functions, decides the mass of a ball."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Scalar

from ..priors.synthesis import AbstractSynthesis
from ..transforms import Wavelet
from .measure import Measure
from .norms import lp_norm
from .weights import Weights

_SHARE = 0.1


def is_truncated(measure: Measure, weights: Weights) -> Bool[Array, ""]:
    """Whether the finer half of the coordinates takes a tenth of the ball, or draws diverge."""
    if weights.radius is None:
        return jnp.array(False)
    if measure.strengths is None:
        return _roughness(measure) > 3 * _SHARE * weights.radius
    order = coarse_to_fine(measure.synthesis, measure.strengths)
    finer = order[len(order) // 2 :]
    if weights.factors.is_tilted:
        cramped = jnp.sum(weights.moments.size[finer]) > _SHARE
    else:
        cramped = jnp.max(measure.strengths[finer]) > 3 * _SHARE * weights.radius
    p = 1 if measure.law.heavy_tailed else measure.p
    return cramped | diverges(measure.strengths[order], p, measure.mean.shape)


def coarse_to_fine(synthesis: AbstractSynthesis, sizes: Array) -> Array:
    """The order of the coefficients: by level, or else by their scales, and then by `sizes`."""
    expansion = synthesis.as_expansion()
    if expansion is None:
        return jnp.argsort(-sizes)
    basis = expansion.basis
    coarseness = basis.depth() if isinstance(basis, Wavelet) else expansion.scales
    return jnp.lexsort((-sizes, -coarseness.ravel().astype(sizes.dtype)))


def diverges(terms: Array, p: float, shape: tuple[int, ...]) -> Bool[Array, ""]:
    """Cauchy's condensation test, for the ℓᵖ norm of terms that run from coarse to fine.

    It seems to diverge if the last level of a grid of this shape adds as much as the one before.
    """
    growth = 2 ** max(sum(n > 1 for n in shape), 1)
    last, before = len(terms) // growth, len(terms) // growth**2
    if before < 2:
        return jnp.array(False)
    finest, coarser = lp_norm(terms[last:], p), lp_norm(terms[before:last], p)
    return finest > 0.98 ** (1 if p == math.inf else 1 / p) * coarser


def _roughness(measure: Measure) -> Scalar:
    """The norm of the finest part of a typical draw."""
    zeros, expansion = 0 * measure.mean, measure.synthesis.as_expansion()
    draws = measure.law.sample(jax.random.key(0), (5, len(measure.zeros()))).astype(zeros.dtype)

    def finest(draw: Array) -> Array:
        if expansion is not None:
            scales = expansion.scales.ravel()
            return measure.shifted(zeros, jnp.where(scales <= jnp.median(scales), draw, 0))
        u = measure.shifted(zeros, draw)
        return jnp.diff(u, axis=0, prepend=u[:1]) / 2

    return jnp.median(jax.lax.map(lambda draw: measure.norm(finest(draw)), draws))
