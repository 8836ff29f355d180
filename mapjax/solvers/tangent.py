"""The optimality condition in primal–dual form, and the solve of its linearisation.

With the Lagrangian

    L(ξ, w) = ⟨w, errors(ξ)⟩ − ½ ‖w‖² + rest(ξ) + Σ energy(ξᵢ),

a minimiser and its whitened errors w make ∇L vanish. With B the Jacobian of the errors, and H the
Hessian in ξ of the terms before the energy, the Hessian of L gives

    (H + curvature) dξ + Bᵀ dw = pull,        B dξ − dw = b,

which is again a problem of the same form, with a parabolic law and the target b. So the method that
found ξ also finds dξ. Keeping w and b apart from ξ and the pull matters in float32, where
eliminating them would multiply the rounding by the condition number of Bᵀ B.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .conjugate_gradients import ConjugateGradients
from .data_term import DataTerm
from .loop import Limits, Run, advance
from .method import AbstractMethod, dot, quotient, square_norm
from .parabolic import Parabolic
from .preconditioners import cholesky, equilibrate
from .probing import probed_inverse
from .problem import tabulate
from .solution import Status

_FEW = 256  # Up to so many unknowns, a factorisation is the fastest solve as well as the surest.


class Change(NamedTuple):
    """A solution of the linearised condition."""

    coefficients: Array
    multiplier: Array
    found: Bool[Array, ""]
    steps: Int[Array, ""]


class _Metric(eqx.Module):
    """The Hessian of f, as a `block` on the chosen coefficients and a `diagonal` on the rest."""

    diagonal: Array
    chosen: Int[Array, " k"] | None = None
    block: Float[Array, "k k"] | None = None
    known: Callable[[Array], Array] | None = None
    """The `inverse` under a Gaussian prior, where one is to be had."""

    def inverse(self, curvature: Array) -> Callable[[Array], Array]:
        """An approximation to (Hessian + curvature)⁻¹, which is zero where that is infinite."""
        if self.known is not None:
            return self.known
        inverse = quotient(jnp.ones_like(curvature), self.diagonal + curvature)
        if self.block is None:
            return lambda x: inverse * x
        root = jnp.sqrt(inverse.ravel()[self.chosen])
        shift = jnp.where(root > 0, curvature.ravel()[self.chosen] * root**2, 1)
        solve = cholesky(root[:, None] * self.block * root, shift)

        def product(x: Array) -> Array:
            exact = root * solve(root * x.ravel()[self.chosen])
            return (inverse * x).ravel().at[self.chosen].set(exact).reshape(x.shape)

        return product


class Tangent(eqx.Module):
    """Solves the linearised condition, by the problem's own method if that can, or else by CG."""

    data: DataTerm
    means: tuple[AbstractMethod, Any] | _Metric
    """That method with its last state, or what preconditions CG."""

    def __init__(
        self, data: DataTerm, method: AbstractMethod, state: Any, multiplier: Array, slope: Array
    ):
        self.data, problem, point = data, data.problem, state.candidate
        few = point.size <= _FEW and not (problem.law.quadratic and data.fit is not None)
        if method.linearises and not few:
            self.means = method, state
            return

        fit, rest = data.linearised(point, multiplier, multiplier)

        def hessian(x: Array) -> Array:
            return rest(x) + fit.adjoint(fit(x))

        rows = fit.target.size
        if few or (method.has_few_data and not problem.law.quadratic):
            # A unique minimiser has no more coefficients off their kinks than there are data.
            count = min(point.size, _FEW if few else rows + max(rows // 4, 64))
            chosen = lax.top_k(abs(slope).ravel(), count)[1]
            block = tabulate(
                lambda x: hessian(x.reshape(point.shape)).ravel()[chosen],
                chosen,
                point.size,
                max(point.size, rows),
                point.dtype,
            )
            sizes = abs(block.diagonal())
            diagonal = jnp.full(point.size, jnp.median(sizes)).at[chosen].set(sizes)
            self.means = _Metric(diagonal.reshape(point.shape), chosen, block)
        elif problem.law.quadratic:
            known = method.preconditioner(state)
            # With few data, scaling would spread the cluster of eigenvalues at 1.
            if known is None and not method.has_few_data:
                known = probed_inverse(hessian, problem.synthesis, point)
            self.means = _Metric(jnp.zeros_like(point), known=known)
        else:
            self.means = _Metric(equilibrate(hessian, problem.synthesis, point))

    @property
    def rounding(self) -> Array | int:
        """The curvature that each coefficient could owe to rounding alone."""
        if not isinstance(self.means, _Metric):
            return 0
        return 10 * jnp.finfo(self.means.diagonal.dtype).eps * self.means.diagonal

    def solve(
        self,
        point: tuple[Array, Array],
        curvature: Array,
        pull: Array,
        target: Array,
        limits: Limits,
        wanted: Bool[Array, ""],
    ) -> Change:
        """(dξ, dw) at `point`, unless it is not `wanted`."""
        pull = jnp.where(curvature < jnp.inf, pull, 0)
        unit = jnp.maximum(jnp.max(abs(pull)), jnp.max(abs(target), initial=0))
        unit = jnp.where(unit == 0, 1, unit)
        fit, rest = self.data.linearised(*point, target / unit)
        # The excess keeps the objective off zero, where no error would be small beside it.
        constant = square_norm(fit.target) * (0.5 + 50 * jnp.finfo(pull.dtype).eps)
        law = Parabolic(curvature, pull / unit, constant)

        def stiffness(x: Array) -> Array:
            return rest(x) + law.force(x)

        if isinstance(self.means, _Metric):
            precondition = self.means.inverse(curvature)
            method: Any = ConjugateGradients(fit, precondition, False, law.pull, stiffness)
        else:
            method = self.means[0].linearised(self.means[1], law, fit)
        run = Run.start(method.init(None), wanted)
        run = advance(method.transformation(), run, limits, limits.max_steps)
        change, multiplier = run.state.candidate, method.multiplier(run.state, fit)
        found = run.status(limits) == Status.CONVERGED.value
        if isinstance(self.means, _Metric):  # What only rounding keeps finite is no solution.
            energy = square_norm(multiplier + fit.target) + dot(change, stiffness(change))
            found &= energy >= dot(self.rounding * change, change) / 2
        return Change(unit * change, unit * multiplier, found, run.steps)
