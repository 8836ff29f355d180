"""Choosing the parameters of a Gaussian prior by the evidence."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ...draws import random_signs
from ...inputs import cast, complex_of
from ...likelihoods.base import offset_of, terms_of
from ...posterior import Posterior
from ...priors import Matern
from ...progress import counted
from ...solvers import solve
from .choice import deviation_of
from .deviations import Budget
from .duplicates import mask_duplicates
from .linearisation import is_linear
from .misspecification import build_corrector
from .newton import Box, Search, by_differences, maximise
from .parameters import Layout
from .slopes import AbstractSlopes, DenseSlopes, DiagonalSlopes, Family, ProbedSlopes
from .structure import diagonal_gains, has_few_data, is_padded

_MOST_ROUNDS = 50
_POLISHED_UP_TO = 512  # Unknowns.

Report = Callable[[float], None]


def tune_by_evidence(
    posterior: Posterior,
    *,
    free: Sequence[str] | None,
    key: PRNGKeyArray,
    progress: bool | None,
    is_robust: bool,
) -> Posterior:
    """Return the posterior whose `free` parameters make the data most probable.

    If `is_robust`, and the data reject the model with those parameters, they instead minimise the
    expected error under a richer model of the data's errors.
    """
    start = cast(posterior, posterior.dtype)
    layout = Layout.of(start, free)
    if any(getattr(term, "fits_exactly", False) for term in terms_of(posterior.potential)):
        raise ValueError(
            "`posterior` has a likelihood with a kink at each datum, whose evidence has no Laplace "
            "approximation. StudentT noise is as robust, and can be tuned."
        )
    linear = is_linear(start.specialised(start.dtype))
    if linear and layout.counts.mean and not start.prior.mean.ndim:
        # A start far from the data would leave only its own rounding of them.
        start = eqx.tree_at(lambda p: p.prior.mean, start, cast(0.0, start.dtype))
    distinct = mask_duplicates(start, layout.noisy)
    vector = _find_parameters(distinct, layout, linear, key, progress, is_robust)
    return _restore_dtypes(layout.posterior_at(start, vector), posterior)


def _restore_dtypes(tuned: Posterior, template: Posterior) -> Posterior:
    """Return `tuned` with the dtypes of `template`, which Equinox requires to deserialise it."""

    def restore_dtype(leaf: object, original: object) -> object:
        return cast(leaf, original.real.dtype) if eqx.is_inexact_array(original) else leaf  # type: ignore[attr-defined]

    leaves, structure = jax.tree.flatten(tuned)
    restored = map(restore_dtype, leaves, jax.tree.leaves(template), strict=True)
    return jax.tree.unflatten(structure, restored)


def _find_parameters(
    posterior: Posterior,
    layout: Layout,
    linear: bool,
    key: PRNGKeyArray,
    progress: bool | None,
    is_robust: bool,
) -> np.ndarray:
    specialised = posterior.specialised(posterior.dtype)
    field = complex_of(posterior.dtype) if posterior.is_complex else posterior.dtype
    mean = np.full(posterior.prior.shape, specialised.prior.mean, field)
    family = Family.of(specialised, mean, layout)
    if not np.any(np.asarray(family.seen)):
        raise ValueError("`mask` leaves no data to tune with, or none depends on u.")
    vector, box = _guess(family, linear)
    corrector = None
    if linear and is_robust:
        corrector = build_corrector(posterior, layout, vector, box, np.asarray(family.seen))
    if corrector is not None and (corrected := corrector.replace_evidence()) is not None:
        return corrected

    with counted(itertools.count(), "tune", progress) as bar:

        def report(gain: float) -> None:
            bar.set_postfix_str(f"log evidence to gain {gain:.1e}", refresh=False)
            bar.update()

        if not linear:
            return _by_rounds(posterior, layout, vector, key, report)
        vector = _best(family, vector, box, key, report).point
    return vector if corrector is None else corrector.correct_evidence(vector)


def _by_rounds(
    posterior: Posterior, layout: Layout, vector: np.ndarray, key: PRNGKeyArray, report: Report
) -> np.ndarray:
    """Each round tunes the linear model that touches the posterior at its mode."""
    specialised, rough = posterior.specialised(posterior.dtype), posterior
    # The first guess is not worth a padding or many steps, and may lead to a poor local mode.
    if is_padded(posterior.prior):
        rough = eqx.tree_at(lambda p: p.prior, posterior, _with_edges(posterior.prior, False))
    mode = solve(layout.posterior_at(rough, vector), max_steps=300, throw=False, progress=False)
    for round_ in range(_MOST_ROUNDS):
        if round_:
            start = mode if round_ > 1 else None
            mode = solve(layout.posterior_at(posterior, vector), init=start, progress=False)
        family = Family.of(specialised, mode.value, layout)
        guess, box = _guess(family, True)
        search = _best(family, vector if round_ else guess, box, key, report)
        if round_ and search.progress < 0.05 + 2e-5 * family.base.rows:
            break
        # Half steps end a cycle between two modes.
        vector = search.point if round_ < 6 else (search.point + vector) / 2
    else:
        raise RuntimeError(f"`tune` did not settle in {round_ + 1} solves. Free fewer parameters.")

    # The rounds do not see that the curvature changes as the mode moves. Where the Hessian is a
    # small matrix, the Laplace evidence itself can lead the last steps.
    def log_evidence(vector: np.ndarray) -> float:
        near = layout.posterior_at(posterior, vector)
        found = solve(near, init=mode, progress=False)
        deviation = deviation_of(near.specialised(near.dtype), found.value)
        determinant, _ = deviation.log_determinant(Budget(key, 0, False))
        noise = float(np.sum(family.seen * family.log_noise(cast(vector, near.dtype))))
        return float(offset_of(near.potential) - found.objective) - determinant / 2 - noise

    terms = terms_of(posterior.potential)
    smooth = posterior.bounds is None and all(getattr(term, "is_smooth", True) for term in terms)
    if smooth and family.base.cells <= _POLISHED_UP_TO:
        search = maximise(
            by_differences(log_evidence, search.information, box), search, box, 0.1, report
        )
    return search.point


def _best(
    family: Family, vector: np.ndarray, box: Box, key: PRNGKeyArray, report: Report
) -> Search:
    # One probe errs by less than the estimate itself does, and large data make both errors small.
    keys = jax.random.split(key, 2 if family.base.rows < 2**16 else 1)
    slopes, start, prior = _slopes(family, keys), Search(vector), family.base.prior
    if is_padded(prior) and isinstance(slopes, ProbedSlopes):
        # Other edges change the answer little, and cost far less than the padding does.
        wraps = any(misfit.operator.wraps for misfit in family.base.misfits)
        rough = _slopes(family.with_prior(_with_edges(prior, wraps)), keys[:1])
        start = maximise(rough, start, box, slopes.tolerance, report)
    return maximise(slopes, start, box, slopes.tolerance, report)


def _with_edges(prior: Matern, wraps: bool) -> Matern:
    boundary = "periodic" if wraps else "neumann"
    return Matern(prior.grid, prior.smoothness, prior.length, prior.std, prior.mean, boundary)


def _slopes(family: Family, keys: PRNGKeyArray) -> AbstractSlopes:
    if (gains := diagonal_gains(family.base)) is not None:
        return DiagonalSlopes(family, gains)
    return DenseSlopes(family) if has_few_data(family.base) else ProbedSlopes(family, keys)


def _guess(family: Family, fits_mean: bool) -> tuple[np.ndarray, Box]:
    """A start that owes nothing to the given values of the free parameters, and their bounds.

    The mean fits the data by least squares, and the prior predicts the power of what is left.
    """
    layout, prior = family.layout, family.base.prior
    vector = np.zeros(sum(layout.counts))
    box = Box(vector - np.inf, vector + np.inf)
    guess, low, high = map(layout.split, (vector, *box))
    if layout.counts.length:
        assert isinstance(prior, Matern)
        low.length[:], high.length[:] = np.log(prior.length_range())
        # Midway, in logarithms, between the spacing of the data and the side of the domain.
        axes = max(1, sum(n > 1 for n in prior.shape))
        length = 0.6 * max(prior.grid.extent) * family.base.rows ** (-0.5 / axes)
        guess.length[:] = np.clip(math.log(length), low.length, high.length)
    if is_padded(prior):
        family = family.with_prior(_with_edges(prior, False))

    moments = _moments(family, vector.astype(prior.mean.dtype))
    target, predictions, draw, seen = (np.asarray(x, float) for x in moments)
    residual = target
    if layout.counts.mean and fits_mean:
        unit = np.linalg.norm(predictions, axis=1, keepdims=True)
        unit = np.where(unit > 0, unit, 1)
        scaled = predictions / unit
        guess.mean[:] = np.linalg.lstsq(scaled @ scaled.T, scaled @ target)[0] / unit[:, 0]
        residual = target - guess.mean @ predictions

    def power(x: np.ndarray, rows: slice = slice(None)) -> float:
        return x[rows] @ x[rows] / max(seen[rows].sum(), 1)

    # A solve loses data that exceed their noise by more than this.
    span = -0.6 * math.log(np.finfo(prior.mean.dtype).eps)
    if layout.counts.size:
        # What the noise could hide is a fair guess too, and the only one if nothing is left.
        wanted = power(residual) + (not layout.noisy) or 1
        guess.size[:] = math.log(wanted / (power(draw) or wanted)) / 2
        low.size[:], high.size[:] = guess.size - 2 * span, guess.size + span
    ends = np.cumsum([0, *(misfit.data.size for misfit in family.base.misfits)])
    for place, index in enumerate(layout.noisy):
        level = math.log(power(residual, slice(*ends[index : index + 2])) or 1) / 2
        if layout.nugget:
            level -= math.log(np.mean(np.asarray(family.levels[index], float) ** -2)) / 2
        guess.noise[place] = level - 1.5
        low.noise[place], high.noise[place] = level - span, level + span
    return vector, box


@eqx.filter_jit
def _moments(family: Family, vector: Any) -> tuple[Array, ...]:
    """The target, the x of the mean, a typical B ξ, and which data there are."""
    fit = family.base.fit(family.layout.prior_at(family.base.prior, vector).synthesis())
    signs = random_signs(jax.random.key(0), fit.size, fit.dtype)
    return fit.target, family.predictions(family.base), fit(signs), family.seen
