"""Sharing memory with other array libraries."""

from stridewise.eager.ops.creation.interchange import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
