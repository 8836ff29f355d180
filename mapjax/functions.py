"""Users' functions as pytrees, with the arrays that they close over as leaves."""

import dataclasses
import re
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike
from jaxtyping import Array

from .outlines import outline
from .sharding import Spec, automatic, mesh_of, on_axes_of


@dataclasses.dataclass(frozen=True)
class _Program:
    """A jaxpr, equal to another with the same text and the same owners of what that hides."""

    jaxpr: Jaxpr = dataclasses.field(compare=False)
    owners: list[Any] = dataclasses.field(compare=False)  # Held, so that no id is used again.
    source: tuple[int, ...]
    maps: tuple[Hashable, ...]
    text: str


class Traced(eqx.Module):
    """A function of one array, as it behaves now.

    `jit` would bake in whatever the function closes over, and keep it after the user has rebound
    that name. Tracing it afresh for each solve keeps the answer current, and new values of the
    arrays reuse the compiled program.
    """

    program: _Program = eqx.field(static=True)
    constants: list[Any]
    mesh: AbstractMesh = eqx.field(static=True)
    specs: tuple[Spec, ...] = eqx.field(static=True)
    """How the argument and the constants were split over the `mesh` when it was traced."""

    def __init__(
        self, function: Callable[[Array], Any], shape: tuple[int, ...], dtype: DTypeLike, name: str
    ):
        argument = jax.ShapeDtypeStruct(shape, dtype)

        def trace() -> tuple[ClosedJaxpr, Any]:
            # The new lambda defeats JAX's own cache of traces, which has the same staleness.
            return jax.make_jaxpr(lambda u: function(u), return_shape=True)(argument)

        closed, result = trace()
        self.mesh = mesh_of(closed.consts)
        if self.mesh.explicit_axes and all(s.mesh.empty for s in _shardings(closed)):
            # Nothing ties it to those axes, on which a batch that mapjax makes could not be split.
            self.mesh = automatic(self.mesh)
            with jax.sharding.use_abstract_mesh(self.mesh):
                closed, result = trace()
        self.specs = ((), *(tuple(s.spec) for s in _shardings(closed)))
        if not isinstance(result, jax.ShapeDtypeStruct):
            raise TypeError(f"`{name}` must return one array, but returned {result}.")
        text, captured, maps = outline(closed.jaxpr)
        owners = list(captured)
        if re.search("callback|custom_|<function", text):  # These run Python that the text hides.
            callables = filter(callable, [type(function), *jax.tree.leaves(function)])
            owners += [getattr(leaf, "__self__", leaf) for leaf in callables]
        self.program = _Program(closed.jaxpr, owners, tuple(map(id, owners)), maps, text)
        self.constants = [jnp.asarray(constant) for constant in closed.consts]

    @property
    def has_forward_mode(self) -> bool:
        """Whether it can be trusted to have one. An adjoint written by hand has none."""
        return "custom_vjp" not in self.program.text

    @property
    def has_batching(self) -> bool:
        """Whether it can be trusted under `vmap`. A call out of JAX cannot."""
        return not re.search("callback|ffi_call", self.program.text)

    def __call__(self, u: Array) -> Array:
        plain, precise = self.program.jaxpr, _at_full_precision(self.program.jaxpr)

        def evaluate(u: Array, *constants: Array) -> Array:
            def run(jaxpr: Jaxpr) -> Array:
                return jax.core.eval_jaxpr(jaxpr, constants, u)[0]

            if precise is plain:
                return run(plain)
            # A GPU would round products to TF32, as soon as a batch makes matrices of their
            # vectors. A CPU never does, and is only slowed by the request.
            return lax.platform_dependent(cpu=lambda: run(plain), default=lambda: run(precise))

        return on_axes_of(self.mesh, self.specs, evaluate, u, *self.constants)


def _at_full_precision(jaxpr: Any) -> Any:
    """With that for each product that names none. It is the same object if they all do."""
    if not isinstance(jaxpr, Jaxpr | ClosedJaxpr):
        return jaxpr
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    if "(precision, None)" not in outline(inner).text:
        return jaxpr
    if inner is not jaxpr:
        return jaxpr.replace(jaxpr=_at_full_precision(inner))

    def raised(name: str, value: Any) -> Any:
        if name == "precision" and value is None:
            return (lax.Precision.HIGHEST,) * 2
        return jax.tree.map(_at_full_precision, value)

    equations = [
        e.replace(params={k: raised(k, v) for k, v in e.params.items()}) for e in jaxpr.eqns
    ]
    return jaxpr.replace(eqns=equations)


def _shardings(closed: ClosedJaxpr) -> list[Any]:
    return [constant.aval.sharding for constant in closed.jaxpr.constvars]  # type: ignore[attr-defined]
