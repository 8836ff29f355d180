"""Cross-validation, for noise that is not Gaussian."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, Scalar
from tqdm import tqdm

from ...likelihoods import Poisson
from ...likelihoods.base import AbstractLikelihood, likelihoods_in
from ...likelihoods.observations import seen
from ...posterior import Posterior
from ..noise import get_spatial_axes, noise_level
from .block_spectrum import estimate_block_spectrum
from .scaling import ScaleFamily, is_denoising
from .search import find_crossing
from .solution_path import TRIAL_TOL, SolutionPath, compute_distance

FOLD_COUNT = 5
MIN_HELD_OUT_COUNT = 1000
"""Folds are added until this many data have been held out."""

CORRELATED_BLOCK_SIDE = 4
"""Correlated noise is held out in blocks of this side, since it predicts its neighbours."""

MIN_RELATIVE_CHANGE = 1e-5
"""A step that changes the error by less lies on a plateau."""

# Held-out data that share an error with their neighbours reward ever weaker priors. The sign of it
# is a step that gains little, yet changes u by a multiple of an earlier step.
DIVERGENT_CHANGE_FACTOR = 1.6
DIVERGENT_MAX_ERROR_RATIO = 1.3


def select_by_holdout(family: ScaleFamily, key: PRNGKeyArray, progress_bar: tqdm) -> float:
    """Return the index at which solves with most of the data best predict the rest.

    If the estimate diverges first, return the index at which it changes least with the scale: the
    quasi-optimality criterion.
    """
    validation = _Validation(family, key, progress_bar)
    changes, is_stable = validation.changes, is_denoising(family.posterior)
    has_diverged = False

    def compute_ratio(index: int) -> float:
        nonlocal has_diverged
        ratio = validation.compute_error_ratio(index)
        if is_stable or index <= 0 or not ratio < DIVERGENT_MAX_ERROR_RATIO:
            return ratio
        if changes.get(index, 0) <= DIVERGENT_CHANGE_FACTOR * min(changes.values()):
            return ratio
        has_diverged = True
        return math.nan

    index = find_crossing(compute_ratio)[0] + 0.5
    return min(changes, key=changes.__getitem__) + 0.5 if has_diverged else index


class _Validation:
    """Folds of the data, and the error on each of the solves without it.

    Attributes:
        changes: For each index, the distance from its solution to the next, in the first fold.
    """

    def __init__(self, family: ScaleFamily, key: PRNGKeyArray, progress_bar: tqdm):
        self.family, posterior = family, family.posterior
        terms = likelihoods_in(posterior.potential)
        masks = [np.broadcast_to(t.mask is None or t.mask, t.data.shape) for t in terms]  # type: ignore[attr-defined]
        labels = list(map(_assign_folds, terms, masks, jax.random.split(key, len(terms))))
        fold_count = FOLD_COUNT * MIN_HELD_OUT_COUNT / sum(map(np.count_nonzero, masks))
        self.folds = []
        for fold in range(min(math.ceil(fold_count), FOLD_COUNT)):
            held_out = [mask & (label == fold) for mask, label in zip(masks, labels, strict=True)]
            model = _replace_masks(posterior, held_out).specialised(posterior.dtype)
            training_masks = list(map(np.logical_xor, masks, held_out))
            self.folds.append((training_masks, model, SolutionPath(progress_bar)))
        self.errors: dict[int, float] = {}
        self.changes: dict[int, float] = {}

    def compute_error_ratio(self, index: int) -> float:
        """Return the error at `index` over that at `index + 1`, or NaN on a plateau."""
        for end in sorted({index, index + 1} - self.errors.keys(), key=abs):
            self.errors[end] = 0
            for training_masks, model, path in self.folds:
                training = _replace_masks(self.family.build_posterior(end), training_masks)
                solution = path.solve_at(end, training, TRIAL_TOL / 3)
                self.errors[end] += float(_compute_error(model, solution.value))
        solutions = self.folds[0][2].solutions
        if index in solutions and index + 1 in solutions:
            ends = solutions[index].value, solutions[index + 1].value
            self.changes[index] = float(compute_distance(*ends))
        first, second = self.errors[index], self.errors[index + 1]
        if math.isclose(first, second, rel_tol=MIN_RELATIVE_CHANGE):
            return math.nan
        return first / second if second else math.inf


def _assign_folds(term: AbstractLikelihood, mask: np.ndarray, key: PRNGKeyArray) -> np.ndarray:
    """Return the fold of each datum."""
    values = np.where(mask, np.real(term.data), np.nan)
    level = noise_level(values)
    # The bound must be positive, and `level.low` is zero for noise that is not white.
    spectrum = level and estimate_block_spectrum(values, level.value / 2)
    side = 1 if not spectrum or spectrum.is_white else CORRELATED_BLOCK_SIDE
    axes = get_spatial_axes(mask.shape)
    indices = [np.arange(n) // (side if a in axes else 1) for a, n in enumerate(mask.shape)]
    shape = [index[-1] + 1 for index in indices]
    labels = np.asarray(jax.random.permutation(key, math.prod(shape))).reshape(shape) % FOLD_COUNT
    return labels[np.ix_(*indices)]


def _replace_masks(posterior: Posterior, masks: list[np.ndarray]) -> Posterior:
    def get_masks(posterior: Posterior) -> list[Array | None]:
        return [term.mask for term in likelihoods_in(posterior.potential)]  # type: ignore[attr-defined]

    arrays = list(map(jax.device_put, masks))
    return eqx.tree_at(get_masks, posterior, arrays, is_leaf=lambda node: node is None)


@eqx.filter_jit
def _compute_error(model: Posterior, u: Array) -> Scalar:
    """Return Φ, or squared errors for emitted counts, whose Φ the darkest cells would dominate."""

    def compute_term_error(term: AbstractLikelihood) -> Scalar:
        if not isinstance(term, Poisson):
            return term(u) - term.offset()
        squares = seen(term.mask, term.forward(u) + term.background - term.data) ** 2
        return jnp.sum(squares) / (1 + 2 * jnp.mean(term.data, where=term.mask))

    return jnp.sum(jnp.stack(list(map(compute_term_error, likelihoods_in(model.potential)))))
