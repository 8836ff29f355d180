"""The optimality condition of a composite problem, and the solve of its linearisation.

A minimiser and its duals are a stationary point of the augmented Lagrangian

    L(x, y) = f(x) + Σ gᵢ(zᵢ) + ⟨yᵢ, Kᵢ x − zᵢ⟩ + ½ ρᵢ ‖Kᵢ x − zᵢ‖²,

where zᵢ is the prox at Kᵢ x + yᵢ / ρᵢ. Its Hessian takes (dx, dy) to (a, b) if dx minimises

    ½ dxᵀ H dx − ⟨a, dx⟩ + Σ parabolaᵢ(Kᵢ dx − bᵢ),

with the duals dyᵢ + ρᵢ bᵢ. The prox of each parabola is the derivative of that of gᵢ, so the method
that found x also finds dx.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Scalar

from ...priors.penalties import AbstractPenalty
from ..loop import Limits, Run, advance
from ..method import dot, quotient
from ..rules import valueless
from ..solution import Status
from .composite import Arrays, Composite, Laws, rounding_of
from .method import Splitting
from .metrics import Metric
from .state import Point, moves_from
from .tuning import Tuning

# The zeros of a redundant frame are constraints that nearly depend on each other. If they were
# rigid, a wrong one would lock a direction that ought to move, and so slowly that the solve might
# never end. So they give way, by this share of the tolerance beside the data.
_GIVE = 2e-3


class Lagrangian(eqx.Module):
    """L, as a function of the point."""

    problem: Composite
    penalties: Array
    arguments: Arrays
    """Those of the proxes at the stationary point, as they were decided in `Stationary`."""

    def __call__(self, point: Point) -> Scalar:
        total = self.problem.smooth(point.x)
        images = self.problem.images(point.x)
        terms = self.problem.penalties(), self.penalties, images, self.proxes(images, point.duals)
        for g, rho, k, z, y in zip(*terms, point.duals, strict=True):
            total += jnp.sum(g.energies(z)) + dot(y + rho * (k - z) / 2, k - z)
        return total

    def gradient(self, point: Point) -> Point:
        """∇L."""
        images, pull = jax.vjp(self.problem.images, point.x)
        misses = [k - z for k, z in zip(images, self.proxes(images, point.duals), strict=True)]
        terms = zip(point.duals, self.penalties, misses, strict=True)
        (force,) = pull([y + rho * miss for y, rho, miss in terms])
        return Point(force + self.problem.gradient(point.x), misses)

    def proxes(self, images: Arrays, duals: Arrays) -> Arrays:
        """Each zᵢ."""
        moves = [
            valueless(k + y / rho) for k, y, rho in zip(images, duals, self.penalties, strict=True)
        ]
        terms = zip(self.problem.penalties(), self.penalties, self.arguments, moves, strict=True)
        return [g.differentiable_prox(v + move, 1 / rho) for g, rho, v, move in terms]


class Stationary(eqx.Module):
    """A stationary point, with the means to linearise there.

    Many entries end on the very edge of a kink. If the Hessian held one that its right-hand side
    left free, there would be no solution, so that choice is made once, in `arguments`.
    """

    problem: Composite
    metric: Metric
    tuning: Tuning
    point: Point
    arguments: Arrays

    def __init__(self, problem: Composite, metric: Metric, tuning: Tuning, point: Point):
        least = 4 * problem.concavities()  # Here each law is itself, and not a majorant.
        penalties = jnp.maximum(tuning.penalties, least)
        proxes, moves = moves_from(problem, problem.images(point.x), point.duals, penalties)
        # The penalty of a band that has few zeros sinks so low that its prox cannot resolve them.
        bands = problem.own_terms
        penalties = penalties.at[:bands].set(jnp.max(penalties[:bands]))
        self.problem, self.metric, self.point = problem, metric, point
        self.tuning = tuning._replace(penalties=penalties)
        roundings = rounding_of(point.x) * jnp.sqrt(metric.means()[:-1])
        terms = problem.penalties(), penalties, proxes, point.duals, moves, roundings
        self.arguments = [
            g.decided(z + (y + dy) / rho, 1 / rho, rounding)
            for g, rho, z, y, dy, rounding in zip(*terms, strict=True)
        ]

    def solve(self, load: Point, limits: Limits, wanted: Bool[Array, ""]) -> tuple[Point, Array]:
        """The change that the Hessian takes to `load`, and whether it was found."""
        x, penalties = self.point.x, self.tuning.penalties
        stiffness = jnp.sqrt(dot(jnp.append(penalties, 1), self.metric.means()))
        sizes = [
            jnp.max(abs(b)) * jnp.sqrt(rho) for b, rho in zip(load.duals, penalties, strict=True)
        ]
        unit = jnp.max(jnp.array([jnp.max(abs(load.x)) / stiffness, *sizes]))
        unit = jnp.where(unit == 0, 1, unit)
        load = jax.tree.map(lambda x: x / unit, load)

        proxes = self.problem.proxes(self.arguments, 1 / penalties)
        slopes = [
            rho * (v - z) for rho, v, z in zip(penalties, self.arguments, proxes, strict=True)
        ]
        # The error is about the residual, whose last digit may take thirty times the steps.
        tol, fallback = jnp.maximum(3 * limits.tol, 3e-7), jnp.maximum(limits.fallback, 1e-5)
        gives = jnp.zeros_like(penalties)
        if (bands := self.problem.own_terms) > 1:
            means = self.metric.means()
            data = dot(jnp.append(penalties, 1)[bands:], means[bands:])
            gives = gives.at[:bands].set(quotient(_GIVE * tol * jnp.sum(means[:bands]), data))
        problem = _Linearised(self.problem, Point(x, slopes), proxes, load, penalties, gives)
        method = Splitting(problem, self.metric, self.tuning._replace(size=0 * unit), reach=300)
        run = Run.start(method.init(jnp.zeros_like(x)), wanted)
        limits = Limits(tol, fallback, limits.max_steps)
        run = advance(method.transformation(), run, limits, limits.max_steps)
        dx, duals = run.state.point  # type: ignore[attr-defined]
        duals = [y - rho * b for y, rho, b in zip(duals, penalties, load.duals, strict=True)]
        change = jax.tree.map(lambda x: unit * x, Point(dx, duals))
        return change, run.status(limits) == Status.CONVERGED.value


class _Linearised(eqx.Module):
    """The problem that dx solves."""

    problem: Composite
    at: Point
    splits: Arrays
    load: Point
    penalties: Array
    gives: Array
    """How far the zeros of each term give way to a unit of force."""

    @property
    def has_smooth(self) -> bool:
        return self.problem.has_smooth

    @property
    def is_anchored(self) -> bool:
        return False

    def images(self, dx: Array) -> Arrays:
        zeros, pull = jax.vjp(self.problem.images, self.at.x)
        (images,) = jax.vjp(pull, jax.tree.map(jnp.zeros_like, zeros))[1]((dx,))
        return [k - b for k, b in zip(images, self.load.duals, strict=True)]

    def gradient(self, dx: Array) -> Array:
        def force(x: Array) -> Array:
            return self.problem.gradient(x) + jax.vjp(self.problem.images, x)[1](self.at.duals)[0]

        if self.problem.has_linear_images and not self.has_smooth:
            return -self.load.x
        return jax.vjp(force, self.at.x)[1](dx)[0] - self.load.x

    def proxes(self, points: Arrays, steps: Array) -> Arrays:
        def prox(
            g: AbstractPenalty, z: Array, y: Array, dv: Array, step: Scalar, give: Scalar
        ) -> Array:
            t = step + give  # This is the prox of the parabola's Moreau envelope.
            dz = jax.jvp(lambda v: g.differentiable_prox(v, t), (z + t * y,), (dv,))[1]
            return dz + give / t * (dv - dz)

        terms = self.problem.penalties(), self.splits, self.at.duals, points
        return list(map(prox, *terms, steps, self.gives))

    def majorants(self, points: Arrays) -> Laws:
        return []

    def under(self, laws: Laws) -> "_Linearised":
        return self

    def concavities(self) -> Array:
        return self.problem.concavities()

    def leanings(self) -> Array:
        return self.problem.leanings()

    def settled(self, dx: Array, proxes: Arrays, smoothed: ArrayLike = False) -> Array:
        return dx

    def is_perfect(self, dx: Array, gains: Array) -> Array:
        return jnp.array(False)

    def excess(
        self, dx: Array, proxes: Arrays, slopes: Arrays, gains: Array
    ) -> tuple[Array, Scalar, Scalar]:
        """Errors are relative to the solution's energy, or to its duals if kinks hold all of dx."""
        terms = zip(slopes, self.load.duals, self.penalties, strict=True)
        works = [jnp.sum(abs(y * b) + 1e-3 * y * (y / rho)) for y, b, rho in terms]
        return 0 * gains, 0 * gains[0], abs(dot(dx, self.load.x)) + sum(works)
