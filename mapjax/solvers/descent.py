"""Any optax optimiser as a method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Scalar

from ..draws import normals
from ..likelihoods.base import is_anchored
from .method import AbstractMethod, dot, off_ridge, quotient, residual_of, square_norm
from .preconditioners import band_mean, equilibrate
from .probing import near_inverse
from .problem import Problem
from .proximal import hessian_near
from .quasi_newton import LBFGS
from .trail import Mark, Trail

_PROBE_AFTER = 64  # Steps. A probe costs about as much as a dozen.


class _Assessment(NamedTuple):
    candidate: Array
    mark: Mark
    local: Scalar
    """What one gradient step would gain."""
    bound: Scalar | float
    """On the excess of the objective."""


class _Direct(eqx.Module):
    """The optimiser's variables are ξ."""

    problem: Problem

    def variables(self, coefficients: Array) -> Array:
        return coefficients

    def objective(self, variables: Array) -> Scalar:
        return self.problem.smooth(variables) + self.problem.law.energy(variables)

    def assess(self, variables: Array, gradient: Array, softness: Scalar) -> _Assessment:
        gain = square_norm(gradient) / 2
        # Only a Gaussian prior gives every direction a curvature of at least 1.
        bound = gain if self.problem.law.quadratic else jnp.inf
        return _Assessment(variables, Mark(variables, gradient), softness * gain, bound)


class _Factored(eqx.Module):
    """ξ = size · a · b. Since abs(a b) = min ½ (a² + b²), the ℓ¹ problem becomes a smooth one.

    `size` makes a and b of order 1, so that usual learning rates suit them. The candidate is one
    proximal gradient step from ξ, which makes its zeros exact.
    """

    problem: Problem
    size: Array
    metric: Array

    def __init__(self, problem: Problem, start: Array):
        self.problem = problem
        hessian, here = hessian_near(problem, start), jax.grad(problem.smooth)(start)
        metric = equilibrate(hessian, problem.synthesis, start)

        def power_step(_: int, state: tuple[Array, Scalar]) -> tuple[Array, Scalar]:
            direction = state[0] / jnp.max(abs(state[0]))
            image = hessian(direction) / metric
            return image, jnp.sqrt(dot(metric * image, image) / dot(metric * direction, direction))

        guess = normals(jax.random.key(0), start.shape, start.dtype)
        _, largest = lax.fori_loop(0, 20, power_step, (guess, jnp.ones((), start.dtype)))
        self.metric = metric * jnp.where(largest > 1, 1.1 * largest, 1.1)
        squares = (start - here / self.metric) ** 2
        typical = jnp.mean(squares)
        self.size = jnp.sqrt(
            jnp.maximum(band_mean(problem.synthesis, squares), typical) + (typical == 0)
        )

    def variables(self, coefficients: Array) -> Array:
        product = coefficients / self.size
        first = jnp.sqrt(abs(product) + 0.1)  # a = b = 0 is a saddle, which nothing leaves.
        return jnp.stack([first, product / first])

    def objective(self, variables: Array) -> Scalar:
        a, b = variables
        return self.problem.smooth(self.size * a * b) + dot(self.size, a * a + b * b) / 2

    def assess(self, variables: Array, gradient: Array, softness: Scalar) -> _Assessment:
        point = self.size * variables[0] * variables[1]
        step = jax.grad(self.problem.smooth)(point) / self.metric
        candidate = self.problem.law.prox(point - step, 1 / self.metric)
        slope = self.metric * (point - candidate)
        return _Assessment(
            candidate, Mark(point, slope), dot(slope, point - candidate) / 2, jnp.inf
        )


class _State(NamedTuple):
    candidate: Array
    residual: Scalar
    variables: Array
    value: Scalar
    gradient: Array
    inner: Any
    softness: Scalar
    """The inverse of the curvature along the last step."""
    trail: Trail
    inverse: Callable[[Array], Array] | None
    """Nearly that of the Hessian, as it was when last probed."""


class Descent(AbstractMethod[_State]):
    """Runs an optax optimiser on a smooth form of the objective."""

    optimiser: optax.GradientTransformation = eqx.field(static=True)
    form: _Direct | _Factored
    probes: bool = eqx.field(static=True)
    """Whether to find a preconditioner, which only `LBFGS` takes."""

    def __init__(
        self,
        optimiser: optax.GradientTransformation,
        problem: Problem,
        start: Array,
        probes: bool = False,
    ):
        self.optimiser, self.probes = optimiser, probes
        self.form = _Factored(problem, start) if problem.law.sparse else _Direct(problem)

    def preconditioner(self, state: _State) -> Callable[[Array], Array] | None:
        return near_inverse(self.form.problem, state.candidate) if self.probes else None

    def init(self, params: Array | None) -> _State:
        start = self.form.problem.zeros() if params is None else params
        variables = self.form.variables(start)
        value, gradient = jax.value_and_grad(self.form.objective)(variables)
        if params is None:
            perfect = is_anchored(self.form.problem.potential) & (value == 0)
            stuck = jnp.any(gradient == 0) & ~perfect
            variables = jnp.where(stuck, off_ridge(variables, gradient), variables)
            value, gradient = lax.cond(
                stuck,
                lambda: jax.value_and_grad(self.form.objective)(variables),
                lambda: (value, gradient),
            )
        softness = jnp.ones_like(value)
        _, mark, _, bound = self.form.assess(variables, gradient, softness)
        residual = self._residual(bound * softness, start, value) + 0 * square_norm(gradient)
        # An optimiser's state may start with weakly typed scalars; a loop needs the settled types.
        inner = self.optimiser.init(variables)
        settled = jax.eval_shape(self._update, variables, value, gradient, inner, None)[1]
        inner = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), inner, settled)
        trail = Trail.at(mark)
        state = _State(start, residual, variables, value, gradient, inner, softness, trail, None)
        inverse = eqx.filter_eval_shape(self.preconditioner, state)
        return state._replace(inverse=jax.tree.map(jnp.zeros_like, inverse))

    def step(self, state: _State) -> _State:
        inverse = state.inverse and self._refreshed(state)
        here = state.variables, state.value, state.gradient
        updates, inner = self._update(*here, state.inner, inverse)
        variables = state.variables + updates.astype(state.variables.dtype)
        if self.optimiser is LBFGS:  # Its line search has just evaluated this point.
            value, gradient = optax.tree.get(inner, "value"), optax.tree.get(inner, "grad")
        else:
            value, gradient = jax.value_and_grad(self.form.objective)(variables)
        change = gradient - state.gradient
        softness = quotient(abs(dot(change, variables - state.variables)), square_norm(change), 1)
        # A line search stands still only at rounding, which lies along the stiffest direction seen.
        if optax.tree.get_all_with_path(inner, "value"):
            softness = jnp.minimum(softness, state.softness)
        candidate, mark, local, bound = self.form.assess(variables, gradient, softness)
        trail = state.trail.extended(mark)
        residual = self._residual(jnp.minimum(trail.gap(mark, local), bound), candidate, value)
        candidate = jnp.where(jnp.isnan(residual), state.candidate, candidate)
        return _State(
            candidate, residual, variables, value, gradient, inner, softness, trail, inverse
        )

    def _refreshed(self, state: _State) -> Any:
        """Unless Φ is quadratic its curvature moves, so it is probed again, ever more rarely."""
        steps = state.trail.steps.astype(jnp.int32)
        due = (steps % _PROBE_AFTER == 0) & (steps & (steps - 1) == 0)

        def probe(last: tuple[Any, Any]) -> tuple[Any, Any]:
            """One that differs only by the rounding of its probes would gain nothing."""
            old, new = last[0], self.preconditioner(state)
            pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
            moved = jnp.stack([square_norm(a - b) > 0.01 * square_norm(b) for a, b in pairs]).any()
            return jax.tree.map(lambda *two: jnp.where(moved, *two), new, old), False

        # Under `vmap` a branch would be taken at every step, and a loop is not.
        return lax.while_loop(lambda last: last[1], probe, (state.inverse, due))[0]

    def _update(
        self, variables: Array, value: Scalar, gradient: Array, inner: Any, inverse: Any
    ) -> tuple[Any, Any]:
        extra = {"value": value, "grad": gradient, "value_fn": self.form.objective}
        if self.optimiser is LBFGS:
            extra["precondition"] = inverse or (lambda x: x)
        optimiser = optax.with_extra_args_support(self.optimiser)
        return optimiser.update(gradient, inner, variables, **extra)

    def _residual(self, gap: Scalar, candidate: Array, value: Scalar) -> Scalar:
        energy = self.form.problem.law.energy(candidate)
        return residual_of(gap, self.form.problem.magnitude(value - energy, energy)) + 0 * value
