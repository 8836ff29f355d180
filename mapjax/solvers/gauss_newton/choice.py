"""Whether Gauss and Newton's method applies, and how its models are minimised."""

import equinox as eqx

from ...functions import Traced
from ...likelihoods.base import AbstractLikelihood
from ..problem import Problem
from ..splitting.composite import Composite
from .constrained import BySplitting, Constrained
from .differences import Differenced
from .method import GaussNewton
from .model import AbstractStep, Nonlinear
from .nested import Conjugate, Direct
from .recycling import Recycling
from .semismooth import Semismooth
from .terms import Terms

_FEW = 1024
_MOST_PAIRS = 128
_MOST_ENTRIES = 2**27


def gauss_newton(problem: Problem | Composite) -> GaussNewton | None:
    """The method, if some likelihood has a nonlinear forward map.

    Under a Gaussian prior it also suits linear maps with other noise, where L-BFGS would crawl.
    """
    form: Nonlinear = problem if isinstance(problem, Problem) else Constrained(problem)
    x = eqx.filter_eval_shape(form.zeros)
    u = eqx.filter_eval_shape(form.value, x)
    terms = Terms.of(form.potential, u)
    likelihoods = *terms.kinked, *terms.smooth
    reweighted = form.law.quadratic and not terms.plain
    reweighted &= any(term.as_misfit() is None for term in terms.smooth)
    if all(term.is_linear for term in likelihoods) and not reweighted:
        return None
    rows = eqx.filter_eval_shape(terms.rows, u)[0].size
    few = rows <= _FEW and rows * x.size <= _MOST_ENTRIES
    functions = [term.forward for term in likelihoods if isinstance(term.forward, Traced)]

    inner: AbstractStep
    if isinstance(form, Constrained):
        inner = BySplitting(form.problem, terms)
    elif terms.plain or form.law.heavy_tailed or not (few or form.law.quadratic):
        inner = Direct(problem.synthesis)  # type: ignore[union-attr]
    elif not form.law.quadratic:
        inner = Semismooth()
    elif (rank := min(rows, x.size)) <= _FEW:
        inner = Recycling(max(min(2 * rank, _MOST_PAIRS, _MOST_ENTRIES // 2 // x.size), 1))
    else:
        inner = Conjugate(problem.synthesis)  # type: ignore[union-attr]

    # Recycled directions need fewer products than there are rows. Other methods need many more.
    frugal = isinstance(inner, Recycling) and all(f.has_forward_mode for f in functions)
    if not few:
        kinked, smooth = (tuple(map(_pushing, group)) for group in (terms.kinked, terms.smooth))
        terms = Terms(kinked, smooth, terms.plain)
    in_turn = not all(function.has_batching for function in functions)
    return GaussNewton(form, terms, inner, few and not frugal, in_turn)


def _pushing(term: AbstractLikelihood) -> AbstractLikelihood:
    """With a forward map that has a forward mode."""
    if isinstance(term.forward, Traced) and not term.forward.has_forward_mode:
        return eqx.tree_at(lambda term: term.forward, term, Differenced(term.forward))
    return term
