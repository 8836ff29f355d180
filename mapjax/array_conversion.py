"""Conversion of other libraries' arrays to NumPy, preserving masks and dimension names.

astropy and xarray objects are recognised by the attributes of their classes, so neither library is
imported.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type ArrayInput = jax.typing.ArrayLike | np.typing.ArrayLike
"""An array, a nested list, or a pandas, xarray or astropy object."""

# Float coordinates match within this fraction of their spacing, since files store them in either
# float32 or float64.
COORDINATE_TOLERANCE = 0.01


def to_array(value: Any, name: str) -> np.ndarray | jax.Array:
    """Convert `value` to an array without changing its dtype or losing its mask.

    Returns:
        A `jax.Array` if `value` is one or contains a tracer, a `np.ma.MaskedArray` if it has a
        mask, and otherwise a `np.ndarray`.

    Raises:
        TypeError: `value` is None or ragged, or NumPy cannot convert it.
        ValueError: `value` is a list of xarray objects whose labels differ.
    """
    if value is None:
        raise TypeError(f"`{name}` must be an array of real numbers: got None.")
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and not all(map(_is_scalar_or_none, value)):
        return _stack_items(value, name)
    if _is_labelled(value):
        return to_array(value.data, name)
    if np.ma.isMaskedArray(value):
        return _attach_mask(value.data, np.ma.getmask(value))
    if _has_attributes(value, "unmasked", "mask"):  # astropy.utils.masked.Masked
        return _attach_mask(value.unmasked, value.mask)
    if _has_attributes(value, "data", "mask", "uncertainty"):  # astropy.nddata.NDData
        return _attach_mask(value.data, False if value.mask is None else value.mask)
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must be an array of real numbers: {error}.") from None


def align_dimensions(
    value: Any, name: str, reference: Any, reference_name: str, core_ndim: int | None = None
) -> Any:
    """Order the axes of an xarray `value` by the dimension names of an xarray `reference`.

    Either may also be a list of xarray objects. If either has no names, `value` is returned as is.
    With `core_ndim`, only that many trailing dimensions of `reference` are matched, and `value` may
    have one other dimension, a batch axis, which is moved to the front.

    Returns:
        The values, with an axis of length 1 for each dimension that only `reference` has.

    Raises:
        ValueError: `value` has a dimension that `reference` lacks, or other lengths or coordinates.
    """
    labelled_reference = _find_labelled_item(reference)
    if labelled_reference is None or _find_labelled_item(value) is None:
        return value
    if isinstance(value, list | tuple):
        item_reference = reference[0] if core_ndim is None else reference
        return [
            align_dimensions(item, name, item_reference, reference_name, core_ndim)
            for item in value
        ]
    dimensions = labelled_reference.dims
    if not value.dims or not dimensions:  # A scalar has no axes to align.
        return value
    if core_ndim is not None:
        dimensions = dimensions[max(len(dimensions) - core_ndim, 0) :]
    batch_dimensions = [key for key in value.dims if key not in dimensions]
    has_batch_axis = core_ndim is not None and value.ndim == len(dimensions) + 1
    if len(batch_dimensions) > has_batch_axis:
        raise ValueError(
            f"`{name}` has dimensions {value.dims}, but `{reference_name}` has {dimensions}. "
            f"Rename them to match, or pass `{name}.values` to match axes by position."
        )
    for dimension in dimensions:
        if dimension in value.dims and not _has_same_coordinates(
            value, labelled_reference, dimension
        ):
            raise ValueError(
                f"`{name}` (length {value.sizes[dimension]}) and `{reference_name}` (length "
                f"{labelled_reference.sizes[dimension]}) have different coordinates along "
                f"{dimension!r}. Align them with `reindex_like` or `interp_like`."
            )
    dimensions = (*batch_dimensions, *dimensions)
    transposed = value.transpose(*dimensions, missing_dims="ignore")
    return to_array(transposed, name).reshape([value.sizes.get(key, 1) for key in dimensions])


def _stack_items(items: list[Any] | tuple[Any, ...], name: str) -> np.ndarray | jax.Array:
    """`np.asarray` of a list drops the masks and the dimension names of its items."""
    arrays = [
        to_array(align_dimensions(item, f"{name}[{index}]", items[0], f"{name}[0]"), name)
        for index, item in enumerate(items)
    ]
    shapes = list(dict.fromkeys(array.shape for array in arrays))
    if len(shapes) > 1:
        raise TypeError(f"`{name}` must be an array, but its items have the shapes {shapes}.")
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return jnp.asarray(list(map(_fill_with_nan, arrays)))
    if any(map(np.ma.isMaskedArray, arrays)):
        masks = list(map(np.ma.getmaskarray, arrays))
        return _attach_mask(list(map(np.ma.getdata, arrays)), masks)
    return np.asarray(arrays)


def _is_scalar_or_none(item: Any) -> bool:
    return item is None or np.isscalar(item)


def _fill_with_nan(array: Any) -> Any:
    return np.where(array.mask, np.nan, array.data) if np.ma.isMaskedArray(array) else array


def _attach_mask(values: Any, mask: Any) -> np.ndarray:
    """Any nonzero entry of `mask` is masked, as in a FITS data-quality array."""
    values = np.asarray(values)
    return np.ma.MaskedArray(values, np.broadcast_to(np.asarray(mask, bool), values.shape))


def _has_attributes(value: Any, *names: str) -> bool:
    """Inspect the class, since pandas and xarray instances expose their labels as attributes."""
    return all(hasattr(type(value), name) for name in names)


def _is_labelled(value: Any) -> bool:
    return _has_attributes(value, "dims", "get_axis_num")


def _find_labelled_item(value: Any) -> Any:
    """`value` or the first item of a nested list, if that is an xarray object; otherwise None."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value if _is_labelled(value) else None


def _has_same_coordinates(first: Any, second: Any, dimension: str) -> bool:
    if first.sizes[dimension] != second.sizes[dimension]:
        return False
    if not all(dimension in getattr(array, "coords", ()) for array in (first, second)):
        return True
    actual, expected = (array.coords[dimension].values for array in (first, second))
    if actual.dtype.kind == expected.dtype.kind == "f" and expected.size > 1:
        tolerance = COORDINATE_TOLERANCE * np.min(abs(np.diff(expected)))
        return bool(np.all(abs(actual - expected) <= tolerance))
    return np.array_equal(actual, expected)
