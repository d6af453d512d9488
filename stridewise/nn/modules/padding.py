"""Layers that pad the last dimensions. Amounts go from the last dimension backwards."""

from __future__ import annotations

from typing import Any

from stridewise.eager.hints import Tensor
from stridewise.nn import functional as F
from stridewise.nn.modules.base.layer import Layer, settings
from stridewise.nn.modules.utils import _ntuple

__all__ = [
    "ConstantPad1d", "ConstantPad2d", "ConstantPad3d", "ZeroPad1d", "ZeroPad2d", "ZeroPad3d",
    "ReflectionPad1d", "ReflectionPad2d", "ReflectionPad3d", "ReplicationPad1d",
    "ReplicationPad2d", "ReplicationPad3d", "CircularPad1d", "CircularPad2d", "CircularPad3d",
]  # fmt: skip


@settings
class _PadNd(Layer):
    padding: Any
    _shown = "{padding}"

    def _set_up(self) -> None:
        self.padding = _ntuple(2 * self._rank)(self.padding)

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode)


@settings
class _ConstantPadNd(Layer):
    padding: Any
    value: float

    def _set_up(self) -> None:
        self.padding = _ntuple(2 * self._rank)(self.padding)

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, "constant", self.value)


class ConstantPad1d(_ConstantPadNd):
    _rank = 1


class ConstantPad2d(_ConstantPadNd):
    _rank = 2


class ConstantPad3d(_ConstantPadNd):
    _rank = 3


class ZeroPad1d(_PadNd):
    _mode, _rank = "constant", 1


class ZeroPad2d(_PadNd):
    _mode, _rank = "constant", 2


class ZeroPad3d(_PadNd):
    _mode, _rank = "constant", 3


class ReflectionPad1d(_PadNd):
    _mode, _rank = "reflect", 1


class ReflectionPad2d(_PadNd):
    _mode, _rank = "reflect", 2


class ReflectionPad3d(_PadNd):
    _mode, _rank = "reflect", 3


class ReplicationPad1d(_PadNd):
    _mode, _rank = "replicate", 1


class ReplicationPad2d(_PadNd):
    _mode, _rank = "replicate", 2


class ReplicationPad3d(_PadNd):
    _mode, _rank = "replicate", 3


class CircularPad1d(_PadNd):
    _mode, _rank = "circular", 1


class CircularPad2d(_PadNd):
    _mode, _rank = "circular", 2


class CircularPad3d(_PadNd):
    _mode, _rank = "circular", 3
