"""Multilinear finite elements for −∇·(θ ∇p), with θ by cell and p by node."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array


def ends(x: Array, axis: int) -> tuple[Array, Array]:
    """From nodes to cells along an axis: the values at the lower and at the upper end of each."""
    return lax.slice_in_dim(x, 0, -1, axis=axis), lax.slice_in_dim(x, 1, None, axis=axis)


def padded(x: Array, axis: int, before: int, after: int, between: int = 0) -> Array:
    """With so many zeros along an axis."""
    widths = [(before, after, between) if a == axis % x.ndim else (0, 0, 0) for a in range(x.ndim)]
    return lax.pad(x, np.zeros((), x.dtype), widths)


def gathered(lower: Array, upper: Array, axis: int) -> Array:
    """From cells to nodes: the adjoint of `ends`."""
    return padded(lower, axis, 0, 1) + padded(upper, axis, 1, 0)


def integrated(density: Array, spacing: Sequence[float]) -> Array:
    """The integral of a function by cell against the hat function of each node."""
    for axis, h in enumerate(spacing):
        density = gathered(density, density, axis) * (h / 2)
    return density


def flows(permeability: Array, pressure: Array, spacing: Sequence[float]) -> list[Array]:
    """For each axis, the volume that passes in unit time from each node to the next.

    They are all that the elements exchange, so they balance around every node. Only differences
    of the pressure enter, which keeps them accurate in float32 under a high contrast.
    """

    def across(drop: Array, axes: list[int]) -> Array:
        if not axes:
            return permeability * drop
        (lower, upper), rest = ends(drop, axes[0]), axes[1:]
        near, far = (2 * lower + upper) / 6, (lower + 2 * upper) / 6
        return gathered(across(near, rest), across(far, rest), axes[0])

    axes = range(len(spacing))
    return [
        across(jnp.subtract(*ends(pressure, axis)), [a for a in axes if a != axis]) * conductance
        for axis, conductance in enumerate(_conductances(spacing))
    ]


def outflow(flows: Sequence[Array]) -> Array:
    """What leaves each node. Of `flows`, it is the product with the stiffness matrix."""
    return functools.reduce(jnp.add, (gathered(f, -f, axis) for axis, f in enumerate(flows)))


def stencil(permeability: Array, spacing: Sequence[float]) -> Array:
    """The stiffness matrix: entry [k, i] joins node i to node i + k − 1, for k in {0, 1, 2}ᵈ."""
    ndim, shared = len(spacing), permeability
    for done, axis in enumerate(reversed(range(ndim))):
        below, above = padded(shared, done + axis, 1, 0), padded(shared, done + axis, 0, 1)
        shared = jnp.stack([below, below + above, above])
    slopes, masses = (-1, 1, -1), (1 / 6, 1 / 3, 1 / 6)
    element = [
        sum(
            conductance * math.prod((slopes if a == axis else masses)[k[a]] for a in range(ndim))
            for axis, conductance in enumerate(_conductances(spacing))
        )
        for k in itertools.product(range(3), repeat=ndim)
    ]
    return shared * np.reshape(element, (3,) * ndim + (1,) * ndim).astype(shared.dtype)


def _conductances(spacing: Sequence[float]) -> list[float]:
    return [math.prod(spacing) / h**2 for h in spacing]
