"""What every likelihood offers, and sums."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Float, Num, Scalar

from ..inputs import Part
from ..operators import AbstractOperator
from ..priors.penalties import Split
from ..transforms.slabs import in_slabs

Potential = Callable[[Array], Scalar]


class Whitening(NamedTuple):
    """W r = root⁻¹ (weights · r), which makes the noise standard. `root` may be absent."""

    weights: Array
    root: Float[Array, "m m"] | None = None

    def __call__(self, residual: Array) -> Float[Array, " m"]:
        flat = in_slabs(self.weights * residual).ravel()  # Only a split first axis survives that.
        return flat if self.root is None else solve_triangular(self.root, flat, lower=True)

    def adjoint(self, flat: Float[Array, " m"], shape: tuple[int, ...]) -> Array:
        """Wᵀ, back to the shape of the data."""
        if self.root is not None:
            flat = solve_triangular(self.root, flat, lower=True, trans=1)
        return self.weights * in_slabs(flat.reshape(shape))


class Misfit(NamedTuple):
    """Φ(u) = ½ ‖W (A u − data)‖², for a linear A and finite data."""

    operator: AbstractOperator
    data: Array
    whitening: Whitening


class AbstractLikelihood(Part):
    """A potential Φ(u): the negative log-likelihood, which is zero or `offset` at a perfect fit.

    Likelihoods add with `+`, to each other and to any function of u.
    """

    forward: eqx.AbstractVar[Callable[[Array], Array]]
    data: eqx.AbstractVar[Num[Array, "..."]]

    @abc.abstractmethod
    def __call__(self, u: ArrayLike) -> Scalar:
        """Φ(u)."""

    def expected(self, u: Array) -> Array:
        """The data that `u` would give without noise."""
        return self.forward(u)

    def as_misfit(self) -> Misfit | None:
        """Φ as linear least squares."""
        return None

    def errors(self, u: Array) -> Float[Array, " m"] | None:
        """Φ as half a sum of squares, whether or not they are linear in u."""
        return None

    def working_errors(self, u: Array) -> tuple[Float[Array, " m"], Scalar] | None:
        """Errors r with a Jacobian J such that ∇Φ = Jᵀ r and ∇²Φ ≈ Jᵀ J; and Φ less `offset`."""
        errors = self.errors(u)
        return None if errors is None else (errors, jnp.sum(errors**2) / 2)

    def split(self) -> Split | None:
        """Φ as a penalty on the prediction."""
        return None

    def offset(self) -> ArrayLike:
        """Φ at a perfect fit, which the forms above leave out."""
        return 0

    @property
    def is_linear(self) -> bool:
        """Whether `forward` is known to be."""
        return isinstance(self.forward, AbstractOperator)

    @property
    def is_additive(self) -> bool:
        """Whether Φ, up to a constant, depends only on data − forward(u)."""
        return False

    @property
    def is_smooth(self) -> bool:
        """Whether Φ has no kink and no wall, so that its gradient can lead a solve."""
        return True

    @property
    def fits_exactly(self) -> bool:
        """Whether Φ has a kink at each datum, so that a minimiser reproduces many of them."""
        return False

    @property
    def is_convex(self) -> ArrayLike:
        """Whether Φ is known to be."""
        return False

    def __add__(self, other: Any) -> "Sum":
        return Sum((self,)).__add__(other)

    def __radd__(self, other: Any) -> "Sum":
        return Sum((self,)).__radd__(other)


class Sum(Part):
    """The potential of independent observations."""

    terms: tuple[Potential, ...]

    def __call__(self, u: Array) -> Scalar:
        return jnp.sum(jnp.array([evaluate(term, u) for term in self.terms]))

    def __add__(self, other: Any) -> "Sum":
        return Sum(self.terms + terms_of(other)) if callable(other) else NotImplemented

    def __radd__(self, other: Any) -> "Sum":
        if isinstance(other, int) and other == 0:  # As `sum` begins.
            return self
        return Sum(terms_of(other) + self.terms) if callable(other) else NotImplemented


def terms_of(potential: Potential) -> tuple[Potential, ...]:
    """The summands of a potential."""
    return potential.terms if isinstance(potential, Sum) else (potential,)


def likelihoods_in(potential: Potential) -> list[AbstractLikelihood]:
    """Those of its summands that hold data."""
    return [term for term in terms_of(potential) if isinstance(term, AbstractLikelihood)]


def is_anchored(potential: Potential) -> bool:
    """Whether Φ has a known value at a perfect fit. A plain function has an arbitrary constant."""
    return all(isinstance(term, AbstractLikelihood) for term in terms_of(potential))


def offset_of(potential: Potential) -> ArrayLike:
    """The sum of its likelihoods' offsets."""
    return sum(t.offset() for t in terms_of(potential) if isinstance(t, AbstractLikelihood))


def anchored(potential: Potential, u: Array) -> Scalar:
    """Φ(u) less the offsets, without the rounding of that difference."""

    def term(part: Potential) -> Scalar:
        errors = part.errors(u) if isinstance(part, AbstractLikelihood) else None
        return evaluate(part, u) if errors is None else jnp.sum(errors**2) / 2

    return sum(map(term, terms_of(potential)))  # type: ignore[return-value]


def evaluate(potential: Potential, u: Array) -> Scalar:
    """Φ(u), once it is known to be one real number."""
    value = jnp.asarray(potential(u))
    if value.shape != () or jnp.iscomplexobj(value):
        raise TypeError(
            f"`potential` must return one real number, but returned {value.dtype} of shape "
            f"{value.shape}. A forward map belongs in a likelihood, with its data."
        )
    return value
