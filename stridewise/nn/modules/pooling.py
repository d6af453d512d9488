"""Layers that reduce each window of their input to one value."""

from __future__ import annotations

from typing import Any

from stridewise.eager.hints import Callable, Sequence, Tensor
from stridewise.nn import functional as F
from stridewise.nn.modules.base.layer import Layer, Sizes, settings
from stridewise.nn.modules.utils import _ntuple

__all__ = [
    "MaxPool1d", "MaxPool2d", "MaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "LPPool1d",
    "LPPool2d", "LPPool3d", "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "AdaptiveMaxPool3d", "MaxUnpool1d",
    "MaxUnpool2d", "MaxUnpool3d", "FractionalMaxPool2d", "FractionalMaxPool3d",
]  # fmt: skip


class _Windowed(Layer):
    """Without a stride, windows lie side by side."""

    stride: Any

    def _set_up(self) -> None:
        self.stride = self.kernel_size if self.stride is None else self.stride


@settings
class _MaxPoolNd(_Windowed):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    dilation: Sizes = 1
    return_indices: bool = False
    ceil_mode: bool = False
    _shown = (
        "kernel_size={kernel_size}, stride={stride}, padding={padding}, "
        "dilation={dilation}, ceil_mode={ceil_mode}"
    )

    def _pool(self, function: Callable[..., Any], input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return function(
            input, *window, ceil_mode=self.ceil_mode, return_indices=self.return_indices
        )


class MaxPool1d(_MaxPoolNd):
    def forward(self, input: Tensor) -> Any:
        return self._pool(F.max_pool1d, input)


class MaxPool2d(_MaxPoolNd):
    def forward(self, input: Tensor) -> Any:
        return self._pool(F.max_pool2d, input)


class MaxPool3d(_MaxPoolNd):
    def forward(self, input: Tensor) -> Any:
        return self._pool(F.max_pool3d, input)


@settings
class AvgPool1d(_Windowed):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    _shown = "kernel_size={kernel_size}, stride={stride}, padding={padding}"

    def _set_up(self) -> None:
        super()._set_up()
        window = self.kernel_size, self.stride, self.padding
        self.kernel_size, self.stride, self.padding = map(_ntuple(1), window)

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return F.avg_pool1d(input, *window, self.ceil_mode, self.count_include_pad)


@settings
class _AvgPoolNd(_Windowed):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None
    _shown = "kernel_size={kernel_size}, stride={stride}, padding={padding}"

    def _pool(self, function: Callable[..., Tensor], input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return function(input, *window, self.count_include_pad, self.divisor_override)


class AvgPool2d(_AvgPoolNd):
    def forward(self, input: Tensor) -> Tensor:
        return self._pool(F.avg_pool2d, input)


class AvgPool3d(_AvgPoolNd):
    def forward(self, input: Tensor) -> Tensor:
        return self._pool(F.avg_pool3d, input)


@settings
class _LPPoolNd(Layer):
    norm_type: float
    kernel_size: Sizes
    stride: Sizes | None = None
    ceil_mode: bool = False


class LPPool1d(_LPPoolNd):
    def forward(self, input: Tensor) -> Tensor:
        return F.lp_pool1d(input, self.norm_type, self.kernel_size, self.stride, self.ceil_mode)


class LPPool2d(_LPPoolNd):
    def forward(self, input: Tensor) -> Tensor:
        return F.lp_pool2d(input, self.norm_type, self.kernel_size, self.stride, self.ceil_mode)


class LPPool3d(_LPPoolNd):
    def forward(self, input: Tensor) -> Tensor:
        return F.lp_pool3d(input, self.norm_type, self.kernel_size, self.stride, self.ceil_mode)


@settings
class _AdaptiveAvgPoolNd(Layer):
    output_size: Any


class AdaptiveAvgPool1d(_AdaptiveAvgPoolNd):
    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool1d(input, self.output_size)


class AdaptiveAvgPool2d(_AdaptiveAvgPoolNd):
    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(input, self.output_size)


class AdaptiveAvgPool3d(_AdaptiveAvgPoolNd):
    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool3d(input, self.output_size)


@settings
class _AdaptiveMaxPoolNd(Layer):
    output_size: Any
    return_indices: bool = False
    _shown = "output_size={output_size}"


class AdaptiveMaxPool1d(_AdaptiveMaxPoolNd):
    def forward(self, input: Tensor) -> Any:
        return F.adaptive_max_pool1d(input, self.output_size, self.return_indices)


class AdaptiveMaxPool2d(_AdaptiveMaxPoolNd):
    def forward(self, input: Tensor) -> Any:
        return F.adaptive_max_pool2d(input, self.output_size, self.return_indices)


class AdaptiveMaxPool3d(_AdaptiveMaxPoolNd):
    def forward(self, input: Tensor) -> Any:
        return F.adaptive_max_pool3d(input, self.output_size, self.return_indices)


@settings
class _FractionalMaxPoolNd(Layer):
    """Max pooling to a given size or by a given ratio, in windows that are spaced at random."""

    kernel_size: Any
    output_size: Any = None
    output_ratio: Any = None
    return_indices: bool = False
    _random_samples: Tensor | None = None
    _shown = ""

    def _set_up(self) -> None:
        if (self.output_size is None) == (self.output_ratio is None):
            raise ValueError("give either output_size or output_ratio")
        for name in ("kernel_size", "output_size", "output_ratio"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, _ntuple(self._rank)(value))
        if not all(0 < ratio < 1 for ratio in self.output_ratio or ()):
            raise ValueError(f"output_ratio must be between 0 and 1, not {self.output_ratio}")
        self.register_buffer("_random_samples", vars(self).pop("_random_samples"))

    def forward(self, input: Tensor) -> Any:
        pool = F.fractional_max_pool2d if self._rank == 2 else F.fractional_max_pool3d
        sizes = self.kernel_size, self.output_size, self.output_ratio
        return pool(input, *sizes, self.return_indices, self._random_samples)


class FractionalMaxPool2d(_FractionalMaxPoolNd):
    _rank = 2


class FractionalMaxPool3d(_FractionalMaxPoolNd):
    _rank = 3


@settings
class _MaxUnpoolNd(_Windowed):
    """Puts each value back where max pooling found it, among zeros."""

    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0

    def _set_up(self) -> None:
        super()._set_up()
        window = self.kernel_size, self.stride, self.padding
        self.kernel_size, self.stride, self.padding = map(_ntuple(self._rank), window)

    def forward(
        self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None
    ) -> Tensor:
        unpool = (F.max_unpool1d, F.max_unpool2d, F.max_unpool3d)[self._rank - 1]
        return unpool(input, indices, self.kernel_size, self.stride, self.padding, output_size)


class MaxUnpool1d(_MaxUnpoolNd):
    _rank = 1


class MaxUnpool2d(_MaxUnpoolNd):
    _rank = 2


class MaxUnpool3d(_MaxUnpoolNd):
    _rank = 3
