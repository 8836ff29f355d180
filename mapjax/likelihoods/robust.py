"""Additive noise with heavy tails, for data with outliers."""

from collections.abc import Iterator

from jaxtyping import Array, ArrayLike, Scalar

from ..array_conversion import ArrayInput
from ..inputs import Requirement, as_scalar, positive
from ..priors.laws import DoubleExponential, Lorentzian
from ..priors.penalties import Shrinkage, Split
from .base import AbstractLikelihood
from .observations import (
    Forward,
    Mask,
    finite_data,
    predict,
    prepare_observations,
    reweighted,
    seen,
    split_at,
    where_seen,
)


class Laplace(AbstractLikelihood):
    """Φ(u) = Σ abs(data − forward(u)) / scale.

    Args:
        forward: An operator, or any JAX function of u.
        data: The observations, with the shape that `forward` returns.
        scale: The mean size of the noise, broadcast to the data's shape.
        mask: True where a datum counts, broadcast to the data's shape.
    """

    forward: Forward
    data: Array
    scale: Array
    mask: Mask

    def __init__(
        self,
        forward: Forward,
        data: ArrayInput,
        scale: ArrayInput,
        *,
        mask: ArrayInput | None = None,
    ):
        self.forward, self.data, self.mask, (self.scale,) = prepare_observations(
            forward, data, mask, {"scale": scale}
        )

    @property
    def is_smooth(self) -> bool:
        return False

    @property
    def fits_exactly(self) -> bool:
        return True

    @property
    def is_convex(self) -> bool:
        return self.is_linear

    @property
    def is_additive(self) -> bool:
        return True

    def requirements(self) -> Iterator[Requirement]:
        yield where_seen(self.mask, finite_data(self.data))
        yield where_seen(self.mask, positive(self.scale, "scale"))

    def __call__(self, u: ArrayLike) -> Scalar:
        return self.split()(u)  # type: ignore[arg-type]

    def split(self) -> Split:
        return _on_errors(self, Shrinkage(DoubleExponential(), _weights(self), self.data.ndim))


class StudentT(AbstractLikelihood):
    """Φ(u) = ½ (dof + 1) Σ log(1 + abs(data − forward(u))² / (dof · scale²)).

    A gross error has almost no pull. That is not convex, so `solve` finds a local minimiser.

    Args:
        forward: An operator, or any JAX function of u.
        data: The observations, with the shape that `forward` returns.
        scale: The size of the ordinary errors, broadcast to the data's shape.
        dof: The degrees of freedom: 1 is Cauchy noise, and the limit of many is Gaussian.
        mask: True where a datum counts, broadcast to the data's shape.
    """

    forward: Forward
    data: Array
    scale: Array
    dof: Scalar
    mask: Mask

    def __init__(
        self,
        forward: Forward,
        data: ArrayInput,
        scale: ArrayInput,
        dof: ArrayInput = 4,
        *,
        mask: ArrayInput | None = None,
    ):
        self.forward, self.data, self.mask, (self.scale,) = prepare_observations(
            forward, data, mask, {"scale": scale}
        )
        self.dof = as_scalar(dof, "dof")

    @property
    def is_additive(self) -> bool:
        return True

    def requirements(self) -> Iterator[Requirement]:
        yield where_seen(self.mask, finite_data(self.data))
        yield where_seen(self.mask, positive(self.scale, "scale"))
        yield positive(self.dof, "dof")

    def __call__(self, u: ArrayLike) -> Scalar:
        return self.split()(u)  # type: ignore[arg-type]

    def working_errors(self, u: Array) -> tuple[Array, Scalar]:
        def weight(errors: Array) -> Array:
            return (self.dof + 1) / (self.dof * seen(self.mask, self.scale, 1) ** 2 + errors**2)

        return reweighted(self.split(), u, weight)

    def split(self) -> Split:
        weights, factor = _weights(self) / self.dof**0.5, (self.dof + 1) / 2
        return _on_errors(self, Shrinkage(Lorentzian(), weights, self.data.ndim, factor))


def _weights(noise: Laplace | StudentT) -> Array:
    return seen(noise.mask, 1 / seen(noise.mask, noise.scale, 1))


def _on_errors(noise: Laplace | StudentT, penalty: Shrinkage) -> Split:
    def errors(u: Array) -> Array:
        return seen(noise.mask, predict(noise.forward, u, noise.data) - noise.data)

    return split_at(noise.forward, errors, penalty)
