"""Φ, sorted by what a model does with each term."""

import itertools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Scalar

from ...likelihoods.base import AbstractLikelihood, Potential, terms_of
from ...pairs import as_pair
from ...priors.penalties import AbstractPenalty


class Kinks(eqx.Module):
    """Penalties on consecutive parts of a vector."""

    penalties: list[AbstractPenalty]
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def parts(self, rows: Float[Array, " m"]) -> list[Array]:
        """The arguments of the penalties, which are the first of the rows."""
        starts = itertools.accumulate(map(math.prod, self.shapes), initial=0)
        pairs = zip(starts, self.shapes, strict=False)
        return [rows[start : start + math.prod(shape)].reshape(shape) for start, shape in pairs]

    def energy(self, rows: Array) -> Scalar:
        """Their sum."""
        terms = zip(self.penalties, self.parts(rows), strict=True)
        return sum((jnp.sum(g.energies(z)) for g, z in terms), jnp.zeros((), rows.dtype))

    def rise(self, start: Array, end: Array) -> Scalar:
        """Of their sum, from some rows to others."""
        terms = zip(self.penalties, self.parts(start), self.parts(end), strict=True)
        rises = (jnp.sum(g.energies(b) - g.energies(a)) for g, a, b in terms)
        return sum(rises, jnp.zeros((), start.dtype))


class Terms(NamedTuple):
    """Only forward maps are linearised, and only smooth noise is replaced by a parabola."""

    kinked: tuple[AbstractLikelihood, ...]
    """Each keeps its penalty, on the tangent of its forward map."""
    smooth: tuple[AbstractLikelihood, ...]
    """Each becomes the sum of squares of its working errors."""
    plain: tuple[Potential, ...]
    """Each stays as it is."""

    @staticmethod
    def of(potential: Potential, u: jax.ShapeDtypeStruct) -> "Terms":
        kinked, smooth, plain = [], [], []
        for term in terms_of(potential):
            if not isinstance(term, AbstractLikelihood):
                plain.append(term)
            elif not term.is_smooth:
                kinked.append(term)
            elif eqx.filter_eval_shape(term.working_errors, u) is None:
                plain.append(term)
            else:
                smooth.append(term)
        return Terms(tuple(kinked), tuple(smooth), tuple(plain))

    def grain(self) -> ArrayLike:
        """How much Φ depends on rounding. At a kink, that of a prediction counts to first order."""

        def of(term: Any) -> Scalar:
            rounding = jnp.finfo(term.data.dtype).eps / 4 * as_pair(term.data)
            return jnp.nansum(term.split().penalties[0].energies(rounding))

        return sum(of(term) for term in self.kinked if term.fits_exactly)

    def rows(self, u: Array) -> tuple[Float[Array, " m"], tuple[Scalar, Kinks]]:
        """What the kinks act on, and then the working errors; with the smooth terms' sum."""
        splits = [term.split() for term in self.kinked]
        images = [as_pair(z) for split in splits for z in split.images(u)]  # type: ignore[union-attr]
        penalties = [g for split in splits for g in split.penalties]  # type: ignore[union-attr]
        working = [term.working_errors(u) for term in self.smooth]
        rows = [*(z.ravel() for z in images), *(errors for errors, _ in working)]  # type: ignore[misc]
        value = jnp.asarray(sum(value for _, value in working), u.real.dtype)  # type: ignore[misc]
        kinks = Kinks(penalties, tuple(z.shape for z in images))
        return jnp.concatenate(rows).astype(value.dtype), (value, kinks)
