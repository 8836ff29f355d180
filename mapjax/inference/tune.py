"""The entry point for choosing parameters."""

from collections.abc import Iterable
from functools import partial

import jax
from jaxtyping import PRNGKeyArray

from ..inputs import check, is_traced
from ..posterior import Posterior, as_posterior
from ..sharding import on_auto_axes
from .gaussian.choice import is_gaussian
from .gaussian.evidence import tune_by_evidence
from .keys import as_key
from .tuning import tune_by_risk


def tune(
    posterior: Posterior,
    *,
    free: str | Iterable[str] | None = None,
    method: str | None = None,
    key: PRNGKeyArray | None = None,
    progress: bool | None = None,
) -> Posterior:
    """Choose the parameters of a posterior from its data. Their given values hardly matter.

    Under a Gaussian prior they maximise the evidence, or its Laplace approximation. Under any other
    convex prior they minimise an estimate of the error. By default both allow for errors that are
    not white, such as correlated noise, compression and an inexact PSF.

    Args:
        posterior: The model.
        free: The names of the parameters to choose. Any prior has "scale", a prior on a grid has
            "mean", and Gaussian noise has "noise", which is a factor on its level. Gaussian priors
            also have "std" (the same as "scale"), "length", "trend" (a mean that is linear in the
            coordinates) and "nugget" (a variance added to the noise's). By default the prior's
            size is free, with its `length`, and its `mean` if that is one number.
        method: "evidence" for Gaussian priors; "gcv", "sure", "discrepancy" or "holdout" for the
            others. A named method does not allow for a wrong forward model, and only "holdout"
            allows for correlated noise.
        key: The source of any random probes. By default they are the same for every call.
        progress: Whether to show a progress bar. By default one appears after two seconds.

    Returns:
        A posterior of the same structure, with the new parameters.

    Raises:
        TypeError: The prior is not convex or has no scale, or the potential has no data.
        ValueError: A name in `free`, or `method`, does not apply to this model, or the call is
            inside `jit`, `vmap` or `grad`.
    """
    posterior = as_posterior(posterior)
    if is_traced((posterior, key)):
        raise ValueError("`tune` cannot run under `jit`, `vmap` or `grad`: it may change shapes.")
    check(posterior)
    names, key = _as_names(free), jax.random.key(0) if key is None else as_key(key)
    if not is_gaussian(posterior.prior):
        by_risk = partial(tune_by_risk, free=names, method=method, key=key, progress=progress)
        return on_auto_axes(by_risk, posterior)
    if method not in (None, "evidence"):
        raise ValueError(f'`method` must be "evidence" for a Gaussian prior, but got {method!r}.')
    return tune_by_evidence(
        posterior, free=names, key=key, progress=progress, is_robust=method is None
    )


def _as_names(free: str | Iterable[str] | None) -> tuple[str, ...] | None:
    if free is None:
        return None
    names = tuple(free) if isinstance(free, Iterable) and not isinstance(free, str) else (free,)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f'`free` must be some names, such as ("std", "length"), but got {free!r}.')
    return names
