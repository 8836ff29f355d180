"""Over-relaxed ADMM with an exact linear solve and a penalty that sets itself."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from ..priors.laws import AbstractLaw
from ..transforms import AbstractBasis, Cells
from .frames import dense_quadratic, filtered_quadratic
from .method import AbstractMethod, residual_of, square_norm
from .parabolic import Parabolic
from .problem import LeastSquares
from .quadratic import Either, Quadratic

# A start is taken to stand for this many steps, in judging how much progress is to come.
_WARM_STEPS = 40


class _State(NamedTuple):
    candidate: Array
    residual: Scalar
    shift: Array
    iterate: Any
    penalty: Scalar
    steps: Scalar


class ADMM(AbstractMethod[_State]):
    """Minimises energy(ξ) + quadratic(T u), where u = basis⁻¹(scales · ξ).

    In Douglas and Rachford's form, with penalty ρ and relaxation α, a step is

        z ← prox of energy / ρ, at z + Tᵀ (s − T z)       exact zeros come from here
        X ← prox of quadratic / ρ, at 2 T z − s            a division
        s ← s + α (X − T z).

    If T keeps lengths, the first line is the exact prox at Tᵀ s. If it shortens them, this is the
    same method on a longer frame whose other coordinates the quadratic ignores. X − T z is the
    subgradient of the objective at z, preconditioned by Hessian + ρ, so it gives the residual.
    """

    law: AbstractLaw | Parabolic
    basis: AbstractBasis
    scales: Array
    quadratic: Quadratic | Either
    penalty: Scalar
    """The first one."""
    dense: bool = eqx.field(static=True)
    """With few precise data the problem is nearly a linear programme, which has plateaus."""

    @property
    def is_dense(self) -> bool:
        return self.dense

    @property
    def linearises(self) -> bool:
        return not self.dense

    def linearised(self, state: _State, law: Parabolic, fit: LeastSquares) -> Any:
        return filtered_admm(law, fit, state.penalty)

    @property
    def _cautious(self) -> bool:
        """Whether there are plateaus, and no polish will follow to get past them."""
        return self.dense and not self.law.sparse

    def init(self, params: Array | None) -> _State:
        zeros, penalty = jnp.zeros(self.basis.shape, self.scales.dtype), self.penalty
        if params is None:
            params, shift, iterate, steps = zeros, zeros, self.quadratic.cold(zeros, penalty), 0
        else:
            u = self.basis.inverse(self.scales * params)
            # Too low a penalty spoils a good start, and too high a one hides its faults.
            penalty, steps = (0.2 if self._cautious else 6) * penalty, _WARM_STEPS
            gradient = self.scales * self.basis.forward(self.quadratic.gradient(u, penalty))
            slope = self.law.slope(params, -gradient)
            shift = slope / self.scales / penalty
            subgradient = self.basis.inverse((slope + gradient) / self.scales)
            iterate = self.quadratic.warm(u, subgradient, penalty)
        zero = jnp.zeros_like(penalty)
        return _State(params, zero + jnp.inf, shift, iterate, penalty, zero + steps)

    def step(self, state: _State) -> _State:
        scales, previous = self.scales, state.candidate
        candidate = self.law.prox(previous + state.shift / scales, 1 / (state.penalty * scales**2))
        moved = square_norm(scales * (candidate - previous))
        shift, iterate, penalty, report = self.quadratic.step(
            self.basis.inverse(scales * candidate), state.iterate, state.penalty, moved, state.steps
        )
        # Progress that is still to come takes about as many steps as have been taken.
        caution = 30 if self._cautious else 1
        gap = report.stiff_gap + report.soft_gap * caution * (2 + state.steps / 4)
        residual = residual_of(gap, abs(report.misfit + self.law.energy(candidate)))
        residual = jnp.where(residual == jnp.inf, state.residual, residual)
        shift = self.basis.forward(shift)
        return _State(candidate, residual, shift, iterate, penalty, state.steps + 1)


def filtered_admm(
    law: AbstractLaw | Parabolic, fit: LeastSquares, penalty: Scalar | None = None
) -> ADMM | None:
    """The method, if S is an orthonormal basis with scales and the data are filtered values."""
    expansion = fit.synthesis.as_expansion()
    if expansion is None or not expansion.square:
        return None
    unit = jnp.max(expansion.scales)  # Dividing it out frees every quantity from the user's units.
    quadratic = filtered_quadratic(fit, unit)
    if quadratic is None:
        return None
    scales = expansion.scales / unit
    penalty = _first_penalty(law, scales, quadratic) if penalty is None else penalty
    return ADMM(law, expansion.basis, scales, quadratic, penalty, dense=False)


def dense_admm(law: AbstractLaw, fit: LeastSquares) -> ADMM:
    """The method for few data or few unknowns.

    It measures ξ itself, so its steps converge to those of a limit as the grid is refined.
    """
    cells, one, quadratic = Cells(fit.synthesis.size), jnp.ones((), fit.dtype), dense_quadratic(fit)
    return ADMM(law, cells, one, quadratic, _first_penalty(law, one, quadratic), dense=True)


def _first_penalty(
    law: AbstractLaw | Parabolic, scales: Array, quadratic: Quadratic | Either
) -> Scalar:
    """Well below the prior's curvature at the size of the noise."""
    scale = jnp.mean(scales)
    noise = (quadratic.mean_curvature() + jnp.finfo(scales.dtype).eps ** 2) ** -0.5
    return law.slope(noise / scale, noise) / (6 * scale * noise)
