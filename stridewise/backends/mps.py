"""What programs ask about Apple GPUs before they choose a device. There is no such backend."""

from stridewise.backends.cuda import is_built
from stridewise.cuda import is_available

__all__ = ["is_available", "is_built"]
