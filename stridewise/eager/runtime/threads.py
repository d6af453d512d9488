"""How many threads generated code may use."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Sequence
from typing import NamedTuple

from stridewise.eager.runtime import platform
from stridewise.eager.runtime.cgroups import cpu_quotas

MOST_THREADS = 256

_chosen: int | None = None  # By the program.
_default: int | None = None


def get_num_threads() -> int:
    """The number of threads that generated kernels run on."""
    return _chosen or _default or share_host([])


def set_num_threads(count: int, /) -> None:
    """Choose the number of threads that generated kernels run on. No result depends on it."""
    global _chosen
    if operator.index(count) < 1:
        raise RuntimeError(f"set_num_threads expects a positive integer, but got {count}")
    _chosen = min(operator.index(count), MOST_THREADS)


class Allowance(NamedTuple):
    """What the system lets one process use."""

    cores: frozenset[int]
    quotas: dict[str, float]  # In cores, for each control group that limits it.

    @classmethod
    def of_this_process(cls) -> Allowance:
        return cls(platform.usable_cores(), cpu_quotas())

    def threads_beside(self, others: Sequence[Allowance]) -> int:
        """Each core, and each quota, is divided evenly among the processes that have it."""
        everyone = [self, *others]
        cores = sum(1 / sum(core in x.cores for x in everyone) for core in self.cores)
        quotas = [
            math.ceil(quota) // sum(group in x.quotas for x in everyone)
            for group, quota in self.quotas.items()
        ]
        return max(1, min([math.floor(round(cores, 6)), *quotas]))


def share_host(others: Sequence[Allowance]) -> int:
    """Set the default: OMP_NUM_THREADS, or else a fair share beside some other processes."""
    global _default
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    count = int(requested) if requested.isdecimal() else 0
    _default = min(count or Allowance.of_this_process().threads_beside(others), MOST_THREADS)
    return _default
