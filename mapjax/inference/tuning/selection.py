"""The entry point for priors that are not Gaussian: checks, and the order of the searches."""

import itertools
import math

import equinox as eqx
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from tqdm import tqdm

from ...inputs import cast, check, one_of
from ...likelihoods import Gaussian, WhiteNoise
from ...likelihoods.base import AbstractLikelihood, is_anchored, likelihoods_in
from ...posterior import Posterior
from ...progress import counted
from .centring import can_centre, centre_posterior, fit_mean
from .holdout import select_by_holdout
from .risk import RiskSearch
from .scaling import ScaleFamily, replace_prior
from .trials import Probe

METHODS = ("gcv", "sure", "holdout", "discrepancy")


def tune_by_risk(
    posterior: Posterior,
    *,
    free: tuple[str, ...] | None,
    method: str | None,
    key: PRNGKeyArray,
    progress: bool | None,
) -> Posterior:
    """Return the posterior with the `free` parameters chosen by an estimate of the error.

    Args:
        posterior: A model with a convex prior.
        free: Any of "scale", "mean" and "noise". None is "scale", and "mean" where it applies.
        method: One of METHODS, or None for the default criterion.
        key: For the random signs or folds.
        progress: Whether to count the solves on a bar. None shows one after two seconds.
    """
    _check_arguments(posterior, free or ("scale",), method)
    is_centred = can_centre(posterior)
    if free is None:
        free = ("scale", "mean") if is_centred and not np.ndim(posterior.prior.mean) else ("scale",)
    if "mean" in free and not is_centred:
        raise ValueError(
            '`free` has "mean", which needs real data with additive noise, a linear forward map, '
            "and a prior on differences, wavelets or cosines."
        )
    model = fit_mean(posterior) if is_centred else posterior
    posterior = model if "mean" in free else posterior
    if set(free) == {"mean"}:
        return posterior
    model = centre_posterior(model) if is_centred else model
    with counted(itertools.count(), "tune", progress) as progress_bar:
        return _tune_scale_and_noise(posterior, model, free, method, key, progress_bar)


def _tune_scale_and_noise(
    posterior: Posterior,
    model: Posterior,
    free: tuple[str, ...],
    method: str | None,
    key: PRNGKeyArray,
    progress_bar: tqdm,
) -> Posterior:
    """Search on `model`, the centred form of `posterior`, and apply the factors to `posterior`."""

    def multiply_scale(family: ScaleFamily, index: float, factor: float = 1) -> Posterior:
        prior = family.parameter.rescale_prior(posterior.prior, factor * family.get_factor(index))
        return replace_prior(posterior, prior)

    if not _has_gaussian_noise(model):
        family = ScaleFamily(model, 1, key)
        return multiply_scale(family, select_by_holdout(family, key, progress_bar))

    model = _convert_white_noise(model)
    if "noise" in free:  # The stated level may be so far off that the objective underflows.
        size = Probe(model, key).data_size or 1
        posterior, model = _multiply_noise(posterior, size), _multiply_noise(model, size)
    search = RiskSearch(model, key, progress_bar)
    if "noise" in free:
        index = search.select_index(None, is_noise_stated=False)
        noise_factor = search.estimate_noise_factor(index)
        posterior = _multiply_noise(posterior, noise_factor)
        if "scale" not in free:
            return posterior
        # For a homogeneous law, the estimate depends only on the ratio of the two weights.
        if method is None and (degree := getattr(model.prior.law, "p", None)) is not None:
            return multiply_scale(search.family, index, noise_factor ** (2 / float(degree)))
        search = RiskSearch(_multiply_noise(model, noise_factor), key, progress_bar)
    if method == "holdout":
        return multiply_scale(search.family, select_by_holdout(search.family, key, progress_bar))
    return multiply_scale(search.family, search.select_index(method))


def _check_arguments(posterior: Posterior, free: tuple[str, ...], method: str | None) -> None:
    if not posterior.prior.specialised(posterior.dtype).law.is_convex():
        raise TypeError(
            f"`prior` ({type(posterior.prior).__name__}) is not convex, so its estimate may jump "
            "as the data change and its scale cannot be tuned. Use a convex prior, such as Besov "
            "or TotalVariation."
        )
    if not set(free) <= {"scale", "mean", "noise"}:
        raise ValueError(f'`free` must hold "scale", "mean" or "noise", but got {free!r}.')
    if method is not None:
        one_of(method, "method", METHODS)
    check(cast(posterior, posterior.dtype))
    terms = likelihoods_in(posterior.potential)
    if not terms or any(term.split() is None for term in terms):
        raise TypeError("`potential` must hold likelihoods: a plain function has no data.")
    is_gaussian = _has_gaussian_noise(posterior)
    if not is_gaussian and method not in (None, "holdout"):
        raise ValueError(f'`method` "{method}" needs Gaussian noise. Omit it.')
    if "noise" in free and not (is_gaussian and is_anchored(posterior.potential)):
        raise ValueError('"noise" can be `free` only if every term is a Gaussian likelihood.')
    if method == "holdout" and any(getattr(term, "root", None) is not None for term in terms):
        raise ValueError('`method` "holdout" needs independent noise, not a `covariance`.')
    if all(term.mask is not None and not np.any(term.mask) for term in terms):  # type: ignore[attr-defined]
        raise ValueError("`mask` leaves no data to tune with.")


def _has_gaussian_noise(posterior: Posterior) -> bool:
    return all(isinstance(t, Gaussian | WhiteNoise) for t in likelihoods_in(posterior.potential))


def _convert_white_noise(posterior: Posterior) -> Posterior:
    """Replace each `WhiteNoise` by the `Gaussian` likelihood of its cells."""

    def convert_term(term: AbstractLikelihood) -> AbstractLikelihood:
        if not isinstance(term, WhiteNoise):
            return term
        std = term.std / math.sqrt(math.prod(term.grid.spacing))
        return Gaussian(term.forward, term.data, std, mask=term.mask)

    return eqx.tree_at(lambda p: likelihoods_in(p.potential), posterior, replace_fn=convert_term)


def _multiply_noise(posterior: Posterior, factor: float) -> Posterior:
    def get_levels(posterior: Posterior) -> list[Array]:
        terms = likelihoods_in(posterior.potential)
        return [term.root if term.std is None else term.std for term in terms]  # type: ignore[attr-defined]

    return eqx.tree_at(get_levels, posterior, replace_fn=lambda level: level * factor)
