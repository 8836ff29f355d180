"""A posterior as f(x) + Σ gᵢ(Kᵢ x), where f is smooth and each gᵢ has a prox."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Scalar

from ...likelihoods.base import (
    AbstractLikelihood,
    Potential,
    Sum,
    anchored,
    evaluate,
    is_anchored,
    terms_of,
)
from ...operators import AbstractOperator
from ...pairs import as_pair, by_parts, from_pair
from ...posterior import Posterior
from ...priors.penalties import EITHER_BOUNDARY, AbstractPenalty, Box, Shrinkage, Split
from ...priors.synthesis import AbstractSynthesis
from ...transforms import Trigonometric
from ..method import dot
from .majorants import Majorant, majorant, under

Arrays = list[Array]
Laws = list[Majorant | None]
StandIn = Callable[[], tuple[list[Split], tuple[Potential, ...]]]
MOST_DENSE = 1024


def needs_splitting(posterior: Posterior) -> bool:
    """Whether the problem is more than a smooth Φ and a law on real, independent coefficients."""
    kinked = not all(getattr(term, "is_smooth", True) for term in terms_of(posterior.potential))
    plain = posterior.prior.has_draws and posterior.bounds is None
    return kinked or posterior.has_complex_data or not plain


class Composite(eqx.Module):
    """x is u, as a pair if it is complex. Where a Gaussian prior is stiff, x is its ξ instead.

    The prior's terms come first, then any bounds, then the likelihoods.
    """

    posterior: Posterior
    whitening: AbstractSynthesis | None
    stand_in: StandIn | None
    """What takes the place of Φ: terms in x itself that are split, and terms in u for f."""
    laws: Laws
    """If it is not empty, what takes the place of each gᵢ's law."""

    def __init__(self, posterior: Posterior, stand_in: StandIn | None = None):
        def is_operator(node: Any) -> bool:
            return isinstance(node, AbstractOperator)

        def prepared(node: Any) -> Any:
            return node.prepared() if is_operator(node) else node

        self.posterior = jax.tree.map(prepared, posterior, is_leaf=is_operator)
        self.whitening, self.stand_in, self.laws = None, stand_in, []
        prior = posterior.prior
        if prior.has_draws and prior.law.quadratic:
            synthesis = prior.synthesis()
            expansion = synthesis.as_expansion()
            spectral = expansion is not None and isinstance(expansion.basis, Trigonometric)
            if spectral or math.prod(synthesis.size) * (1 + posterior.is_complex) <= MOST_DENSE:
                self.whitening = synthesis

    def value(self, x: Array) -> Array:
        """u."""
        prior, x = self.posterior.prior, self._unpaired(x)
        if self.whitening is not None:
            return prior.mean + by_parts(self.whitening, x)
        return x if (pinned := self.pinned) is None else jnp.where(pinned, prior.mean, x)

    @property
    def pinned(self) -> Array | None:
        """Where the prior holds u at its mean, if it may do so anywhere."""
        prior = self.posterior.prior
        return prior.synthesis().pinned() if prior.has_draws and prior.law.quadratic else None

    def start(self, u: Array | None) -> Array:
        """The x for this value of u, or for the prior's mean."""
        prior, box = self.posterior.prior, self.box
        x = jnp.broadcast_to(prior.mean, prior.shape) if u is None else u
        if self.whitening is not None:
            zeros = jnp.zeros(self.whitening.size, prior.mean.dtype)
            x = zeros if u is None else by_parts(lambda u: prior.starting_point(u, None), u)
        elif box is not None:
            x = box.prox(x)
        return as_pair(x + 0j if self.posterior.is_complex else x)

    @property
    def box(self) -> Box | None:
        """The bounds."""
        return None if self.posterior.bounds is None else Box(*self.posterior.bounds)

    def groups(self) -> tuple[Split, list[Split], list[Split]]:
        """The terms of the prior, of the bounds and of the data."""
        prior, box = self.posterior.prior, self.box
        if self.whitening is None:
            own = prior.split()
        else:
            one = jnp.ones((), prior.mean.dtype)
            own = _identity(Shrinkage(prior.law, one, len(self.whitening.size)))
        return own, [] if box is None else [_identity(box)], self._potential()[0]

    @property
    def own_terms(self) -> int:
        """How many of the gᵢ are the prior's. Only a redundant frame has several."""
        return len(self.groups()[0].penalties)

    def penalties(self) -> list[AbstractPenalty]:
        """Each gᵢ."""
        own, bounds, data = self.groups()
        penalties = [penalty for split in (own, *bounds, *data) for penalty in split.penalties]
        return list(map(under, self.laws, penalties)) if self.laws else penalties

    def majorants(self, points: Arrays) -> Laws:
        """Convex laws for the gᵢ with heavy tails, which touch them at these points."""
        laws = list(map(majorant, self.penalties(), points))
        return laws if any(laws) else []

    def under(self, laws: Laws) -> "Composite":
        """The problem with those laws."""
        return eqx.tree_at(lambda problem: problem.laws, self, laws) if laws else self

    def images(self, x: Array) -> Arrays:
        """Each Kᵢ x, with its offset."""
        (_, bounds, data), u = self.groups(), self.value(x)
        images = [*self._own_images(x, u), *(z for s in bounds for z in s.images(u))]
        images += [z for s in data for z in s.images(u if self.stand_in is None else x)]
        return [as_pair(image).astype(x.dtype) for image in images]

    def proxes(self, points: Arrays, steps: Array) -> Arrays:
        """Of each gᵢ."""
        return [g.prox(v, t) for g, v, t in zip(self.penalties(), points, steps, strict=True)]

    @property
    def has_smooth(self) -> bool:
        """Whether there is an f."""
        return bool(self._potential()[1])

    @property
    def has_linear_images(self) -> bool:
        """Whether every Kᵢ is linear. Only kinked noise can split a function off."""
        terms = terms_of(self.posterior.potential) if self.stand_in is None else ()
        return all(t.is_linear or t.is_smooth for t in terms if isinstance(t, AbstractLikelihood))

    @property
    def is_anchored(self) -> bool:
        """Whether the size that `excess` gives is the whole objective."""
        return is_anchored(self.posterior.potential)

    def smooth(self, x: Array) -> Scalar:
        """f(x)."""
        return jnp.asarray(anchored(Sum(self._potential()[1]), self.value(x)), x.dtype)

    def gradient(self, x: Array) -> Array:
        """∇f(x), or a plain zero."""
        return jax.grad(self.smooth)(x) if self.has_smooth else jnp.zeros((), x.dtype)

    def concavities(self) -> Array:
        """How negative the curvature of each gᵢ may be."""
        bounds = [g.concavity() for g in self.penalties()]
        if not self.has_linear_images:  # The bend of a map is unknown. Its noise sets the scale.
            stiff = [g.stiffness() / 4 for split in self.groups()[2] for g in split.penalties]
            bounds[-len(stiff) :] = stiff
        return jnp.array(bounds, self.posterior.prior.mean.dtype)

    def leanings(self) -> Array:
        """How much each dual's travel counts. That of bounds comes from the few cells they hold."""
        leanings = [10 if isinstance(g, Box) else 1 for g in self.penalties()]
        return jnp.array(leanings, self.posterior.prior.mean.dtype)

    def settled(self, x: Array, proxes: Arrays, smoothed: ArrayLike = False) -> Array:
        """The candidate: from a prox where one gives exact bounds or zeros, and otherwise x.

        If x has been `smoothed`, it is better than the prox wherever no bound holds.
        """
        box = self.box
        if box is None:
            return proxes[0].reshape(x.shape) if self._leads else x
        if self.whitening is None:
            z = proxes[self.own_terms]
            return jnp.where(smoothed & (box.low < z) & (z < box.high), box.prox(x), z)
        # What clipping adds to the prior's functional must be seen, unless it is only rounding.
        u = self.value(x)
        return x + self.whitening.invert(_beyond(box.prox(u) - u, 4 * rounding_of(u)))

    def candidate(self, x: Array) -> Array:
        """The inverse of `point`."""
        return self._own_images(x, self.value(x))[0] if self._leads else x

    def own_energies(self, candidate: Array) -> Arrays:
        """What the prior's functional sums, for each of its terms."""
        images = [candidate] if self._leads else self._own_images(candidate, self.value(candidate))
        return [g.energies(z) for g, z in zip(self.groups()[0].penalties, images, strict=True)]

    def point(self, candidate: Array) -> Array:
        """The x of a candidate."""
        if not self._leads:
            return candidate
        prior = self.posterior.prior
        inverse = prior.synthesis().as_expansion().basis.inverse  # type: ignore[union-attr]
        return as_pair(prior.mean + by_parts(inverse, self._unpaired(candidate)))

    def excess(
        self, candidate: Array, proxes: Arrays, slopes: Arrays, gains: Array
    ) -> tuple[Array, Scalar, Scalar]:
        """How far each gᵢ lies above its tangent at the prox; what rounding adds; and the size.

        If Σ Kᵢᵀ slopes + ∇f were zero, the first two would make up the duality gap.
        """
        x = self.point(candidate)
        terms = zip(self.penalties(), self.images(x), proxes, slopes, gains, strict=True)
        gaps, (blur, size) = [], jnp.zeros(2, x.dtype)
        for g, image, z, slope, gain in terms:
            miss = _beyond(image - z, 1.5 * gain * rounding_of(x))
            energies = g.energies(z + miss)
            gaps.append(abs(jnp.sum(energies - g.energies(z)) - dot(slope, miss)))
            blur += abs(jnp.sum(g.energies(image) - energies) - dot(slope, image - z - miss))
            size += jnp.sum(energies)
        # A plain function has an arbitrary constant, so it does not count.
        likelihoods = [t for t in self._potential()[1] if isinstance(t, AbstractLikelihood)]
        return jnp.stack(gaps), blur, size + anchored(Sum(tuple(likelihoods)), self.value(x))

    def is_perfect(self, candidate: Array, gains: Array) -> Array:
        """Whether every term is zero but for rounding. No error is small beside such an I."""
        x = self.point(candidate)

        def vanishes(g: AbstractPenalty, image: Array, gain: Scalar) -> Array:
            here = jnp.sum(g.energies(image))
            return 2 * here <= jnp.sum(g.energies(image + 200 * gain * rounding_of(x)))

        terms = list(map(vanishes, self.penalties(), self.images(x), gains))
        return jnp.all(jnp.array([not self.has_smooth, *terms]))

    def coefficients(self, x: Array) -> Array:
        """What a solution reports as its coefficients."""
        prior = self.posterior.prior
        if not prior.has_draws:
            return self.value(x) - prior.mean
        return self._standardised(x) * prior.coefficient_scales()

    def results(self, candidate: Array) -> tuple[Array, Array, Scalar]:
        """The value, the coefficients and the objective."""
        prior, box, x = self.posterior.prior, self.box, self.point(candidate)
        value, coefficients = self.value(x), self.coefficients(x)
        if self._leads:
            scales = prior.synthesis().as_expansion().scales  # type: ignore[union-attr]
            coefficients = self._unpaired(candidate) * (prior.coefficient_scales() / scales)
        energy = sum(map(jnp.sum, self.own_energies(candidate)))
        value = value if box is None else box.prox(value)
        misfit = evaluate(self.posterior.potential, value).astype(x.dtype)
        return value, coefficients, misfit + energy

    @property
    def _leads(self) -> bool:
        """Whether the candidate is the coefficients in the prior's basis."""
        prior = self.posterior.prior
        free = self.box is None and self.whitening is None and prior.has_draws
        return free and prior.synthesis().as_expansion() is not None

    def _own_images(self, x: Array, u: Array) -> Arrays:
        deviation = u - self.posterior.prior.mean if self.whitening is None else self._unpaired(x)
        return [as_pair(image).astype(x.dtype) for image in self.groups()[0].images(deviation)]

    def _standardised(self, x: Array) -> Array:
        prior = self.posterior.prior
        if self.whitening is None:
            return by_parts(prior.standardise, self.value(x) - prior.mean)
        return self._unpaired(x)

    def _unpaired(self, x: Array) -> Array:
        return from_pair(x) if self.posterior.is_complex else x

    def _potential(self) -> tuple[list[Split], tuple[Potential, ...]]:
        """The terms that are split, and those that are left in f."""
        if self.stand_in is not None:
            return self.stand_in()
        splits, smooth = [], []
        for term in terms_of(self.posterior.potential):
            suits = isinstance(term, AbstractLikelihood) and (term.is_linear or not term.is_smooth)
            if suits and (split := term.split()) is not None:  # type: ignore[attr-defined]
                splits.append(split)
            else:
                smooth.append(term)
        return splits, tuple(smooth)


def _identity(penalty: AbstractPenalty) -> Split:
    def images(u: Array) -> Sequence[Array]:
        return [u]

    return Split(images, [penalty], lambda _: [1], EITHER_BOUNDARY)


def rounding_of(x: Array) -> Scalar:
    """That of the largest entry."""
    return jnp.finfo(x.dtype).eps * jnp.max(abs(x))


def _beyond(x: Array, margin: Scalar) -> Array:
    return x - jnp.clip(x, -margin, margin)
