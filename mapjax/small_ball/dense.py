"""Gaussian measures as matrices, for norms that are not diagonal in the prior's basis."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Scalar

from ..draws import random_signs
from ..inputs import is_traced
from ..likelihoods.base import Potential, evaluate
from ..priors import AbstractPrior
from ..priors.synthesis import AbstractSynthesis, Expansion
from ..solvers.problem import images
from ..transforms.axes import apply_matrix
from .factoring import lower_root
from .factors import Factors
from .measure import Measure
from .norms import AbstractNorm
from .propagation import Cholesky
from .surrogate import expand, is_quadratic

MOST_VALUES = 4096
_GOLDEN = (math.sqrt(5) - 1) / 2


class Remainder(eqx.Module):
    """What is left of Φ once its quadratic part has joined the Gaussian."""

    potential: Potential
    frame: Expansion
    mean: Array
    slope: Float[Array, " n"]
    hessian: Float[Array, "n n"]
    constant: Scalar

    def __call__(self, u: Array) -> Scalar:
        v = self.frame.invert(u - self.mean).ravel()
        quadratic = jnp.sum((self.slope + apply_matrix(self.hessian, v, 0) / 2) * v)
        return evaluate(self.potential, u) - quadratic + self.constant


class Dense(NamedTuple):
    """exp(−Φ(u)) N(mean, ·), with the law of the norm's weighted coefficients."""

    mean: Array
    law: Cholesky
    potential: Potential | None
    noise: Scalar
    """The deviation that rounding adds to each, however far the data narrow the prior."""


@eqx.filter_jit
def as_dense(prior: AbstractPrior, potential: Potential | None, norm: AbstractNorm) -> Dense:
    """The prior; or the posterior, if Φ is quadratic."""
    shape, synthesis, frame = prior.shape, prior.synthesis(), norm.expansion(prior.shape)
    mean, rounding = jnp.broadcast_to(prior.mean, shape), jnp.finfo(prior.mean.dtype).eps
    signs = random_signs(jax.random.key(0), synthesis.size, mean.dtype)
    unit = jnp.max(abs(frame.invert(synthesis(signs))))
    unit = jnp.where(unit > 0, unit, 1)

    def attempt(last: tuple[Array, Scalar]) -> tuple[Array, Scalar]:
        """A little white noise keeps the rounding in the products from outweighing any variance."""
        noise = 6 * last[1]

        def covary(v: Array) -> Array:
            u = frame.basis.inverse(v[ranks].reshape(shape) / frame.scales)
            image = frame.invert(synthesis(synthesis.adjoint(u) / unit)).ravel()[order]
            return image / unit + noise**2 * v

        return lower_root(covary, identity, signs.size), noise

    # The first values lie far apart. Neighbours would be extrapolated from, with their rounding.
    order = np.argsort(np.arange(mean.size) * _GOLDEN % 1).astype(np.int32)
    ranks, identity = np.argsort(order).astype(np.int32), jnp.eye(mean.size, dtype=mean.dtype)
    root, noise = lax.while_loop(
        lambda last: jnp.isnan(last[0][-1, -1]) & (last[1] < 200 * rounding),
        attempt,
        (jnp.nan * identity, jnp.asarray(rounding / 4)),
    )
    dense = Dense(mean, Cholesky.of(unit * root[ranks]), potential, unit * noise)
    return dense if potential is None else _with_quadratic_part(dense, potential, frame)


def _with_quadratic_part(prior: Dense, potential: Potential, frame: Expansion) -> Dense:
    root, shape, dtype = prior.law.root, prior.mean.shape, prior.mean.dtype
    zeros, identity = jnp.zeros(len(root), dtype), jnp.eye(len(root), dtype=dtype)

    def misfit(v: Array) -> Scalar:
        return evaluate(potential, prior.mean + frame(v.reshape(shape))).astype(dtype)

    def draw(key: Array) -> Array:
        return prior.law(jax.random.normal(key, zeros.shape, dtype))

    def precision(reversed_xi: Array) -> Array:
        curved = hessian(apply_matrix(root[:, ::-1], reversed_xi, 0))
        return reversed_xi + apply_matrix(root[:, ::-1].T, curved, 0)

    _, gradient, hessian = expand(misfit, zeros)
    factor = lower_root(precision, identity, len(root))
    law, newton = prior.law.divided(factor)

    def refine(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        shift, xi, slope = state
        move, change = newton(-slope, xi)
        return shift + move, xi + change, slope + hessian(move)

    # The gradient is taken anew near the mode, where it is small, and so is its rounding.
    shift, xi = newton(-gradient, zeros)
    shift, xi, slope = lax.fori_loop(0, 3, refine, (shift, xi, jax.grad(misfit)(shift)))
    constant = jnp.sum(xi**2 / 2 + jnp.log(factor.diagonal()))
    trusted = is_quadratic(misfit, zeros, draw) & jnp.isfinite(constant)
    shift, *quadratic = (
        jnp.where(trusted, x, 0)
        for x in (shift, slope, images(hessian, identity, len(root)), constant)
    )
    mean = prior.mean + frame(shift.reshape(shape))
    law = Cholesky(jnp.where(trusted, law.root, root))
    return Dense(mean, law, Remainder(potential, frame, mean, *quadratic), prior.noise)


class Principal(AbstractSynthesis):
    """S ξ = frame(axes · (deviations · ξ))."""

    frame: Expansion
    axes: Float[Array, "n n"]
    deviations: Float[Array, " n"]
    noise: Scalar

    @property
    def size(self) -> tuple[int, ...]:
        return self.deviations.shape

    def __call__(self, coefficients: Array) -> Array:
        v = apply_matrix(self.axes, self.deviations * coefficients, 0)
        return self.frame(v.reshape(self.frame.size))

    def adjoint(self, u: Array) -> Array:
        return self.deviations * apply_matrix(self.axes.T, self.frame.adjoint(u).ravel(), 0)

    def invert(self, u: Array) -> Array:
        return apply_matrix(self.axes.T, self.frame.invert(u).ravel(), 0) / self.deviations


def principal(prior: AbstractPrior, potential: Potential | None, norm: AbstractNorm) -> Measure:
    """A Gaussian prior's measure along its principal axes, in which an ℓ² norm is diagonal."""
    mean, law, potential, noise = as_dense(prior, potential, norm)
    on_host = not is_traced(law) and mean.dtype == np.float32 and math.isfinite(law.root[-1, -1])
    found = (_axes_on_host if on_host else _axes)(law.root, noise)
    synthesis = Principal(norm.expansion(prior.shape), *found)
    return Measure(prior.law, mean, synthesis, potential, norm, synthesis.deviations)


def _axes_on_host(root: Array, noise: Scalar) -> tuple[Array, Array, Scalar]:
    """The host has float64, in which this is quicker than an SVD and adds no error."""
    wide = np.asarray(root, np.float64)
    variances, axes = np.linalg.eigh(wide @ wide.T)
    deviations = np.sqrt(np.maximum(variances, 1e-16 * variances[-1]))
    return jnp.asarray(axes, root.dtype), jnp.asarray(deviations, root.dtype), noise


@jax.jit
def _axes(root: Array, noise: Scalar) -> tuple[Array, Array, Scalar]:
    axes, deviations, _ = jnp.linalg.svd(root)
    rounding = 2 * jnp.finfo(root.dtype).eps * deviations[0]
    return axes[:, ::-1], jnp.maximum(deviations[::-1], rounding / 10), jnp.hypot(noise, rounding)


def lost_to_rounding(measure: Measure, factors: Factors) -> Array:
    """Whether the tilt reaches eigenvalues so small that rounding has not resolved them."""
    synthesis = measure.synthesis
    if not isinstance(synthesis, Principal):
        return jnp.array(False)
    tilt = 2 * factors.theta * factors.reach**2
    shares = (synthesis.noise / synthesis.deviations) ** 2
    return jnp.sum(shares * tilt / (factors.unit**2 + tilt)) > 0.02
