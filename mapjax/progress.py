"""Progress bars, and the pace at which a compiled loop returns to Python to move one."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import jax
from tqdm import tqdm

_QUIET_SECONDS = 2.0
_CHUNK_SECONDS = 0.25
_STEPS_TOGETHER = 16


def gauge(label: str, progress: bool | None) -> tqdm:
    """A bar that fills from 0 to 1. It appears at once, never, or by default after two seconds."""
    return _bar(label, progress, True, total=1, miniters=0)


def counted[Item](items: Iterable[Item], label: str, progress: bool | None) -> tqdm:
    """`items`, with such a bar."""
    return _bar(label, progress, hasattr(items, "__len__"), iterable=items)


def next_length(length: int, seconds: float, result: jax.Array) -> int:
    """How many steps the next chunk should take, after one that took these to give `result`."""
    if not result.is_fully_addressable:  # Processes must agree, which their clocks do not.
        return _STEPS_TOGETHER
    return math.ceil(length * min(10, _CHUNK_SECONDS / seconds))


def _bar(label: str, progress: bool | None, fills: bool, **options: Any) -> tqdm:
    share = "{percentage:3.0f}%|{bar}|" if fills else "step {n}"
    layout = f"{label} {share} {{elapsed}}{{postfix}}"
    delay = 0 if progress else _QUIET_SECONDS
    # tqdm reads TQDM_DISABLE only if `disable` is not passed. Without a console, stderr is None.
    if progress is False or sys.stderr is None:
        options["disable"] = True
    return tqdm(delay=delay, bar_format=layout, **options)
