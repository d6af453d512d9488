"""How many threads compiled code may use."""

from __future__ import annotations

import math
import operator
import os
from pathlib import Path

MOST_THREADS = 256

_count: int | None = None


def get_num_threads() -> int:
    """The number of threads that compiled kernels run on."""
    global _count
    if _count is None:
        _count = min(_available(), MOST_THREADS)
    return _count


def set_num_threads(count: int, /) -> None:
    """Choose the number of threads that compiled kernels run on. No result depends on it."""
    global _count
    if operator.index(count) < 1:
        raise RuntimeError(f"set_num_threads expects a positive integer, but got {count}")
    _count = min(operator.index(count), MOST_THREADS)


def _available() -> int:
    """OMP_NUM_THREADS if it is set; otherwise the cores that affinity and quota allow."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested):
        return int(requested)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _container_quota() or MOST_THREADS)


def _container_quota() -> int | None:
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / name).read_text() for name in files).split())
        except (OSError, ValueError):  # No such controller, or "max".
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return None
