"""Finds how much memory this process may use."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path


def available_bytes() -> int:
    """Return the least of the physical memory and the control groups' and resource limits."""
    return min([sys.maxsize, *_machine_limits(), *_resource_limits()])


@cache
def _machine_limits() -> list[int]:
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in _control_group_files():
        with suppress(OSError, ValueError):  # "max" means no limit
            limits.append(int(file.read_text()))
    return limits


def _control_group_files() -> Iterator[Path]:
    """Yield the files that may hold memory limits of this process's groups and their parents."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                for folder in (Path(group), *Path(group).parents):
                    yield Path(f"/sys/fs/cgroup/{controllers}/{folder}/{name}")


def _resource_limits() -> list[int]:
    if sys.platform == "win32":
        return []
    import resource

    limits = [resource.getrlimit(name)[0] for name in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return [limit for limit in limits if limit != resource.RLIM_INFINITY]
