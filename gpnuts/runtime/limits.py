"""The memory and the cores that this process may use, in a container or a batch job too."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")


def free_memory() -> int:
    """Return the bytes that can still be allocated: the least that any limit leaves."""
    free = [psutil.virtual_memory().available]
    for group in _control_groups("memory"):
        for limit, usage, cached in (
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            if (most := _words(group / limit)) and most[0].isdigit():
                stat = _words(group / "memory.stat")
                # The usage includes cached files, which the kernel drops when memory is short.
                reclaimable = int(stat[stat.index(cached) + 1]) if cached in stat else 0
                free.append(int(most[0]) - sum(map(int, _words(group / usage))) + reclaimable)
    return max(0, min(free))


def count_cores() -> int:
    """Return the number of cores: those of the process's affinity, within any quota of time."""
    process = psutil.Process()
    cores = [
        len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    ]
    for group in _control_groups("cpu"):
        words = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdigit():
            cores.append(math.ceil(int(words[0]) / int(words[1])))
    return min(cores)


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's Linux control groups, and of all that enclose them."""
    for line in _words(ROOT / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):  # Version 2 names none.
            mount = ROOT / "sys/fs/cgroup" / (controllers and controller)
            own = Path(path.strip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text().split()
    return []
