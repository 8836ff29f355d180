"""The centres of the heaviest balls of a given radius."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, Scalar

from ..inputs import shaped
from ..posterior import Posterior
from ..priors import AbstractPrior
from ..small_ball import Estimate
from ..small_ball.measure import Measure
from ..small_ball.model import Model
from ..small_ball.norms import Norm
from ..small_ball.sampling import sampled
from ..small_ball.weights import Weights
from ..summaries import summarised

_SAMPLES = 1024


@summarised
class Family(NamedTuple):
    """An asymptotic maximising family.

    Attributes:
        radii: As given.
        centres: For each radius, the centre of the heaviest ball that was found.
        distances: From each centre to the mode.
        gains: How much heavier each ball is than that about the mode, in the log, from fresh noise.
    """

    radii: Array
    centres: Array
    distances: Array
    gains: Estimate


def maximising_family(
    measure: AbstractPrior | Posterior, mode: Any, radii: Any, *, norm: Norm, key: PRNGKeyArray
) -> Family:
    """The radius-r maximiser nearest to `mode`, for each radius.

    If `mode` is a strong mode, the distances and the gains tend to zero. The log-mass must have a
    gradient, as it does where the norm is diagonal in the prior's basis.
    """
    model = Model(measure, norm)
    if not model.estimator.is_differentiable:
        raise ValueError(
            "`norm` must be diagonal in the prior's basis, or ℓ² for a Gaussian prior."
        )
    mode = shaped(model.as_centres(mode, "mode"), "mode", model.prior.shape)
    radii = jnp.atleast_1d(model.as_radii(radii, "radii"))
    search, score = jax.random.split(key)
    centres = jnp.stack([climb(model, mode, radius, search) for radius in radii])
    gains = model.estimate({"centres": centres, "mode": mode}, radii, score)
    # At small radii the search gains less than its noise loses, and the mode itself is better.
    better = gains.value > 0
    centres = jax.vmap(jnp.where, (0, 0, None))(better, centres, mode)
    gains = eqx.tree_at(lambda e: e.value, gains, jnp.where(better, gains.value, 0))
    return Family(radii, centres, jax.vmap(model.norm)(centres - mode), gains)


def climb(model: Model, start: Array, radius: Any, key: PRNGKeyArray) -> Array:
    """L-BFGS on the estimate of the log-mass, with its noise frozen."""
    from scipy.optimize import minimize  # It would add a third to the time that `import` takes.

    measure, radius = model.estimator.measure, model.as_radii(radius, "radius")
    scales = _scales(measure, start, radius)

    def loss(step: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = _descent(step.astype(model.dtype), scales, measure, start, radius, key)
        if not math.isfinite(value):
            return 1e30, 0 * step
        return float(value), np.nan_to_num(np.array(gradient, float))

    options = {"maxfun": 40, "maxls": 8, "ftol": 1e-7}
    found = minimize(loss, np.zeros(len(scales)), jac=True, method="L-BFGS-B", options=options)
    return measure.shifted(start, scales * found.x.astype(model.dtype))


@eqx.filter_jit
def _scales(measure: Measure, start: Array, radius: Scalar) -> Array:
    """The move along each coordinate that changes the log-mass by about 1."""
    factors = Weights(measure, start, radius).factors
    width = factors.unit * jnp.sqrt(factors.tilt_variance())
    stiffness = 1 if measure.law.quadratic else 1 + 1 / width  # The ball smooths a kink.
    if factors.surrogate is not None:
        stiffness += factors.surrogate.curvature / factors.unit**2
    return jnp.sqrt(width**2 + 1 / stiffness)


@eqx.filter_jit
@eqx.filter_value_and_grad
def _descent(
    step: Any, scales: Array, measure: Measure, start: Array, radius: Scalar, key: PRNGKeyArray
) -> Scalar:
    centre = measure.shifted(start, scales * step)
    return -sampled(measure, centre[None], radius, key, _SAMPLES).value
