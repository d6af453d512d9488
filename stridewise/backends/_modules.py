"""From a device to the namespace that manages it."""

from __future__ import annotations

from types import ModuleType

from stridewise import cpu, cuda, xpu
from stridewise.eager.core.devices import Device

_MODULES = {"cpu": cpu, "cuda": cuda, "xpu": xpu}


def get_device_module(device: Device | str | None = None) -> ModuleType:
    """`stridewise.cuda` for a GPU, and so on. With no device, that of the best one there is."""
    if device is None:
        return cuda if cuda.is_available() else cpu
    if (kind := Device(device).type) not in _MODULES:
        raise RuntimeError(f"devices of type '{kind}' have no module")
    return _MODULES[kind]
