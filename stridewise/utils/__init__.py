"""Utilities around training: data loading, activation checkpoints and interchange."""

from stridewise.utils import checkpoint, data, dlpack

__all__ = ["checkpoint", "data", "dlpack"]
