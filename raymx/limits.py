"""Refuses a size that cannot fit in memory, before anything tries to allocate it."""

import contextlib
import resource
from pathlib import Path

import psutil

from raymx.errors import InputError


def cgroup_limits(root: Path) -> list[int]:
    """On memory: those of this process's control group and of the groups above it, under either version."""
    limits = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            folder, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            for above in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
                with contextlib.suppress(OSError, ValueError):  # Without a limit the file says "max".
                    limits.append(int((root / "sys/fs/cgroup" / folder / above / name).read_text()))
    return limits


def memory_bytes() -> int:
    """The most that this process could ever hold: the least of the machine's, its container's and its own limit."""
    swap = psutil.swap_memory().total
    limits = [psutil.virtual_memory().total + swap]
    limits += [each + swap for each in cgroup_limits(Path("/"))]
    if (own := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(own)
    return min(limits)


def check_fits(nbytes: int, what: str, way_out: str) -> None:
    if nbytes > (limit := memory_bytes()):
        raise InputError(
            f"{what} would take {nbytes / 2**30:,.1f} GiB, and this process can have {limit / 2**30:,.1f}. {way_out}"
        )
