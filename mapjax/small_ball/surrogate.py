"""Parabolas, one for each coordinate, that take as much of Φ into the proposal as is safe."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Bool, Scalar

from .factors import Factors, Surrogate
from .proposals import Tilt, tilt

Function = Callable[[Array], Array]
_PROBES = 32


def expand(potential: Function, point: Array) -> tuple[Scalar, Array, Function]:
    """The value, the gradient and products with the Hessian, by reverse mode alone."""
    (value, gradient), pull = jax.vjp(jax.value_and_grad(potential), point)
    return value, gradient, lambda x: pull((jnp.zeros_like(value), x))[0]


def is_quadratic(potential: Function, point: Array, draw: Function) -> Bool[Array, ""]:
    """Whether Φ follows its expansion about `point` wherever `draw(key)` leads.

    A proposal fitted to one well of Φ would never see another, and its weights would look perfect.
    """
    value, gradient, hessian = expand(potential, point)

    def agrees(key: Array) -> Array:
        y = draw(key)
        actual, move = potential(y), y - point
        expected = value + jnp.sum((gradient + hessian(move) / 2) * move)
        rounding = 200 * jnp.finfo(move.dtype).eps * (abs(actual) + abs(value))
        return abs(actual - expected) <= 0.5 + rounding

    count = 2 ** min(max(19 - point.size.bit_length(), 3), 10)
    keys = jax.random.split(jax.random.key(0), count)
    return jnp.all(lax.map(agrees, keys, batch_size=count // 8))


def _curvatures(hessian: Function, deviations: Array, wide: bool) -> Array:
    """The diagonal of the Hessian, less what the coupling between coordinates gives back.

    The diagonal alone would make the proposal narrower than the marginals, which importance
    sampling cannot survive. This takes off twice the first term of the Schur complement.
    Annealing can widen a proposal, and has far less to do from one that is not `wide`.
    """

    def probe(stiffness: Array) -> tuple[Array, Array]:
        def add(sums: Array, key: Array) -> tuple[Array, None]:
            signs = jax.random.rademacher(key, deviations.shape, deviations.dtype)
            seen = signs * deviations * hessian(signs * deviations / stiffness)
            return sums + jnp.stack([seen, seen**2]) / _PROBES, None

        keys = jax.random.split(jax.random.key(1), _PROBES)
        return tuple(lax.scan(add, jnp.stack([0 * deviations] * 2), keys)[0])  # type: ignore[return-value]

    stiffness = jnp.sqrt(1 + jnp.sqrt(probe(jnp.ones_like(deviations))[1]))
    mean, square = probe(stiffness)
    coupling = jnp.maximum(square - mean**2, 0)
    diagonal = stiffness * (mean - 2 * jnp.sqrt(coupling / _PROBES))
    return jnp.maximum(diagonal - 2 * wide * coupling, 0) / deviations**2


class _Search(NamedTuple):
    best: Tilt
    free_energy: Scalar
    change: Array
    length: Scalar
    imbalance: Scalar
    steps: Scalar


def fit(factors: Factors, potential: Function, wide: bool) -> Tilt:
    """Tilted factors with a surrogate whose gradient, at their own mean, is that of Φ(y).

    This is the mean-field approximation, found by Newton's method with a line search.
    """
    zeros = jnp.zeros_like(factors.unit)
    bare, moments, proposal = tilt(factors)
    trusted = is_quadratic(potential, zeros, lambda key: proposal.draw(bare, proposal.noise(key)).y)
    hessian = expand(potential, zeros)[2]
    curvature = jnp.where(trusted, _curvatures(hessian, jnp.sqrt(moments.variance), wide), 0)

    def with_surrogate(factors: Factors, surrogate: Surrogate) -> Factors:
        return eqx.tree_at(lambda f: f.surrogate, factors, surrogate, is_leaf=lambda x: x is None)

    def step(search: _Search) -> _Search:
        old: Surrogate = search.best.factors.surrogate  # type: ignore[assignment]
        surrogate = old._replace(slope=old.slope + search.length * search.change)
        now = tilt(with_surrogate(search.best.factors, surrogate))
        mean, deviations, theta = (
            now.moments.mean,
            jnp.sqrt(now.moments.variance),
            now.factors.theta,
        )
        value, gradient = jax.value_and_grad(potential)(mean)
        free_energy = value - jnp.sum(surrogate(mean)) - now.proposal.log_total
        if factors.is_tilted:
            free_energy += jnp.log(theta) - theta
        surrogate = surrogate.about(mean)

        def response(x: Array) -> Array:
            return x + deviations * (hessian(deviations * x) - curvature * deviations * x)

        imbalance = jnp.where(trusted, deviations * (gradient - surrogate.slope), 0)
        change = cg(response, imbalance, tol=1e-2, maxiter=50)[0] / deviations
        moved = _Search(
            now._replace(factors=with_surrogate(now.factors, surrogate)),
            free_energy,
            jnp.nan_to_num(change),
            jnp.minimum(2 * search.length, 1),
            jnp.sum(imbalance**2),
            search.steps + 1,
        )
        stayed = search._replace(length=search.length / 4, steps=search.steps + 1)
        better = (free_energy < search.free_energy) | (moved.imbalance < search.imbalance / 4)
        return jax.tree.map(lambda a, b: jnp.where(better, a, b), moved, stayed)

    def unfinished(search: _Search) -> Array:
        return (search.imbalance > 0.01) & (search.length > 1e-4) & (search.steps < 40)

    unknown = zeros[0] + jnp.inf
    first = with_surrogate(bare, Surrogate(moments.mean, zeros, curvature))
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(tilt, first))._replace(factors=first)
    start = _Search(blank, unknown, zeros, zeros[0] + 1, unknown, zeros[0])
    return lax.while_loop(unfinished, step, start).best
