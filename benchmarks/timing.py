"""Timing mapjax to its own stop, and a peer to a given accuracy."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

ACCURACY = 1e-5
MAX_STEPS = 20_000
# Timings on an accelerator have a lower variance.
MIN_TOTAL_SECONDS = 2 if jax.default_backend() == "cpu" else 0.5

type Callback = Callable[[Any], None]
type Peer = Callable[[int, Callback | None], Any]
"""`peer(step_count, callback)` returns its last iterate, and passes each to any `callback`."""

# Freeing a large block raises glibc's mmap and trim thresholds, as in any long-running process.
# Otherwise each NumPy temporary causes page faults, which more than double the time of a peer.
np.empty(30 * 2**20, np.uint8)


class MissingError(Exception):
    """A benchmark lacks its data or its peer."""


class Timing(NamedTuple):
    seconds: float
    steps: int

    def __str__(self) -> str:
        return f"{self.seconds:#.3g} s ({self.steps})"


def median_seconds(call: Callable[[], Any], repeats: int = 5, warm_up: bool = True) -> float:
    """The median time of a call, over `MIN_TOTAL_SECONDS`. `warm_up` adds an untimed call."""
    if warm_up:
        jax.block_until_ready(call())
    times: list[float] = []
    while len(times) < repeats or sum(times) < MIN_TOTAL_SECONDS:
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return statistics.median(times)


class _ConvergedError(Exception):
    pass


def count_steps(
    peer: Peer, compute_excess: Callable[[Any], float], max_steps: int = MAX_STEPS
) -> int | None:
    """Return the steps until the relative excess is within ACCURACY, or None after `max_steps`.

    The excess is checked every 2% of the steps. The result is the step after the last failed check.
    """
    step_count, last_failed_step = 0, 0

    def check_iterate(iterate: Any) -> None:
        nonlocal step_count, last_failed_step
        step_count += 1
        if step_count > last_failed_step + last_failed_step // 50:
            if compute_excess(iterate) <= ACCURACY:
                raise _ConvergedError
            last_failed_step = step_count

    try:
        peer(max_steps, check_iterate)
    except _ConvergedError:
        return last_failed_step + 1
    return None


def time_peer(peer: Peer, compute_excess: Callable[[Any], float]) -> Timing:
    """Count the steps of `peer` in one run, and time that many in runs without a callback."""
    step_count = count_steps(peer, compute_excess)
    if step_count is None:
        raise AssertionError(f"The peer's excess is above {ACCURACY} after {MAX_STEPS} steps.")
    return Timing(median_seconds(lambda: peer(step_count, None), 1, warm_up=False), step_count)


def format_ratio(peer: Timing, ours: Timing) -> str:
    return f"{peer.seconds / ours.seconds:.2f}×"


def print_header(*columns: str) -> None:
    """Begin a Markdown table."""
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
