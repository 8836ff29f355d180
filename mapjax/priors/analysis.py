"""Priors on differences or on a redundant frame. They have a functional, and no draws."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Scalar

from ..grid import Grid, as_grid
from ..inputs import Requirement, as_scalar, finite, positive
from ..transforms import Trigonometric, Undecimated
from ..transforms.axes import along, pad_to
from .base import AbstractPrior, as_mean
from .besov import Besov
from .laws import AbstractLaw, DoubleExponential, Lorentzian
from .penalties import EITHER_BOUNDARY, Shrinkage, Split


class AbstractAnalysisPrior(AbstractPrior):
    """A prior that is known only by the functional that `split` gives."""

    @property
    def has_draws(self) -> bool:
        return False

    def synthesis(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} prior has a functional, but no independent coefficients: so "
            "no draws and no small balls. Use a Besov prior for those."
        )


class TotalVariation(AbstractAnalysisPrior):
    """∫ abs(∇(u − mean)) / scale, in the grid's units.

    The gradient's length is Euclidean, from forward differences, with none across the edges.

    Args:
        grid: Where u lives.
        scale: A smaller one flattens more.
        mean: One number, or an array with the grid's shape.
    """

    grid: Grid = eqx.field(static=True)
    scale: Scalar
    mean: Array

    def __init__(self, grid: Grid, scale: Any, mean: Any = 0.0):
        self.grid, self.scale = as_grid(grid), as_scalar(scale, "scale")
        self.mean = as_mean(mean, grid.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grid.shape

    @property
    def law(self) -> AbstractLaw:
        return DoubleExponential()

    def requirements(self) -> Iterator[Requirement]:
        yield positive(self.scale, "scale")
        yield finite(self.mean, "mean")

    def point_value_requirements(self) -> Iterator[Requirement]:
        yield (
            np.array(sum(n > 1 for n in self.shape) < 2),
            "in 2 or 3 dimensions a spike costs less and less as the grid is refined, so point "
            "observations say nothing. Use a Matern prior, or a Mask for pixels.",
        )

    def split(self) -> Split:
        weight = math.prod(self.grid.spacing) / min(self.grid.spacing) / self.scale
        return _on_differences(self.grid, Shrinkage(self.law, weight, self.grid.ndim))


class CauchyDifference(AbstractAnalysisPrior):
    """Σ log(1 + (∂(u − mean) / scale)²), over the cells and the axes, by forward differences.

    It keeps the height of an edge, which total variation lowers. It is not convex, so `solve` finds
    a local minimiser. Start it from the total-variation estimate.

    Args:
        grid: Where u lives.
        scale: The half-width of the slopes' Cauchy law, in the grid's units.
        mean: One number, or an array with the grid's shape.
    """

    grid: Grid = eqx.field(static=True)
    scale: Scalar
    mean: Array

    def __init__(self, grid: Grid, scale: Any, mean: Any = 0.0):
        self.grid, self.scale = as_grid(grid), as_scalar(scale, "scale")
        self.mean = as_mean(mean, grid.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grid.shape

    @property
    def law(self) -> AbstractLaw:
        return Lorentzian()

    requirements = TotalVariation.requirements

    def split(self) -> Split:
        weight = 1 / min(self.grid.spacing) / self.scale
        return _on_differences(self.grid, Shrinkage(self.law, weight, self.grid.ndim + 1))


class ShiftInvariant(AbstractAnalysisPrior):
    """The mean of a Besov prior's functional over all shifts of its wavelets.

    No block shows in the estimate. Each level costs as much as three whole images do in 2-D, so
    give the Besov prior `levels=3` or 4. Under its "free" boundary, u is mirrored at the edges.
    """

    besov: Besov

    def __init__(self, besov: Besov):
        if not isinstance(besov, Besov) or besov.weighting != "level":
            raise TypeError("`besov` must be a Besov prior, with its weights by level.")
        self.besov = besov

    @property  # type: ignore[misc]
    def mean(self) -> Array:  # type: ignore[override]
        return self.besov.mean

    @property
    def scale(self) -> Scalar:
        """The scale of the Besov prior."""
        return self.besov.scale

    @property
    def shape(self) -> tuple[int, ...]:
        return self.besov.shape

    @property
    def law(self) -> AbstractLaw:
        return self.besov.law

    def point_value_requirements(self) -> Iterator[Requirement]:
        return self.besov.point_value_requirements()

    def footprint(self) -> tuple[int, str]:
        bands = sum(Undecimated(self.besov.transform).bands())
        advice = f"It has {bands} bands as large as u: give its Besov prior fewer `levels`."
        return 4 * bands * math.prod(self.shape), advice

    def split(self) -> Split:
        frame, scales = Undecimated(self.besov.transform), self.besov.level_scales()
        penalties = [
            Shrinkage(self.law, shifts**0.5 / scale, len(self.shape) + 1, 1 / shifts)
            for shifts, scale in zip(frame.shifts(), scales, strict=True)
        ]
        bounding = ["periodic"] if frame.wavelet.boundary == "periodic" else []
        return Split(frame, penalties, frame.symbols, bounding)


def _on_differences(grid: Grid, penalty: Shrinkage) -> Split:
    """The gradient is in units of the shortest spacing, so that none of it overflows."""
    gains = [min(grid.spacing) / h for h in grid.spacing]

    def differences(u: Array) -> list[Array]:
        cut = functools.partial(lax.slice_in_dim, u)
        steps = (cut(1, n, axis=axis) - cut(0, n - 1, axis=axis) for axis, n in enumerate(u.shape))
        return [
            jnp.stack([g * pad_to(step, u.shape) for g, step in zip(gains, steps, strict=True)])
        ]

    def symbols(basis: Trigonometric) -> list[Any]:
        waves = enumerate(zip(gains, basis.frequencies(), strict=True))
        return [
            sum(
                jnp.asarray(along((2 * g * np.sin(w / 2)) ** 2, a, grid.ndim))
                for a, (g, w) in waves
            )
        ]

    return Split(differences, [penalty], symbols, EITHER_BOUNDARY)
