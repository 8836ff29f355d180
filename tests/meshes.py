"""Meshes of the four CPU devices, and what a compiled program keeps on each of them."""

import functools
import math
import re

import jax
import pytest
from jax.sharding import AxisType, NamedSharding

exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def mesh(kind, shape=(4,)):
    """`kind` is "Auto" or "Explicit"."""
    names, types = ("x", "y")[: len(shape)], (AxisType[kind],) * len(shape)
    return jax.make_mesh(shape, names, types, devices=jax.devices("cpu")[: math.prod(shape)])


def place(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, jax.P(*spec)))


def share(array):
    """The part of the array that one device holds."""
    return array.addressable_shards[0].data.size / array.size


def shapes(compiled, operation=r"[\w-]+"):
    """Those of all that these operations make, on one device."""
    found = re.findall(rf"= \w+\[([\d,]+)\]\S* {operation}\(", compiled.as_text())
    return {tuple(map(int, shape.split(","))) for shape in found}


def most_gathered(compiled):
    """The size of the largest array that the devices put together from their parts."""
    return max(map(math.prod, shapes(compiled, "all-gather")), default=0)


def footprint(compiled):
    """The bytes that one device needs."""
    sizes = compiled.memory_analysis()
    return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
