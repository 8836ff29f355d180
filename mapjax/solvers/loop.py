"""The one loop: stopping and status for every method."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int, Scalar

from .batching import in_turn_on_cpu
from .method import State
from .solution import Status

_LOCKSTEP_BELOW = 1024  # With fewer unknowns, a step is mostly overhead, which a batch shares.


class Limits(NamedTuple):
    """When to stop."""

    tol: Scalar
    fallback: Scalar
    """The residual that suffices once rounding keeps it from falling further."""
    max_steps: Int[Array, ""]


class Run(NamedTuple):
    """A method's state, with what the loop has seen of it."""

    state: State
    valid: Bool[Array, ""]
    steps: Int[Array, ""]
    record: Scalar
    """The residual when it last fell clearly."""
    record_step: Int[Array, ""]
    """The last step at which it did, or at which the state saw that it was `gaining`."""

    @staticmethod
    def start(state: State, valid: Array) -> "Run":
        """A run that has taken no step."""
        zero = jnp.zeros((), jnp.int32)
        return Run(state, valid, zero, state.residual, zero)

    def status(self, limits: Limits) -> Int[Array, ""]:
        """Why the run has ended, or MAX_STEPS if nothing else has ended it."""
        residual, idle = self.state.residual, self.steps - self.record_step
        stride = stride_of(self.state)
        settled = (residual <= limits.fallback) & (idle > 2 + 18 // stride + self.record_step // 2)
        # Well above rounding, a long plateau is more likely a hard problem than a dead end.
        near_rounding = residual < 1e4 * jnp.finfo(residual.dtype).eps
        near_rounding |= getattr(self.state, "jitters", False)
        patience = jnp.where(
            near_rounding,
            300 // stride + 2 * self.record_step,
            5000 // stride + 10 * self.record_step,
        )
        reasons = {
            Status.INVALID: ~self.valid,
            Status.NOT_FINITE: jnp.isnan(residual),
            Status.CONVERGED: (residual <= limits.tol) | settled,
            Status.STALLED: idle > patience,
        }
        status = jnp.int32(Status.MAX_STEPS.value)
        for reason, applies in reversed(reasons.items()):
            status = jnp.where(applies, reason.value, status)
        return status


def advance(
    method: optax.GradientTransformationExtraArgs,
    run: Run,
    limits: Limits,
    until: ArrayLike,
    least: ArrayLike = 0,
) -> Run:
    """Take the `least` steps, and more until the run ends or has taken `until` of them."""

    def going(run: Run) -> Array:
        unfinished = run.status(limits) == Status.MAX_STEPS.value
        return (unfinished | (run.steps < least)) & (run.steps < until)

    def step(run: Run) -> Run:
        _, state = method.update(None, run.state, run.state.candidate, tol=limits.tol)
        steps, better = run.steps + 1, state.residual < 0.9 * run.record
        record = jnp.where(better, state.residual, run.record)
        better |= getattr(state, "gaining", False)
        return Run(state, run.valid, steps, record, jnp.where(better, steps, run.record_step))

    loop = functools.partial(lax.while_loop, going, step)
    small = run.state.candidate.size < getattr(run.state, "lockstep_below", _LOCKSTEP_BELOW)
    return loop(run) if small else in_turn_on_cpu(loop, run)


def stride_of(state: State) -> int:
    """How many ordinary steps one step stands for, if it holds a whole inner solve."""
    return getattr(state, "stride", 1)
