"""What programs ask about Intel GPUs before they choose a device. There is no such backend."""

__all__ = ["device_count", "is_available"]


def is_available() -> bool:
    return False


def device_count() -> int:
    return 0
