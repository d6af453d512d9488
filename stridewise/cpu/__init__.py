"""What programs that are written for any device ask of the CPU."""

from stridewise.cpu import amp

__all__ = ["amp"]
