"""Autocast's state, read and set piece by piece. Each piece belongs to the current thread."""

from __future__ import annotations

from stridewise.amp.autocast_mode import (
    USUAL_PRECISIONS,
    get_autocast_dtype,
    is_autocast_enabled,
)
from stridewise.eager.capturing.per_thread import ThreadSetting
from stridewise.eager.core.autocast import changed, switch
from stridewise.eager.core.devices import Device
from stridewise.eager.core.dtypes import DType

__all__ = [
    "autocast_decrement_nesting", "autocast_increment_nesting", "clear_autocast_cache",
    "get_autocast_cpu_dtype", "get_autocast_dtype", "get_autocast_gpu_dtype",
    "is_autocast_cache_enabled", "is_autocast_cpu_enabled", "is_autocast_enabled",
    "set_autocast_cache_enabled", "set_autocast_cpu_dtype", "set_autocast_cpu_enabled",
    "set_autocast_dtype", "set_autocast_enabled", "set_autocast_gpu_dtype",
]  # fmt: skip

CACHE_ENABLED = ThreadSetting(True)
NESTING = ThreadSetting(0)


def set_autocast_enabled(device_type: str | bool, enabled: bool | None = None) -> None:
    """Switch autocast until further notice. Given only a bool, it is for CUDA."""
    if isinstance(device_type, bool) and enabled is None:
        return set_autocast_enabled("cuda", device_type)
    if not (isinstance(device_type, str) and isinstance(enabled, bool)):
        raise TypeError("set_autocast_enabled() needs a device type and a bool")
    kind = Device(device_type).type
    switch(changed(kind, get_autocast_dtype(kind) if enabled else None))


def set_autocast_dtype(device_type: str, dtype: DType) -> None:
    """Choose the precision of autocast, now and wherever it is switched on without one."""
    if not isinstance(dtype, DType):
        raise TypeError(f"set_autocast_dtype() needs a dtype, not {dtype!r}")
    kind = Device(device_type).type
    USUAL_PRECISIONS[kind].set(dtype)
    if is_autocast_enabled(kind):
        switch(changed(kind, dtype))


def is_autocast_cpu_enabled() -> bool:
    return is_autocast_enabled("cpu")


def set_autocast_cpu_enabled(enabled: bool) -> None:
    set_autocast_enabled("cpu", enabled)


def get_autocast_cpu_dtype() -> DType:
    return get_autocast_dtype("cpu")


def set_autocast_cpu_dtype(dtype: DType) -> None:
    set_autocast_dtype("cpu", dtype)


def get_autocast_gpu_dtype() -> DType:
    return get_autocast_dtype("cuda")


def set_autocast_gpu_dtype(dtype: DType) -> None:
    set_autocast_dtype("cuda", dtype)


def is_autocast_cache_enabled() -> bool:
    return CACHE_ENABLED.get()


def set_autocast_cache_enabled(enabled: bool) -> None:
    """Permit keeping converted weights. It is a hint: none are kept."""
    CACHE_ENABLED.set(enabled)


def clear_autocast_cache() -> None:
    """Make sure that weights are converted anew, as they always are."""


def autocast_increment_nesting() -> int:
    """Count one more level of a hand-written autocast context, and return the count."""
    NESTING.set(NESTING.get() + 1)
    return NESTING.get()


def autocast_decrement_nesting() -> int:
    NESTING.set(NESTING.get() - 1)
    return NESTING.get()
