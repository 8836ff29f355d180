"""Removal of the data's offset, so that tuning does not depend on it."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Scalar

from ...likelihoods.base import likelihoods_in
from ...posterior import Posterior
from ...priors import AbstractPrior
from ...solvers.centring import get_data, has_additive_data, subtract_mean
from .scaling import convert_like, replace_prior

TAIL_FRACTION = 0.1
"""The fraction of the data at each extreme that does not influence the fitted mean."""


def can_centre(posterior: Posterior) -> bool:
    """Whether a constant in u is an offset in the data, and the prior all but ignores it.

    That holds for differences, wavelets and cosines. Under a prior on u's own cells the mean is the
    value about which u is sparse, so it must not move.
    """
    if posterior.has_complex_data or not has_additive_data(posterior):
        return False
    return bool(_compute_constant_share(posterior.prior.specialised(posterior.dtype)) < 0.9)


def fit_mean(posterior: Posterior) -> Posterior:
    """Add to the prior's mean the constant that explains the data.

    That is their winsorised mean in denoising, so it is the background of a sparse scene, and
    outliers do not move it.
    """
    model, mean = posterior.specialised(posterior.dtype), posterior.prior.mean
    # The response to a constant is the residual of zero data under a mean of 1, negated.
    residuals = get_data(subtract_mean(model))
    zeros = [np.zeros(y.shape, y.dtype) for y in residuals]
    unit_model = _replace_mean(eqx.tree_at(get_data, model, zeros), np.ones(np.shape(mean)))
    values, gains = [], []
    for term, residual, response in zip(
        likelihoods_in(model.potential), residuals, get_data(subtract_mean(unit_model)), strict=True
    ):
        is_counted = ... if term.mask is None else np.asarray(term.mask)  # type: ignore[attr-defined]
        values.append(np.asarray(residual)[is_counted])
        gains.append(-np.asarray(response)[is_counted])
    offset = _fit_constant(np.concatenate(values, None), np.concatenate(gains, None))
    return _replace_mean(posterior, np.asarray(mean, float) + offset)


def centre_posterior(posterior: Posterior) -> Posterior:
    """Return the posterior of u − mean. Its prior keeps the structure of the given one."""
    centred = subtract_mean(posterior.specialised(posterior.dtype))
    zero_mean = _replace_mean(posterior, np.zeros(np.shape(posterior.prior.mean)))
    return replace_prior(centred, zero_mean.prior)


def _replace_mean(posterior: Posterior, mean: np.ndarray) -> Posterior:
    return eqx.tree_at(lambda p: p.prior.mean, posterior, convert_like(mean, posterior.prior.mean))


def _fit_constant(values: np.ndarray, gains: np.ndarray) -> float:
    """Return the mean of values / gains, weighted by abs(gains), with its tails clipped."""
    is_used = gains != 0
    if not is_used.any():
        return 0
    ratios, weights = np.float64(values[is_used]) / gains[is_used], abs(gains[is_used])
    tails = [TAIL_FRACTION, 1 - TAIL_FRACTION]
    limits = np.quantile(ratios, tails, weights=weights, method="inverted_cdf")
    return float(np.average(np.clip(ratios, *limits), weights=weights))


@eqx.filter_jit
def _compute_constant_share(prior: AbstractPrior) -> Scalar:
    """Return the fraction of the prior's coefficients that are not zero for a constant field."""
    images = prior.split().images(jnp.ones(prior.shape, prior.mean.dtype))
    sizes = jnp.concatenate([abs(image).ravel() for image in images])
    return jnp.mean(sizes > 1e-4 * jnp.max(sizes))
