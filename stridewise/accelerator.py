"""What programs ask about accelerators before they choose a device. Only CUDA counts."""

from __future__ import annotations

from stridewise.cuda import device_count, is_available, synchronize
from stridewise.eager.core.devices import Device

__all__ = ["current_accelerator", "device_count", "is_available", "synchronize"]


def current_accelerator(check_available: bool = False) -> Device | None:
    return Device("cuda") if is_available() else None
