"""Figures of CuPy's memory pool, in bytes. Before a GPU is used they are zero."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import cast

from stridewise.cuda._devices import catch_up, gpu
from stridewise.eager.core.devices import DeviceLike
from stridewise.eager.cuda import runtime
from stridewise.eager.cuda.memory import Usage
from stridewise.eager.runtime.backends import GPUS, backend_of

__all__ = [
    "empty_cache", "max_memory_allocated", "mem_get_info", "memory_allocated", "memory_reserved",
    "reset_peak_memory_stats",
]  # fmt: skip


@contextlib.contextmanager
def _usage(device: DeviceLike) -> Iterator[Usage]:
    from stridewise.eager.cuda.backend import CudaBackend

    catch_up("a figure of the GPU's memory is asked for")
    backend = cast(CudaBackend, backend_of(gpu(device)))
    with backend.selected():
        yield backend.usage


def memory_allocated(device: DeviceLike = None) -> int:
    """What tensors, and any other CuPy arrays, take up."""
    if not GPUS:
        return 0
    with _usage(device) as usage:
        return usage.current()


def max_memory_allocated(device: DeviceLike = None) -> int:
    """The peak of `memory_allocated`, leaving out temporaries inside one eager operation."""
    if not GPUS:
        return 0
    with _usage(device) as usage:
        return max(usage.current(), usage.peak)


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    if GPUS:
        with _usage(device) as usage:
            usage.reset_peak()


def memory_reserved(device: DeviceLike = None) -> int:
    """What the pool holds, in use or not."""
    if not GPUS:
        return 0
    with _usage(device) as usage:
        return int(usage.pool.total_bytes())


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The GPU's free and total memory, as the driver counts them."""
    with _usage(device):
        free, total = runtime.library().cuda.runtime.memGetInfo()
    return free, total


def empty_cache() -> None:
    """Give the pool's unused blocks back to the driver."""
    for device in list(GPUS):
        with _usage(device) as usage:
            usage.pool.free_all_blocks()
