"""Densities on the line that are two normal pieces, joined at a kink.

They are what a parabola makes of the Laplace law, so its balls in ℓ² need no table.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, Float

from .factors import Factors

# A piece that starts so many deviations beyond its mean would lose its digits to normal quantiles.
# Its hazard is taken to be linear instead, which adds 4e-8 to the variance of a log-weight.
_FAR = 5
_FLATTEST = 1e-20
_NODES = 8


class _Piece(NamedTuple):
    """The density on one side of the kink, with mass 1."""

    side: Array
    is_far: Array
    origin: Array
    """The kink if the piece is far, and otherwise the mean of its normal law."""
    deviation: Array
    kept: Array
    """The share of that law that lies on this side."""
    hazard: Array
    """At the kink."""
    hazard_slope: Array

    def quantile(self, beyond: Array) -> tuple[Array, Array]:
        """The point that has this share of the piece `beyond` it, and the log-density there."""
        beyond = jnp.minimum(beyond, 1 - jnp.finfo(beyond.dtype).epsneg)
        score, fall = -ndtri(beyond * self.kept), -jnp.log(beyond)
        hazard = jnp.sqrt(self.hazard**2 + 2 * self.hazard_slope * fall)
        run = jnp.where(self.is_far, 2 * fall / (self.hazard + hazard), self.deviation * score)
        height = jnp.where(self.is_far, hazard, 1 / self.width())
        fall = jnp.where(self.is_far, fall, score**2 / 2)
        return self.origin + self.side * run, jnp.log(height) - fall

    def width(self) -> Array:
        """One over the density at `origin`."""
        normal = math.sqrt(2 * math.pi) * self.deviation * self.kept
        return jnp.where(self.is_far, 1 / self.hazard, normal)


class Kinked(NamedTuple):
    """Independent densities, one for each column, with the methods of a `Table`."""

    pieces: _Piece
    """The left and the right, along a first axis."""
    shares: Float[Array, "2 n"]
    log_total: Float[Array, " n"]

    @staticmethod
    def of(factors: Factors) -> "Kinked":
        """For a law whose energy is abs(x), and a ball in ℓ²."""
        bend, pull = factors.parabola()
        # Equal columns would all round alike, and a million such errors would add up to 1.
        dither = 200 * jnp.finfo(bend.dtype).eps * jnp.sin(jnp.arange(len(bend), dtype=bend.dtype))
        bend = jnp.maximum(bend, _FLATTEST) * (1 + dither)
        side = jnp.array([[-1], [1]], bend.dtype)
        kink = jnp.clip(factors.peak, *factors.bounds())
        slope = factors.unit + side * (bend * kink - pull)
        is_far = slope > _FAR * jnp.sqrt(bend)

        # Laplace's continued fraction for the hazard, whose slope follows from it.
        steep, excess = jnp.maximum(slope, _FAR * jnp.sqrt(bend)), jnp.zeros_like(slope)
        for depth in range(6, 0, -1):
            excess = depth * bend / (steep + excess)
        hazard = steep + excess

        deviation = lax.rsqrt(jnp.where(is_far, 1, bend))
        start = jnp.where(is_far, 0, slope * deviation)
        origin = jnp.where(is_far, kink, (pull - side * factors.unit) * deviation**2)
        pieces = _Piece(side, is_far, origin, deviation, ndtr(-start), hazard, hazard * excess)

        mode = jnp.where(slope > 0, kink, origin)
        masses = jnp.log(pieces.width()) + jnp.maximum(start, 0) ** 2 / 2 - factors.energy(mode)
        return Kinked(pieces, jax.nn.softmax(masses, 0), jax.nn.logsumexp(masses, 0))

    def quantile(self, u: Float[Array, " n"]) -> tuple[Array, Array]:
        """The point with the mass 0 < `u` < 1 to its left, and the log-density there."""
        left = u < self.shares[0]
        piece, share = jax.tree.map(lambda x: jnp.where(left, *x), (self.pieces, self.shares))
        y, log_density = piece.quantile(jnp.where(left, u, 1 - u) / share)
        return y, log_density + jnp.log(share)

    def quadrature(self) -> tuple[Float[Array, "points n"], Float[Array, "points n"]]:
        """Gauss and Hermite's rule in the normal scores of each piece."""
        scores, weights = (
            x.astype(self.shares.dtype)[:, None, None]
            for x in np.polynomial.hermite_e.hermegauss(_NODES)
        )
        points = self.pieces.quantile(ndtr(scores))[0].reshape(2 * _NODES, -1)
        return points, (weights / weights.sum() * self.shares).reshape(points.shape)
