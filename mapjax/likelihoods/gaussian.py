"""Additive Gaussian noise."""

from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Scalar

from ..array_conversion import ArrayInput
from ..covariance import covariance_root
from ..inputs import Requirement, positive, shaped
from ..operators import AbstractOperator
from ..pairs import as_pair, by_parts
from ..priors.laws import Normal
from ..priors.penalties import Shrinkage, Split
from .base import AbstractLikelihood, Misfit, Whitening
from .observations import (
    finite_data,
    match,
    predict,
    prepare_observations,
    seen,
    split_at,
    where_seen,
)


class Gaussian(AbstractLikelihood):
    """Φ(u) = ½ ‖Σ^(−½) (data − forward(u))‖².

    Args:
        forward: An operator, or any JAX function of u.
        data: The observations, with the shape that `forward` returns. Their precision is that of
            the solve.
        std: The noise level, in the data's units, broadcast to their shape. For complex data it
            is that of the real part, and of the imaginary part.
        covariance: All of Σ, for the data in C order, in place of `std`. It is kept as its
            Cholesky factor `root`.
        mask: True where a datum counts, broadcast to the data's shape. Other entries of `data` and
            `std` are ignored, NaN included, and so are entries that are masked in either.
    """

    forward: Callable[[Array], Array]
    data: Array
    std: Array | None
    root: Float[Array, "m m"] | None
    mask: Bool[Array, "..."] | None

    def __init__(
        self,
        forward: Callable[[Array], Array],
        data: ArrayInput,
        std: ArrayInput | None = None,
        *,
        covariance: ArrayInput | None = None,
        mask: ArrayInput | None = None,
    ):
        if (std is None) == (covariance is None):
            raise ValueError("Gaussian: give the noise as either `std` or `covariance`.")
        self.forward, self.data, self.mask, fields = prepare_observations(
            forward, data, mask, {} if std is None else {"std": std}
        )
        self.std = None if std is None else fields[0]
        keep = None if self.mask is None or covariance is None else self.mask.ravel()
        self.root = None if covariance is None else covariance_root(covariance, keep)
        if self.root is not None:
            shaped(self.root, "covariance", (self.data.size, self.data.size))

    @property
    def is_convex(self) -> bool:
        return self.is_linear

    @property
    def is_additive(self) -> bool:
        return True

    def requirements(self) -> Iterator[Requirement]:
        yield where_seen(self.mask, finite_data(self.data))
        if self.root is None:
            yield where_seen(self.mask, positive(self.std, "std"))
        else:
            yield self.root.diagonal() > 0, "`covariance` must be positive definite."

    def __call__(self, u: ArrayLike) -> Scalar:
        if self.root is not None:
            return jnp.sum(self.errors(u) ** 2) / 2  # type: ignore[arg-type]
        # To flatten complex errors would gather them, if they are split over a mesh.
        return jnp.sum(as_pair(self._whitening().weights * self._difference(u)) ** 2) / 2  # type: ignore[arg-type]

    def errors(self, u: Array) -> Float[Array, " m"]:
        return as_pair(by_parts(self._whitening().__call__, self._difference(u))).ravel()

    def as_misfit(self) -> Misfit | None:
        if not isinstance(self.forward, AbstractOperator):
            return None
        match(self.forward.output_shape, self.data.shape)
        return Misfit(self.forward, seen(self.mask, self.data), self._whitening())

    def split(self) -> Split:
        if self.root is not None:
            one = jnp.ones((), self.root.dtype)
            return Split(lambda u: [self.errors(u)], [Shrinkage(Normal(), one, 1)])
        penalty = Shrinkage(Normal(), self._whitening().weights, self.data.ndim)
        return split_at(self.forward, self._difference, penalty)

    def log_normaliser(self) -> float:
        """log p(data | u) + Φ(u), for concrete parameters. Complex data have it twice."""
        spread = np.asarray(self.std if self.root is None else self.root.diagonal(), float)
        counts = np.ones(self.data.size, bool) if self.mask is None else np.ravel(self.mask)
        spread = np.broadcast_to(spread.ravel(), counts.shape)[counts]
        return -float(np.sum(np.log(spread))) - spread.size * Normal.log_normaliser

    def _difference(self, u: Array) -> Array:
        return seen(self.mask, predict(self.forward, u, self.data)) - seen(self.mask, self.data)

    def _whitening(self) -> Whitening:
        std = jnp.ones((), self.data.real.dtype) if self.std is None else self.std
        return Whitening(seen(self.mask, 1 / seen(self.mask, std, 1)), self.root)
