"""The values that a quantized tensor can hold, and rounding to them.

Each formula has the precision that PyTorch's has on x86, so that values near a tie agree.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from stridewise.eager.core import branding, dtypes
from stridewise.eager.core.layout import suggested_format
from stridewise.eager.hints import Device, DType, Tensor
from stridewise.eager.ops.pointwise.comparison import where


class QScheme(enum.Enum):
    """How integers stand for values. No tensor has a symmetric scheme."""

    per_tensor_affine = enum.auto()
    per_channel_affine = enum.auto()
    per_tensor_symmetric = enum.auto()
    per_channel_symmetric = enum.auto()
    per_channel_affine_float_qparams = enum.auto()

    def __repr__(self) -> str:
        return f"{branding.package}.{self.name}"

    def __str__(self) -> str:
        return f"torch.{self.name}"


class Grid(NamedTuple):
    """The level `q` stands for `(q - zero_point) * scale`. Nothing ever writes to these tensors.

    They are float64 and int64, or both float32: vectors along `axis`, or without one, 0-d.
    """

    scale: Tensor
    zero_point: Tensor
    axis: int | None

    @property
    def scheme(self) -> QScheme:
        if self.axis is None:
            return QScheme.per_tensor_affine
        if self.zero_point.is_floating_point():
            return QScheme.per_channel_affine_float_qparams
        return QScheme.per_channel_affine

    def on(self, device: Device) -> Grid:
        return Grid(self.scale.to(device), self.zero_point.to(device), self.axis)

    def aligned(self, rank: int) -> tuple[Tensor, Tensor]:
        """The scale and the zero point, shaped to broadcast over a tensor of this rank."""
        if self.axis is None:
            return self.scale, self.zero_point
        key = (slice(None), *[None] * (rank - 1 - self.axis))
        return self.scale[key], self.zero_point[key]

    def quantize(self, values: Tensor, dtype: DType) -> Tensor:
        """The nearest levels of a quantized dtype. Ties go to the even one."""
        scale, zero = self.aligned(values.ndim)
        values, inverse = values.detach().float(), 1 / scale.float()
        low, high = LIMITS[dtype]
        if dtype is dtypes.qint32:  # float32 cannot hold its greatest level.
            levels, for_nan = (values * inverse + zero.float()).round().double(), low
        elif self.axis is None:
            levels, for_nan = multiply_add(values, inverse, zero).round(), high
        else:
            levels, for_nan = (values * inverse + zero.float()).round(), 0
        levels = where(levels.isnan(), for_nan, levels.clamp(low, high))
        return levels.to(dtypes.QUANTIZED[dtype])

    def dequantize(self, levels: Tensor) -> Tensor:
        scale, zero = self.aligned(levels.ndim)
        if self.axis is not None:
            return ((levels.float() - zero.float()) * scale).float()
        if levels.dtype is dtypes.int32:
            return (levels.long() - zero).float() * scale.float()
        return (levels.float() - zero.float()) * scale.float()


LIMITS = {dtype: (dtypes.iinfo(dtype).min, dtypes.iinfo(dtype).max) for dtype in dtypes.QUANTIZED}


def multiply_add(x: Tensor, factor: Tensor, term: Tensor) -> Tensor:
    """`x * factor + term` in float32, where the product is not rounded."""
    return (x.double() * factor.double() + term.double()).float()


def packed(tensor: Tensor) -> Tensor:
    """The tensor without gaps: contiguous, or channels-last if it is nearer to that."""
    if tensor.ndim < 4:
        return tensor.contiguous()
    return tensor.contiguous(suggested_format(tensor.shape, tensor.stride()))
