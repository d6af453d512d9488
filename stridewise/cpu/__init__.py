"""What programs that are written for any device ask of the CPU."""

from stridewise.cpu import amp
from stridewise.eager.core.devices import DeviceLike

__all__ = [
    "amp", "current_device", "device_count", "is_available", "is_initialized", "set_device",
    "synchronize",
]  # fmt: skip


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    """All the cores together are one device."""
    return 1


def current_device() -> str:
    return "cpu"


def set_device(device: DeviceLike) -> None:
    """There is only one to choose."""


def synchronize(device: DeviceLike = None) -> None:
    """The CPU has no queue of work to wait for."""
