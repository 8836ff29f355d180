"""A scalar law that is known only by its energy."""

from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, Scalar

from ..roots import root_between, with_slope
from .laws import AbstractLaw

# Where the prox looks for minima, as shares of the way from zero to its argument.
_SHARES = np.r_[1e-12, 4.0 ** np.arange(-8, -1), np.arange(1, 9) / 8]


class CustomLaw(AbstractLaw):
    """The density ∝ exp(−function(x)), whose one peak is at zero and may be a kink."""

    heavy_tailed: ClassVar[bool] = True

    function: Callable[[Scalar], Scalar]
    dtype: np.dtype = eqx.field(static=True)

    def energies(self, x: Array) -> Array:
        # At zero itself the derivatives are those from the right, which are often not NaN.
        inside = jnp.where(x == 0, x + self._hair, x)
        values = jnp.vectorize(self.function)(inside) - self.function(jnp.zeros((), x.dtype))
        return (values - jax.lax.stop_gradient(jnp.where(x == 0, values, 0))).astype(x.dtype)

    def energy(self, x: Array) -> Scalar:
        return jnp.sum(self.energies(x))

    def slope(self, x: Array, towards: Array) -> Array:
        return jnp.where(x == 0, jnp.clip(towards, *self._kink()), super().slope(x, towards))

    def curvature(self, x: Array, slope: Array) -> Array:
        left, right = self._kink()
        held = (x == 0) & (left < slope) & (slope < right)
        return jnp.where(held, jnp.inf, super().curvature(x, slope))

    def prox(self, x: Array, step: Array) -> Array:
        def rise(share: Array) -> Array:
            return (share - 1) * abs(x) + step * jnp.sign(x) * jax.grad(self.energy)(share * x)

        # The minima nearest to zero and to x are found from slopes alone, which survive rounding.
        shares = jnp.asarray(_SHARES, x.dtype)
        rising = jax.lax.map(lambda share: rise(share) >= 0, shares).at[-1].set(True)
        last = len(shares) - jnp.argmin(rising[::-1], 0)
        ends = jnp.stack([jnp.argmax(rising, 0), jnp.where(jnp.all(rising, 0), 0, last)])
        low, high = shares[jnp.maximum(ends - 1, 0)], shares[ends]
        near, far = jnp.where(ends > 0, root_between(rise, low, high, high), 0) * x
        gain = (far - near) * (far + near - 2 * x) / 2
        return jnp.where(gain + step * (self.energies(far) - self.energies(near)) < 0, far, near)

    @property
    def concavity(self) -> Scalar:  # type: ignore[override]
        points = self._table()[0]
        bends = with_slope(jax.grad(self.energy), points)[1]
        return jnp.max(-bends, where=(abs(points) > 0.1) & jnp.isfinite(bends), initial=0)

    @property
    def log_normaliser(self) -> Scalar:
        return jnp.log(self._table()[1][-1])

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        points, masses = self._table()
        return jnp.interp(jax.random.uniform(key, shape), masses / masses[-1], points)

    def is_convex(self) -> bool:
        """Whether the slope never falls by more than roundoff, wherever the energy is finite."""
        points = self._table()[0]
        slopes = np.asarray(jax.jit(jax.grad(self.energy))(points), float)
        slopes = slopes[np.isfinite(slopes) & (np.asarray(points) != 0)]
        highest = np.maximum.accumulate(slopes)
        return bool(np.all(highest - slopes <= 1e-4 * (1 + abs(highest))))

    def is_peaked_at_zero(self) -> Array:
        """Whether the energy never falls on the way out from zero, and no mass is left far out."""
        points, masses = self._table()
        energies, middle = self.energies(points), len(points) // 2
        outwards = jnp.sign(points[1:] + points[:-1]) * jnp.diff(energies)
        falls = outwards < -1e-4 * (1 + abs(energies[1:]))
        tails = masses[middle // 16] + masses[-1] - masses[-middle // 16]
        return ~jnp.any(falls) & (tails < 1e-3 * masses[-1])

    @property
    def _hair(self) -> float:
        return float(jnp.finfo(self.dtype).tiny) ** 0.25

    def _kink(self) -> tuple[Array, Array]:
        """The slopes on the two sides of zero, where they differ."""
        slopes = jax.grad(self.energy)(jnp.array([-self._hair, self._hair], self.dtype))
        left, right = jnp.where(slopes[1] - slopes[0] > 1e-4, slopes, 0)
        return left, right

    def _table(self) -> tuple[Array, Array]:
        """Points out to ±10¹², and the mass below each."""
        t, step = np.linspace(-33, 33, 2**14 + 1, retstep=True)
        points = jnp.asarray(0.01 * np.sinh(t), self.dtype)
        density = jnp.exp(-self.energies(points)) * (0.01 * step * np.cosh(t)).astype(self.dtype)
        return points, jnp.cumsum(density) - density / 2
