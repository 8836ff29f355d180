"""What every prior offers."""

import abc
import math
from collections.abc import Iterator
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Scalar

from ..draws import drawn
from ..grid import COARSER
from ..inputs import Part, Requirement, as_float, as_number, cast, default_float, shaped
from ..pairs import by_parts
from .laws import AbstractLaw, Normal
from .penalties import EITHER_BOUNDARY, Shrinkage, Split
from .synthesis import AbstractSynthesis

LEAST_COPIES = 7
"""Of its coefficients, that a solve holds."""


class AbstractPrior(Part):
    """The law of u = mean + S ξ, where the entries of ξ are independent and share one law."""

    mean: eqx.AbstractVar[Array]

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of u."""

    @property
    def law(self) -> AbstractLaw:
        """The law of each entry of ξ: the standard normal unless a prior says otherwise."""
        return Normal()

    @abc.abstractmethod
    def synthesis(self) -> AbstractSynthesis:
        """The map S."""

    @property
    def has_draws(self) -> bool:
        """Whether there is a `synthesis`."""
        return True

    def split(self) -> Split:
        """The functional, as penalties on linear images of u − mean. S must be invertible."""
        synthesis = self.synthesis()
        expansion, ndim = synthesis.as_expansion(), len(synthesis.size)
        if expansion is None:
            penalty = Shrinkage(self.law, jnp.ones((), self.mean.dtype), ndim)
            return Split(lambda u: [by_parts(synthesis.invert, u)], [penalty])
        penalty = Shrinkage(self.law, 1 / expansion.scales, ndim)
        forward = expansion.basis.forward
        return Split(lambda u: [by_parts(forward, u)], [penalty], lambda _: [1], EITHER_BOUNDARY)

    def specialised(self, dtype: DTypeLike) -> Self:
        """The prior as compiled code takes it: in one precision, with no opaque function."""
        return cast(self, dtype)

    def footprint(self) -> tuple[int, str]:
        """The fewest numbers that a solve holds, and advice for when they do not fit."""
        return LEAST_COPIES * math.prod(self.shape), COARSER

    def coefficient_scales(self) -> ArrayLike:
        """What a solution reports as its `coefficients` is this times ξ."""
        return 1

    def point_value_requirements(self) -> Iterator[Requirement]:
        """What the parameters must satisfy for draws to have values at points."""
        yield from ()

    def standardise(self, deviation: Array) -> Array:
        """The ξ of least energy with S ξ = deviation."""
        return self.synthesis().invert(deviation)

    def starting_point(self, u: Array, coefficients: Array | None) -> Array:
        """The ξ at which to start a solve from `u`, which may have come with `coefficients`.

        Those hold exact zeros and cost nothing, so they are used if they still give `u`. They may
        not: the prior that they came from could have had other parameters.
        """

        def afresh() -> Array:
            return jnp.nan_to_num(self.standardise(u - self.mean), posinf=0, neginf=0)

        synthesis = self.synthesis()
        if coefficients is None or coefficients.shape != synthesis.size:
            return afresh()
        known = coefficients / self.coefficient_scales()
        error = jnp.max(abs(self.mean + synthesis(known) - u))
        fits = error <= 100 * jnp.finfo(u.dtype).eps * jnp.max(abs(u))
        return lax.cond(fits, lambda: known, afresh)

    def sample(self, key: PRNGKeyArray) -> Float[Array, "*shape"]:
        """One draw of u, in JAX's default float."""
        return _sample(self.specialised(default_float()), key)

    def onsager_machlup(self, u: ArrayLike) -> Scalar:
        """The prior's part of I(u), which is zero at the mean.

        For a complex u, the law applies to the modulus of each coefficient.
        """
        u = self._values(u)
        prior = self.specialised(u.real.dtype)
        return _energy(prior, u, prior.mean)

    def cameron_martin_norm(self, h: ArrayLike) -> Scalar:
        """‖h‖_E = ⟨h, C⁻¹h⟩^½ for a Gaussian prior with covariance C. The mean plays no part."""
        if not self.law.quadratic:
            raise TypeError(f"This {type(self).__name__} prior is not Gaussian.")
        h = self._values(h)
        return jnp.sqrt(2 * _energy(self.specialised(h.real.dtype), h, 0))

    def _values(self, u: Any) -> Array:
        return shaped(as_number(u, "u"), "u", self.shape)


def as_mean(mean: Any, shape: tuple[int, ...]) -> Array:
    """A prior's mean: one number, or a value of u."""
    return shaped(as_float(mean, "mean"), "mean", (), shape)


@eqx.filter_jit
def _sample(prior: AbstractPrior, key: PRNGKeyArray) -> Array:
    synthesis = prior.synthesis()
    return prior.mean + synthesis(drawn(prior.law.sample, key, synthesis.size))


@eqx.filter_jit
def _energy(prior: AbstractPrior, u: Array, centre: ArrayLike) -> Scalar:
    if not prior.has_draws:
        return prior.split()(u - centre)
    coefficients = by_parts(prior.standardise, u - centre)
    return prior.law.energy(abs(coefficients) if jnp.iscomplexobj(u) else coefficients)
