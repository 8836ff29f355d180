"""Many solves with one Hessian H = I + Bᵀ B, by the method that `solve` would choose."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ...draws import random_signs
from ...solvers.choice import choose
from ...solvers.loop import Limits, Run, advance
from ...solvers.method import AbstractMethod
from ...solvers.parabolic import Parabolic
from ...solvers.problem import LeastSquares, Problem
from ...solvers.solution import Status
from ...transforms import Trigonometric

_FEW = 64
_LOOSEST = 3e-3
_MOST_STEPS = 100_000

NO_CONVERGENCE = (
    "The posterior's Hessian could not be inverted. Either `solution` is no minimiser, or rounding "
    "hides the answer: use float64."
)


class Refitter(eqx.Module):
    """Holds the preconditioner, which costs about as much to build as to use."""

    fit: LeastSquares
    method: AbstractMethod

    def __init__(self, problem: Problem):
        self.fit, self.method = problem.least_squares(), choose(problem, None, None)  # type: ignore[assignment]

    @eqx.filter_jit
    def __call__(self, pull: Array, target: Any, tol: Any, start: Array) -> tuple[Array, Array]:
        """x = H⁻¹ (pull + Bᵀ target), and B x − target. A failure gives NaN."""
        fit = eqx.tree_at(lambda fit: fit.target, self.fit, target)
        law = Parabolic(jnp.ones_like(pull), pull, jnp.zeros((), pull.dtype))
        method = self.method.linearised(self.method.init(None), law, fit)
        limits = Limits(tol, jnp.maximum(tol, _LOOSEST), jnp.int32(_MOST_STEPS))
        run = Run.start(method.init(start), jnp.array(True))
        run = advance(method.transformation(), run, limits, limits.max_steps)
        found = run.status(limits) == Status.CONVERGED.value
        return jnp.where(found, run.state.candidate, jnp.nan), method.multiplier(run.state, fit)

    def tolerance(self, excess: float) -> np.ndarray:
        """The `tol` that leaves at most this excess, for a pull and a target of white noise.

        A relative one would let the few smoothest directions go unsolved among millions, and they
        can hold most of the variance.
        """
        size = (self.fit.rows + self.fit.columns) / 2
        return np.array(min(math.sqrt(excess / size), _LOOSEST), self.fit.dtype)

    def probes(self, keys: PRNGKeyArray) -> list[Array]:
        """A `probe` for each key, or with few coefficients a set whose mean z zᵀ is exactly I."""
        count = self.fit.columns
        if count > _FEW:
            return [self.probe(key) for key in keys]
        units = math.sqrt(count) * np.eye(count, dtype=self.fit.dtype)
        return [jnp.asarray(unit.reshape(self.fit.size)) for unit in units]

    @eqx.filter_jit
    def probe(self, key: PRNGKeyArray) -> Array:
        """A z with E z zᵀ = I, made of random signs in a basis in which H is nearly diagonal.

        The diagonal then adds nothing to the variance of zᵀ f(H) z. Under a padded prior, such a
        basis is the cosines of the window and the cells outside it.
        """
        fit, keys = self.fit, jax.random.split(key)
        signs = random_signs(keys[1], fit.size, fit.dtype)
        expansion = fit.synthesis.as_expansion()
        if expansion is None or expansion.square:
            return signs
        window = Trigonometric(expansion.window, "neumann")
        inside = window.inverse(random_signs(keys[0], window.shape, fit.dtype))
        return expansion.basis.forward(
            jax.lax.dynamic_update_slice(signs, inside, (0,) * signs.ndim)
        )
