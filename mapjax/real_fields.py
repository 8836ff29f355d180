"""The fields that a model's part declares real, through its type annotations."""

import annotationlib
import functools
import types
import typing
from typing import Any

import equinox as eqx
import jax
import jaxtyping

_INEXACT_DTYPES = (jaxtyping.Float, jaxtyping.Complex, jaxtyping.Inexact)


@functools.cache
def get_real_fields(part_class: type) -> frozenset[str]:
    """Return the names of the fields in which integers are to be converted to floats.

    These are annotated `Float[Array, ...]`, `Complex[...]` or `Inexact[...]` by the class or a
    base class. In mapjax's own classes an annotation without a dtype, `Array` or `Scalar`, is also
    real. In a user's class it is not, since the field may hold indices.
    """
    return frozenset(
        name
        for base in part_class.__mro__
        for name, annotation in annotationlib.get_annotations(
            base, format=annotationlib.Format.FORWARDREF
        ).items()
        if _is_real(annotation, default=base.__module__.startswith(f"{__package__}."))
    )


def _is_real(annotation: Any, default: bool) -> bool:
    """`default` is the result for an array annotation that does not specify a dtype."""
    if typing.get_origin(annotation) in (types.UnionType, tuple, eqx.AbstractVar):
        members = [item for item in typing.get_args(annotation) if item not in (type(None), ...)]
        return all(_is_real(member, default) for member in members)
    dtype = getattr(annotation, "dtype", None)
    if annotation is jax.Array or dtype is jaxtyping.Shaped:
        return default
    return any(dtype is inexact for inexact in _INEXACT_DTYPES)
