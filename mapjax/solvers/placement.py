"""Where the arrays of a solve go, when its data are split over a mesh."""

from typing import Any

import equinox as eqx
import jax
from jax.sharding import NamedSharding
from jaxtyping import Array

from ..inputs import is_traced
from ..likelihoods.base import AbstractLikelihood, likelihoods_in
from ..operators.tomography import AbstractProjector
from ..sharding import (
    Spec,
    automatic,
    beside,
    devices_of,
    mesh_of,
    on_auto_axes,
    shared_axes,
    spec_of,
)
from ..transforms import slabs
from .solution import Solution
from .stages import Request, Settings, run

_beside = jax.jit(beside)


def run_where_placed(request: Request, settings: Settings) -> Solution:
    """`run`, on whatever mesh the arrays lie on."""
    mesh, shape = mesh_of(request), request.posterior.prior.shape
    if mesh.empty:
        return run(request, settings)
    terms = likelihoods_in(request.posterior.potential)
    slices = next(filter(None, map(_axes_of_slices, terms)), None)

    def spec(path: tuple[Any, ...], x: Array) -> Spec:
        """The duals that a solution remembers are as large as the data."""
        known = [(shape, (slices, None, None))] if slices else []
        if path[0].name == "memory":
            known = [(term.data.shape, spec_of(term.data)) for term in terms] + known
        alike = (spec for shape, spec in known if x.shape[-len(shape) :] == shape)
        return next(((None,) * (x.ndim - len(spec)) + spec for spec in alike), ())

    def arranged(request: Request) -> Solution:
        with slabs.split_by(NamedSharding(automatic(mesh), jax.P(slices)) if slices else None):
            return run(jax.tree.map(_beside_its_data, request, is_leaf=_is_likelihood), settings)

    return on_auto_axes(arranged, request, spec=spec)


def _axes_of_slices(term: AbstractLikelihood) -> Any:
    """The axes of the mesh that a stack of sinograms is split over by slices, if any."""
    parts = jax.tree.leaves(term.forward, is_leaf=_is_projector)
    if term.data.ndim != 3 or not any(map(_is_projector, parts)):
        return None
    mesh = mesh_of(term.data)
    if is_traced(term.data) and not mesh.explicit_axes:  # Only XLA knows, so this is a choice.
        return shared_axes(mesh) if term.data.shape[1] % devices_of(term.data) == 0 else None
    return spec_of(term.data)[1]


def _beside_its_data(node: Any) -> Any:
    """A likelihood, with all that belongs to a datum where that datum is: noise, coil or angle."""
    if not _is_likelihood(node):
        return node
    data = node.data

    def place(part: Any) -> Any:
        if _is_projector(part) and data.shape[:1] == part.angles.shape:
            return eqx.tree_at(lambda p: p.angles, part, _beside_views(part.angles, data))
        alike = isinstance(part, jax.Array) and part is not data and part.shape == data.shape
        return _beside(part, data) if alike else part

    return jax.tree.map(place, node, is_leaf=_is_projector)


@jax.jit
def _beside_views(angles: Array, data: Array) -> Array:
    return beside(angles, data.max(range(1, data.ndim)))


def _is_likelihood(node: Any) -> bool:
    return isinstance(node, AbstractLikelihood)


def _is_projector(node: Any) -> bool:
    return isinstance(node, AbstractProjector)
