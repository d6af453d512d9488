"""NVIDIA GPUs, through CuPy. Only asking whether there is one, or using one, imports CuPy."""

from __future__ import annotations

from stridewise.cuda import amp
from stridewise.cuda._devices import (
    current_device,
    device,
    device_count,
    get_device_capability,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from stridewise.cuda._memory import (
    empty_cache,
    max_memory_allocated,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    reset_peak_memory_stats,
)
from stridewise.cuda._random import (
    get_rng_state,
    initial_seed,
    manual_seed,
    manual_seed_all,
    set_rng_state,
)
from stridewise.cuda._streams import (
    Event,
    Stream,
    current_stream,
    default_stream,
    set_stream,
    stream,
)
from stridewise.eager.cuda.memory import OutOfMemoryError

__all__ = [
    "amp", "is_available", "is_initialized", "init", "is_bf16_supported", "device_count",
    "current_device", "set_device", "device", "get_device_name", "get_device_capability",
    "get_device_properties", "synchronize",
    "Stream", "Event", "current_stream", "default_stream", "set_stream", "stream",
    "OutOfMemoryError", "memory_allocated", "max_memory_allocated", "memory_reserved",
    "reset_peak_memory_stats", "mem_get_info", "empty_cache",
    "manual_seed", "manual_seed_all", "initial_seed", "get_rng_state", "set_rng_state",
]  # fmt: skip
