"""Users' measures, norms, centres and radii: checked, and batched."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from ..functions import Traced
from ..inputs import (
    as_count,
    as_float,
    cast,
    check,
    default_float,
    is_traced,
    is_valid,
    without_gaps,
)
from ..likelihoods.base import Potential
from ..posterior import Posterior
from ..priors import AbstractPrior
from ..sharding import mesh_of, on_auto_axes, whole
from ..solvers import Solution
from .choice import Ball, Estimator
from .estimate import Estimate
from .looping import Watch
from .norms import L2, AbstractNorm, Norm, Sup


class Model:
    """A measure and a norm, checked and in one precision."""

    def __init__(self, measure: AbstractPrior | Posterior, norm: Norm):
        if not isinstance(measure, AbstractPrior | Posterior):
            raise TypeError(
                f"`measure` must be a prior with draws, or a Posterior, but got {measure!r}."
            )
        if not callable(norm) or isinstance(norm, type) or norm is Sup or norm is L2:
            raise TypeError(f"`norm` must be like small_ball.Sup() or Lp(2), but got {norm!r}.")
        check((measure, norm))
        self.potential: Potential | None = None
        if isinstance(measure, Posterior):
            if measure.bounds is not None or measure.has_complex_data:
                raise TypeError(
                    "Small balls take no `bounds` and no complex data. For bounds, add a potential "
                    "that is inf outside them."
                )
            self.dtype = measure.dtype
            measure = measure.specialised(self.dtype)
            self.prior, self.potential = measure.prior, measure.potential
        else:
            self.dtype = default_float()
            self.prior = measure.specialised(self.dtype)
        if not isinstance(norm, AbstractNorm):
            norm = Traced(norm, self.prior.shape, self.dtype, "norm")
            if eqx.filter_eval_shape(norm, np.zeros(self.prior.shape, self.dtype)).shape:
                raise TypeError("`norm` must return one number.")
        self.norm = norm if isinstance(norm, Traced) else cast(norm, self.dtype)
        self.valid = is_valid((measure, self.norm)) if is_traced((measure, self.norm)) else True

    @functools.cached_property
    def estimator(self) -> Estimator:
        """It may factor a matrix, so it is built only when it is needed.

        Under `jit` that is done at once if it can be, which keeps float64 out of the program.
        """
        parts = self.prior, self.potential, self.norm
        if is_traced(parts) or not mesh_of(parts).empty:
            return on_auto_axes(Estimator, *parts)
        with jax.core.eval_context():
            return Estimator(*parts)

    def as_radii(self, radius: Any, name: str) -> Array:
        """Positive numbers."""
        radius = cast(as_float(radius, name), self.dtype)
        if not is_traced(radius) and not np.all((np.asarray(radius) > 0) & np.isfinite(radius)):
            raise ValueError(
                f"`{name}` must be positive and finite in {self.dtype}, but got {radius}."
            )
        return radius

    def as_centres(self, centre: Any, name: str) -> Array:
        """Values of u, after any leading axes."""
        shape = self.prior.shape
        centre = as_float(centre.value if isinstance(centre, Solution) else centre, name)
        if centre.ndim and centre.shape[-len(shape) :] != shape:
            raise ValueError(
                f"`{name}` has shape {centre.shape}, but it must have the measure's shape {shape}, "
                "after any leading axes."
            )
        centre = without_gaps(centre, f"`{name}` must be finite, but it has NaN or inf.")
        return cast(centre, self.dtype) if centre.ndim else jnp.full(shape, centre, self.dtype)

    def estimate(
        self,
        named: dict[str, Any],
        radius: Any,
        key: PRNGKeyArray,
        samples: int | None = None,
        anneal: bool = True,
        watch: Watch | None = None,
    ) -> Estimate:
        """The log-mass about one named centre, or its difference between two."""
        centres = [self.as_centres(centre, name) for name, centre in named.items()]
        radius = self.as_radii(radius, "radius")
        batches = [centre.shape[: -len(self.prior.shape)] for centre in centres]
        try:
            batch = np.broadcast_shapes(radius.shape, *batches)
        except ValueError:
            raise ValueError(
                f"`radius` has shape {radius.shape}, which does not broadcast with the centres' "
                f"leading axes {batches}. For every pair, pass `radius[:, None]`."
            ) from None
        samples = None if samples is None else as_count(samples, "samples", 1)
        shape, watch = self.prior.shape, watch or Watch()

        def all_balls(estimator: Estimator, key: PRNGKeyArray, given: Any) -> Estimate:
            centres, radius, valid = given
            balls, valid = _flattened(centres, radius, batch, shape, valid)

            def one(ball: Ball) -> Estimate:
                return estimator(ball, key, samples, anneal, watch)

            # Outside `jit`, one compiled program serves a batch of any size.
            if is_traced((balls, estimator.measure, key)):
                return _finished(lax.map(one, balls), valid, batch)
            found = map(one, watch.parts("ball", list(zip(*balls, strict=True))))
            return _finished(jax.tree.map(lambda *x: np.stack(x), *found), valid, batch)

        return on_auto_axes(all_balls, self.estimator, key, (centres, radius, self.valid))


@eqx.filter_jit
def _flattened(
    centres: list[Array], radius: Array, batch: tuple[int, ...], shape: tuple[int, ...], valid: Any
) -> tuple[tuple[Array, Array], Array]:
    arms = [jnp.broadcast_to(centre, batch + shape).reshape(-1, *shape) for centre in centres]
    radii = jnp.broadcast_to(radius, batch).ravel()
    return whole(((jnp.stack(arms, 1), radii), valid & (radii > 0) & (radii < jnp.inf)))


@eqx.filter_jit
def _finished(found: Estimate, valid: Array, batch: tuple[int, ...]) -> Estimate:
    """In the shape of the batch, with NaN for what could not be refused because it was traced."""
    marked = (jnp.where(valid, found.value, jnp.nan), found.reliable & valid)
    found = eqx.tree_at(lambda e: (e.value, e.reliable), found, marked)
    return jax.tree.map(lambda x: x.reshape(batch), found)
