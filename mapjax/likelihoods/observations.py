"""What all the noise models do with their data."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Scalar

from ..array_conversion import ArrayInput, align_dimensions, to_array
from ..broadcasting import broadcast_array, broadcast_mask
from ..inputs import Requirement, as_float, as_mask, as_number, finite
from ..operators.base import AbstractMap, AbstractOperator
from ..operators.foreign import Foreign, is_foreign
from ..priors.penalties import EITHER_BOUNDARY, AbstractPenalty, Split
from ..transforms import Trigonometric

Forward = Callable[[Array], Array]
Mask = Bool[Array, "..."] | None
_BASES = {"periodic": ["periodic"], "reflect": ["neumann"], "valid": EITHER_BOUNDARY, "zero": []}


def prepare_observations(
    forward: Forward,
    data: ArrayInput,
    mask: ArrayInput | None,
    parameters: Mapping[str, ArrayInput],
    convert_data: Callable[[Any, str], Array] = as_number,
) -> tuple[Forward, Array, Mask, list[Array]]:
    """Convert the arguments of a likelihood, and check them against one another.

    Args:
        forward: An operator of mapjax or of another library, or a function.
        data: The observations. They are never broadcast.
        mask: True where a datum counts.
        parameters: The per-datum parameters, such as `std`, by argument name.
        convert_data: `as_number`, or `as_float` if the data must be real.

    Returns:
        `forward`, `data`, the mask and the parameters. The mask has the data's shape, and excludes
        entries that are masked in `data` or in a parameter; it is None if there is none to apply.
        Each parameter is a scalar or has the data's shape.
    """
    forward = Foreign(forward) if is_foreign(forward) else forward
    if not callable(forward):
        raise TypeError(
            f"`forward` must be an operator or a function, but got {type(forward).__name__}. "
            "For a matrix, use operators.Matrix."
        )
    raw_data = to_array(data, "data")
    values = convert_data(raw_data, "data")
    if isinstance(forward, Foreign):
        forward = forward.between(forward.input_shape, values.shape)
    if isinstance(forward, AbstractMap):
        match(forward.output_shape, values.shape)

    raw_arrays, fields = [raw_data], []
    for name, parameter in parameters.items():
        raw_arrays.append(to_array(align_dimensions(parameter, name, data, "data"), name))
        field = as_float(raw_arrays[-1], name)
        fields.append(broadcast_array(field, name, values.shape, "`data`") if field.ndim else field)
    if mask is not None:
        mask = broadcast_mask(align_dimensions(mask, "mask", data, "data"), values.shape, "`data`")
    return forward, values, _exclude_masked_entries(mask, raw_arrays, values.shape), fields


def _exclude_masked_entries(
    mask: Mask, arrays: list[np.ndarray | Array], shape: tuple[int, ...]
) -> Mask:
    """A masked scalar excludes nothing: it is NaN, which the likelihood's requirements reject."""
    for array in arrays:
        if np.ma.isMaskedArray(array) and array.ndim and np.ma.is_masked(array):
            is_valid = as_mask(np.broadcast_to(~np.ma.getmaskarray(array), shape), "mask")
            with jax.ensure_compile_time_eval():  # A concrete mask must stay concrete inside `jit`.
                mask = is_valid if mask is None else mask & is_valid
    return mask


def match(predicted: tuple[int, ...], observed: tuple[int, ...]) -> None:
    """Raise unless the shapes are equal."""
    if predicted != observed:
        raise ValueError(
            f"`data` has shape {observed}, but `forward` returns shape {predicted}. Nothing is "
            "broadcast: reshape or transpose the data, or solve colour channels one by one."
        )


def predict(forward: Forward, u: ArrayLike, data: Array) -> Array:
    """forward(u), once it is known to have the data's shape."""
    predicted = as_number(forward(as_number(u, "u")), "forward(u)")
    match(predicted.shape, data.shape)
    return predicted


def seen(mask: Mask, values: Array, elsewhere: float = 0) -> Array:
    """`values` where the data count."""
    return values if mask is None else jnp.where(mask, values, elsewhere)


def where_seen(mask: Mask, requirement: Requirement) -> Requirement:
    """The requirement, only where the data count."""
    return requirement if mask is None else (requirement[0] | ~mask, requirement[1])


def finite_data(data: Array) -> Requirement:
    """The requirement that points to `mask`."""
    advice = "`data` has NaN or inf. To leave those entries out, pass `mask=np.isfinite(data)`."
    return finite(data, "data")[0], advice


def split_at(forward: Forward, image: Forward, penalty: AbstractPenalty) -> Split:
    """penalty(image(u)), where `image` is `forward` but for an offset and the mask."""
    filtering = forward.as_filtering() if isinstance(forward, AbstractOperator) else None
    if filtering is None:
        return Split(lambda u: [image(u)], [penalty])
    convolution = filtering.convolution
    if convolution is None:
        return Split(lambda u: [image(u)], [penalty], lambda _: [1], EITHER_BOUNDARY)

    def symbols(basis: Trigonometric) -> list[Array] | None:
        # In any other basis, the edges leak into frequencies at which the gain may be zero.
        suits = basis.boundary in _BASES[convolution.boundary]
        return [basis.power(convolution.kernel)] if suits else None

    return Split(lambda u: [image(u)], [penalty], symbols, ["periodic"])


def reweighted(split: Split, u: Array, weight: Callable[[Array], Array]) -> tuple[Array, Scalar]:
    """The working errors of one penalty, for which `weight` gives a positive curvature."""
    (image,), (penalty,) = split.images(u), split.penalties
    still = lax.stop_gradient(image)
    value, slope = jax.value_and_grad(lambda z: jnp.sum(penalty.energies(z)))(still)
    root = jnp.sqrt(weight(still))
    return (root * (image - still) + jnp.where(root > 0, slope / root, 0)).ravel(), value
