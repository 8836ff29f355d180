"""Conjugate gradients on a Gaussian prior's models, with what earlier models have taught.

With few data the Hessian is the identity but in a few directions, and each must be found once. On a
parabola, L-BFGS with exact steps is the method of conjugate gradients. In that form it keeps its
directions conjugate in float32, and those of one model precondition the next.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Scalar

from ..method import dot, quotient
from ..secants import Secants
from .model import AbstractStep, Guidance, Model, Proposal
from .terms import Kinks

_FORCING = 0.1  # What may be left, beside what has been gained.
_STALE = 2  # A change in J beyond which old directions do more harm than good. The prior's J is 1.
_MOST_STEPS = 2000


class _Memory(NamedTuple):
    secants: Secants
    drift: Scalar
    """How much J has changed since the oldest of them."""


class _Search(NamedTuple):
    proposal: Proposal
    descent: Array
    direction: Array
    gain: Scalar
    secants: Secants
    steps: Array


class Recycling(AbstractStep[_Memory]):
    """Keeps at most `room` directions."""

    damps: ClassVar[bool] = False

    room: int = eqx.field(static=True)

    def memory(self, point: Array, errors: Array, kinks: Kinks) -> _Memory:
        return _Memory(Secants.empty(self.room, point), jnp.zeros((), point.dtype))

    def preconditioner(self, memory: _Memory) -> Callable[[Array], Array]:
        return Partial(Secants.solve, memory.secants)

    def propose(
        self, model: Model, memory: _Memory, guidance: Guidance
    ) -> tuple[Proposal, _Memory]:
        drift, jacobian = memory.drift + guidance.drift, model.jacobian
        secants = memory.secants._replace(seen=memory.secants.seen * (drift < _STALE))

        def going(now: _Search) -> Array:
            left = now.proposal.left
            wanted = (left > _FORCING * now.gain) & (left + now.gain > guidance.enough / 100)
            return wanted & (now.steps < _MOST_STEPS)

        def step(now: _Search) -> _Search:
            image = jacobian(now.direction)
            pushed = now.direction + jacobian.adjoint(image)
            slope = dot(now.descent, now.direction)
            length = quotient(slope, dot(now.direction, now.direction) + dot(image, image))
            descent, gained = now.descent - length * pushed, length * slope / 2
            secants = now.secants.extended(now.direction, pushed)
            direction = secants.solve(descent)
            # Gauss–Radau quadrature bounds what is left, since no eigenvalue is much below 1.
            point, total, left, _ = now.proposal
            left = 1 / (2 / abs(dot(descent, direction)) + 1 / jnp.maximum(left - gained, gained))
            proposal = Proposal(point + length * now.direction, total + length * image, left)
            return _Search(proposal, descent, direction, now.gain + gained, secants, now.steps + 1)

        descent = -(model.gradient + model.point)
        direction = secants.solve(descent)
        start = Proposal(
            model.point, jnp.zeros_like(model.errors), abs(dot(descent, direction)) / 2
        )
        first = _Search(start, descent, direction, jnp.zeros_like(drift), secants, jnp.int32(0))
        last = lax.while_loop(going, step, first)
        return last.proposal, _Memory(last.secants, jnp.where(drift < _STALE, drift, 0))
