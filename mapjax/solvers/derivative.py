"""The one derivative rule: the implicit function theorem, at a polished point."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Scalar

from ..likelihoods.base import offset_of
from ..posterior import Posterior
from ..priors.laws import AbstractLaw
from ..sharding import devices_of
from .containment import sealed, spoilt
from .data_term import DataTerm
from .loop import Limits
from .polish import Polished
from .problem import Problem
from .rules import valueless, with_derivative

Pair = tuple[Array, Array]
Outputs = tuple[Array, Array, Scalar]


class _Lagrangian(eqx.Module):
    """L as a function of η = ξ / ratio, where the ratio is 1 but moves with the prior's scales.

    At a fixed η, a change of scale leaves u as it is. At a fixed ξ it would scale all of u, and
    the solve would have to undo nearly all of that, which would cost the derivative its accuracy.
    """

    law: AbstractLaw
    data: DataTerm
    ratio: Array
    free: Bool[Array, "..."]

    def __call__(self, point: Pair) -> Scalar:
        eta = jnp.where(self.free, point[0], 0)
        return self.data(eta, point[1]) + self.law.energy(self.ratio * eta)

    def gradient(self, point: Pair) -> Pair:
        """∇L, with η itself in place of the entries that a kink holds."""
        (held, multiplier), free = point, self.free
        eta = jnp.where(free, held, 0)
        slope = jax.grad(lambda eta: self.law.energy(self.ratio * eta))(eta)
        primal = jnp.where(free, self.data.gradient(eta, multiplier) + slope, held)
        return primal, self.data.errors(eta) - multiplier


@eqx.filter_jit
def attach(
    moving: Posterior,
    still: Posterior,
    outputs: Outputs,
    polished: Polished,
    ok: Array,
    limits: Limits,
) -> Outputs:
    """A solve's value, coefficients and objective, with derivatives in the `moving` leaves."""
    posterior = eqx.combine(sealed(ok, moving), still)
    prior = posterior.prior
    synthesis, ratio = prior.synthesis(), jnp.ones_like(outputs[2])
    if (expansion := synthesis.as_expansion()) is not None:
        fixed = lax.stop_gradient(expansion.scales)
        synthesis = eqx.tree_at(lambda e: e.scales, expansion, fixed)
        ratio = 1 / (expansion.scales / fixed)  # The derivative of one quotient could overflow.
    problem = Problem(prior.law, synthesis, prior.mean, posterior.potential)
    lagrangian = _Lagrangian(prior.law, DataTerm(problem), ratio, polished.curvature < jnp.inf)

    if prior.law.quadratic:
        limits = limits._replace(tol=jnp.minimum(limits.tol, 1e-5))
    (eta, _), objective = saddle(lagrangian, polished, limits, ok)
    eta, objective = jnp.where(lagrangian.free, eta, 0), objective + offset_of(posterior.potential)
    twins = problem.value(eta), ratio * prior.coefficient_scales() * eta, objective
    return joined(ok, outputs, twins, moving)


def joined(ok: Array, outputs: Outputs, twins: Outputs, moving: Posterior) -> Outputs:
    """The outputs, with the derivatives of their twins, or NaN unless the solve is `ok`."""
    return spoilt(ok, jax.tree.map(lambda x, twin: x + valueless(twin), outputs, twins), moving)


def saddle(lagrangian: Any, found: Any, limits: Limits, ok: Bool[Array, ""]) -> tuple[Any, Scalar]:
    """The point where ∇L vanishes, and L there, as functions of the parameters of L.

    `found` has that `point`, and can `solve` with the Hessian there. Only the derivative of L is of
    use, so zero stands for its value.
    """
    known = found.point, jnp.zeros_like(limits.tol)
    return with_derivative(_implicit, known, (lagrangian, found, limits, ok))


def _implicit(primals: Any, tangents: Any) -> tuple[Any, Scalar]:
    # The point is itself a call of `saddle`, which gives the derivatives of higher order.
    lagrangian, found, limits, ok = primals
    point, _ = saddle(*primals)
    pack, unpack = _packing(point)
    fallback = jnp.clip(limits.fallback, jnp.finfo(limits.tol.dtype).eps ** 0.5, 3e-3)
    limits = Limits(jnp.minimum(limits.tol, 2e-3), fallback, limits.max_steps)

    def gradient(lagrangian: Any, point: Any) -> Any:
        return pack(lagrangian.gradient(point))

    def hessian(change: Any) -> Any:
        return jax.jvp(lambda point: gradient(lagrangian, point), (point,), (unpack(change),))[1]

    def solve(_: Any, load: Any) -> Any:
        change, solved = found.solve(unpack(load), limits, ok)
        return jax.tree.map(lambda x: jnp.where(solved, x, jnp.nan), pack(change))

    # L is stationary in the point, so its own first derivative needs no linear solve.
    moving, still = eqx.partition(lagrangian, perturbed(lagrangian, tangents[0]))

    def both(moving: Any) -> tuple[Any, Scalar]:
        lagrangian = eqx.combine(moving, still)
        return gradient(lagrangian, point), lagrangian(point)

    _, (load, slope) = jax.jvp(both, (moving,), (tangents[0],))
    load = jax.tree.map(jnp.negative, load)
    return unpack(lax.custom_linear_solve(hessian, load, solve, symmetric=True)), slope


def _packing(point: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """To one vector and back; but on a mesh, where to join them would gather them, to a list."""
    if devices_of(point) > 1:
        return jax.tree.leaves, functools.partial(jax.tree.unflatten, jax.tree.structure(point))
    return lambda tree: ravel_pytree(tree)[0], ravel_pytree(point)[1]


def perturbed(tree: Any, tangents: Any) -> Any:
    """For each leaf, whether a derivative rule has been given a tangent for it."""
    return jax.tree.map(lambda _, tangent: tangent is not None, tree, tangents)
