"""Switches for GPU libraries. Programs set them on any machine; here they change no result."""

from stridewise.backends import cuda, cudnn, mps

__all__ = ["cuda", "cudnn", "mps"]
