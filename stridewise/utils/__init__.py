"""Utilities around training: data loading, activation checkpoints and interchange."""

from stridewise.utils import checkpoint, data, dlpack, hooks, model_zoo
from stridewise.utils._swapping import swap_tensors

__all__ = ["checkpoint", "data", "dlpack", "hooks", "model_zoo", "swap_tensors"]
