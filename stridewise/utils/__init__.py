"""Utilities around training: data loading, activation checkpoints and interchange."""

from stridewise.utils import checkpoint, data, dlpack, hooks

__all__ = ["checkpoint", "data", "dlpack", "hooks"]
