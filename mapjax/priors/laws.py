"""The scalar laws of a prior's independent coefficients."""

import abc
import math
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, PRNGKeyArray, Scalar


class AbstractEnergy(eqx.Module):
    """A function on the line, applied to each entry of an array: what a solve needs of a law."""

    quadratic: ClassVar[bool] = False
    """Whether the energy is x² / 2."""

    sparse: ClassVar[bool] = False
    """Whether the energy is abs(x), whose kink makes exact zeros."""

    heavy_tailed: ClassVar[bool] = False
    """Whether the density may fall like a power, so that the energy is not convex."""

    concavity: ClassVar[float] = 0
    """A bound on how negative the energy's curvature is."""

    @abc.abstractmethod
    def energy(self, x: Array) -> Scalar:
        """The negative log-density, summed over the entries, and zero at zero."""

    @abc.abstractmethod
    def prox(self, x: Array, step: Array) -> Array:
        """The z that minimises step · energy(z) + ½ (z − x)², entry by entry."""

    def is_convex(self) -> bool:
        """Whether the energy is convex, for concrete parameters."""
        return not self.heavy_tailed

    def energies(self, x: Array) -> Array:
        """The energy of each entry."""
        return jnp.vectorize(self.energy)(x)

    def rise(self, start: Array, end: Array) -> Scalar:
        """energy(end) − energy(start), without the rounding of either sum."""
        move, middle = end - start, (start + end) / 2
        short = abs(move) < jnp.finfo(move.dtype).eps ** (1 / 3) * abs(start)
        exact = self.energies(end) - self.energies(start)
        return jnp.sum(jnp.where(short, self.slope(middle, move) * move, exact))

    def slope(self, x: Array, towards: Array) -> Array:
        """The subgradient of the energy at `x` that is nearest to `towards`."""
        return jax.grad(self.energy)(x)

    def curvature(self, x: Array, slope: Array) -> Array:
        """The second derivative at `x`, given its `slope`. It is inf where a kink holds `x`."""
        return jax.jvp(jax.grad(self.energy), (x,), (jnp.ones_like(x),))[1]


class AbstractLaw(AbstractEnergy):
    """A law on the line with density ∝ exp(−energy(x))."""

    bound: ClassVar[float] = math.inf
    """The largest abs(x) that has any density."""

    @property
    @abc.abstractmethod
    def log_normaliser(self) -> ArrayLike:
        """log ∫ exp(−energy(x)) dx, for one entry."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        """Independent draws."""


class Normal(AbstractLaw):
    """energy(x) = x² / 2."""

    p: ClassVar[int] = 2
    quadratic: ClassVar[bool] = True
    log_normaliser: ClassVar[float] = math.log(2 * math.pi) / 2

    def energy(self, x: Array) -> Scalar:
        return jnp.sum(x * x) / 2

    def prox(self, x: Array, step: Array) -> Array:
        return x / (1 + step)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.normal(key, shape)


class DoubleExponential(AbstractLaw):
    """energy(x) = abs(x)."""

    p: ClassVar[int] = 1
    sparse: ClassVar[bool] = True
    log_normaliser: ClassVar[float] = math.log(2)

    def energy(self, x: Array) -> Scalar:
        return jnp.sum(abs(x))

    def prox(self, x: Array, step: Array) -> Array:
        return x - jnp.clip(x, -step, step)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.laplace(key, shape)

    def slope(self, x: Array, towards: Array) -> Array:
        return jnp.where(x == 0, jnp.clip(towards, -1, 1), jnp.sign(x))

    def curvature(self, x: Array, slope: Array) -> Array:
        return jnp.where(abs(slope) < 1, jnp.inf, jnp.zeros_like(x))


class PowerExponential(AbstractLaw):
    """energy(x) = abs(x)ᵖ / p, for 1 ≤ p ≤ 2."""

    p: Scalar

    @property
    def log_normaliser(self) -> Scalar:
        return math.log(2) + jnp.log(self.p) / self.p + gammaln(1 + 1 / self.p)

    def energy(self, x: Array) -> Scalar:
        # A parabola stands in very near zero, where the higher derivatives would overflow.
        small = jnp.finfo(x.dtype).tiny ** (1 / 3)
        size = jnp.maximum(abs(x), small)
        parabola = small ** (self.p - 2) * x * x / 2
        return jnp.sum(jnp.where(abs(x) > small, size**self.p / self.p, parabola))

    def prox(self, x: Array, step: Array) -> Array:
        # z = abs(x)·exp(y) solves exp(y) + exp(a + q y) = 1, with q = p − 1. The logarithm of the
        # left side is convex, increasing and nearly piecewise linear in y, so Newton's method
        # falls monotonically to the root from the point where the larger term is 1.
        size = jnp.maximum(abs(x), jnp.finfo(x.dtype).tiny)
        q = jnp.maximum(self.p - 1, jnp.finfo(x.dtype).eps)
        a = jnp.log(step) + (q - 1) * jnp.log(size)

        def newton(state: tuple[Array, Array]) -> tuple[Array, Array]:
            y, _ = state
            first, second = jnp.exp(y), jnp.exp(a + q * y)
            change = jnp.log(first + second) * (first + second) / (first + q * second)
            return y - change, jnp.max(change * first)

        def moving(state: tuple[Array, Array]) -> Array:
            return state[1] > 16 * jnp.finfo(x.dtype).eps

        y, _ = lax.while_loop(moving, newton, (jnp.minimum(0, -a / q), jnp.ones((), x.dtype)))
        return x * jnp.exp(y)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.generalized_normal(key, self.p, shape) * self.p ** (1 / self.p)  # type: ignore[arg-type]

    def slope(self, x: Array, towards: Array) -> Array:
        # Near p = 1, zero also stands for the numbers too small to hold, whose slopes are not.
        hidden = jnp.finfo(x.dtype).tiny ** (self.p - 1)
        at_zero = jnp.clip(towards, -hidden, hidden)
        return jnp.where(x == 0, at_zero, jnp.sign(x) * abs(x) ** (self.p - 1))

    def curvature(self, x: Array, slope: Array) -> Array:
        kinked = DoubleExponential().curvature(x, slope)
        return jnp.where(self.p == 1, kinked, super().curvature(x, slope))


class Lorentzian(AbstractLaw):
    """energy(x) = log(1 + x²): the standard Cauchy law."""

    heavy_tailed: ClassVar[bool] = True
    concavity: ClassVar[float] = 1 / 4
    log_normaliser: ClassVar[float] = math.log(math.pi)

    def energy(self, x: Array) -> Scalar:
        return jnp.sum(jnp.log1p(x * x))

    def prox(self, x: Array, step: Array) -> Array:
        # The stationary points are the roots of a cubic, which is concave below abs(x) / 3 and
        # convex above. So Newton's method from each end runs to the minimum that is nearest to it.
        size = abs(x)

        def newton(state: tuple) -> tuple:
            z, _, steps = state
            cubic = (z - size) * (1 + z * z) + 2 * step * z
            slope = 1 + 2 * step + z * (3 * z - 2 * size)
            ahead = jnp.clip(z - cubic / jnp.where(slope > 0, slope, jnp.inf), 0, size)
            moving = abs(ahead - z) > jnp.finfo(x.dtype).eps ** 0.6 * ahead
            return ahead, jnp.any(moving), steps + 1

        start = jnp.stack([0 * size, size]), jnp.array(True), 0
        roots = lax.while_loop(lambda state: state[1] & (state[2] < 32), newton, start)[0]
        low, high = step * jnp.log1p(roots**2) + (roots - size) ** 2 / 2
        return jnp.sign(x) * jnp.where(low <= high, roots[0], roots[1])

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.cauchy(key, shape)
