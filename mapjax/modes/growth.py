"""The condition on Φ in Theorem 1.1 of Lambley (2023)."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray, Scalar

from ..posterior import Posterior, as_posterior
from ..small_ball.measure import Measure
from ..small_ball.model import Model
from ..small_ball.norms import Norm
from ..summaries import summarised

_SPHERES, _STARTS, _STEPS = 8, 16, 100


@summarised
class Growth(NamedTuple):
    """How fast Φ was seen to fall.

    Attributes:
        radii: Of spheres about the prior's mean, from the size of a draw to 4⁷ times that.
        rates: The largest (Φ(mean) − Φ(u)) / radius² that was found on each.
        refuted: Whether the rates stay above zero without falling. If not, nothing is proved.
    """

    radii: Array
    rates: Array
    refuted: Bool[Array, ""]


def probe_growth(posterior: Posterior, *, norm: Norm, key: PRNGKeyArray) -> Growth:
    """Seek a counterexample to: for each η > 0 there is a K with Φ(u) ≥ K − η ‖u‖²."""
    posterior = as_posterior(posterior)
    model = Model(posterior, norm)
    return _probe(Measure.of(model.prior, model.potential, model.norm), key)


@eqx.filter_jit
def _probe(measure: Measure, key: PRNGKeyArray) -> Growth:
    zeros, base = 0 * measure.mean, jnp.nan_to_num(measure.misfit(measure.mean), posinf=0)
    starts = jax.random.normal(key, (_STARTS, len(measure.zeros())), zeros.dtype)
    typical = jnp.median(jax.vmap(lambda xi: measure.norm(measure.shifted(zeros, xi)))(starts))
    radii = typical * 4 ** jnp.arange(_SPHERES, dtype=zeros.dtype)
    adam = optax.adam(optax.cosine_decay_schedule(0.5, _STEPS))

    def steepest(radius: Scalar, start: Array) -> Scalar:
        def rise(xi: Array) -> Scalar:
            direction = measure.shifted(zeros, xi)
            u = measure.mean + radius / measure.norm(direction) * direction
            return (measure.misfit(u) - base) / radius**2

        def step(state: tuple, _: None) -> tuple[tuple, Scalar]:
            value, gradient = jax.value_and_grad(rise)(state[0])
            update, inner = adam.update(gradient / jnp.max(abs(gradient)), state[1])
            return (state[0] + jnp.nan_to_num(update), inner), value  # type: ignore[arg-type]

        return -jnp.nanmin(lax.scan(step, (start, adam.init(start)), length=_STEPS)[1])

    rates = lax.map(lambda r: jnp.nanmax(jax.vmap(steepest, (None, 0))(r, starts)), radii)
    return Growth(radii, rates, (rates[-1] > 0) & (rates[-1] >= 0.9 * rates[-3]))
