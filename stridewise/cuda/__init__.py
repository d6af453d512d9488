"""What programs ask about CUDA before they choose a device. There is no CUDA backend."""

from __future__ import annotations

from stridewise.cuda import amp
from stridewise.eager import devices as _devices

__all__ = [
    "amp", "current_device", "device_count", "empty_cache", "get_device_name", "is_available",
    "is_bf16_supported", "is_initialized", "manual_seed", "manual_seed_all",
    "max_memory_allocated", "memory_allocated", "set_device", "synchronize",
]  # fmt: skip


def is_available() -> bool:
    return False


def is_initialized() -> bool:
    return False


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return False


def device_count() -> int:
    return 0


def current_device() -> int:
    raise _devices.unavailable("cuda")


def set_device(device: _devices.DeviceLike) -> None:
    raise _devices.unavailable("cuda")


def get_device_name(device: _devices.DeviceLike = None) -> str:
    raise _devices.unavailable("cuda")


def memory_allocated(device: _devices.DeviceLike = None) -> int:
    return 0


def max_memory_allocated(device: _devices.DeviceLike = None) -> int:
    return 0


def synchronize(device: _devices.DeviceLike = None) -> None:
    """Wait for a GPU's work, of which there is none."""


def empty_cache() -> None:
    """Release a GPU's cached memory, of which there is none."""


def manual_seed(seed: int) -> None:
    """Seed the current GPU. The CPU's generator is left alone."""


def manual_seed_all(seed: int) -> None:
    """Seed every GPU. The CPU's generator is left alone."""
