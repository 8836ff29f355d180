"""The estimators' loops: whole under `jit`, and otherwise in chunks, for a bar and Ctrl-C."""

import abc
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

import equinox as eqx
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Scalar
from tqdm import tqdm

from ..inputs import is_traced
from ..progress import gauge, next_length
from ..solvers.dispatch import lean_jit

_FIRST_STEPS = 4


class AbstractLoop[State](eqx.Module):
    """Steps that go on for as long as their state is unfinished."""

    activity: eqx.AbstractClassVar[str]

    @abc.abstractmethod
    def step(self, state: State) -> State:
        """The next state."""

    @abc.abstractmethod
    def unfinished(self, state: State) -> Bool[Array, ""]:
        """Whether another step is due."""

    @abc.abstractmethod
    def share(self, state: State) -> Scalar:
        """About how much of the work is done."""


class Watch:
    """Runs loops, and shows them all on one bar, which it closes as a context manager."""

    def __init__(self, progress: bool | None = False):
        self._progress = progress
        self._bar: tqdm | None = None
        self._name, self._done, self._parts = "", 0, 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        if self._bar is not None:
            self._bar.update(0 if failure else 1 - self._bar.n)
            self._bar.close()

    def parts[Part](self, name: str, parts: Sequence[Part]) -> Iterator[Part]:
        """`parts`, which fill the bar in turn."""
        self._parts = len(parts)
        for self._done, part in enumerate(parts):
            self._name = f"{name} {self._done + 1} of {len(parts)}" if len(parts) > 1 else name
            yield part

    def run[State](self, loop: AbstractLoop[State], state: State) -> State:
        """The loop's last state."""
        if is_traced((loop, state)):
            return _whole(loop, state)
        length = _FIRST_STEPS
        while True:
            began = time.perf_counter()
            state, unfinished, share = _chunk(loop, state, np.int32(length))
            if self._progress or unfinished or self._done:  # Not for a wait that was compilation.
                self._show(loop.activity, float(share) if unfinished else 1)
            if not unfinished:
                return state
            length = next_length(length, time.perf_counter() - began, unfinished)

    def _show(self, activity: str, share: float) -> None:
        if self._bar is None:
            self._bar = gauge("small ball", self._progress)
        self._bar.set_postfix_str(f"{self._name}, {activity}", refresh=False)
        self._bar.update((self._done + min(share, 1)) / self._parts - self._bar.n)


@eqx.filter_jit
def _whole[State](loop: AbstractLoop[State], state: State) -> State:
    return lax.while_loop(lambda now: loop.unfinished(now), lambda now: loop.step(now), state)


@lean_jit
def _chunk[State](
    loop: AbstractLoop[State], state: State, length: np.integer
) -> tuple[State, Bool[Array, ""], Scalar]:
    state, _ = lax.while_loop(
        lambda now: (now[1] < length) & loop.unfinished(now[0]),
        lambda now: (loop.step(now[0]), now[1] + 1),
        (state, 0),
    )
    return state, loop.unfinished(state), loop.share(state)
