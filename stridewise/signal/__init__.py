"""Signal processing."""

from stridewise.signal import windows

__all__ = ["windows"]
__dir__ = __all__.copy  # An import by name does not pass through `_namespace`.
