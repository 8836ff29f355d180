"""Conjugate gradients for the stiffness matrix, preconditioned by a multigrid cycle.

Grids are coarsened one axis at a time. A dropped node follows its two neighbours as strongly as the
matrix joins it to them, and each coarse matrix is Pᵀ A P, so the cycle sees layers and barriers.
All the matrices are those without any fixed pressure. Their rows sum to zero, so products need only
differences, and the sides with a fixed pressure are simply never updated.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Scalar

from ...transforms.axes import along, apply_matrix
from .elements import ends, gathered, padded

Held = Sequence[tuple[bool, bool]]
"""For each axis, whether the pressure is fixed at its lower and at its upper end."""

_MOST_DENSE = 150, 800  # On small grids, and on large ones.
_MILD_CONTRAST = 1e3


def unheld(shape: Sequence[int], held: Held) -> Bool[np.ndarray, "..."]:
    """The nodes that lie on no side with a fixed pressure."""
    lines = [
        np.r_[not low, np.ones(n - 2, bool), not high]
        for n, (low, high) in zip(shape, held, strict=True)
    ]
    return functools.reduce(np.logical_and, (along(x, a, len(shape)) for a, x in enumerate(lines)))


class _Halving(eqx.Module):
    """P along one axis. After an odd number of cells, a further node makes the number even."""

    lower: Array
    """The share that each odd node takes from the one below it."""
    axis: int = eqx.field(static=True)
    added: int = eqx.field(static=True)

    def restrict(self, x: Array) -> Array:
        even, odd = _alternate(padded(x, self.axis, 0, self.added), self.axis)
        return even + gathered(self.lower * odd, (1 - self.lower) * odd, self.axis)

    def interpolate(self, x: Array) -> Array:
        below, above = ends(x, self.axis)
        odd = above + self.lower * (below - above)
        return padded(x, self.axis, 0, -self.added, 1) + padded(
            odd, self.axis, 1, 1 - self.added, 1
        )


class _Level(NamedTuple):
    couplings: Array
    damping: Array
    """Jacobi's step for each node, which is zero where the pressure is fixed or undefined."""
    halvings: list[_Halving]


class _Iterate(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    slope: Scalar
    checked: Array
    """x when the residual was last computed afresh."""
    done: Array
    steps: Array


class Multigrid(eqx.Module):
    """The inverse of a stiffness matrix, on the nodes that are neither held nor cut off."""

    levels: list[_Level]
    root: Float[Array, "n n"]
    """The coarsest inverse is rootᵀ root."""
    contrast: Scalar

    def __init__(self, matrix: Array, spacing: Sequence[float], held: Held, contrast: Scalar):
        self.levels, self.contrast, widths = [], contrast, list(spacing)
        # Each level takes a second to compile, so stop once a dense product costs little.
        most_dense = np.clip(1.5 * math.sqrt(matrix.size / 3 ** len(held)), *_MOST_DENSE)
        while True:
            shape, halvings = matrix.shape[len(held) :], list[_Halving]()
            sizes = jnp.sum(abs(matrix), range(len(held)))
            live = unheld(shape, held) & (sizes > 0)
            damping = jnp.where(live, 16 / 9 / sizes, 0)
            self.levels.append(_Level(_couplings(matrix), damping, halvings))
            if math.prod(shape) <= most_dense:
                break
            # Jacobi's method smooths only along the axes on which the cells are narrow.
            for axis in np.flatnonzero(np.array(widths) < 1.5 * min(widths)).tolist():
                halving, matrix = _halved(matrix, axis, held[axis][1])
                widths[axis] *= 2 if shape[axis] > 2 else math.inf
                halvings.append(halving)
        self.root = _inverse_root(self.levels[-1].couplings, live)

    def solve(self, load: Array, tol: float) -> Array:
        """The solution, within `tol` of its largest entry; or NaN if rounding forbids that.

        The cycle's answer to the residual estimates the error. It can be blind to a pocket of high
        permeability by as much as the contrast, which is then asked of it in return.
        """
        couplings, damping, _ = self.levels[0]
        eps, load = jnp.finfo(load.dtype).eps, jnp.where(damping > 0, load, 0)
        unit = jnp.max(abs(load * damping))
        load = load / jnp.where(unit > 0, unit, 1)
        goal, drifts = (
            tol / jnp.maximum(self.contrast / _MILD_CONTRAST, 1),
            eps * self.contrast > tol,
        )

        most = 1000 + 50 * jnp.sqrt(jnp.minimum(self.contrast, 1e8))

        def step(now: _Iterate) -> _Iterate:
            error = self._cycle(now.residual)
            slope = jnp.sum(error * now.residual)
            direction = error + slope / now.slope * now.direction
            image = _product(couplings, direction)
            length = jnp.where(slope == 0, 0, slope / jnp.sum(direction * image))
            x, residual = now.x + length * direction, now.residual - length * image
            size = jnp.max(abs(x))
            arrived = jnp.max(abs(error)) <= 10 * goal * size  # The step itself gains the rest.

            def check() -> _Iterate:
                done = jnp.max(abs(x - now.checked)) <= eps**0.6 * size
                fresh = load - _product(couplings, x)
                return _Iterate(x, fresh, direction, slope + jnp.inf, x, done, now.steps + 1)

            onward = _Iterate(x, residual, direction, slope, now.checked, arrived, now.steps + 1)
            return lax.cond(arrived & drifts, check, lambda: onward)

        def going(now: _Iterate) -> Array:
            return ~now.done & (now.slope > 0) & (now.steps < most) & (eps * self.contrast < 10)

        zeros = jnp.zeros_like(load)
        start = _Iterate(zeros, load, zeros, unit + jnp.inf, zeros, jnp.array(False), jnp.int32(0))
        last = lax.while_loop(going, step, start)
        return jnp.where(last.done, unit * last.x, jnp.nan)

    def _cycle(self, load: Array, depth: int = 0) -> Array:
        couplings, damping, halvings = self.levels[depth]
        if not halvings:
            half = apply_matrix(self.root, load.ravel(), 0)
            return apply_matrix(self.root.T, half, 0).reshape(load.shape)
        # Without the barriers, XLA computes each array again for every neighbour that reads it.
        x = lax.optimization_barrier(damping * load)
        coarse = load - _product(couplings, x)
        for halving in halvings:
            coarse = halving.restrict(lax.optimization_barrier(coarse))
        coarse = self._cycle(lax.optimization_barrier(coarse), depth + 1)
        for halving in reversed(halvings):
            coarse = halving.interpolate(lax.optimization_barrier(coarse))
        x = lax.optimization_barrier(jnp.where(damping > 0, x + coarse, 0))
        return x + damping * (load - _product(couplings, x))


def _lags(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    """In C order, how far the nodes lie that are −1, 0 or 1 away along each of these axes."""
    strides = [math.prod(shape[axis + 1 :]) for axis in axes]
    return [int(np.dot(k, strides)) for k in itertools.product((-1, 0, 1), repeat=len(axes))]


def _couplings(matrix: Array) -> Array:
    """The entries that join each node to later ones, in C order, after zeros for the longest lag.

    They are half of a symmetric matrix, and a product's time goes into reading it.
    """
    ndim = matrix.ndim // 2
    lags = _lags(matrix.shape[ndim:], range(ndim))
    return padded(matrix.reshape(len(lags), -1)[len(lags) // 2 + 1 :], 1, lags[-1], 0)


def _product(couplings: Array, x: Array) -> Array:
    """A lag that leaves the grid lands on some other node, but its coupling is zero."""
    lags, flat = _lags(x.shape, range(x.ndim))[-len(couplings) :], x.ravel()
    wide = jnp.pad(flat, lags[-1])

    def at(lag: int, line: Array) -> Array:
        return lax.slice_in_dim(line, lags[-1] + lag, lags[-1] + lag + x.size)

    terms = (
        at(0, row) * (at(lag, wide) - flat) + at(-lag, row) * (at(-lag, wide) - flat)
        for lag, row in zip(lags, couplings, strict=True)
    )
    return functools.reduce(jnp.add, terms).reshape(x.shape)


def _alternate(x: Array, axis: int) -> tuple[Array, Array]:
    return lax.slice_in_dim(x, 0, None, 2, axis), lax.slice_in_dim(x, 1, None, 2, axis)


def _halved(matrix: Array, axis: int, held: bool) -> tuple[_Halving, Array]:
    """P and Pᵀ A P. If the last node is `held`, a node that is added takes its place."""
    ndim = matrix.ndim // 2
    line, others = axis - ndim, [a for a in range(ndim) if a != axis]
    added = 1 - matrix.shape[line] % 2
    even, odd = _alternate(padded(jnp.moveaxis(matrix, axis, 0), line, 0, added), line)

    down, up = (jnp.maximum(-jnp.sum(odd[k], range(ndim - 1)), 0) for k in (0, 2))
    lower = jnp.where(down + up > 0, down / (down + up), 0.5)
    if added and held:
        lower = padded(padded(lower, line, 0, -1), line, 0, 1)
    neighbours = np.array(_lags(lower.shape, others), np.int32)[:, None] + jnp.arange(lower.size)
    theirs = lower.ravel().take(neighbours, mode="clip").reshape(odd.shape[1:])

    # A P on the odd rows, and then Pᵀ A P, from each coarse cell to the nodes at its two ends.
    to_lower, to_upper = odd[0] + odd[1] * theirs, odd[2] + odd[1] * (1 - theirs)
    rising, falling = ends(even[2], line)[0], ends(even[0], line)[1]
    own = gathered(
        rising * theirs + lower * to_lower, falling * (1 - theirs) + (1 - lower) * to_upper, line
    )
    below = padded(falling * theirs + (1 - lower) * to_lower, line, 1, 0)
    above = padded(rising * (1 - theirs) + lower * to_upper, line, 0, 1)
    coarse = jnp.stack([below, even[1] + own, above], axis)
    centre = (1,) * ndim
    coarse = coarse.at[centre].set(0)
    coarse = coarse.at[centre].set(-jnp.sum(coarse, range(ndim)))
    return _Halving(lower, axis, added), lax.optimization_barrier(coarse)


@sequential_vmap  # Batched LAPACK calls that run at once can deadlock.
def _inverse_root(couplings: Array, live: Array) -> Array:
    identity = jnp.eye(live.size, dtype=couplings.dtype)
    dense = jax.vmap(lambda x: _product(couplings, x.reshape(live.shape)).ravel())(identity)
    scales = jnp.where(live.ravel() & (dense.diagonal() > 0), lax.rsqrt(dense.diagonal()), 0)
    shift = jnp.where(scales > 0, 30 * jnp.finfo(couplings.dtype).eps, 1)
    factor = jnp.linalg.cholesky(scales[:, None] * dense * scales + identity * shift)
    return solve_triangular(factor, identity * scales, lower=True)
