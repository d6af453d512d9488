"""Making a module without initialising it."""

from __future__ import annotations

import inspect
from typing import Any, TypeVar

from stridewise.nn.modules.module import Module

__all__ = ["skip_init"]

M = TypeVar("M", bound=Module)


def skip_init(module_cls: type[M], *args: Any, **kwargs: Any) -> M:
    """Build a module whose tensors hold arbitrary values. The class must take a `device`."""
    if not (isinstance(module_cls, type) and issubclass(module_cls, Module)):
        raise RuntimeError(f"skip_init expects a subclass of nn.Module, not {module_cls!r}")
    if "device" not in inspect.signature(module_cls).parameters:
        raise RuntimeError(f"skip_init needs {module_cls.__name__} to take a 'device' argument")
    module = module_cls(*args, **kwargs | {"device": "meta"})
    return module.to_empty(device=kwargs.get("device", "cpu"))
