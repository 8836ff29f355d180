"""The explicit Anderson inequality: Proposition 3.1 of Lambley (2023)."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Scalar

from ..inputs import shaped
from ..priors import AbstractPrior
from ..small_ball.dense import MOST_VALUES, Principal, principal
from ..small_ball.knots import bisect
from ..small_ball.measure import Measure
from ..small_ball.model import Model
from ..small_ball.norms import AbstractNorm, lp_norm
from ..summaries import summarised
from ..transforms.axes import apply_matrix


@summarised
class AndersonBound(NamedTuple):
    """log μ(B(centre)) − log μ(B(mean)) ≤ `value` ≤ 0.

    Attributes:
        value: −½ ‖h − mean‖²_E.
        nearest: The h in the closed ball for which that is largest.
    """

    value: Scalar
    nearest: Array


def anderson_bound(
    prior: AbstractPrior, centre: Any, radius: Any, *, norm: AbstractNorm
) -> AndersonBound:
    """The bound on how much lighter a Gaussian ball is for being off the mean."""
    model = Model(prior, norm)
    centre = shaped(model.as_centres(centre, "centre"), "centre", prior.shape)
    radius = shaped(model.as_radii(radius, "radius"), "radius", ())
    return _bound(_gaussian(model), centre, radius)


def embedding_constant(prior: AbstractPrior, *, norm: AbstractNorm) -> Scalar:
    """The least C with ‖h‖ ≤ C ‖h‖_E, for a Gaussian prior.

    I is coercive, and so has a minimiser, if Φ(u) ≥ K − η ‖u‖² for some η < 1 / (2 C²).
    """
    measure = _gaussian(Model(prior, norm))
    p, synthesis = measure.p, measure.synthesis
    if not isinstance(synthesis, Principal) or p == 2:
        return lp_norm(measure.strengths, 1 / (1 / p - 0.5) if p < 2 else math.inf)  # type: ignore[arg-type]
    if p != math.inf:
        raise ValueError(
            "`norm` must have p = 2 or inf, unless it is diagonal in the prior's basis."
        )
    return jnp.max(jnp.linalg.norm(synthesis.axes * synthesis.deviations, axis=1))


def _gaussian(model: Model) -> Measure:
    """The measure in the prior's basis if the norm is diagonal there, or else on principal axes."""
    if model.potential is not None or not model.prior.law.quadratic:
        raise TypeError("`prior` must be a Gaussian prior. For a Besov prior the bound is false.")
    if not isinstance(model.norm, AbstractNorm):
        raise TypeError("`norm` must come from mapjax.small_ball.")
    measure = Measure.of(model.prior, None, model.norm)
    if measure.strengths is not None:
        return measure
    if measure.mean.size > MOST_VALUES:
        raise ValueError(
            f"`norm` must be diagonal in the prior's basis beyond {MOST_VALUES} values."
        )
    return principal(model.prior, None, model.norm)


@eqx.filter_jit
def _bound(measure: Measure, centre: Array, radius: Scalar) -> AndersonBound:
    synthesis, p = measure.synthesis, measure.p
    if not isinstance(synthesis, Principal) or p == 2:
        xi = _shortest(measure.coordinates(centre), measure.strengths / radius, p)  # type: ignore[operator]
        return AndersonBound(-jnp.sum(xi**2) / 2, measure.shifted(measure.mean, xi))
    target = synthesis.frame.invert(centre - measure.mean).ravel() / radius
    least, v = _by_splitting(synthesis.axes, (synthesis.deviations / radius) ** 2, target, p)
    return AndersonBound(-least, measure.mean + synthesis.frame(radius * v.reshape(centre.shape)))


def _shortest(centre: Array, strengths: Array, p: float) -> Array:
    """The shortest ξ with ‖strengths · (ξ − centre)‖ₚ ≤ 1, by bisection on its multiplier."""
    if p == math.inf:
        return centre - jnp.clip(centre, -1 / strengths, 1 / strengths)
    size, zero, steps = abs(centre), 0 * centre[0], jnp.finfo(centre.dtype).nmant + 12

    def shares(log_weakness: Scalar) -> Array:
        """How far each entry moves towards zero."""
        pull = jnp.exp(-log_weakness) * strengths

        def short(t: Array) -> Array:
            return (1 - t) * size > pull * (strengths * t * size) ** (p - 1)

        return bisect(short, 0 * size, 0 * size + 1, steps)

    def inside(log_weakness: Scalar) -> Array:
        return lp_norm(strengths * size * shares(log_weakness), p) <= 1

    return centre * (1 - shares(bisect(inside, zero - 60, zero + 60, steps)))


def _by_splitting(axes: Array, variances: Array, centre: Array, p: float) -> tuple[Scalar, Array]:
    """Minimise ½ vᵀ C⁻¹ v over ‖v − centre‖ₚ ≤ 1 by ADMM.

    The value is that of the dual problem, so the inequality holds wherever this stops.
    """
    dual = math.inf if p == 1 else 1 / (1 - 1 / p)

    def step(state: tuple) -> tuple:
        _, v, force, penalty, _, steps = state
        sought = apply_matrix(axes.T, penalty * v + force, 0) / (1 + penalty * variances)
        smooth = apply_matrix(axes, variances * sought, 0)
        free = smooth - force / penalty
        new = free + _shortest(centre - free, 1 + 0 * free, p)
        force += penalty * (new - smooth)
        value = jnp.sum(force * centre) - lp_norm(force, dual)
        value -= jnp.sum(variances * apply_matrix(axes.T, force, 0) ** 2) / 2
        energy, outside = jnp.sum(variances * sought**2) / 2, lp_norm(new - smooth, p)
        done = (abs(energy - value) <= 1e-5 * energy) & (outside <= 1e-3)
        # Balance the relative residuals of the two problems.
        ratio = lp_norm(new - smooth, 2) * lp_norm(force, 2)
        ratio /= penalty * lp_norm(new - v, 2) * lp_norm(new - centre, 2)
        factor = jnp.clip(jnp.nan_to_num(ratio, nan=1) ** 0.25, 0.5, 2)
        return value, new, force, penalty * jnp.where(steps % 20 == 19, factor, 1), done, steps + 1

    zeros = 0 * centre
    start = (zeros[0], zeros, zeros, 1 / jnp.median(variances), lp_norm(centre, p) <= 1, 0)
    value, v, *_ = lax.while_loop(lambda state: ~state[4] & (state[5] < 20_000), step, start)
    return jnp.maximum(value, 0), v
