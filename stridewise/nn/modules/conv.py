"""Convolutions."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from stridewise.eager.hints import DeviceLike, DType, Sequence, Tensor
from stridewise.nn import functional as F
from stridewise.nn.modules.base.layer import Layer, Sizes, fill_by_fan, new_parameter
from stridewise.nn.modules.lazy import LazyLayer
from stridewise.nn.modules.utils import _ntuple
from stridewise.nn.parameter import Parameter

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")

__all__ = [
    "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d",
    "LazyConv1d", "LazyConv2d", "LazyConv3d", "LazyConvTranspose1d", "LazyConvTranspose2d",
    "LazyConvTranspose3d",
]  # fmt: skip


class _ConvNd(Layer):
    """What convolutions and their transposes share."""

    weight: Parameter
    bias: Parameter | None
    _rank: ClassVar[int]
    transposed = False
    _shown = "{in_channels}, {out_channels}, kernel_size={kernel_size}, stride={stride}"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        per_dim = _ntuple(self._rank)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = map(per_dim, (kernel_size, stride, dilation))
        self.padding: Any = padding if isinstance(padding, str) else per_dim(padding)
        self.output_padding, self.padding_mode = per_dim(0), padding_mode
        self._check_settings()
        self.weight = new_parameter(self._weight_shape(in_channels), device, dtype)
        self.register_parameter("bias", new_parameter((out_channels,), device, dtype, bias))
        self.reset_parameters()

    def _weight_shape(self, in_channels: int) -> tuple[int, ...]:
        channels = self.out_channels, in_channels
        whole, split = reversed(channels) if self.transposed else channels
        return (whole, split // self.groups, *self.kernel_size)

    def _check_settings(self) -> None:
        if self.groups <= 0 or self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"in_channels ({self.in_channels}) and out_channels ({self.out_channels}) must be "
                f"divisible by groups ({self.groups}), a positive integer"
            )
        if isinstance(self.padding, str) and self.padding not in ("same", "valid"):
            raise ValueError(f"padding must be 'same', 'valid' or numbers, not {self.padding!r}")
        if self.padding == "same" and set(self.stride) != {1}:
            raise ValueError("padding='same' is not supported for strided convolutions")
        modes = PADDING_MODES[:1] if self.transposed else PADDING_MODES
        if self.padding_mode not in modes:
            raise ValueError(f"padding_mode must be one of {modes}, not {self.padding_mode!r}")

    def reset_parameters(self) -> None:
        fill_by_fan(math.prod(self.weight.shape[1:]), self.weight, self.bias)

    def _reach(self, dim: int) -> int:
        """The distance from the kernel's first tap to its last."""
        reach: int = self.dilation[dim] * (self.kernel_size[dim] - 1)
        return reach

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        return (
            super().extra_repr()
            + self._show_changed(padding=zeros, dilation=ones, output_padding=zeros, groups=1)
            + (", bias=False" if self.bias is None else "")
            + self._show_changed(padding_mode="zeros")
        )


class _Conv(_ConvNd):
    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._margins(), self.padding_mode), 0
        convolve = (F.conv1d, F.conv2d, F.conv3d)[self._rank - 1]
        return convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def _margins(self) -> list[int]:
        """The padding as `F.pad` takes it."""
        margins = []
        for dim in reversed(range(self._rank)):
            if isinstance(self.padding, str):
                total = self._reach(dim) if self.padding == "same" else 0
            else:
                total = 2 * self.padding[dim]
            margins += [total // 2, total - total // 2]
        return margins


class _ConvTransposeNd(_ConvNd):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(
            in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype
        )
        self.output_padding = _ntuple(self._rank)(output_padding)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self.output_padding if output_size is None else self._extra_for(input, output_size)
        convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[self._rank - 1]
        window = self.stride, self.padding, extra
        return convolve(input, self.weight, self.bias, *window, self.groups, self.dilation)

    def _extra_for(self, input: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
        """The output padding that gives this size: a stride maps several sizes to the input's."""
        if len(output_size) not in (self._rank, input.ndim):
            raise ValueError(f"output_size must have {self._rank} or {input.ndim} elements")
        extra = []
        for dim in range(-self._rank, 0):
            stride = self.stride[dim]
            least = (input.shape[dim] - 1) * stride - 2 * self.padding[dim] + self._reach(dim) + 1
            if not least <= output_size[dim] < least + stride:
                raise ValueError(
                    f"requested an output size of {list(output_size)}, but dimension {dim} must "
                    f"be from {least} to {least + stride - 1}"
                )
            extra.append(output_size[dim] - least)
        return tuple(extra)


class Conv1d(_Conv):
    """A convolution of `(batch, channels, length)`."""

    _rank = 1


class Conv2d(_Conv):
    """A convolution of `(batch, channels, height, width)`."""

    _rank = 2


class Conv3d(_Conv):
    """A convolution of `(batch, channels, depth, height, width)`."""

    _rank = 3


class ConvTranspose1d(_ConvTransposeNd):
    """The transpose of `Conv1d`, in which a stride enlarges."""

    _rank = 1


class ConvTranspose2d(_ConvTransposeNd):
    """The transpose of `Conv2d`, in which a stride enlarges."""

    _rank = 2


class ConvTranspose3d(_ConvTransposeNd):
    """The transpose of `Conv3d`, in which a stride enlarges."""

    _rank = 3


class _LazyConvNd(LazyLayer, _ConvNd):
    _inferred = "in_channels"

    def _size_in(self, input: Tensor) -> int:
        if input.ndim - self._rank not in (1, 2):
            raise RuntimeError(
                f"{type(self).__name__} expects a {self._rank + 1}D or {self._rank + 2}D input, "
                f"but got shape {list(input.shape)}"
            )
        channels = input.shape[-self._rank - 1]
        if channels % self.groups:
            raise ValueError(f"{channels} input channels are not divisible by {self.groups} groups")
        return channels

    def _shapes_for(self, size: int) -> dict[str, tuple[int, ...]]:
        return {"weight": self._weight_shape(size), "bias": (self.out_channels,)}


class _LazyConv(_LazyConvNd):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(out_channels, *window, groups, bias, padding_mode, device, dtype)


class _LazyConvTranspose(_LazyConvNd):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        window = kernel_size, stride, padding, output_padding
        super().__init__(out_channels, *window, groups, bias, dilation, padding_mode, device, dtype)


class LazyConv1d(_LazyConv, Conv1d):
    """A `Conv1d` that counts the channels of its first input."""

    cls_to_become = Conv1d


class LazyConv2d(_LazyConv, Conv2d):
    """A `Conv2d` that counts the channels of its first input."""

    cls_to_become = Conv2d


class LazyConv3d(_LazyConv, Conv3d):
    """A `Conv3d` that counts the channels of its first input."""

    cls_to_become = Conv3d


class LazyConvTranspose1d(_LazyConvTranspose, ConvTranspose1d):
    """A `ConvTranspose1d` that counts the channels of its first input."""

    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(_LazyConvTranspose, ConvTranspose2d):
    """A `ConvTranspose2d` that counts the channels of its first input."""

    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(_LazyConvTranspose, ConvTranspose3d):
    """A `ConvTranspose3d` that counts the channels of its first input."""

    cls_to_become = ConvTranspose3d
