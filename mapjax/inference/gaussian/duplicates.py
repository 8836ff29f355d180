"""Finding data that are copies of others, and so are no evidence about the noise level."""

import math

import jax
import numpy as np
import scipy
from jaxtyping import Bool, Float

from ...inputs import as_mask, replaced
from ...likelihoods import Gaussian
from ...likelihoods.base import Sum, terms_of
from ...operators import AbstractOperator
from ...posterior import Posterior

_PROBE_COUNT = 3
_SIGNIFICANCE_LEVEL = 1e-3
_TIE_MARGIN = 1.5  # The spread of the nonzero differences overstates that of all differences.


def mask_duplicates(posterior: Posterior, term_indices: tuple[int, ...]) -> Posterior:
    """Return `posterior` with each datum masked that repeats both a measurement and its value.

    The difference of two such data is exactly zero, so the evidence grows without bound as the
    noise level goes to zero. Repeated measurements with different values are kept.

    Args:
        posterior: The model.
        term_indices: The terms of its potential whose noise level is free.

    Raises:
        ValueError: All the data of one likelihood are copies of another's.
    """
    terms = list(terms_of(posterior.potential))
    likelihoods = {i: term for i in term_indices if isinstance(term := terms[i], Gaussian)}
    likelihoods = {i: term for i, term in likelihoods.items() if term.std is not None}
    if not likelihoods or (len(likelihoods) == 1 and _is_filtering(*likelihoods.values())):
        return posterior
    masks = [
        np.broadcast_to(True if term.mask is None else term.mask, term.data.shape)
        for term in likelihoods.values()
    ]
    is_kept = np.concatenate([mask.ravel() for mask in masks])
    values = np.concatenate([np.ravel(term.data) for term in likelihoods.values()])[is_kept]
    if len(np.unique(values)) == len(values):
        return posterior

    # Two rows of an operator are equal if their products with random vectors are.
    probes = np.random.default_rng(0).uniform(0.5, 1.5, (_PROBE_COUNT, *posterior.prior.shape))
    signatures = np.array(
        [
            np.concatenate([np.ravel(term.forward(probe)) for term in likelihoods.values()])
            for probe in map(jax.device_put, probes.astype(posterior.dtype))
        ]
    )
    is_copy = _find_copies(_label_equal_columns(signatures[:, is_kept]), values)
    if not is_copy.any():
        return posterior
    is_kept[is_kept] = ~is_copy
    ends = np.cumsum([mask.size for mask in masks])
    for (index, term), mask in zip(likelihoods.items(), np.split(is_kept, ends[:-1]), strict=True):
        if not mask.any():
            raise ValueError(
                f"All data of likelihood {index} in `potential` are masked or are duplicates of "
                "another likelihood's, so its noise level cannot be tuned. Remove that likelihood."
            )
        terms[index] = replaced(term, mask=as_mask(mask.reshape(term.data.shape), "mask"))
    potential = Sum(tuple(terms)) if isinstance(posterior.potential, Sum) else terms[0]
    return replaced(posterior, potential=potential)


def _is_filtering(likelihood: Gaussian) -> bool:
    forward = likelihood.forward
    return isinstance(forward, AbstractOperator) and forward.as_filtering() is not None


def _label_equal_columns(signatures: Float[np.ndarray, "probes m"]) -> np.ndarray:
    """Return one label for each set of nonzero columns that are equal to within rounding."""
    magnitudes = abs(signatures).max(0)
    tolerances = 8 * np.finfo(signatures.dtype).eps * magnitudes
    labels = np.zeros(signatures.shape[1], int)
    for row in (*signatures.real, *signatures.imag):
        order = np.lexsort((row, labels))
        is_same = (np.diff(labels[order]) == 0) & (np.diff(row[order]) <= tolerances[order][1:])
        labels[order] = np.cumsum(np.append(False, ~(is_same & (magnitudes[order][1:] > 0))))
    return labels


def _find_copies(labels: np.ndarray, values: np.ndarray) -> Bool[np.ndarray, " m"]:
    """Return which data repeat an earlier label and value, unless quantisation explains that."""
    order = np.lexsort((values.imag, values.real, labels))
    is_copy = np.zeros(len(values), bool)
    is_copy[order[1:]] = (np.diff(labels[order]) == 0) & (np.diff(values[order]) == 0)

    # Each datum is compared with the first of its replicates, of which `ranks` precede it.
    firsts = np.searchsorted(labels[order], labels[order])
    ranks = np.arange(len(order)) - firsts
    differences = abs(values[order] - values[order[firsts]]).astype(float)
    differences = differences[differences > 0]
    if not differences.size:
        return is_copy
    step = np.diff(np.unique(values.real)).min(initial=differences.min())
    # Rounding ties two replicates with the density of their difference at 0, times `step`.
    tie_probability = min(step / math.sqrt(2 * math.pi * np.mean(differences**2)) * _TIE_MARGIN, 1)
    expected_count = np.sum(1 - (1 - tie_probability) ** ranks)
    p_value = scipy.special.gammainc(max(is_copy.sum(), 1), expected_count)  # Poisson's upper tail.
    return is_copy & (p_value < _SIGNIFICANCE_LEVEL)
