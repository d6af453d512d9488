"""What programs ask about Intel GPUs before they choose a device. There is no such backend."""

from stridewise.cuda import device_count, is_available

__all__ = ["device_count", "is_available"]
