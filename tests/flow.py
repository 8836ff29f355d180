"""Darcy flow by assembled elements and a sparse factorisation, in float64."""

import functools
import itertools

import numpy as np
import scipy.sparse
import scipy.sparse.linalg


def element(spacing):
    """The stiffness matrix of one cell, by Gauss's rule."""
    matrix = 0
    for point in itertools.product(0.5 + np.array([-1, 1]) / 12**0.5, repeat=len(spacing)):
        for axis, h in enumerate(spacing):
            factors = [[-1 / h, 1 / h] if a == axis else [1 - x, x] for a, x in enumerate(point)]
            slopes = functools.reduce(np.kron, map(np.array, factors))
            matrix += np.outer(slopes, slopes) * np.prod(spacing) / 2 ** len(spacing)
    return matrix


class Aquifer:
    """`given` holds the pressure at the nodes where it is known, and NaN elsewhere."""

    def __init__(self, grid, given, source=0.0, load=0.0, active=True):
        self.grid, self.given = grid, given.ravel()
        self.active = np.broadcast_to(active, grid.shape).ravel()
        nodes = np.arange(given.size).reshape(given.shape)
        windows = np.lib.stride_tricks.sliding_window_view(nodes, (2,) * grid.ndim)
        self.corners = windows.reshape(grid.size, -1)
        shares = np.broadcast_to(source, grid.shape).ravel() * np.prod(grid.spacing) / 2**grid.ndim
        self.load = np.ravel(load) + self.collected(shares * self.active)
        self.wet = self.collected(self.active) > 0

    def collected(self, values):
        return np.bincount(self.corners.ravel(), np.repeat(values, 2**self.grid.ndim))

    def factored(self, u):
        theta, size = np.where(self.active, np.exp(np.ravel(u).astype(float)), 0), 2**self.grid.ndim
        entries = np.multiply.outer(theta, element(self.grid.spacing)).ravel()
        places = np.repeat(self.corners, size), np.tile(self.corners, size).ravel()
        matrix = scipy.sparse.csr_array((entries, places))
        free = np.isnan(self.given) & self.wet
        factor = scipy.sparse.linalg.splu(matrix[free][:, free].tocsc())
        p = np.nan_to_num(self.given)
        for _ in range(3):  # Refined in differences, since a high contrast costs the factor digits.
            local = p[self.corners] - p[self.corners[:, :1]]
            outflows = theta[:, None] * (local @ element(self.grid.spacing))
            p[free] += factor.solve(
                (self.load - np.bincount(self.corners.ravel(), outflows.ravel()))[free]
            )
        return p, theta, factor, free

    def pressure(self, u):
        return np.where(self.wet, self.factored(u)[0], np.nan).reshape(np.add(self.grid.shape, 1))

    def readings(self, u, locations):
        """The pressures there, and their Jacobian."""
        (p, theta, factor, free), hats = self.factored(u), hats_at(self.grid, locations)
        adjoints = np.zeros(hats.shape)
        adjoints[:, free] = factor.solve(hats[:, free].T).T
        outflows = theta[:, None] * (p[self.corners] @ element(self.grid.spacing))
        return hats @ p, -np.einsum("mck,ck->mc", adjoints[:, self.corners], outflows)


def hats_at(grid, locations):
    """The value of every node's hat function at each location."""
    axes = zip(np.transpose(locations), grid.origin, grid.spacing, grid.shape, strict=True)
    lines = [
        np.maximum(1 - abs((x[:, None] - x0) / h - np.arange(n + 1)), 0) for x, x0, h, n in axes
    ]
    return np.array([functools.reduce(np.kron, rows) for rows in zip(*lines, strict=True)])


def known(shape, *sides):
    """Pressures on the sides (axis, end, value), and NaN elsewhere."""
    given = np.full(np.add(shape, 1), np.nan)
    for axis, end, value in sides:
        np.moveaxis(given, axis, 0)[end] = value
    return given


def zero_around(shape):
    return known(shape, *((axis, end, 0) for axis in range(len(shape)) for end in (0, -1)))
