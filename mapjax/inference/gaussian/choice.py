"""From what a posterior offers, to the form in which its covariance is held."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ...inputs import cast
from ...pairs import as_pair
from ...posterior import Posterior
from ...priors import AbstractPrior
from .curved import Curved
from .deviations import AbstractDeviation, Dense, Diagonal, FewData, Perturbed
from .linearisation import (
    FEW_CELLS,
    Linearisation,
    hessian,
    in_pairs,
    is_linear,
    linearise,
    matrix_of,
)
from .promotion import promote_to_float64
from .structure import covariance_of, diagonal_gains, has_few_data


def is_gaussian(prior: AbstractPrior) -> bool:
    """Whether the prior is."""
    return prior.has_draws and prior.law.quadratic


def deviation_of(posterior: Posterior, mode: Array) -> AbstractDeviation:
    """The Laplace approximation about `mode`, for a specialised posterior."""
    prior, point, paired = posterior.prior, as_pair(mode), posterior.is_complex
    if not is_linear(posterior):
        second = _second(posterior, point)
        if point.size <= FEW_CELLS:
            return Dense(_covariance(prior, paired), _tabulated(second, point), point)
        return Curved.of(prior, paired, second)

    model = linearise(posterior, mode)
    if (gains := diagonal_gains(model)) is not None:
        return Diagonal.of(model, gains)
    # One matrix serves for every result, so a larger one pays here than in tuning.
    few_data = has_few_data(model) or (model.rows <= 4096 and model.rows * model.cells <= 2**25)
    if point.size <= FEW_CELLS and (point.size <= model.rows or not few_data):
        with jax.enable_x64():
            normal = _normal(promote_to_float64(model))
        return Dense(_covariance(prior, paired), normal, point)
    return (FewData if few_data else Perturbed).of(model)


@eqx.filter_jit
def _second(posterior: Posterior, point: Array) -> Callable[[Array], tuple[Array]]:
    return hessian(in_pairs(posterior.potential, posterior.is_complex), point)[1]


@eqx.filter_jit
def _tabulated(second: Callable[[Array], tuple[Array]], point: Array) -> Array:
    return matrix_of(lambda x: second(x)[0], point)


@eqx.filter_jit
def _normal(model: Linearisation) -> Array:
    """Aᵀ Wᵀ W A."""
    fit = model.fit()
    return matrix_of(lambda u: fit.back_project(model.whitened(u)), model.lifted(model.prior.mean))


def _covariance(prior: AbstractPrior, paired: bool) -> np.ndarray:
    with jax.enable_x64():
        return np.kron(np.eye(1 + paired), _single_covariance(cast(prior, np.float64)))


@eqx.filter_jit
def _single_covariance(prior: AbstractPrior) -> Array:
    halves = covariance_of(prior)
    return matrix_of(lambda u: halves(halves.adjoint(u)), jnp.zeros(prior.shape))
