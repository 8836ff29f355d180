"""A minimum by Newton's method on a smoothed objective, with dense algebra in float64.

Kinks are rounded and walls become logarithmic barriers, by an amount `mu` that shrinks. For a
convex problem the result is within 1e-7 of the minimum from any start. For any other it is what a
descent finds. It costs a small part of what CVXPY does, against which it is tested.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.special import kl_div


class Radial(NamedTuple):
    """Σ f(length of each column of z). `bend` is f″, or that of a bound above f."""

    f: Callable
    slope: Callable
    bend: Callable

    def value(self, z, mu):
        return np.sum(self.f(np.sqrt(np.sum(z * z, 0) + mu**2)))

    def derivatives(self, z, mu):
        """The gradient, and the curvatures across each column and along it."""
        squares = np.sum(z * z, 0)
        s = np.sqrt(squares + mu**2)
        across = self.slope(s) / s
        return across * z, across, (across * mu**2 + self.bend(s) * squares) / s**2


SQUARE = Radial(lambda s: s * s / 2, lambda s: s, lambda s: 1)


def power(p):
    law = Radial(lambda s: s**p / p, lambda s: s ** (p - 1), lambda s: (p - 1) * s ** (p - 2))
    return SQUARE if p == 2 else law


def lorentzian(factor=1):
    return Radial(
        lambda s: factor * np.log1p(s * s),
        lambda s: 2 * factor * s / (1 + s * s),
        lambda s: 2 * factor / (1 + s * s),
    )


class Emitted(NamedTuple):
    """Poisson counts with the rates z."""

    counts: np.ndarray

    def value(self, z, mu):
        return np.sum(kl_div(self.counts + mu, z if mu else np.maximum(z, 0)))

    def derivatives(self, z, mu):
        return 1 - (self.counts + mu) / z, None, (self.counts + mu) / z[0] ** 2


class Transmitted(NamedTuple):
    """Poisson counts with the rates blank · exp(−z) + background."""

    counts: np.ndarray
    blank: float
    background: float

    def value(self, z, mu):
        return np.sum(kl_div(self.counts, self.blank * np.exp(-z) + self.background))

    def derivatives(self, z, mu):
        signal = self.blank * np.exp(-z)
        share = signal / (signal + self.background)
        return self.counts * share - signal, None, (signal * share)[0]


class Wall:
    """z ≥ 0."""

    def value(self, z, mu):
        return 0 if not mu else -mu * np.sum(np.log(z)) if np.all(z > 0) else np.inf

    def derivatives(self, z, mu):
        return -mu / z, None, mu / z[0] ** 2


class Affine(NamedTuple):
    """x ↦ matrix x + offset."""

    matrix: np.ndarray
    offset: np.ndarray | float = 0.0

    def __call__(self, x):
        return self.matrix @ x + self.offset

    def jacobian(self, x):
        return self.matrix

    def after(self, inner):
        return Affine(compact(self.matrix @ inner.matrix), self(inner.offset))


class Curved(NamedTuple):
    """A map that is not affine."""

    function: Callable
    jacobian: Callable

    def __call__(self, x):
        return self.function(x)

    def after(self, inner):
        return Curved(lambda x: self(inner(x)), lambda x: self.jacobian(inner(x)) @ inner.matrix)


class Term(NamedTuple):
    """law(image(x)), where the image is `parts` rows laid end to end."""

    law: Radial | Emitted | Transmitted | Wall
    image: Affine | Curved
    parts: int = 1

    def at(self, x):
        return self.image(x).reshape(self.parts, -1)

    @property
    def is_quadratic(self):
        return self.law is SQUARE and isinstance(self.image, Affine)

    def gradient(self, x, mu):
        return self.image.jacobian(x).T @ self.law.derivatives(self.at(x), mu)[0].ravel()

    def hessian(self, x, mu):
        z, jacobian = self.at(x), self.image.jacobian(x)
        _, across, along = self.law.derivatives(z, mu)
        if self.parts == 1:
            return _gram(jacobian, along)
        directions = z / np.maximum(np.linalg.norm(z, axis=0), 1e-100)
        radial = scipy.sparse.hstack(list(map(scipy.sparse.diags_array, directions))) @ jacobian
        bend = along - across
        hessian = _gram(jacobian, np.tile(across, self.parts)) + _gram(radial, np.maximum(bend, 0))
        return hessian - _gram(radial, np.maximum(-bend, 0))


def compact(matrix):
    """Sparse, where that is faster."""
    matrix = matrix.toarray() if scipy.sparse.issparse(matrix) else matrix
    thin = matrix.size > 50_000 and np.count_nonzero(matrix) < 0.04 * matrix.size
    return scipy.sparse.csr_array(matrix) if thin else matrix


def total(terms, x, mu=0):
    with np.errstate(all="ignore"):
        value = sum(term.law.value(term.at(x), mu) for term in terms)
    return np.inf if np.isnan(value) else value


def minimise(terms, start, inside, most_steps):
    """The point, and whether each smoothed problem was solved. `inside` is clear of all walls."""
    shares = 10.0 ** np.arange(-12, 1)
    blends = (start + share * (inside - start) for share in shares)
    x = next(x for x in blends if np.isfinite(total(terms, x, 1e-9)))
    count, solve = sum(term.at(x).shape[1] for term in terms), None
    constant = sum(term.hessian(x, 1) for term in terms if term.is_quadratic)
    for accuracy in (1e-3, 1e-4, 1e-5, 1e-6, 1e-7):
        allowed, solved = accuracy * total(terms, x), False
        mu = allowed / count
        for step in range(most_steps):
            gradient = sum(term.gradient(x, mu) for term in terms)
            # With the last Hessian, the first step for a new `mu` follows the path of minimisers.
            if fresh := step > 0 or solve is None:
                solve = _solver(
                    sum((t.hessian(x, mu) for t in terms if not t.is_quadratic), constant)
                )
            move = -solve(gradient)
            gain = -gradient @ move
            x = _searched(terms, x, move, gain, mu)
            if solved := fresh and gain < 0.02 * allowed:
                break
    return x, solved


def _searched(terms, x, move, gain, mu):
    here = total(terms, x, mu)
    for length in 0.5 ** np.arange(50):
        if total(terms, x + length * move, mu) <= here - 0.2 * length * gain:
            return x + length * move
    return x


def _gram(matrix, weights):
    if not np.any(weights):
        return 0
    rows = matrix * np.sqrt(weights)[:, None]
    product = rows.T @ rows
    return product.toarray() if scipy.sparse.issparse(product) else product


def _solver(hessian):
    scales = 1 / np.sqrt(np.maximum(hessian.diagonal(), 1e-30 * hessian.diagonal().max()))
    hessian = hessian * scales * scales[:, None]
    for shift in 10.0 ** np.arange(-15, 0):
        np.fill_diagonal(hessian, 1 + shift)
        root, failed = scipy.linalg.lapack.dpotrf(hessian.T)
        if not failed:
            break
    return lambda b: scales * scipy.linalg.cho_solve((root, False), scales * b, check_finite=False)
