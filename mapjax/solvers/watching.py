"""The loop outside `jit`, in chunks: for a progress bar, a history and Ctrl-C."""

import contextlib
import functools
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike
from tqdm import tqdm

from ..functions import Traced
from ..inputs import is_traced
from ..operators.tomography import AbstractProjector
from ..progress import gauge, next_length
from .dispatch import lean_jit
from .loop import Limits, Run, advance, stride_of
from .method import AbstractMethod
from .solution import History

_LEAST_STEPS = 8  # Each chunk allocates its scratch memory anew, which costs about one step.
_HISTORY_GROWTH = 0.05  # The share of the steps so far that lies between two records.


class Watched(NamedTuple):
    """A run that has ended, or has been `interrupted`."""

    run: Run
    history: History | None = None
    interrupted: bool = False


def advance_in_chunks(
    method: AbstractMethod,
    run: Run,
    limits: Limits,
    progress: bool | None,
    history: bool,
) -> Watched:
    """`advance` to the end, returning to Python about four times a second."""
    max_steps, tol, stride = int(limits.max_steps), float(limits.tol), stride_of(run.state)
    # A user's function or a projection may cost anything, so with one the first chunk is short.
    opaque = stride > 1 or any(map(_is_costly, jax.tree.leaves(method, is_leaf=_is_costly)))
    steps, length = 0, 1 if opaque else min(1000, 2**25 // run.state.candidate.size)
    bar, records, signals = None, [], []
    with contextlib.ExitStack() as stack:
        while True:
            length = max(length, _LEAST_STEPS // stride, 1)
            length = min(length, 1 + int(_HISTORY_GROWTH * steps)) if history else length
            until, began = min(steps + length, max_steps), time.perf_counter()
            run = _chunk(method, limits, np.array(until, np.int32), run)
            if is_traced(run):  # An optimiser has closed over a traced value.
                return Watched(advance(method.transformation(), run, limits, limits.max_steps))
            steps = int(run.steps)
            done = steps < until or steps == max_steps
            if history:
                records.append((steps, float(run.state.residual)))
            # The first chunk includes compilation, which is neither timed nor worth waiting for.
            if bar is None and (progress or not done):
                bar = stack.enter_context(gauge("solve", progress))
                signals = stack.enter_context(_deferred_interrupts())
            if bar is not None:
                _show(bar, steps, float(run.state.residual), tol)
            if done or signals:
                kept = (
                    History(*map(np.array, zip(*dict(records).items(), strict=True)))
                    if history
                    else None
                )
                return Watched(run, kept, bool(signals))
            length = next_length(length, time.perf_counter() - began, run.steps)


@functools.partial(lean_jit, donate=True)
def _chunk(method: AbstractMethod, limits: Limits, until: ArrayLike, run: Run) -> Run:
    return advance(method.transformation(), run, limits, until)


@contextlib.contextmanager
def _deferred_interrupts() -> Iterator[list[int]]:
    """Notes a first Ctrl-C, which inside a chunk would lose the state that was donated to it."""
    signals: list[int] = []
    usual = signal.default_int_handler
    ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is usual
    )

    def note(number: int, _: object) -> None:
        signals.append(number)
        signal.signal(signal.SIGINT, usual)

    if ours:
        signal.signal(signal.SIGINT, note)
    try:
        yield signals
    finally:
        if ours:
            signal.signal(signal.SIGINT, usual)


def _is_costly(node: object) -> bool:
    return isinstance(node, Traced | AbstractProjector)


def _show(bar: tqdm, steps: int, residual: float, tol: float) -> None:
    """The bar fills as the logarithm of the residual goes from 0 to that of the tolerance."""
    bar.set_postfix_str(f"step {steps}, residual {residual:.1e} of {tol:.0e}", refresh=False)
    share = 1 if residual <= tol else math.log(residual) / math.log(tol) if residual < 1 else 0
    bar.update(max(share - bar.n, 0))
