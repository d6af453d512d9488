"""The older spellings of `amp.autocast("cpu")` and `amp.GradScaler("cpu")`."""

from stridewise.amp.older import DeviceAutocast, DeviceGradScaler

__all__ = ["autocast", "GradScaler"]


class autocast(DeviceAutocast):
    _device_type = "cpu"


class GradScaler(DeviceGradScaler):
    _device_type = "cpu"
