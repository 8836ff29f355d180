"""What an estimator returns."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from ..inputs import is_traced
from ..summaries import listed, summary


class Estimate(eqx.Module):
    """A Monte Carlo estimate of a logarithm, with one entry for each centre and radius.

    Attributes:
        value: The estimate.
        std_error: Its standard error, rounding included.
        ess: The effective sample size.
        reliable: False where the estimator has degenerated. Then `value` may be far too low, and
            `std_error` means nothing.
        truncated: True where the grid decides the masses: the radius is so small that the finest
            coefficients feel it, or draws have a norm that grows without bound as the grid is
            refined. The estimate is then right for this grid, and says little about the limit.
    """

    value: Array
    std_error: Array
    ess: Array
    reliable: Bool[Array, "..."]
    truncated: Bool[Array, "..."]

    @property
    def interval(self) -> tuple[Array, Array]:
        """The ends of a 95% confidence interval."""
        return self.value - 1.96 * self.std_error, self.value + 1.96 * self.std_error

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The difference from an independent estimate."""
        return Estimate(
            self.value - other.value,
            jnp.hypot(self.std_error, other.std_error),
            jnp.minimum(self.ess, other.ess),
            self.reliable & other.reliable,
            self.truncated | other.truncated,
        )

    def __repr__(self) -> str:
        if is_traced(self):
            return summary(self)
        fields = (self.value, self.std_error, self.ess, self.reliable, self.truncated)
        lines = [
            f"{value:.4f} ± {error:.2g} (effective samples: {ess:.0f})"
            + ("" if reliable else "; UNRELIABLE: raise `samples`, or change the radius or norm")
            + ("; the grid's truncation decides the masses" if truncated else "")
            for value, error, ess, reliable, truncated in zip(*map(np.ravel, fields), strict=True)
        ]
        if not np.ndim(self.value):
            return lines[0]
        failed = np.count_nonzero(~np.asarray(self.reliable))
        return listed(lines) + f", with {failed} of {len(lines)} UNRELIABLE" * bool(failed)
