"""What a solve returns."""

import enum
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Scalar

from ..inputs import is_traced
from ..summaries import summary


class Status(enum.IntEnum):
    """Why a solve stopped. `Solution.status` holds one of these as an integer array."""

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    NOT_FINITE = 3
    INVALID = 4
    UNVERIFIED = 5

    @property
    def advice(self) -> str:
        """What happened, and what to do about it."""
        return _ADVICE[self]


_ADVICE = {
    Status.CONVERGED: "The residual is within the tolerance.",
    Status.MAX_STEPS: "The solve ran out of steps. Raise `max_steps`, or continue from the last "
    "iterate with `init=`.",
    Status.STALLED: "The residual has stopped falling. Rounding may hide so small an error: use "
    "float64, raise `tol`, or put a large offset of the data into the prior's `mean`. Otherwise Φ "
    "is not smooth, or the optimiser's steps do not suit it.",
    Status.NOT_FINITE: "The objective or its gradient is NaN or inf. Start with `init=` where Φ is "
    "finite, check that Φ is bounded below, or lower the optimiser's learning rate. For Darcy flow "
    "under a very high contrast, float64 is needed.",
    Status.INVALID: "A parameter or a datum is invalid. An eager `solve` names it.",
    Status.UNVERIFIED: "Newton's method could not confirm the minimiser and its zeros. Use float64 "
    "or a smaller `tol`. Otherwise the point is a saddle, or Φ has no second derivative there.",
}


class Memory(NamedTuple):
    """What a solve by splitting leaves for one that starts from its solution."""

    duals: list[Array]
    growth: Array
    """Of each penalty, beside its first value."""


class History(NamedTuple):
    """The residual after some of the steps. It is inf where a method had no estimate yet."""

    steps: np.ndarray
    residuals: np.ndarray


class Solution(eqx.Module):
    """The result of `solve`.

    Attributes:
        value: The MAP estimate u.
        coefficients: Those of u − mean: wavelet coefficients for a Besov prior, the values
            themselves for a Laplace prior, those in its basis for a Cauchy prior, and standard
            normal ones for Gaussian priors. A prior without draws gives u − mean itself.
        objective: I(u), computed from the coefficients.
        residual: The square root of the estimated excess of I over its minimum, relative to I.
        steps: How many steps the method took.
        status: A `Status`.
        local: True if I is not known to be convex, so that `value` is only a local minimiser.
        history: The residuals on the way, if they were asked for.
    """

    value: Array
    coefficients: Array
    objective: Scalar
    residual: Scalar
    steps: Int[Array, ""]
    status: Int[Array, ""]
    local: Bool[Array, ""]
    memory: Memory | None = eqx.field(default=None, repr=False)
    history: History | None = eqx.field(default=None, repr=False)

    @staticmethod
    def of(
        results: tuple[Array, Array, Scalar],
        residual: Scalar,
        steps: Array,
        status: Array,
        local: Array,
        poison: bool,
        memory: Memory | None = None,
    ) -> "Solution":
        """With an objective that is not finite as a failure. If `poison`, a failure gives NaN."""
        broken = (status == Status.CONVERGED.value) & ~jnp.isfinite(results[2])
        status = jnp.where(broken, Status.NOT_FINITE.value, status)
        kept = (status == Status.CONVERGED.value) | (not poison)
        value, coefficients, objective = (jnp.where(kept, x, jnp.nan) for x in results)
        return Solution(value, coefficients, objective, residual, steps, status, local, memory)

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the residual came within the tolerance."""
        return self.status == Status.CONVERGED.value

    def __repr__(self) -> str:
        if is_traced(self) or jnp.shape(self.status) != ():
            return summary(self)
        ending = Status(int(self.status)).name + (
            " to a local minimiser" * bool(self.local & self.converged)
        )
        return (
            f"Solution({ending} after {self.steps} steps, objective={self.objective:.6g}, "
            f"residual={self.residual:.1e}, value={summary(self.value)})"
        )


class SolveError(RuntimeError):
    """A solve did not converge. `solution` holds its last iterate, and the reason."""

    def __init__(self, solution: Solution):
        super().__init__(solution)
        self.solution = solution

    def __str__(self) -> str:
        status, steps = Status(int(self.solution.status)), int(self.solution.steps)
        residual = float(self.solution.residual)
        return f"No convergence after {steps} steps (residual {residual:.1e}). {status.advice}"


class SolveInterrupt(KeyboardInterrupt):
    """Ctrl-C has stopped a solve. `solution` holds its last iterate."""

    def __init__(self, solution: Solution):
        super().__init__(solution)
        self.solution = solution

    def __str__(self) -> str:
        return (
            f"KeyboardInterrupt after {self.solution.steps} steps. To go on, pass this exception's "
            "`solution` as `init`. In a notebook, that is `sys.last_value.solution`."
        )
