"""Laying out the filters of convolutions, and no other tensor of a model."""

from __future__ import annotations

from typing import TypeVar

from stridewise.eager.hints import MemoryFormat
from stridewise.nn.modules.conv import _ConvNd
from stridewise.nn.modules.module import Module

__all__ = ["convert_conv2d_weight_memory_format", "convert_conv3d_weight_memory_format"]

M = TypeVar("M", bound=Module)


def _convert(module: M, rank: int, memory_format: MemoryFormat) -> M:
    for layer in module.modules():
        if isinstance(layer, _ConvNd) and layer._rank == rank:
            layer.weight.data = layer.weight.detach().clone(memory_format=memory_format)
    return module


def convert_conv2d_weight_memory_format(module: M, memory_format: MemoryFormat) -> M:
    """Convert the weight of each `Conv2d` and `ConvTranspose2d`, in place."""
    return _convert(module, 2, memory_format)


def convert_conv3d_weight_memory_format(module: M, memory_format: MemoryFormat) -> M:
    """Convert the weight of each `Conv3d` and `ConvTranspose3d`, in place."""
    return _convert(module, 3, memory_format)
