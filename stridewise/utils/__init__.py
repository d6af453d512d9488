"""Utilities around training: data loading, activation checkpoints and interchange."""

import importlib
import typing

from stridewise.utils import checkpoint, data, dlpack, hooks
from stridewise.utils._swapping import swap_tensors

__all__ = ["checkpoint", "data", "dlpack", "hooks", "swap_tensors"]

if typing.TYPE_CHECKING:
    from stridewise.utils import model_zoo as model_zoo
else:

    def __getattr__(name: str) -> object:
        if name == "model_zoo":  # Imported when first named, since it loads an HTTP client.
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
