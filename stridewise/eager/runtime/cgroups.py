"""The limits that Linux control groups, and so containers, put on this process."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from stridewise.eager.runtime import platform

# By the type of the file system: the files that hold the quota and then its period.
QUOTA_FILES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
MEMORY_FILES = {"cgroup2": "memory.max", "cgroup": "memory.limit_in_bytes"}


def cpu_quotas(process: Path = Path("/proc/self")) -> dict[str, float]:
    """How many cores' time each group allows, from the process's own to the outermost."""
    quotas = {}
    for kind, folder in _groups(process, "cpu"):
        try:
            text = " ".join((folder / name).read_text() for name in QUOTA_FILES[kind])
            quota, period = map(int, text.split())
        except (OSError, ValueError):  # No such controller, or "max".
            continue
        if quota > 0 and period > 0:
            quotas[str(folder)] = quota / period
    return quotas


@functools.cache
def memory_limit(process: Path = Path("/proc/self")) -> int:
    """The bytes that the machine has, or that a group allows if those are fewer."""
    limits = [platform.physical_memory()]
    for kind, folder in _groups(process, "memory"):
        with contextlib.suppress(OSError, ValueError):  # No such controller, or "max".
            limits.append(int((folder / MEMORY_FILES[kind]).read_text()))
    return min(limits)


def _groups(process: Path, controller: str) -> list[tuple[str, Path]]:
    try:
        return list(_enclosing_groups(process, controller))
    except (OSError, ValueError):  # This is not Linux.
        return []


def _enclosing_groups(process: Path, controller: str) -> Iterator[tuple[str, Path]]:
    groups = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(process / "mountinfo"):
        place, _, system = line.partition(" - ")
        kind, *_, options = system.split(" ")
        if kind not in groups or (kind == "cgroup" and controller not in options.split(",")):
            continue
        root, mount = map(_unescaped, place.split(" ")[3:5])
        # A container mounts only its own part of the tree, and may not know the path to it.
        is_inside = groups[kind].is_relative_to(root) and ".." not in groups[kind].parts
        below = groups[kind].relative_to(root) if is_inside else PurePosixPath()
        for group in (below, *below.parents):
            yield kind, Path(mount, group)


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines()


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
