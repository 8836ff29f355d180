"""Linear models in float64, for the dense algebra, even if their operators run only in float32."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ...inputs import Part, cast
from ...likelihoods.base import Misfit
from ...operators import AbstractOperator, Foreign
from .linearisation import Linearisation, TabulatedOperator, matrix_of

_MAX_TABLE_SIZE = 2**25


def promote_to_float64(model: Linearisation) -> Linearisation:
    """Return `model` in float64. Call it, and use its result, under `jax.enable_x64()`.

    A user's function keeps the precision in which it was traced. Where its matrix fits in memory,
    that replaces it, so that A C Aᵀ is positive semidefinite to float64's precision.
    """
    if model.prior.mean.dtype == np.float64:
        return model

    def promote_operator(misfit: Misfit) -> Misfit:
        operator = misfit.operator
        if not _has_fixed_precision(operator):
            return misfit
        if misfit.data.size * model.cells > _MAX_TABLE_SIZE:
            return misfit._replace(operator=_SinglePrecision(operator))
        with jax.enable_x64(False):
            matrix = _tabulate_rows(operator, misfit.data)
        return misfit._replace(
            operator=TabulatedOperator((operator.input_shape, misfit.data.shape), matrix)
        )

    misfits = tuple(map(promote_operator, model.misfits))
    return cast(Linearisation(model.prior, misfits, model.paired), np.float64)


def _has_fixed_precision(operator: AbstractOperator) -> bool:
    def is_opaque(node: object) -> bool:
        return isinstance(node, Foreign) or (callable(node) and not isinstance(node, Part))

    return any(map(is_opaque, jax.tree.leaves(operator, is_leaf=is_opaque)))


@eqx.filter_jit
def _tabulate_rows(operator: AbstractOperator, data: Array) -> Array:
    shape = operator.input_shape
    if data.size <= np.prod(shape):
        return matrix_of(operator.apply_adjoint, data)
    return matrix_of(operator.apply, jnp.zeros(shape, data.dtype)).T


class _SinglePrecision(AbstractOperator):
    """An operator that is evaluated in float32, on arguments and with results in any precision."""

    operator: AbstractOperator

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.operator.input_shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.operator.output_shape

    def apply(self, u: Array) -> Array:
        return cast(self.operator, np.float32).apply(u.astype(np.float32)).astype(u.dtype)

    def apply_adjoint(self, y: Array) -> Array:
        return cast(self.operator, np.float32).apply_adjoint(y.astype(np.float32)).astype(y.dtype)
