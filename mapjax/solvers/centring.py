"""The posterior of u − mean, in which a large mean costs no precision."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from ..inputs import replaced
from ..likelihoods.base import AbstractLikelihood, likelihoods_in, offset_of, terms_of
from ..posterior import Posterior
from .solution import Solution


def has_additive_data(posterior: Posterior) -> bool:
    """Whether Φ depends on u only through the residuals of linear maps."""
    return all(
        isinstance(term, AbstractLikelihood) and term.is_linear and term.is_additive
        for term in terms_of(posterior.potential)
    )


def get_data(posterior: Posterior) -> list[Array]:
    return [term.data for term in likelihoods_in(posterior.potential)]


@eqx.filter_jit
def subtract_mean(model: Posterior) -> Posterior:
    """Return the posterior of u − mean, for a specialised `model` that `has_additive_data`."""
    mean = model.prior.mean
    field = jnp.broadcast_to(mean, model.prior.shape)
    data = [term.data - term.forward(field) for term in likelihoods_in(model.potential)]
    centred = eqx.tree_at(lambda p: (*get_data(p), p.prior.mean), model, (*data, 0 * mean))
    if model.bounds is None:
        return centred
    return replaced(centred, bounds=tuple(end - mean for end in model.bounds))


def restore_mean(solution: Solution, model: Posterior, centred: Posterior) -> Solution:
    """Convert a `solution` of `centred`, the result of `subtract_mean`, to one of `model`."""
    value, objective = _add_mean(solution.value, solution.objective, model, centred)
    return dataclasses.replace(solution, value=value, objective=objective)


@eqx.filter_jit
def _add_mean(
    value: Array, objective: Array, model: Posterior, centred: Posterior
) -> tuple[Array, Array]:
    result = value + model.prior.mean
    if model.bounds is not None and centred.bounds is not None:  # Active bounds stay exact.
        (low, high), (centred_low, centred_high) = model.bounds, centred.bounds
        result = jnp.where(value <= centred_low, low, jnp.clip(result, low, high))
        result = jnp.where(value >= centred_high, high, result)
    return result, objective + jnp.subtract(
        offset_of(model.potential), offset_of(centred.potential)
    )
