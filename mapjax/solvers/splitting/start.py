"""Starting the method, and what one run leaves for the next."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from ..solution import Memory
from .composite import Composite
from .method import Splitting
from .metrics import metric_for
from .state import State
from .tuning import first_tuning


def started(problem: Composite, x: Array, memory: Memory | None) -> tuple[Splitting, State]:
    """The method and its first state, which takes up an earlier run's duals if they fit."""
    metric = metric_for(problem, x)
    tuning, duals = first_tuning(problem, metric, x), None
    shapes = [image.shape for image in eqx.filter_eval_shape(problem.images, x)]
    if memory is not None and shapes == [dual.shape for dual in memory.duals]:
        penalties = jnp.clip(memory.growth, 1e-3, 1e2) * tuning.penalties
        duals = [jnp.nan_to_num(dual, posinf=0, neginf=0) for dual in memory.duals]
        tuning = tuning._replace(penalties=jnp.fmax(penalties, 4 * problem.concavities()))
    method = Splitting(problem, metric, tuning)
    return method, method.init(x, duals)


def remembered(method: Splitting, state: Any) -> Memory:
    """The duals, and how the penalties have grown."""
    assert isinstance(method.problem, Composite)
    first = first_tuning(method.problem, method.metric, state.point.x)
    return Memory(state.point.duals, state.tuning.penalties / first.penalties)
