"""Refusal of requests that exceed the memory limit, before an allocation kills the process."""

import contextlib
import math
import os
from pathlib import Path, PurePosixPath

import jax

_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")

_UNCHECKED_BYTES = 2**26
"""Requests up to this size are smaller than JAX itself, and skip the system calls."""

_HOST_ONLY_BYTES = 2**30
"""Requests up to this size fit on any device. Querying one would initialise JAX's backend."""


def require_room(numbers: int, request: str, instead: str) -> None:
    """Check that `numbers` float32 values, a lower bound for `request`, fit in memory.

    Raises:
        ValueError: With the size, the limit and the remedy `instead`, if they do not.
    """
    byte_count = 4 * numbers
    if byte_count <= _UNCHECKED_BYTES:
        return
    limit = get_host_memory_limit() if byte_count <= _HOST_ONLY_BYTES else get_memory_limit()
    if byte_count > limit:
        raise ValueError(
            f"{request} needs at least {_format_gibibytes(byte_count)} GiB of memory, and there "
            f"are {_format_gibibytes(limit)} GiB. {instead}"
        )


def get_memory_limit() -> float:
    """Return the total bytes of the default platform's devices, over which arrays can be sharded.

    CPU devices report no limit, and share the memory of their hosts.
    """
    default = jax.config.jax_default_device  # A device, the name of a platform, or None.
    platform = getattr(default, "platform", default)
    statistics = jax.local_devices(backend=platform)[0].memory_stats() or {}
    device_limit = statistics.get("bytes_limit", 0) * jax.device_count(platform)
    return device_limit or get_host_memory_limit() * jax.process_count()


def get_host_memory_limit() -> float:
    """Return the physical memory in bytes, or the limit of this process's cgroup if it is lower."""
    if not hasattr(os, "sysconf"):  # Windows raises MemoryError by itself.
        return math.inf
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _list_cgroup_limit_files():
        with contextlib.suppress(OSError, ValueError):  # The file is absent or contains "max".
            limits.append(int(path.read_bytes()))
    return min(limits)


def _list_cgroup_limit_files() -> list[Path]:
    """List the possible memory limit files of this process's cgroup and of its ancestors.

    An ancestor's limit binds too, and a container may mount its own cgroup as the root.
    """
    try:
        memberships = os.fsdecode(_CGROUP_MEMBERSHIP.read_bytes()).splitlines()
    except OSError:  # Only Linux has cgroups.
        return []
    paths = []
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        groups = group, *group.parents
        if not controllers:  # Version 2.
            paths += [_CGROUP_ROOT / group / "memory.max" for group in groups]
        elif "memory" in controllers.split(","):  # Version 1.
            paths += [_CGROUP_ROOT / "memory" / group / "memory.limit_in_bytes" for group in groups]
    return paths


def _format_gibibytes(byte_count: float) -> str:
    gibibytes = byte_count / 2**30
    return f"{gibibytes:,.0f}" if gibibytes >= 100 else f"{gibibytes:.3g}"
