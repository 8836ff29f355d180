"""Short descriptions of models and results, for a terminal or a notebook."""

import dataclasses
import functools
import textwrap
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

_WIDTH = 80
_MOST_SHOWN = 8


def summary(item: Any) -> str:
    """A record as the call that could have made it, with large arrays as their shapes."""
    if eqx.is_array(item):
        if item.size > _MOST_SHOWN or not _is_readable(item):
            return f"{item.dtype}[{', '.join(map(str, item.shape))}]"
        return summary(np.asarray(item).tolist())
    if (names := _field_names(item)) is not None:
        fields = [(name, getattr(item, name)) for name in names]
        shown = [f"{name}={_inside(value)}" for name, value in fields if value is not None]
        return _bracketed(f"{type(item).__name__}(", shown, ")")
    if isinstance(item, list | tuple):
        return listed(list(map(_inside, item)))
    if isinstance(item, float | complex):
        return f"{item:.4g}"
    if isinstance(item, functools.partial):
        return f"partial({summary(item.func)})"
    text = getattr(item, "__name__", None) or repr(item)
    return text if _fits(text) else f"<{type(item).__name__}>"


def summarised[Class: type](record: Class) -> Class:
    """Make a named tuple or a dataclass print as its `summary`."""
    record.__repr__ = summary  # type: ignore[method-assign,assignment]
    return record


def listed(items: Sequence[str]) -> str:
    """Some descriptions in brackets, without the middle ones if they are many."""
    half = _MOST_SHOWN // 2
    if len(items) > _MOST_SHOWN + 1:
        items = [*items[:half], f"… {len(items) - 2 * half} more", *items[-half:]]
    return _bracketed("[", items, "]")


def _is_readable(array: Any) -> bool:
    """Whether the entries are known, in this process."""
    return not isinstance(array, jax.core.Tracer) and (
        getattr(array, "is_fully_addressable", True) or array.is_fully_replicated
    )


def _field_names(item: Any) -> Sequence[str] | None:
    if isinstance(item, tuple):
        return getattr(item, "_fields", None)
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [field.name for field in dataclasses.fields(item) if field.repr]
    return None


def _inside(item: Any) -> str:
    """A member of something larger. Our own classes may have a better way to print."""
    is_ours = str(getattr(type(item).__repr__, "__module__", "")).startswith("mapjax.")
    return repr(item) if is_ours else summary(item)


def _fits(text: str) -> bool:
    return len(text) <= _WIDTH and "\n" not in text


def _bracketed(opening: str, items: Sequence[str], closing: str) -> str:
    line = opening + ", ".join(items) + closing
    if _fits(line):
        return line
    return "\n".join([opening, *(textwrap.indent(f"{item},", "  ") for item in items), closing])
