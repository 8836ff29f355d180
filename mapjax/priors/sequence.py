"""Priors on vectors and arrays, with no grid."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Scalar

from ..array_conversion import align_dimensions
from ..covariance import covariance_root
from ..functions import Traced
from ..inputs import Requirement, as_float, cast, finite, positive, shaped
from ..transforms import AbstractBasis, Cells
from .base import AbstractPrior, as_mean
from .besov import Besov
from .custom import CustomLaw
from .laws import AbstractLaw, DoubleExponential, Lorentzian
from .synthesis import AbstractSynthesis, Expansion, Triangular


class Gaussian(AbstractPrior):
    """A Gaussian prior with a diagonal or a dense covariance C: ½ (u − mean)ᵀ C⁻¹ (u − mean).

    Args:
        variances: The diagonal of C, with the shape of u.
        mean: One number, or an array with the shape of u.
        covariance: All of C, as an n × n matrix, in place of `variances`. It is kept as its
            Cholesky factor `root`. u is a vector, or has the shape of a `mean` with n entries.
    """

    variances: Array | None
    root: Float[Array, "n n"] | None
    mean: Array

    def __init__(self, variances: Any = None, mean: Any = 0.0, *, covariance: Any = None):
        if (variances is None) == (covariance is None):
            raise ValueError("Gaussian: give either `variances` or `covariance`.")
        self.variances = None if variances is None else _as_entries(variances, "variances")
        self.root = None if covariance is None else covariance_root(covariance)
        self.mean = as_float(align_dimensions(mean, "mean", variances, "variances"), "mean")
        as_mean(self.mean, self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.root is None:
            return jnp.shape(self.variances)  # type: ignore[arg-type]
        shape = jnp.shape(self.mean)
        return shape if shape and math.prod(shape) == len(self.root) else (len(self.root),)

    def requirements(self) -> Iterator[Requirement]:
        yield finite(self.mean, "mean")
        if self.root is None:
            yield positive(self.variances, "variances")
        else:
            yield self.root.diagonal() > 0, "`covariance` must be positive definite."

    def synthesis(self) -> AbstractSynthesis:
        if self.root is None:
            return Expansion(Cells(self.shape), jnp.sqrt(self.variances), self.shape)  # type: ignore[arg-type]
        return Triangular(self.root, self.shape)


class Laplace(AbstractPrior):
    """The Besov prior in sequence space, with density ∝ exp(−Σ rates · abs(u − mean)).

    Args:
        rates: The weights of the ℓ¹ norm, with the shape of u.
        mean: One number, or an array with the shape of u.
    """

    rates: Array
    mean: Array

    def __init__(self, rates: Any, mean: Any = 0.0):
        self.rates = _as_entries(rates, "rates")
        self.mean = as_mean(align_dimensions(mean, "mean", rates, "rates"), self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rates.shape

    @property
    def law(self) -> AbstractLaw:
        return DoubleExponential()

    def requirements(self) -> Iterator[Requirement]:
        yield positive(self.rates, "rates")
        yield finite(self.mean, "mean")

    def synthesis(self) -> AbstractSynthesis:
        return Expansion(Cells(self.shape), 1 / self.rates, self.shape)

    def coefficient_scales(self) -> ArrayLike:
        return 1 / self.rates


class Cauchy(AbstractPrior):
    """Independent heavy-tailed coefficients c, with the functional Σ log(1 + (c / scales)²).

    That is not convex, so `solve` finds a local minimiser.

    Args:
        scales: The half-width of each coefficient's density, with the shape of u.
        mean: The median: one number, or an array with the shape of u.
        basis: An orthonormal basis from `mapjax.transforms`. By default c = u − mean.
    """

    scales: Array
    mean: Array
    basis: AbstractBasis

    def __init__(self, scales: Any, mean: Any = 0.0, basis: AbstractBasis | None = None):
        self.scales = _as_entries(scales, "scales")
        self.basis = Cells(self.shape) if basis is None else basis
        shaped(self.scales, "scales", self.basis.shape)
        self.mean = as_mean(align_dimensions(mean, "mean", scales, "scales"), self.shape)

    @staticmethod
    def like(prior: Besov) -> "Cauchy":
        """The wavelets, scales and mean of a Besov prior, with Cauchy coefficients."""
        return Cauchy(prior.synthesis().scales, prior.mean, prior.transform)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.scales.shape

    @property
    def law(self) -> AbstractLaw:
        return Lorentzian()

    def requirements(self) -> Iterator[Requirement]:
        yield positive(self.scales, "scales")
        yield finite(self.mean, "mean")

    def synthesis(self) -> AbstractSynthesis:
        return Expansion(self.basis, self.scales, self.shape)

    def coefficient_scales(self) -> ArrayLike:
        return self.scales


class Independent(AbstractPrior):
    """Independent coefficients c with a law of your own: Σ energy(c / scales) − energy(0).

    Nothing says that this is convex, so `solve` promises a local minimiser.

    Args:
        energy: The negative log-density of one number, up to a constant, as a JAX function. It must
            be least at zero, where it may have a kink, and rise smoothly on both sides. The bulk
            of its mass should lie at sizes from 0.01 to 100.
        scales: The scale of each coefficient, with the shape of u.
        mean: The mode: one number, or an array with the shape of u.
        basis: An orthonormal basis from `mapjax.transforms`. By default c = u − mean.
    """

    energy: Callable[[Scalar], Scalar]
    scales: Array
    mean: Array
    basis: AbstractBasis

    def __init__(
        self,
        energy: Callable[[Scalar], Scalar],
        scales: Any,
        mean: Any = 0.0,
        basis: AbstractBasis | None = None,
    ):
        if not callable(energy):
            raise TypeError(f"`energy` must be a function, but got {type(energy).__name__}.")
        layout = Cauchy(scales, mean, basis)
        self.energy = energy
        self.scales, self.mean, self.basis = layout.scales, layout.mean, layout.basis

    @staticmethod
    def like(prior: Besov, energy: Callable[[Scalar], Scalar]) -> "Independent":
        """The wavelets, scales and mean of a Besov prior, with this law for the coefficients."""
        return Independent(energy, prior.synthesis().scales, prior.mean, prior.transform)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.scales.shape

    @property
    def law(self) -> CustomLaw:
        return CustomLaw(self.energy, self.scales.dtype)

    def requirements(self) -> Iterator[Requirement]:
        yield positive(self.scales, "scales")
        yield finite(self.mean, "mean")
        yield (
            self.law.is_peaked_at_zero(),
            "`energy` must be least at zero, and exp(−energy) must have a finite integral. Move "
            "its mode into `mean`.",
        )

    def specialised(self, dtype: DTypeLike) -> "Independent":
        traced = Traced(self.energy, (), dtype, "energy")
        return eqx.tree_at(lambda prior: prior.energy, cast(self, dtype), traced)

    def synthesis(self) -> Expansion:
        return Expansion(self.basis, self.scales, self.shape)

    def coefficient_scales(self) -> ArrayLike:
        return self.scales


def _as_entries(value: Any, name: str) -> Array:
    array = as_float(value, name)
    if array.ndim == 0 or array.size == 0:
        raise ValueError(
            f"`{name}` has shape {array.shape}, but it must have an entry for each unknown: "
            "use jnp.full(shape, value)."
        )
    return array
