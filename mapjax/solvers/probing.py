"""Stand-ins for (I + H)⁻¹ under a Gaussian prior, where only products with H are to be had."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Scalar

from ..draws import random_signs
from ..likelihoods.base import anchored
from ..priors.synthesis import AbstractSynthesis, Expansion, Paired
from ..transforms import Trigonometric
from .multilevel import Coverage, Multilevel
from .preconditioners import by_differences, diagonal_inverse, mean_over_probes
from .problem import LeastSquares, Problem
from .proximal import hessian_near

type Product = Callable[[Array], Array]

_FEW = 256  # So few coefficients are found sooner than a preconditioner is compiled.


def near_inverse(problem: Problem, point: Array) -> Product | None:
    """From gradients of Φ about `point`, where the prior's structure gives a cheap one."""
    if point.size <= _FEW:
        return None
    synthesis, u = problem.synthesis, problem.value(point)
    expansion = synthesis.as_expansion()
    if expansion is not None and not isinstance(expansion.basis, Trigonometric):
        return diagonal_inverse(hessian_near(problem, point), synthesis, point)
    gradient = jax.grad(functools.partial(anchored, problem.potential))
    differences = by_differences(gradient, u, jnp.sqrt(_variance(synthesis, point)))

    def in_cells(direction: Array) -> Array:
        """A probe that leaves the domain of Φ says nothing."""
        return jnp.nan_to_num(differences(direction), posinf=0, neginf=0)

    return _from_cells(in_cells, synthesis, point)


def probed_inverse(hessian: Product, synthesis: AbstractSynthesis, like: Array) -> Product:
    """From products with H in the coefficients."""
    invertible, pinned, found = synthesis, synthesis.pinned(), None
    expansion = synthesis.as_expansion()
    if expansion is not None:
        floored = jnp.maximum(expansion.scales, jnp.finfo(like.dtype).tiny ** 0.75)
        invertible = Expansion(expansion.basis, floored, expansion.window)

    def in_cells(d: Array) -> Array:
        free = d if pinned is None else jnp.where(pinned, 0, d)
        coefficients, pull = jax.vjp(invertible.invert, free)
        return pull(hessian(coefficients))[0]

    if expansion is None or _is_padded(synthesis):
        found = _from_cells(in_cells, synthesis, like)
    return found or diagonal_inverse(hessian, synthesis, like)


def paired_inverse(fit: LeastSquares) -> Product | None:
    """For a complex u under a padded prior. Both parts share the levels found for the real one."""
    pair = fit.synthesis
    if not (isinstance(pair, Paired) and _is_padded(pair.single)):
        return None

    def on_real_part(u: Array) -> Array:
        images = (m.whitening(m.operator.apply(jnp.stack([u, 0 * u]))) for m in fit.misfits)
        return fit.back_project(jnp.concatenate(list(images)))[0]

    single: Any = pair.single
    return Partial(_on_each, Multilevel(Coverage.probed(on_real_part, single), single))


def _on_each(product: Product, parts: Array) -> Array:
    return jax.vmap(lambda part: product(part))(parts)


def _is_padded(synthesis: AbstractSynthesis) -> bool:
    """Only in padding, where there are no data, do the levels repay their compilation."""
    expansion = synthesis.as_expansion()
    return bool(expansion and not expansion.square and isinstance(expansion.basis, Trigonometric))


def _from_cells(hessian: Product, synthesis: AbstractSynthesis, like: Array) -> Product | None:
    if (expansion := synthesis.as_expansion()) is not None:
        return Multilevel(Coverage.probed(hessian, expansion), expansion)
    variance = _variance(synthesis, like)
    squares = mean_over_probes(lambda signs: (variance * hessian(signs)) ** 2, synthesis(like))
    return synthesis.resolvent(jnp.sqrt(squares) / variance)


def _variance(synthesis: AbstractSynthesis, like: Array) -> Scalar:
    return jnp.mean(synthesis(random_signs(jax.random.key(0), like.shape, like.dtype)) ** 2)
