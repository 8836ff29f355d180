"""Accelerated proximal gradient descent, for any smooth f."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from .method import AbstractMethod, dot, residual_of
from .preconditioners import by_differences
from .problem import Problem
from .trail import Mark, Trail


class _Point(NamedTuple):
    coefficients: Array
    gradient: Array
    objective: Scalar


class _State(NamedTuple):
    residual: Scalar
    current: _Point
    previous: _Point
    metric: Array
    run: Scalar
    """The steps that the momentum stands for."""
    failures: Scalar
    """In a row."""
    trail: Trail
    lowest: Scalar
    """The objective when it last fell clearly."""
    gaining: Array

    @property
    def candidate(self) -> Array:
        return self.current.coefficients


def hessian_near(problem: Problem, start: Array) -> Callable[[Array], Array]:
    """Products with the Hessian of f, as it is within a draw from the prior."""
    return by_differences(jax.grad(problem.smooth), start, 1)


class ProximalGradient(AbstractMethod[_State]):
    """FISTA in a diagonal metric, with restarts and a step that both backtracks and grows.

    Each step evaluates f once, at the trial point. The gradient at the extrapolated point is itself
    extrapolated, which is exact for least squares. Otherwise it may be why a step fails, so a
    second failure in a row halves the momentum, and a third leaves a plain backtracking search.
    Dropped sooner, it would never build up, since the step grows fastest after a restart.
    """

    problem: Problem
    metric: Array

    def init(self, params: Array | None) -> _State:
        start = self.problem.zeros() if params is None else params
        point, _ = self._evaluate(start)
        one = jnp.ones((), start.dtype)
        residual = jnp.where(_is_finite(point), one * jnp.inf, jnp.nan)
        trail, no = Trail.at(self._mark(point)), jnp.array(False)
        return _State(residual, point, point, self.metric, one, 0 * one, trail, point.objective, no)

    def step(self, state: _State) -> _State:
        current, previous, run, metric = state.current, state.previous, state.run, state.metric
        ahead = jax.tree.map(lambda a, b: a + (run - 1) / (run + 2) * (a - b), current, previous)
        trial = self.problem.law.prox(ahead.coefficients - ahead.gradient / metric, 1 / metric)
        point, magnitude = self._evaluate(trial)

        # The test of curvature survives rounding; that of the value only catches gross jumps.
        move = trial - ahead.coefficients
        excess = (point.gradient - ahead.gradient - 1.01 * metric * move) * move
        gentle = jnp.sum(excess) <= 0
        slack = jnp.finfo(trial.dtype).eps ** 0.5 * abs(current.objective)
        accepted = gentle & (point.objective <= current.objective + slack) & _is_finite(point)

        mark = self._mark(point)
        trail = state.trail.extended(mark)
        gap = trail.gap(mark, dot(mark.slope / metric, mark.slope) / 2)
        uphill = dot(metric * move, trial - current.coefficients) < 0
        gaining = point.objective < state.lowest - 1e-3 * magnitude
        moved = _State(
            residual=residual_of(gap, magnitude),
            current=point,
            previous=current,
            metric=metric * jnp.where(run > 10, 0.998, 0.8),
            run=jnp.where(uphill, 1, run + 1),
            failures=0 * run,
            trail=trail,
            lowest=jnp.where(gaining, point.objective, state.lowest),
            gaining=gaining,
        )
        # Where a few coefficients have stiffened, only their steps shorten.
        culprits = excess > 0.3 * jnp.sum(jnp.maximum(excess, 0))
        shortened, failures = culprits | gentle | ~jnp.any(culprits), state.failures + 1
        stayed = state._replace(
            metric=metric * jnp.where(shortened, jnp.where(failures > 1, 4, 1.6), 1),
            run=jnp.select([failures == 1, failures == 2], [run, (run + 1) / 2], 1),
            failures=failures,
            gaining=accepted,
        )
        return jax.tree.map(lambda a, b: jnp.where(accepted, a, b), moved, stayed)

    def _evaluate(self, coefficients: Array) -> tuple[_Point, Scalar]:
        smooth, gradient = jax.value_and_grad(self.problem.smooth)(coefficients)
        energy = self.problem.law.energy(coefficients)
        return _Point(coefficients, gradient, smooth + energy), self.problem.magnitude(
            smooth, energy
        )

    def _mark(self, point: _Point) -> Mark:
        slope = point.gradient + self.problem.law.slope(point.coefficients, -point.gradient)
        return Mark(point.coefficients, slope)


def _is_finite(point: _Point) -> Array:
    return jnp.isfinite(point.objective) & jnp.all(jnp.isfinite(point.gradient))
