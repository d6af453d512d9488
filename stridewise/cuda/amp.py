"""The older spellings of `amp.autocast("cuda")` and `amp.GradScaler("cuda")`."""

from stridewise.amp.older import DeviceAutocast, DeviceGradScaler

__all__ = ["autocast", "GradScaler"]


class autocast(DeviceAutocast):
    _device_type = "cuda"


class GradScaler(DeviceGradScaler):
    _device_type = "cuda"
