"""A prior μ beside its shift μₕ = μ(· − h)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Scalar

from ..inputs import as_float, cast, shaped
from ..priors import AbstractPrior
from ..small_ball.truncation import coarse_to_fine, diverges
from ..summaries import summarised


def shift_log_density(prior: AbstractPrior, h: Any, u: Any) -> Scalar:
    """log Rₕ(u), where Rₕ = dμₕ/dμ.

    For a Gaussian prior this is the Cameron–Martin formula, ⟨h, u − mean⟩_E − ½ ‖h‖²_E. For a Besov
    prior it is Σ α (abs(u) − abs(u − h)) over the coefficients. The ratio μ(B(u − h)) / μ(B(u))
    tends to Rₕ(u) as the radius falls.
    """
    u = shaped(as_float(u, "u"), "u", prior.shape)
    prior = cast(prior, u.dtype)
    xi, shift = prior.standardise(u - prior.mean), _standardised(prior, h)
    if prior.law.quadratic:
        return jnp.sum(shift * (xi - shift / 2))
    return jnp.sum(prior.law.energies(xi) - prior.law.energies(xi - shift))


@summarised
class Kakutani(NamedTuple):
    """The Hellinger integral H(μₕ, μ), as a product over the coefficients.

    Attributes:
        log_products: log H for the first 1, 2, … coefficients, from coarse to fine.
        equivalent: Whether the product seems to converge as the grid is refined. Then μₕ and μ
            are equivalent, and otherwise they are singular.
    """

    log_products: Float[Array, " d"]
    equivalent: Bool[Array, ""]


def kakutani(prior: AbstractPrior, h: Any) -> Kakutani:
    """Kakutani's test for the shift `h` of a Gaussian or a Laplace product.

    A coefficient that moves by a, in its own units, has the factor exp(−a² / 8) if it is Gaussian,
    and (1 + a / 2) exp(−a / 2) if it is Laplace.
    """
    expansion = prior.synthesis().as_expansion()
    if expansion is None or not expansion.square or not (prior.law.quadratic or prior.law.sparse):
        raise TypeError(
            "`prior` must have independent Gaussian or Laplace coefficients in an orthonormal "
            f"basis, which this {type(prior).__name__} prior has not."
        )
    order = coarse_to_fine(expansion, expansion.scales.ravel())
    half = abs(_standardised(prior, h)).ravel()[order] / 2
    losses = half**2 / 2
    if prior.law.sparse:
        series = losses * (1 - half * (2 / 3 - half * (1 / 2 - half * 2 / 5)))
        losses = jnp.where(half < 1e-2, series, half - jnp.log1p(half))
    # The rounding of `h` is white noise, which is no shift's fault.
    negligible = jnp.sum(losses[len(losses) // 8 :]) < 1e-4 * jnp.sum(losses)
    return Kakutani(-jnp.cumsum(losses), negligible | ~diverges(losses, 1, prior.shape))


def _standardised(prior: AbstractPrior, h: Any) -> Array:
    h = shaped(as_float(h, "h"), "h", prior.shape)
    return cast(prior, h.dtype).standardise(h)
