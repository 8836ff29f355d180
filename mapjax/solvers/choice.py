"""From what the parts of a model offer, to a method and its preconditioner."""

from collections.abc import Callable

import jax.numpy as jnp
import optax
from jaxtyping import Array

from ..priors.laws import Normal
from ..transforms import Trigonometric
from ..transforms.axes import apply_matrix
from .admm import dense_admm, filtered_admm
from .closed_form import closed_form
from .conjugate_gradients import ConjugateGradients
from .descent import Descent
from .gauss_newton.choice import gauss_newton
from .method import AbstractMethod
from .multilevel import Coverage, Multilevel, is_uniform
from .preconditioners import cholesky, density, diagonal_inverse, equilibrate
from .probing import paired_inverse
from .problem import LeastSquares, Problem
from .proximal import ProximalGradient, hessian_near
from .quasi_newton import LBFGS


def choose(
    problem: Problem, optimiser: optax.GradientTransformation | None, start: Array | None
) -> AbstractMethod:
    """The method for this problem. Only shapes and types decide, so values compile nothing anew."""
    law = problem.law
    start = problem.zeros() if start is None else start
    if optimiser is not None:
        return Descent(optimiser, problem, start)

    if (nonlinear := gauss_newton(problem)) is not None:
        return nonlinear
    fit = problem.least_squares()
    if fit is not None:
        if (method := closed_form(law, fit)) is not None:
            return method
        if law.quadratic:
            return _for_gaussian(fit)
    if fit is not None and not law.heavy_tailed:  # Splitting can cycle unless the law is convex.
        if (splitting := filtered_admm(law, fit)) is not None:
            return splitting
        if _is_small(fit):
            return dense_admm(law, fit)
    if law.quadratic:
        return Descent(LBFGS, problem, start, probes=True)
    return ProximalGradient(
        problem, equilibrate(hessian_near(problem, start), problem.synthesis, start)
    )


def _for_gaussian(fit: LeastSquares) -> AbstractMethod:
    def primal(precondition: Callable[[Array], Array]) -> ConjugateGradients:
        return ConjugateGradients(fit, precondition)

    def dual() -> ConjugateGradients:
        return ConjugateGradients(fit, cholesky(fit.gram()), dual=True)

    if fit.rows <= 4096 and fit.has_cheap_gram:
        return dual()
    expansion = fit.synthesis.as_expansion()
    if expansion is not None and isinstance(expansion.basis, Trigonometric):
        tiny = fit.rows <= 1024 and not is_uniform(fit, expansion)
        if not (_is_small(fit) and (tiny or fit.filterings() is None)):
            return primal(Multilevel(Coverage.of(fit, expansion), expansion))
    if _is_small(fit):
        if fit.rows < fit.columns:
            return dual()
        transpose = fit.transpose()
        return primal(cholesky(apply_matrix(transpose, transpose.T, 0)))
    # The prior is diagonal in one basis and the data in another: alternate between the two.
    if (splitting := filtered_admm(Normal(), fit)) is not None:
        return splitting
    if (resolvent := fit.synthesis.resolvent(density(fit))) is not None:
        return primal(resolvent)
    if (paired := paired_inverse(fit)) is not None:
        return primal(paired)
    like = jnp.zeros(fit.synthesis.size, fit.dtype)
    return primal(diagonal_inverse(lambda x: fit.adjoint(fit(x)), fit.synthesis, like))


def _is_small(fit: LeastSquares) -> bool:
    """Whether tabulating and factoring the smaller Gram matrix costs less than iterating would."""
    few, many = sorted((fit.rows, fit.columns))
    return fit.rows <= 512 or (few <= 2048 and few * many <= 2**25)
