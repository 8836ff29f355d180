"""The entry points."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jaxtyping import PRNGKeyArray

from ..posterior import Posterior
from ..priors import AbstractPrior
from ..sharding import automatic, mesh_of, on_auto_axes
from .choice import Estimator
from .estimate import Estimate
from .looping import Watch
from .model import Model
from .norms import Norm


def log_mass(
    measure: AbstractPrior | Posterior,
    centre: Any,
    radius: Any,
    *,
    norm: Norm,
    key: PRNGKeyArray,
    samples: int | None = None,
    normalise: bool = True,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Estimate:
    """Estimate log μ{u : ‖u − centre‖ ≤ radius}.

    Args:
        measure: μ: a prior or a posterior.
        centre: A value of u, a `Solution`, or one number for a constant. Leading axes make a batch.
        radius: One positive number, or an array that broadcasts with the batch of centres.
        norm: From `small_ball`, or any JAX function that is a norm.
        key: A JAX random key. Every ball of a batch uses the same noise.
        samples: How many draws to use. By default, as many as bring the standard error to 0.01,
            within a limit.
        normalise: If false, a posterior's mass is ∫ exp(−Φ) dμ₀ over the ball. That spares the
            integral over the whole space, which is usually the harder one.
        mesh: The devices that share the draws. By default, those of `jax.set_mesh`, or of the key.
        progress: Whether to show a progress bar outside `jit`. By default one appears after two
            seconds.
    """
    model, key = Model(measure, norm), _on_mesh(key, mesh, (measure, centre, radius))
    with Watch(progress) as watch:
        estimate = model.estimate({"centre": centre}, radius, key, samples, watch=watch)
        if model.potential is not None:
            if not normalise:
                return estimate
            key = jax.random.fold_in(key, 1)
            estimate -= on_auto_axes(Estimator.normaliser, model.estimator, key, samples, watch)
    # A little over 1 is noise. More means that the normaliser has missed a well.
    excess = jax.lax.stop_gradient(jnp.maximum(estimate.value, 0))
    capped = (estimate.value - excess, estimate.reliable & (excess <= 4 * estimate.std_error))
    return eqx.tree_at(lambda e: (e.value, e.reliable), estimate, capped)


def log_ratio(
    measure: AbstractPrior | Posterior,
    a: Any,
    b: Any,
    radius: Any,
    *,
    norm: Norm,
    key: PRNGKeyArray,
    samples: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Estimate:
    """Estimate log μ(B(a, radius)) − log μ(B(b, radius)), which tends to I(b) − I(a).

    The arguments are those of `log_mass`. The two balls share their noise, so most of it cancels.
    """
    model, key = Model(measure, norm), _on_mesh(key, mesh, (measure, a, b, radius))
    with Watch(progress) as watch:
        return model.estimate({"a": a, "b": b}, radius, key, samples, watch=watch)


def _on_mesh(key: PRNGKeyArray, mesh: Mesh | None, others: Any) -> PRNGKeyArray:
    """The key, on the devices that are to share its draws."""
    if mesh is None:
        return key
    if not isinstance(mesh, Mesh):
        raise TypeError(f"`mesh` must come from jax.make_mesh, but got {mesh!r}.")
    if mesh_of((key, others)).empty:  # Then nothing asks for Explicit axes, which would spread.
        mesh = mesh.update(axis_types=automatic(mesh.abstract_mesh).axis_types)
    # `device_put` refuses to send a key to other processes.
    return jax.jit(jnp.copy, out_shardings=NamedSharding(mesh, jax.P()))(key)
