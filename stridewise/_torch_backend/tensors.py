"""Tensors and their metadata, from PyTorch and back. No element is ever copied."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np
import torch
from torch.fx.experimental import symbolic_shapes

from stridewise._torch_backend.fallbacks import Unsupported
from stridewise.eager.core import devices, dtypes
from stridewise.eager.core.layout import Layout, MemoryFormat
from stridewise.eager.core.spec import Spec, make_spec
from stridewise.eager.core.tensor import Tensor, own
from stridewise.eager.runtime.backends import HOST
from stridewise.eager.runtime.memory import Array, flat_bytes

UNKNOWN_SIZE = 5  # Stands for a size that depends on values.
# PyTorch 2.12 has renamed it.
optimization_hint = getattr(symbolic_shapes, "optimization_hint", None) or symbolic_shapes.size_hint

DTYPES = {
    getattr(torch, each.name): each
    for each in dtypes.ALL
    if not each.is_complex and each not in dtypes.LIMITED
}
SETTINGS: dict[Any, Any] = {
    **DTYPES,
    **{getattr(torch, each.name): each for each in MemoryFormat},
    torch.strided: Layout.strided,
    torch.device("cpu"): devices.CPU,
}
SETTING_TYPES = (torch.dtype, torch.memory_format, torch.layout, torch.device)


def our_setting(value: Any) -> Any:
    """Our name for a dtype, a device or a layout. Anything else stays as it is."""
    if not isinstance(value, SETTING_TYPES):
        return value
    if value not in SETTINGS:
        raise Unsupported(f"{value} is not compiled")
    return SETTINGS[value]


def spec_of(tensor: torch.Tensor) -> Spec:
    """A real or a fake tensor's metadata. Symbolic sizes take the values that were first seen."""
    our_setting(tensor.layout)
    if tensor.is_neg() or tensor.is_nested:
        raise Unsupported("a nested or lazily negated tensor is not compiled")
    shape, strides = ([*map(example_of, sizes)] for sizes in (tensor.shape, tensor.stride()))
    return make_spec(shape, our_setting(tensor.dtype), our_setting(tensor.device), strides)


def example_of(value: Any) -> Any:
    """What to trace in place of a value: a tensor without memory, or a plain number."""
    if isinstance(value, torch.Tensor):
        return own(None, spec_of(value))
    if isinstance(value, torch.SymInt):
        return optimization_hint(value, UNKNOWN_SIZE)
    if isinstance(value, (torch.SymFloat, torch.SymBool)):
        return value.node.pytype(1 if value.node.hint is None else value.node.hint)
    if isinstance(value, (list, tuple)):
        return [*map(example_of, value)]
    if value is None or isinstance(value, (int, float, Tensor)):
        return value
    raise Unsupported(f"a {type(value).__name__} is not compiled")


@functools.lru_cache(8192)
def array_at(address: int, spec: Spec) -> Array:
    """An array over memory that it does not keep alive, so it serves whatever lies there next.

    `Tensor.numpy()` is slower, and would forbid ever resizing the user's tensor.
    """
    memory = (ctypes.c_char * (spec.span * spec.dtype.itemsize)).from_address(address)
    return HOST.view(memory, spec, 0)


def as_pytorch(array: Array, spec: Spec) -> torch.Tensor:
    """A tensor that takes over a dense array's memory."""
    if array.strides != spec.byte_strides or array.shape != spec.shape:
        array = HOST.view(flat_bytes(array), spec, 0)
    if spec.dtype is dtypes.bfloat16:  # NumPy has no such type of its own.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
