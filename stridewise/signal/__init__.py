"""Signal processing."""

from stridewise.signal import windows

__all__ = ["windows"]
