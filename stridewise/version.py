"""The version of Stridewise, and of the GPU toolkits that it was built with: none."""

from stridewise._version import __version__

__all__ = ["__version__", "cuda", "hip"]

cuda: str | None = None
hip: str | None = None
