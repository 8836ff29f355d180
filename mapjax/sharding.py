"""Work on a mesh of devices. XLA divides it up, given a few hints about where arrays belong."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array

from .inputs import is_traced

type Spec = tuple[Any, ...]
"""The axes of the mesh that each axis of an array is split over."""


def mesh_of(tree: Any) -> AbstractMesh:
    """The mesh that `jax.set_mesh` has set, or else the one that these arrays lie on."""
    ambient = jax.sharding.get_abstract_mesh()
    if not ambient.empty:
        return ambient
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    return next((mesh for mesh in meshes if not mesh.empty), ambient)


def devices_of(tree: Any) -> int:
    """How many devices share the work on these arrays. Inside `shard_map`, each is on its own."""
    mesh = mesh_of(tree)
    return math.prod(mesh.shape[axis] for axis in shared_axes(mesh))


def spec_of(x: Any) -> Spec:
    """How `x` is split. A traced array shows only its Explicit axes."""
    sharding = jax.typeof(x).sharding if is_traced(x) else getattr(x, "sharding", None)
    spec = tuple(sharding.spec) if isinstance(sharding, NamedSharding) else ()
    return spec + (None,) * (x.ndim - len(spec))


def beside(x: Array, other: Array) -> Array:
    """`x`, split as an array of the same shape is, even where only XLA knows how that is."""
    return jnp.where(_never(lax.stop_gradient(other)), jnp.zeros_like(x), x)


@custom_vmap
def _never(x: Array) -> Array:
    return abs(x) < 0


@_never.def_vmap
def _(size: int, batched: list[bool], x: Array) -> tuple[Array, bool]:
    """What the members of a batch share stays shared."""
    return jnp.zeros(x.shape[1:], bool), False


def dealt(x: Array) -> Array:
    """`x`, with its rows dealt out to the devices of any mesh. What they compute will follow."""
    mesh = mesh_of(x)
    axes = shared_axes(mesh)
    return lax.with_sharding_constraint(x, NamedSharding(mesh, jax.P(axes))) if axes else x


def whole[Tree](tree: Tree) -> Tree:
    """The same arrays, with all of each on every device of any mesh."""
    mesh = mesh_of(tree)
    everywhere = NamedSharding(mesh, jax.P())
    return lax.with_sharding_constraint(tree, everywhere) if shared_axes(mesh) else tree


def evenly(count: int, x: Array) -> int:
    """The least number from `count` up that can be `dealt` evenly on the mesh of `x`."""
    return count + -count % devices_of(x)


def automatic(mesh: AbstractMesh) -> AbstractMesh:
    """The same mesh, with its Explicit axes as Auto ones."""
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))


def on_auto_axes[Result](
    function: Callable[..., Result],
    *inputs: Any,
    spec: Callable[[tuple[Any, ...], Array], Spec] = lambda path, x: (),
) -> Result:
    """`function(*inputs)`, with any Explicit axes left to XLA meanwhile.

    So code need not say how each of its arrays is split. Where the results are traced, `spec` says
    that for each of them.
    """
    mesh = mesh_of(inputs)
    if not mesh.explicit_axes:
        return function(*inputs)
    # Setting a mesh where there was none would break the eager steps that take no array on it.
    is_set = is_traced(inputs) or not jax.sharding.get_abstract_mesh().empty
    auto = automatic(mesh)
    try:
        with jax.sharding.use_abstract_mesh(auto) if is_set else contextlib.nullcontext():
            results = function(*_retyped(inputs, auto))
    except BaseException as error:  # It may carry the last iterate.
        vars(error).update(_retyped(vars(error), mesh, spec))
        raise
    return _retyped(results, mesh, spec)


def on_axes_of(
    mesh: AbstractMesh, specs: Sequence[Spec], function: Callable[..., Array], *arrays: Array
) -> Array:
    """`function(*arrays)`, for a function that was traced on this mesh, with these `specs`."""
    now = mesh_of(arrays)
    if mesh.empty or now.empty or now == mesh:
        return function(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        shardings = [NamedSharding(mesh, PartitionSpec(*spec)) for spec in specs]
        result = function(*jax.reshard(list(arrays), shardings))
    return jax.reshard(result, NamedSharding(now, PartitionSpec()))


def _retyped[Tree](
    tree: Tree, mesh: AbstractMesh, spec: Callable[..., Spec] = lambda path, x: ()
) -> Tree:
    """The same arrays on the same devices, with this mesh's types of axis."""

    def retype(path: tuple[Any, ...], x: Any) -> Any:
        if is_traced(x):
            return jax.reshard(x, NamedSharding(mesh, PartitionSpec(*spec(path, x))))
        if not isinstance(x, jax.Array) or not isinstance(x.sharding, NamedSharding):
            return x
        relabelled = x.sharding.mesh.update(axis_types=mesh.axis_types)
        with jax.ensure_compile_time_eval():
            return jax.device_put(x, x.sharding.update(mesh=relabelled))

    return jax.tree.map_with_path(retype, tree)


def shared_axes(mesh: AbstractMesh) -> tuple[Any, ...]:
    """Those that `shard_map` has not taken."""
    return tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
