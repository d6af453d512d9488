"""What programs ask about Apple GPUs before they choose a device. There is no such backend."""

__all__ = ["is_available", "is_built"]


def is_available() -> bool:
    return False


def is_built() -> bool:
    return False
