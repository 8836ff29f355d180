"""What log-concavity alone says about where a posterior's mass lies."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, ArrayLike, Bool

from ..inputs import as_mask, as_scalar, shaped
from ..posterior import Posterior
from ..solvers import Solution, solve
from ..summaries import summarised
from .solved import solved_value

_RING = 2  # The width in cells of what surrounds a feature.


@summarised
class FeatureTest(NamedTuple):
    """The result of `CredibleRegion.test`.

    Attributes:
        supported: Whether every u in the region has the feature. False means only "not shown".
        cost: The least rise of I that removes the feature, as a share of what the region allows.
        without: The most likely u that lacks it.
    """

    supported: bool
    cost: float
    without: Array


@summarised
@dataclasses.dataclass(frozen=True, eq=False)
class CredibleRegion:
    """The set of u with I(u) ≤ `minimum` + `allowance`, with at least `level` of the mass."""

    posterior: Posterior = dataclasses.field(repr=False)
    solution: Solution = dataclasses.field(repr=False)
    level: float
    minimum: float
    allowance: float

    def contains(self, u: ArrayLike) -> Bool[Array, ""]:
        """Whether `u` is in the region."""
        return self.posterior.onsager_machlup(u) - self.minimum <= self.allowance

    def test(self, where: Any, *, background: Any = None) -> FeatureTest:
        """Whether the data support a feature: whether u must stand out from its background there.

        One solve finds the best of all the u that do not, so the answer does not depend on how
        well the feature is painted out.

        Args:
            where: True on the feature's cells.
            background: (low, high), between which u counts as featureless, as in `bounds`. By
                default it is the range of the estimate over the two cells around the feature.
        """
        posterior, value = self.posterior, np.asarray(self.solution.value)
        if posterior.is_complex:
            raise ValueError(
                "A complex u has no range. Paint the feature out and use `contains`, or ask for a "
                "real u with `bounds=(None, None)`."
            )
        where = np.asarray(shaped(as_mask(where, "where"), "where", value.shape))
        if not where.any():
            raise ValueError("`where` marks no cell.")
        if background is None:
            ring = scipy.ndimage.binary_dilation(where, iterations=_RING) & ~where
            if not ring.any():
                raise ValueError("`where` marks every cell, so give the `background`.")
            background = value[ring].min(), value[ring].max()
        try:
            wanted = Posterior(posterior.prior, posterior.potential, background).bounds
        except (TypeError, ValueError) as error:
            raise type(error)(str(error).replace("`bounds`", "`background`")) from None

        outer: Any = posterior.bounds or (-np.inf, np.inf)
        ends = zip(wanted or outer, outer, strict=True)
        bounds = [jnp.where(where, jnp.clip(end, *outer), elsewhere) for end, elsewhere in ends]
        best = solve(Posterior(posterior.prior, posterior.potential, bounds), init=self.solution)
        cost = max(float(best.objective) - self.minimum, 0) / self.allowance
        return FeatureTest(cost > 1, cost, best.value)


def credible_region(posterior: Posterior, solution: Solution, level: Any = 0.95) -> CredibleRegion:
    """A region that holds at least `level` of a log-concave posterior, from its MAP value alone.

    With n real unknowns, the volume of {I ≤ min I + t} grows no faster than tⁿ (Brunn–Minkowski),
    so I(u) − min I is stochastically below a Gamma(n) variable. Its quantile, about n + 1.64 √n at
    95%, is the allowance. No smaller one serves every model: a Laplace prior alone needs it all.

    Args:
        posterior: A model whose I is known to be convex.
        solution: What `solve` returned for it.
        level: The probability, between 0 and 1.
    """
    value = solved_value(posterior, solution)
    level = float(as_scalar(level, "level"))
    if not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, such as 0.95, but got {level}.")
    if not posterior.is_convex:
        raise ValueError(
            "`posterior` is not known to be log-concave: it has heavy tails, a nonlinear forward "
            "map or a plain function. Wrap a linear map in `Linear`, or use `log_density`."
        )
    # Any value of u gives a region that is large enough, which another model's objective may not.
    minimum = float(posterior.onsager_machlup(value))
    if not math.isfinite(minimum):
        raise ValueError("`solution` is outside the bounds of `posterior`, so not its mode.")
    unknowns = value.size * (2 if posterior.is_complex else 1)
    allowance = float(scipy.stats.gamma.ppf(level, unknowns))
    return CredibleRegion(posterior, solution, level, minimum, allowance)
