"""Switches for GPU libraries. Programs set them on any machine; here they change no result."""

from stridewise.backends import cpu, cuda, cudnn, mps

__all__ = ["cpu", "cuda", "cudnn", "mps"]

fp32_precision = "none"
