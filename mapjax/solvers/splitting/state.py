"""What the splitting method asks of a problem, and what it carries from step to step."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Scalar

from .composite import Arrays, Laws
from .tuning import Tuning, Visit


class Form(Protocol):
    """What the method asks of a problem: see `Composite`."""

    @property
    def has_smooth(self) -> bool: ...
    @property
    def is_anchored(self) -> bool: ...
    def images(self, x: Array) -> Arrays: ...
    def gradient(self, x: Array) -> Array: ...
    def proxes(self, points: Arrays, steps: Array) -> Arrays: ...
    def majorants(self, points: Arrays) -> Laws: ...
    def under(self, laws: Laws) -> "Form": ...
    def concavities(self) -> Array: ...
    def leanings(self) -> Array: ...
    def settled(self, x: Array, proxes: Arrays, smoothed: ArrayLike = False) -> Array: ...
    def is_perfect(self, candidate: Array, gains: Array) -> Array: ...
    def excess(
        self, candidate: Array, proxes: Arrays, slopes: Arrays, gains: Array
    ) -> tuple[Array, Scalar, Scalar]: ...


class Point(NamedTuple):
    """The primal variable, and a dual one for each gᵢ."""

    x: Array
    duals: Arrays


class Review(NamedTuple):
    """What only a review changes."""

    candidate: Array
    residual: Scalar
    level: Scalar
    """The objective at the anchor."""
    lowest: Scalar
    """The objective when it last fell clearly below all earlier values."""
    gaining: Array
    """Whether it has just done so."""
    jitters: Array
    """Whether the rounding in x has come to cost more than the rest of the excess."""
    blur: Scalar
    """What it has lately cost in spite of averaging, since one reading may be low by luck."""
    probes: Scalar
    """How many more times penalties may be lowered, to see what rounding hides."""
    laws: Laws
    """Those that stand in for heavy-tailed ones in this epoch."""


class State(NamedTuple):
    """Steps come in epochs, each of which starts from an `anchor`."""

    review: Review
    point: Point
    anchor: Point
    wandering: Array
    """The sum of x − anchor over the epoch."""
    tuning: Tuning
    factor: Any
    last: Visit | None
    steps: Scalar
    age: Scalar

    @property
    def candidate(self) -> Array:
        return self.review.candidate

    @property
    def residual(self) -> Scalar:
        return jnp.where(self.tuning.margin < 1e20, self.review.residual, jnp.nan)

    @property
    def gaining(self) -> Array:
        return self.review.gaining

    @property
    def jitters(self) -> Array:
        return self.review.jitters

    @property
    def lockstep_below(self) -> int:
        """In lockstep, every step would also make the review and the factorisation."""
        return 64


def moves_from(
    problem: Form, images: Arrays, duals: Arrays, penalties: Array
) -> tuple[Arrays, Arrays]:
    """Each zᵢ and dyᵢ."""
    points = [k + y * (1 / rho) for k, y, rho in zip(images, duals, penalties, strict=True)]
    proxes = problem.proxes(points, 1 / penalties)
    return proxes, [rho * (k - z) for rho, k, z in zip(penalties, images, proxes, strict=True)]
