"""Layers that only move values about."""

from __future__ import annotations

from stridewise.eager.hints import Sequence, Tensor
from stridewise.nn import functional as F
from stridewise.nn.modules.base.layer import Layer, Sizes, settings

__all__ = [
    "Flatten", "Unflatten", "PixelShuffle", "PixelUnshuffle", "ChannelShuffle", "Unfold",
    "Fold",
]  # fmt: skip


@settings
class Flatten(Layer):
    """Merges a range of dimensions; by default, all but the batch."""

    start_dim: int = 1
    end_dim: int = -1

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


@settings
class Unflatten(Layer):
    """Splits a dimension into several."""

    dim: int
    unflattened_size: Sequence[int]

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)


@settings
class PixelShuffle(Layer):
    """Trades channels for resolution."""

    upscale_factor: int

    def forward(self, input: Tensor) -> Tensor:
        return F.pixel_shuffle(input, self.upscale_factor)


@settings
class PixelUnshuffle(Layer):
    """Trades resolution for channels."""

    downscale_factor: int

    def forward(self, input: Tensor) -> Tensor:
        return F.pixel_unshuffle(input, self.downscale_factor)


@settings
class ChannelShuffle(Layer):
    """Interleaves the channels of several groups."""

    groups: int

    def forward(self, input: Tensor) -> Tensor:
        return F.channel_shuffle(input, self.groups)


@settings
class Unfold(Layer):
    """Lays each window of an image out as a column."""

    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1

    def forward(self, input: Tensor) -> Tensor:
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


@settings
class Fold(Layer):
    """Adds columns into the windows of an image."""

    output_size: Sizes
    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1

    def forward(self, input: Tensor) -> Tensor:
        return F.fold(
            input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride
        )
