"""Minimising a model by one of the methods for linear problems."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Scalar

from ...priors.laws import AbstractLaw
from ...priors.synthesis import AbstractSynthesis
from ..conjugate_gradients import ConjugateGradients
from ..descent import Descent
from ..loop import Limits, Run, advance
from ..method import AbstractMethod, State, square_norm
from ..preconditioners import equilibrate
from ..probing import probed_inverse
from ..proximal import ProximalGradient, hessian_near
from ..quasi_newton import LBFGS
from .model import AbstractStep, Guidance, Model, Proposal, hidden_by
from .terms import Kinks

_FORCING = 0.2  # Of the residual, by one model.
_FIRST_STEPS = 100
_MOST_STEPS = 50_000


def minimised(
    method: AbstractMethod, state: State, model: Model, guidance: Guidance, usual: Array | int
) -> tuple[Run, Scalar]:
    """A run that goes a little beyond the outer residual, and the excess that it leaves.

    A method that starts afresh has not yet seen the slow directions, and its residual is too low.
    So near the end it takes half the `usual` steps in any case, and only such a run may end a
    solve. Further off, where a model is soon replaced, the steps may only double.
    """
    wanted = jnp.fmax(_FORCING**2 * guidance.expected, guidance.enough / 4)
    tol = jnp.fmin(jnp.sqrt(wanted / model.magnitude), _FORCING)
    plateau = jnp.fmin(1.5 * jnp.sqrt(guidance.enough / model.magnitude), _FORCING)
    near = guidance.expected < 1e3 * guidance.enough
    most = jnp.minimum(_FIRST_STEPS + jnp.where(near, 10, 2) * usual, _MOST_STEPS)
    least = near * jnp.minimum(usual // 2, _MOST_STEPS // 20)
    limits, run = Limits(tol, plateau, most), Run.start(state, jnp.array(True))
    run = advance(method.transformation(), run, limits, most, least)
    left = jnp.minimum(run.state.residual, 1) ** 2 * model.magnitude
    return run, jnp.maximum(left, ~near * 5 * guidance.enough)


class Conjugate(AbstractStep[Array]):
    """For a Gaussian prior. It remembers the most steps that it has taken."""

    damps: ClassVar[bool] = False

    synthesis: AbstractSynthesis

    def memory(self, point: Array, errors: Array, kinks: Kinks) -> Array:
        return jnp.int32(0)

    def propose(self, model: Model, memory: Array, guidance: Guidance) -> tuple[Proposal, Array]:
        x, jacobian = model.point, model.jacobian
        fit = eqx.tree_at(lambda fit: fit.target, jacobian, jacobian(x) - model.errors)
        inverse = probed_inverse(lambda d: jacobian.adjoint(jacobian(d)), self.synthesis, x)
        method = ConjugateGradients(fit, inverse)
        run, left = minimised(method, method.init(x), model, guidance, memory)
        point = run.state.candidate
        return Proposal(point, jacobian(point - x), left), jnp.maximum(memory, run.steps)


class _Shifted(eqx.Module):
    """A law as a function of the move from `point`."""

    law: AbstractLaw
    point: Array

    @property
    def quadratic(self) -> bool:
        return self.law.quadratic

    @property
    def sparse(self) -> bool:
        return self.law.sparse

    def energy(self, move: Array) -> Scalar:
        return self.law.energy(self.point + move)

    def slope(self, move: Array, towards: Array) -> Array:
        """Within the rounding of the sum, across which a law that is nearly kinked turns far."""
        x, rounding = self.point + move, 2 * jnp.finfo(move.dtype).eps * abs(self.point)
        ends = (self.law.slope(end, towards) for end in (x - rounding, x + rounding))
        return jnp.clip(towards, *ends)

    def prox(self, move: Array, step: Array) -> Array:
        target = self.point + move
        z = self.law.prox(target, step)
        slight = abs(z - target) < abs(target) / 100  # Then the slope is the more precise.
        return jnp.where(slight, move - step * self.law.slope(z, z), z - self.point)


class _Damped(eqx.Module):
    """A model, in the form of a `Problem` in the move.

    Without momentum, the first steps would be lost in the rounding of the point itself.
    """

    model: Model
    damping: Scalar

    @property
    def law(self) -> _Shifted:
        return _Shifted(self.model.law, self.model.point)

    def smooth(self, move: Array) -> Scalar:
        model = self.model
        total = model.squares(model.errors + model.jacobian(move))
        total += self.damping * square_norm(move) / 2
        return total if model.plain is None else total + model.plain(model.point + move)

    def magnitude(self, smooth: Scalar, energy: Scalar) -> Scalar:
        return self.model.magnitude + jnp.finfo(energy.dtype).eps


class Direct(AbstractStep[tuple[Array, Array]]):
    """For any law and any plain function, by FISTA or, if the law is Gaussian, by L-BFGS.

    It remembers FISTA's metric, and the most steps that it has taken.
    """

    synthesis: AbstractSynthesis

    def memory(self, point: Array, errors: Array, kinks: Kinks) -> tuple[Array, Array]:
        return jnp.ones_like(point), jnp.int32(0)

    def propose(
        self, model: Model, memory: tuple[Array, Array], guidance: Guidance
    ) -> tuple[Proposal, tuple[Array, Array]]:
        x, still, (metric, usual) = model.point, jnp.zeros_like(model.point), memory
        problem: Any = _Damped(model, guidance.damping)
        method: AbstractMethod
        if model.law.quadratic:
            method = Descent(LBFGS, problem, still)
        else:
            metric = lax.cond(
                guidance.expected > model.magnitude / 30,
                lambda: equilibrate(hessian_near(problem, still), self.synthesis, x),
                lambda: metric,
            )
            method = ProximalGradient(problem, metric)
        run, left = minimised(method, method.init(still), model, guidance, usual)
        point = x + run.state.candidate
        left += hidden_by(guidance.damping, x, point)
        proposal = Proposal(point, model.jacobian(point - x), left)
        return proposal, (metric, jnp.maximum(usual, run.steps))
