"""Expectation propagation: a Gaussian that stands in for one confined to the box [−1, 1]ⁿ.

Each face pair is replaced by a site exp(−τ y² / 2 + ν y).
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Float, Scalar

from .. import device
from ..transforms.axes import apply_matrix

BLOCK = 8
_PINNED = 1e-6  # The deviation that stands for none.
_MOST_REFINEMENTS = 30  # Each gains a few digits, and a centre may be 1e30 radii from the mean.

type Newton = Callable[[Array, Array], tuple[Array, Array]]
"""From a force on y and the prior's coefficients ξ, to the moves of y and ξ that balance them."""


class Blocks(NamedTuple):
    """A Gaussian x = G e with mean zero and G lower triangular, in blocks of `BLOCK` rows."""

    diagonal: Float[Array, "blocks k k"]
    past: Float[Array, "blocks k memory"]
    """The means of a block, from all earlier e; or, for a Markov chain, from the last x."""


class Markov(eqx.Module):
    """yₖ = factorₖ · yₖ₋₁ + deviationₖ · ξₖ, at a cost linear in n."""

    factor: Float[Array, " n"]
    deviations: Float[Array, " n"]

    def __call__(self, xi: Array) -> Array:
        return _recur(self.factor, self.deviations * xi)

    def scaled(self, by: Scalar) -> "Markov":
        return Markov(self.factor, jnp.maximum(by * self.deviations, _PINNED))

    def narrowed(self, precisions: Array) -> tuple["Markov", Newton]:
        """The law times exp(−Σ precisions · y² / 2), by the backward information filter."""
        own = self.deviations**-2
        spreads = 1 / (own + precisions)
        gains = self.factor**2 * own * spreads
        later = jnp.append(_recur(gains, gains * precisions, spreads, reverse=True)[1:], 0)
        spreads = 1 / (own + precisions + later)
        factor = self.factor * (own * spreads)

        def newton(force: Array, xi: Array) -> tuple[Array, Array]:
            tension = xi / self.deviations
            force += jnp.append((self.factor * tension)[1:], 0) - tension
            move = _recur(factor, spreads * _recur(jnp.roll(factor, -1), force, reverse=True))
            return move, (move - self.factor * jnp.append(0, move[:-1])) / self.deviations

        return Markov(factor, jnp.sqrt(spreads)), newton

    def variances(self) -> Array:
        return _recur(self.factor**2, self.deviations**2)

    def blocks(self) -> Blocks:
        factor, deviations = in_blocks(self.factor, 0), in_blocks(self.deviations, 1)
        diagonal = jax.vmap(lambda f, d: _recur(f[:, None], jnp.diag(d)))(factor, deviations)
        return Blocks(diagonal, jnp.cumprod(factor, 1)[..., None])


class Cholesky(eqx.Module):
    """y = root · ξ."""

    root: Float[Array, "n n"]

    @staticmethod
    def of(matrix: Float[Array, "n m"]) -> "Cholesky":
        """The law of matrix · ξ. QR finds it without squaring anything."""
        upper = jnp.linalg.qr(matrix.T, "r")
        return Cholesky(upper.T * jnp.sign(upper.diagonal()))

    @property
    def deviations(self) -> Array:
        """Those of each value, given the ones before it."""
        return self.root.diagonal()

    def __call__(self, xi: Array) -> Array:
        return apply_matrix(self.root, xi, 0)

    def leeways(self) -> Array:
        """The deviation of each value, given all the others."""
        unit, identity = jnp.max(self.deviations), jnp.eye(len(self.root), dtype=self.root.dtype)
        inverse = solve_triangular(self.root / unit, identity, lower=True)
        return unit / jnp.linalg.norm(inverse, axis=0)

    def scaled(self, by: Scalar) -> "Cholesky":
        return Cholesky(by * self.root)

    def narrowed(self, precisions: Array) -> tuple["Cholesky", Newton]:
        weighted = self.root[:, ::-1].T * jnp.sqrt(precisions)
        identity = jnp.eye(len(weighted), dtype=weighted.dtype)
        return self.divided(Cholesky.of(jnp.hstack([weighted, identity])).root)

    def divided(self, factor: Float[Array, "n n"]) -> tuple["Cholesky", Newton]:
        """The law in which the precision of ξ, reversed, has this lower-triangular factor."""
        root = solve_triangular(factor, self.root[:, ::-1].T, lower=True).T

        def newton(force: Array, xi: Array) -> tuple[Array, Array]:
            w = apply_matrix(root.T, force, 0) - solve_triangular(factor, xi[::-1], lower=True)
            return apply_matrix(root, w, 0), solve_triangular(factor, w, lower=True, trans=1)[::-1]

        return Cholesky(root[:, ::-1]), newton

    def variances(self) -> Array:
        return jnp.sum(self.root**2, 1)

    def blocks(self) -> Blocks:
        n, padding = len(self.root), -len(self.root) % BLOCK
        root = jnp.pad(self.root, (0, padding)) + jnp.diag(jnp.arange(n + padding) >= n)
        rows, index = root.reshape(-1, BLOCK, n + padding), jnp.arange((n + padding) // BLOCK)
        return Blocks(rows.reshape(len(rows), BLOCK, -1, BLOCK)[index, :, index], rows)


Gaussian = Markov | Cholesky


def in_blocks(values: Array, fill: float) -> Float[Array, "blocks k"]:
    """`values`, padded to whole blocks."""
    return jnp.pad(values, (0, -len(values) % BLOCK), constant_values=fill).reshape(-1, BLOCK)


def _recur(a: Array, b: Array, c: ArrayLike = 0.0, reverse: bool = False) -> Array:
    """Every x of the recurrence x ← (a x + b) / (c x + 1), from zero."""

    def compose(first: tuple, second: tuple) -> tuple:
        (a, b, c), (d, e, f) = first, second
        return tuple(x / (f * b + 1) for x in (d * a + e * c, d * b + e, f * a + c))

    def step(x: Array, row: tuple) -> tuple[Array, Array]:
        return (compose((0, x, 0), row)[1],) * 2

    rows = tuple(jnp.broadcast_arrays(a, b, c))
    if device.is_accelerated():
        return lax.associative_scan(compose, rows, reverse)[1]
    return lax.scan(step, 0 * b[0], rows, reverse=reverse)[1]


def _confined(mean: Array, precision: Array) -> tuple[Array, Array, Array]:
    """A normal law in [−1, 1]: its mean, how far that has moved, and its variance."""
    # By quadrature, in which nothing cancels.
    nodes, weights = np.array(np.polynomial.legendre.leggauss(24), mean.dtype)[..., None]
    peak = jnp.clip(mean, -1, 1)
    outside = abs(mean - peak)
    reach = 36 / precision / (outside + jnp.sqrt(outside**2 + 36 / precision))
    low, high = jnp.maximum(-1 - peak, -reach), jnp.minimum(1 - peak, reach)
    x = (low + high) / 2 + (high - low) / 2 * nodes
    masses = jax.nn.softmax(np.log(weights) - precision * x * (x / 2 + (peak - mean)), 0)
    shift = jnp.sum(masses * x, 0)
    return peak + shift, (peak - mean) + shift, jnp.sum(masses * (x - shift) ** 2, 0)


class Sites(NamedTuple):
    """The prior times exp(−τ x² / 2 + ν x), where x = y − mean, is exp(log_total) N(mean, law)."""

    law: Gaussian
    mean: Array
    tau: Array
    nu: Array
    log_total: Scalar


def without_site(precision: Array, tau: Array) -> Array:
    """The precision of the cavity, kept above rounding."""
    return jnp.maximum(precision - tau, 100 * jnp.finfo(tau.dtype).eps * precision)


def propagate(prior: Gaussian, prior_mean: Array) -> Sites:
    """Fit all the sites at once, with damping, until the marginals match."""

    def mode(newton: Newton, tau: Array, nu: Array, xi: Array) -> tuple[Array, Array]:
        """y and ξ, or NaN if they do not settle.

        At first y is found from ξ, and then both move together, which makes y exact beside the
        box however far the prior's mean is. All that rounding does is to shift that mean a little.
        """

        def refine(state: tuple) -> tuple:
            y, xi, _, steps = state
            y = lax.cond(steps < 3, lambda: prior_mean + prior(xi), lambda: y)
            move, change = newton(nu - tau * y, xi)
            return y + move, xi + change, (steps < 2) | (jnp.max(abs(move)) > 1e-3), steps + 1

        def unsettled(state: tuple) -> Array:
            return state[2] & (state[3] < _MOST_REFINEMENTS)

        y, xi, failed, _ = lax.while_loop(unsettled, refine, (xi, xi, True, jnp.int32(0)))
        return jnp.where(failed, jnp.nan, y), xi

    def sweep(state: tuple) -> tuple:
        _, xi, tau, nu, _, sweeps = state
        law, newton = prior.narrowed(tau)
        mean, xi = mode(newton, tau, nu, xi)
        slope, variance = nu - tau * mean, law.variances()
        log_total = jnp.sum(jnp.log(law.deviations / prior.deviations) - xi**2 / 2)

        cavity = without_site(1 / variance, tau)
        new_mean, move, new_variance = _confined(mean - slope / cavity, cavity)
        new_tau = jnp.maximum(1 / new_variance - cavity, 0)
        new_nu = new_tau * new_mean + cavity * move
        mismatch = jnp.sum(
            (new_mean - mean) ** 2 / variance + jnp.log(new_variance / variance) ** 2
        )
        sites = Sites(law, mean, tau, slope, log_total)
        return sites, xi, (tau + new_tau) / 2, (nu + new_nu) / 2, mismatch, sweeps + 1

    zeros, wide = jnp.zeros_like(prior_mean), (prior.deviations > 1).astype(prior_mean.dtype)
    sites = Sites(prior, zeros, zeros, zeros, zeros[0])
    start = sites, zeros, 3 * wide, zeros, zeros[0] + jnp.inf, jnp.int32(0)
    return lax.while_loop(lambda state: (state[4] > 1e-3) & (state[5] < 40), sweep, start)[0]
