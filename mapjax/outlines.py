"""Telling whether two traces of a function are the same program."""

import inspect
import re
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal


class Outline(NamedTuple):
    """A jaxpr's operations, and what their text cannot show."""

    text: str
    constants: tuple[Any, ...]
    """The arrays that an inner `jit` has captured."""
    maps: tuple[Hashable, ...]
    """The functions behind each `linear_map`."""


# An inner `jit` gives the same jaxpr each time, and to print it would take longer than a solve.
_known: weakref.WeakKeyDictionary[Jaxpr, Outline] = weakref.WeakKeyDictionary()


def outline(jaxpr: Jaxpr) -> Outline:
    """Equal for traces that differ only in their own constants."""
    if (known := _known.get(jaxpr)) is not None:
        return known
    names: dict[Any, int] = {}
    constants: list[Any] = []
    maps: list[Hashable] = []

    def atoms(variables: Any) -> str:
        def name(v: Any) -> Any:
            if isinstance(v, Literal):
                return np.asarray(v.val).tobytes().hex()
            return f"%{names.setdefault(v, len(names))}"

        return " ".join(f"{name(v)}:{v.aval!r}" for v in variables)

    def describe(parameter: Any) -> str:
        if isinstance(parameter, tuple | list):
            return f"({', '.join(map(describe, parameter))})"
        if not isinstance(parameter, Jaxpr | ClosedJaxpr):
            return re.sub(" at 0x[0-9a-f]+", "", str(parameter))
        inner = outline(getattr(parameter, "jaxpr", parameter))
        constants.extend([*getattr(parameter, "consts", ()), *inner.constants])
        maps.extend(inner.maps)
        return f"{{{inner.text}}}"

    lines = [atoms(jaxpr.constvars), atoms(jaxpr.invars)]
    for equation in jaxpr.eqns:
        parameters = dict(equation.params)
        if equation.primitive.name == "linear_map":  # Each `vmap` wraps its functions anew.
            maps.extend(inspect.unwrap(parameters.pop(name)) for name in ("forward", "adjoint"))
        inputs, outputs = atoms(equation.invars), atoms(equation.outvars)
        settings = describe(sorted(parameters.items()))
        lines.append(f"{outputs} = {equation.primitive}{settings} {inputs}")
    text = "\n".join([*lines, atoms(jaxpr.outvars)])
    return _known.setdefault(jaxpr, Outline(text, tuple(constants), tuple(maps)))
