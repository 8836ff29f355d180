"""One posterior at every scale of its prior."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, ArrayLike, PRNGKeyArray, Scalar

from ...draws import random_signs
from ...inputs import cast
from ...likelihoods.base import likelihoods_in
from ...pairs import as_pair
from ...posterior import Posterior
from ...priors import AbstractPrior

OCTAVES_PER_INDEX = 1.0
"""The spacing of the lattice of scales. The error curve is about two octaves wide at 1 dB."""

# The best scale is from −1 to 1 octaves above the one that just removes the noise in denoising,
# and up to 4 above it under a blur. These are the octaves at index 0.
DENOISING_START = -0.75
DEFAULT_START = 1.0

MAX_OCTAVES = 100
"""A bound on the logarithm of a functional that has overflowed or underflowed float32."""


class ScaleParameter(NamedTuple):
    """The leaf of a prior that sets the size of u − mean, and the power of that size it holds."""

    leaf_index: int
    exponent: float

    def rescale_prior(self, prior: AbstractPrior, factor: float) -> AbstractPrior:
        """Return the prior of mean + factor · (u − mean)."""
        leaves, structure = jax.tree.flatten(prior)
        leaf = leaves[self.leaf_index]
        leaves[self.leaf_index] = convert_like(np.float64(leaf) * factor**self.exponent, leaf)
        return jax.tree.unflatten(structure, leaves)


class ScaleFamily:
    """The posterior on a lattice of scales. A higher index is a weaker prior.

    Index 0 is near the scale that just removes the noise, so the given scale has no effect.

    Args:
        posterior: The model, at any scale.
        noise_factor: The size of the noise, as a multiple of the stated level.
        key: For a draw of that noise.

    Raises:
        TypeError: No parameter of the prior is a scale.
    """

    def __init__(self, posterior: Posterior, noise_factor: float, key: PRNGKeyArray):
        self.posterior = posterior
        model = posterior.specialised(posterior.dtype)
        step, decrease = _fit_noise(model, key)
        self.parameter = _find_scale_parameter(posterior.prior, model, step)
        noise_factor = noise_factor or 1
        octaves = _solve_energy(model.prior, step, noise_factor, noise_factor**2 * float(decrease))
        self.start = octaves + (DENOISING_START if is_denoising(posterior) else DEFAULT_START)

    def get_factor(self, index: float) -> float:
        """Return the factor on the given scale."""
        return 2 ** (self.start + OCTAVES_PER_INDEX * index)

    def build_posterior(self, index: float) -> Posterior:
        prior = self.parameter.rescale_prior(self.posterior.prior, self.get_factor(index))
        return replace_prior(self.posterior, prior)


def replace_prior(posterior: Posterior, prior: AbstractPrior) -> Posterior:
    return eqx.tree_at(lambda model: model.prior, posterior, prior)


def convert_like(value: ArrayLike, leaf: ArrayLike) -> ArrayLike:
    """Convert `value` to the type of `leaf`, which Equinox requires in order to deserialise it."""
    if isinstance(leaf, jax.Array):
        return cast(np.asarray(value), leaf.dtype)
    return np.asarray(value, leaf.dtype) if isinstance(leaf, np.ndarray) else float(value)  # type: ignore[arg-type]


def is_denoising(posterior: Posterior) -> bool:
    """Whether the data are u's own cells."""
    forms = [operator.as_filtering() for operator in posterior.operators()]
    is_pointwise = all(form is not None and form.convolution is None for form in forms)
    return is_pointwise and len(forms) == len(likelihoods_in(posterior.potential))


def get_prior_mean(model: Posterior) -> Array:
    """Return the prior's mean as a value of u."""
    mean = jnp.broadcast_to(model.prior.mean, model.prior.shape)
    return mean + 0j if model.is_complex else mean


def _find_scale_parameter(prior: AbstractPrior, model: Posterior, step: Array) -> ScaleParameter:
    """Find the leaf whose change compensates for a doubling of `step` in the prior's functional."""
    # A law may be quadratic near zero, where other parameters act like a scale too.
    size = 2 ** -_solve_energy(model.prior, step, 1, step.size)

    def compute_energy(prior: AbstractPrior, size: float) -> float:
        return float(_compute_energy(prior.specialised(model.dtype), step, model.dtype.type(size)))

    expected = compute_energy(prior, size)
    leaves = jax.tree.leaves(prior)
    for exponent in 1, -1, 2:  # A scale, a rate or a variance.
        for index in np.flatnonzero(list(map(eqx.is_inexact_array_like, leaves))):
            parameter = ScaleParameter(int(index), exponent)
            actual = compute_energy(parameter.rescale_prior(prior, 2), 2 * size)
            if math.isclose(actual, expected, rel_tol=1e-4):
                return parameter
    raise TypeError(
        f"`prior` ({type(prior).__name__}) has no field that scales u − mean, so `tune` has "
        "nothing to change. Give it a float field that multiplies its synthesis map."
    )


def _solve_energy(prior: AbstractPrior, step: Array, size: float, energy: float) -> float:
    """Return the t for which the functional of size · step / 2ᵗ equals `energy`, or else 0.

    The logarithm of the functional is linear in t for a homogeneous law, and nearly so otherwise.
    """

    def compute_log_excess(octaves: float) -> float:
        factor = np.asarray(size * np.exp2(-octaves), jnp.finfo(step.dtype).dtype)
        ratio = np.float64(_compute_energy(prior, step, factor)) / energy
        return float(np.clip(np.log2(ratio), -MAX_OCTAVES, MAX_OCTAVES))

    with np.errstate(all="ignore"):
        if not math.isfinite(excess := compute_log_excess(0)):
            return 0
        # The functional of a convex law grows at least in proportion to its argument.
        low, high = sorted((0, excess))
        return scipy.optimize.brentq(compute_log_excess, low - 1, high + 1, xtol=1e-3)


@eqx.filter_jit
def _compute_energy(prior: AbstractPrior, step: Array, factor: ArrayLike) -> Scalar:
    return prior.split()(step * factor)


@eqx.filter_jit
def _fit_noise(model: Posterior, key: PRNGKeyArray) -> tuple[Array, Scalar]:
    """Return the steepest-descent step that fits unit noise, and its first-order decrease of Φ."""

    def compute_whitened_errors(u: Array) -> Array:
        splits = [term.split() for term in likelihoods_in(model.potential)]
        terms = (pair for s in splits for pair in zip(s.penalties, s.images(u), strict=True))  # type: ignore[union-attr]
        return jnp.concatenate([jnp.sqrt(g.stiffness()) * as_pair(z).ravel() for g, z in terms])

    mean = get_prior_mean(model)
    errors, jacobian = jax.linearize(compute_whitened_errors, mean)
    noise = random_signs(key, errors.shape, errors.dtype)
    (direction,) = jax.linear_transpose(jacobian, mean)(noise)
    direction = direction.conj() / jnp.max(abs(direction))
    response = jacobian(direction)
    projection = jnp.sum(response * noise)
    step_size = projection / jnp.sum(response**2)
    # A forward map that is flat at the prior's mean gives no step, so any field stands in.
    fallback = random_signs(key, mean.shape, errors.dtype)
    is_defined = jnp.isfinite(step_size)
    step = jnp.where(is_defined, step_size * direction, fallback)
    return step, jnp.where(is_defined, step_size * projection, errors.size)
