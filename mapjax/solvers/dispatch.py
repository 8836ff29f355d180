"""`eqx.filter_jit` for the stages of a solve, without an overhead that a small one would feel."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Sifted:
    """A pytree whose leaves that are not arrays have become static."""

    arrays: list[Any]
    others: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(tree: Any) -> "_Sifted":
        leaves, structure = jax.tree.flatten(tree)
        arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
        others = (
            leaf if array is None else None for leaf, array in zip(leaves, arrays, strict=True)
        )
        return _Sifted(arrays, tuple(others), structure)

    def tree(self) -> Any:
        pairs = zip(self.arrays, self.others, strict=True)
        return self.structure.unflatten(other if x is None else x for x, other in pairs)


def lean_jit[Function: Callable[..., Any]](function: Function, donate: bool = False) -> Function:
    """`function`, compiled. If it may `donate`, it reuses the memory of its last argument."""

    def sifted(first: _Sifted, last: _Sifted) -> _Sifted:
        return _Sifted.of(function(*first.tree(), last.tree()))

    sifted.__name__ = function.__name__
    compiled = jax.jit(sifted, donate_argnums=(1,) * donate)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        with warnings.catch_warnings():  # A function may close over a batch, which changes shapes.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            return compiled(_Sifted.of(arguments[:-1]), _Sifted.of(arguments[-1])).tree()

    return call  # type: ignore[return-value]
