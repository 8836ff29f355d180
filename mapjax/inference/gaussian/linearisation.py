"""The linear Gaussian model, in real numbers, that a posterior is or resembles near a point."""

import math
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Scalar

from ...likelihoods.base import (
    AbstractLikelihood,
    Misfit,
    Potential,
    Sum,
    Whitening,
    evaluate,
    terms_of,
)
from ...operators import AbstractOperator
from ...pairs import as_pair, from_pair
from ...posterior import Posterior
from ...priors import AbstractPrior
from ...priors.laws import Normal
from ...priors.penalties import Split
from ...priors.synthesis import AbstractSynthesis, Paired
from ...solvers.problem import LeastSquares, Problem, tabulate
from ...transforms.axes import apply_matrix

FEW_CELLS = 2048
"""Up to so many values of u, a Hessian can be held as a matrix."""

Function = Callable[[Array], Array]


class _AbstractJacobian(AbstractOperator):
    shapes: tuple[tuple[int, ...], tuple[int, ...]] = eqx.field(static=True)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.shapes[1]


class _Products(_AbstractJacobian):
    """`push` is the transpose of `pull`, so only reverse mode is asked of the function."""

    push: Callable[[tuple[Array]], tuple[Array]]
    pull: Callable[[Array], tuple[Array]]

    def apply(self, u: Array) -> Array:
        return self.push((u,))[0]

    def apply_adjoint(self, y: Array) -> Array:
        return self.pull(y)[0]


class TabulatedOperator(_AbstractJacobian):
    """A dense matrix between arrays of these `shapes`."""

    matrix: Float[Array, "m n"]

    def apply(self, u: Array) -> Array:
        return apply_matrix(self.matrix, u.ravel(), 0).reshape(self.output_shape)


class _Squares(AbstractLikelihood):
    """A misfit, in the form that `Problem` takes."""

    forward: AbstractOperator
    data: Array
    whitening: Whitening

    def __call__(self, u: Array) -> Scalar:  # type: ignore[override]
        return jnp.sum(self.whitening(self.forward.apply(u) - self.data) ** 2) / 2

    def as_misfit(self) -> Misfit:
        return Misfit(self.forward, self.data, self.whitening)


class Linearisation(eqx.Module):
    """A prior, and one misfit for each term of a potential. A complex u is `paired`."""

    prior: AbstractPrior
    misfits: tuple[Misfit, ...]
    paired: bool = eqx.field(static=True)

    @property
    def rows(self) -> int:
        """The number of data."""
        return sum(misfit.data.size for misfit in self.misfits)

    @property
    def cells(self) -> int:
        """The number of real values of u."""
        return math.prod(self.misfits[0].operator.input_shape)

    def lifted(self, u: Array) -> Array:
        """One real number or a real value of u, as the misfits take it."""
        u = jnp.broadcast_to(u, self.prior.shape)
        return jnp.stack([u, jnp.zeros_like(u)]) if self.paired else u

    def whitened(self, u: Array) -> Float[Array, " m"]:
        """W A u."""
        return jnp.concatenate([m.whitening(m.operator.apply(u)) for m in self.misfits])

    def quieter(self, factors: Sequence[Array]) -> "Linearisation":
        """The model with the noise of each misfit divided by its factor."""
        misfits = tuple(
            m._replace(whitening=m.whitening._replace(weights=factor * m.whitening.weights))
            for m, factor in zip(self.misfits, factors, strict=True)
        )
        return Linearisation(self.prior, misfits, self.paired)

    def problem(self, synthesis: AbstractSynthesis | None = None) -> Problem:
        """What the solvers take, with the prior's own synthesis map unless another is given."""
        synthesis = self.prior.synthesis() if synthesis is None else synthesis
        return Problem(
            Normal(),
            Paired(synthesis) if self.paired else synthesis,
            self.lifted(self.prior.mean),
            Sum(tuple(_Squares(*misfit) for misfit in self.misfits)),
        )

    def fit(self, synthesis: AbstractSynthesis | None = None) -> LeastSquares:
        """The least squares of `problem`."""
        return self.problem(synthesis).least_squares()  # type: ignore[return-value]


def is_linear(posterior: Posterior) -> bool:
    """Whether Φ is linear least squares, so that a Gaussian prior gives a Gaussian posterior."""
    return _all_misfits(posterior.potential)


@eqx.filter_jit
def _all_misfits(potential: Potential) -> bool:
    return all(
        isinstance(term, AbstractLikelihood) and term.as_misfit() is not None
        for term in terms_of(potential)
    )


def in_pairs(function: Function, paired: bool) -> Function:
    """`function`, for a u that is given as its two parts if it is `paired`."""
    return (lambda parts: function(from_pair(parts))) if paired else function


def matrix_of(product: Function, like: Array) -> Float[Array, "n m"]:
    """The images of all the unit vectors with the shape of `like`, as rows."""

    def flat(x: Array) -> Array:
        return product(x.reshape(like.shape)).ravel()

    cost = max(like.size, jax.eval_shape(product, like).size, 2**14)
    return tabulate(flat, jnp.arange(like.size), like.size, cost, like.dtype)


def hessian(potential: Function, u: Array) -> tuple[Array, Callable[[Array], tuple[Array]]]:
    """The gradient at `u`, and products with the Hessian as a pytree."""
    return jax.vjp(jax.grad(lambda u: evaluate(potential, u).astype(u.dtype)), u)


@eqx.filter_jit
def linearise(posterior: Posterior, u: Array) -> Linearisation:
    """The model that has Φ's gradient and curvature at `u`.

    `posterior` is specialised. The curvature is that of Gauss and Newton, so never negative.
    """
    prior, paired = posterior.prior, posterior.is_complex
    point = as_pair(u)

    def misfit(term: Potential) -> Misfit:
        own = term.as_misfit() if isinstance(term, AbstractLikelihood) else None
        if own is not None and not posterior.has_complex_data:
            return own
        errors, pull = jax.vjp(in_pairs(_errors_near(term, u), paired), point)
        shapes = point.shape, errors.shape
        jacobian: AbstractOperator
        if errors.size <= FEW_CELLS and errors.size * point.size <= 2**25:
            jacobian = TabulatedOperator(shapes, matrix_of(lambda y: pull(y)[0], errors))
        else:
            jacobian = _Products(shapes, jax.vjp(pull, errors)[1], pull)
        unit = Whitening(jnp.ones((), errors.dtype))
        return Misfit(jacobian, jacobian.apply(point) - errors, unit)

    return Linearisation(prior, tuple(map(misfit, terms_of(posterior.potential))), paired)


def _errors_near(term: Potential, u: Array) -> Function:
    """Errors whose half sum of squares resembles `term` near `u`.

    Where there are data, the errors end in their shape, so that a noise level broadcasts.
    """
    if isinstance(term, AbstractLikelihood):
        if term.errors(u) is not None:
            return lambda u: term.errors(u).reshape(-1, *term.data.shape)  # type: ignore[union-attr]
        if (split := term.split()) is not None:
            return _from_penalty(split, u)
    return _from_hessian(term, u)


def _from_penalty(split: Split, u: Array) -> Function:
    """Each datum's parabola has its slope, and falls by as much as it does to a perfect fit.

    Its own curvature will not do: that is zero for a count of zero, and negative for an outlier.
    """
    (penalty,), (image,) = split.penalties, split.images(u)
    here = as_pair(image)
    energies = penalty.energies(here)
    slope, second = hessian(lambda z: jnp.sum(penalty.energies(z)), here)
    steepness = jnp.sum(slope.reshape(-1, *energies.shape) ** 2, 0)
    curvature = jnp.where(
        energies > 0.01, steepness / (2 * energies), second(jnp.ones_like(here))[0]
    )
    root = jnp.sqrt(jnp.maximum(curvature, 0))
    errors = jnp.where(root > 0, slope / root, 0)
    return lambda u: errors + root * (as_pair(split.images(u)[0]) - here)


def _from_hessian(potential: Function, u: Array) -> Function:
    here = as_pair(u)
    if here.size > FEW_CELLS:
        raise ValueError(
            f"`posterior` has a plain function as its potential, which can be tuned for up to "
            f"{FEW_CELLS} unknowns, but there are {here.size}. Give the forward map and the data "
            "to a likelihood."
        )
    slope, second = hessian(in_pairs(potential, jnp.iscomplexobj(u)), here)
    curvatures, axes = jnp.linalg.eigh(matrix_of(lambda x: second(x)[0], here))
    kept = curvatures > 10 * jnp.finfo(here.dtype).eps * jnp.max(curvatures)
    root = jnp.sqrt(jnp.where(kept, curvatures, 0))

    def along_axes(x: Array) -> Array:
        return jnp.dot(x.ravel(), axes, precision=lax.Precision.HIGHEST)

    errors = jnp.where(kept, along_axes(slope) / root, 0)
    return lambda u: errors + root * along_axes(as_pair(u) - here)
