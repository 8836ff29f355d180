"""A prior and a potential, joined."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Scalar

from .array_conversion import align_dimensions
from .capacity import require_room
from .functions import Traced
from .inputs import (
    Part,
    Requirement,
    as_float,
    as_number,
    cast,
    complex_of,
    default_float,
    replaced,
    shaped,
)
from .likelihoods.base import AbstractLikelihood, Potential, Sum, evaluate, likelihoods_in, terms_of
from .operators.base import AbstractMap, AbstractOperator
from .operators.foreign import Foreign
from .priors import AbstractPrior


class Posterior(Part):
    """The measure μʸ(du) ∝ exp(−Φ(u)) μ₀(du).

    Args:
        prior: μ₀.
        potential: Φ: a likelihood, a sum of them, or any JAX function from u to one number.
        bounds: (low, high), between which u must lie. Each is one number, an array with the shape
            of u, or None. With bounds u is real, even if the data are complex.
    """

    prior: AbstractPrior
    potential: Potential
    bounds: tuple[Array, Array] | None

    def __init__(self, prior: AbstractPrior, potential: Potential, bounds: Any = None):
        if not isinstance(prior, AbstractPrior):
            raise TypeError(
                f"`prior` must come from mapjax.priors, but got {type(prior).__name__}."
            )
        if not callable(potential) or isinstance(potential, AbstractMap):
            raise TypeError(
                f"`potential` must be a likelihood or a function, not {type(potential).__name__}."
            )
        numbers, advice = prior.footprint()
        require_room(numbers, f"A solve with this {type(prior).__name__} `prior`", advice)
        self.prior, self.potential = prior, _on_shape(potential, prior.shape)
        self.bounds = None if bounds is None else _as_bounds(bounds, prior.shape)
        for operator in (term.forward for term in likelihoods_in(self.potential)):
            if isinstance(operator, AbstractMap) and operator.input_shape != prior.shape:
                raise ValueError(
                    f"`prior` has shape {prior.shape}, but the {type(operator).__name__} operator "
                    f"takes shape {operator.input_shape}. Build both on the same grid."
                )

    @property
    def dtype(self) -> np.dtype:
        """The precision of a solve: that of the data, or JAX's default float if there are none."""
        dtypes = [jnp.result_type(term.data) for term in likelihoods_in(self.potential)]
        floats = [jnp.finfo(dtype).dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
        return jnp.result_type(np.float32, *floats) if floats else default_float()

    @property
    def has_complex_data(self) -> bool:
        """Whether some data or their predictions are complex."""
        complex_data = any(jnp.iscomplexobj(term.data) for term in likelihoods_in(self.potential))
        return complex_data or any(operator.is_complex for operator in _operators(self.potential))

    @property
    def is_complex(self) -> bool:
        """Whether u is: it is if the data are, unless it has bounds."""
        return self.has_complex_data and self.bounds is None

    @property
    def is_convex(self) -> Bool[Array, ""]:
        """Whether I is known to be, so that a local minimiser is a global one."""
        known = [getattr(term, "is_convex", False) for term in terms_of(self.potential)]
        return jnp.all(jnp.array([not self.prior.law.heavy_tailed, *known]))

    def requirements(self) -> Iterator[Requirement]:
        if self.bounds is not None:
            low, high = self.bounds
            fits = (low <= high) & (low < np.inf) & (high > -np.inf)
            yield fits, "`bounds` must be (low, high), with low ≤ high and no NaN."
        if any(operator.takes_point_values for operator in _operators(self.potential)):
            yield from self.prior.point_value_requirements()

    def onsager_machlup(self, u: ArrayLike) -> Scalar:
        """I(u) = Φ(u) + the prior's functional, or inf outside the bounds."""
        u = (as_number if self.bounds is None else as_float)(u, "u")
        total = self.prior.onsager_machlup(u) + evaluate(self.potential, u)
        if self.bounds is None:
            return total
        low, high = cast(self.bounds, u.dtype)
        return jnp.where(jnp.any((u < low) | (u > high)), jnp.inf, total)

    def specialised(self, dtype: np.dtype) -> "Posterior":
        """The posterior as compiled code takes it: in one precision, with no opaque function."""
        shape, field = self.prior.shape, complex_of(dtype) if self.is_complex else dtype

        def convert(potential: Potential) -> Potential:
            if isinstance(potential, Sum):
                return Sum(tuple(map(convert, potential.terms)))
            if not isinstance(potential, AbstractLikelihood):
                return Traced(potential, shape, field, "potential")
            forward = potential.forward
            if isinstance(forward, AbstractMap):
                forward = forward.specialised(dtype)
            else:
                forward = Traced(forward, shape, field, "forward")
            return replaced(potential, forward=forward)

        potential, bounds = cast((self.potential, self.bounds), dtype)
        prior = self.prior.specialised(dtype)
        return replaced(self, prior=prior, potential=convert(potential), bounds=bounds)

    def operators(self) -> list[AbstractOperator]:
        """The linear forward maps of the likelihoods."""
        return _operators(self.potential)


def as_posterior(posterior: Any) -> Posterior:
    """`posterior`, once it is known to be one."""
    if not isinstance(posterior, Posterior):
        raise TypeError(f"`posterior` must be a Posterior, but got {type(posterior).__name__}.")
    return posterior


def _operators(potential: Potential) -> list[AbstractOperator]:
    forwards = [term.forward for term in likelihoods_in(potential)]
    return [forward for forward in forwards if isinstance(forward, AbstractOperator)]


def _on_shape(potential: Potential, shape: tuple[int, ...]) -> Potential:
    """Other libraries' operators take u as a vector, whatever its shape."""
    if isinstance(potential, Sum):
        return Sum(tuple(_on_shape(term, shape) for term in potential.terms))
    if isinstance(potential, AbstractLikelihood) and isinstance(potential.forward, Foreign):
        forward = potential.forward.between(shape, potential.data.shape)
        return replaced(potential, forward=forward)
    return potential


def _as_bounds(bounds: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise TypeError(f"`bounds` must be (low, high), such as (0, None), but got {bounds!r}.")
    lower, upper = bounds
    bounds = lower, align_dimensions(upper, "bounds[1]", lower, "bounds[0]")
    low, high = (
        shaped(as_float(default if end is None else end, "bounds"), "bounds", (), shape)
        for end, default in zip(bounds, (-np.inf, np.inf), strict=True)
    )
    return low, high
