"""The minimiser of a problem that separates into one for each coefficient."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Scalar

from ..priors.laws import AbstractLaw
from ..transforms import Cells
from .method import AbstractMethod
from .parabolic import Parabolic
from .problem import LeastSquares


class _State(NamedTuple):
    candidate: Array
    residual: Scalar


class ClosedForm(AbstractMethod[_State]):
    """One prox, for f(ξ) = ½ Σ curvature · ξ² − ⟨pull, ξ⟩."""

    law: AbstractLaw | Parabolic
    curvature: Array
    pull: Array

    def init(self, params: Array | None) -> _State:
        start = jnp.zeros_like(self.pull) if params is None else params
        return _State(start, jnp.full((), jnp.inf, start.dtype))

    def step(self, state: _State) -> _State:
        negligible = jnp.finfo(self.pull.dtype).eps ** 2
        curvature = jnp.where(self.curvature > 0, self.curvature, negligible)
        minimiser = self.law.prox(self.pull / curvature, 1 / curvature)
        return _State(minimiser, 0 * jnp.max(abs(minimiser)))  # NaN if anything overflowed.

    @property
    def linearises(self) -> bool:
        return True

    def linearised(self, state: _State, law: Parabolic, fit: LeastSquares) -> "ClosedForm":
        return ClosedForm(law, self.curvature, fit.adjoint(fit.target))


def closed_form(law: AbstractLaw, fit: LeastSquares) -> ClosedForm | None:
    """The method, if the data observe each cell directly and Bᵀ B is diagonal."""
    expansion, filterings = fit.synthesis.as_expansion(), fit.filterings()
    if expansion is None or not expansion.square or filterings is None:
        return None
    if any(convolution is not None for convolution, _ in filterings):
        return None
    precision = sum(gain**2 for _, gain in filterings)
    if jnp.ndim(precision) and not isinstance(expansion.basis, Cells):
        return None
    return ClosedForm(law, precision * expansion.scales**2, fit.adjoint(fit.target))
