"""Moving the elements of images between their channels and their spatial dimensions."""

from __future__ import annotations

import math

from stridewise.eager.core.declare import namespaced
from stridewise.eager.hints import Dims, MemoryFormat, Sequence, Tensor
from stridewise.eager.ops.neural.images import image_format
from stridewise.eager.ops.neural.windows import OVERLAP_ADD, WINDOWS
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.nn.functional.arguments import per_dimension, require_spatial
from stridewise.nn.functional.pooling import sliding_windows

__all__ = [
    "channel_shuffle", "fold", "native_channel_shuffle", "pixel_shuffle", "pixel_unshuffle",
    "unfold",
]  # fmt: skip


@namespaced
def unfold(
    input: Tensor, kernel_size: Dims, dilation: Dims = 1, padding: Dims = 0, stride: Dims = 1
) -> Tensor:
    """The patches of images, as columns: (batch, channels * taps, positions)."""
    require_spatial("unfold", input, 2)
    x, after_channels = input, input.ndim - 2
    for window in sliding_windows(input.shape[-2:], kernel_size, stride, padding, dilation):
        x = WINDOWS(x, window=window, at=after_channels)
    return x.flatten(-2).flatten(-4, -2)


@namespaced
def fold(
    input: Tensor,
    output_size: Dims,
    kernel_size: Dims,
    dilation: Dims = 1,
    padding: Dims = 0,
    stride: Dims = 1,
) -> Tensor:
    """The adjoint of `unfold`: put patches back into images, adding where they overlap."""
    require_spatial("fold", input, 1)
    sizes = per_dimension("output_size", output_size, 2, 1)
    windows = sliding_windows(sizes, kernel_size, stride, padding, dilation)[::-1]
    kernel, counts = [window.size for window in windows], [window.count for window in windows]
    channels, excess = divmod(input.shape[-2], math.prod(kernel))
    if excess or input.shape[-1] != math.prod(counts):
        raise RuntimeError(
            f"fold: an input of size {list(input.shape)} does not hold patches of size {kernel} "
            f"at {counts} positions"
        )
    x = upcast(input).reshape(*input.shape[:-2], channels, *kernel, *counts)
    for window in windows:
        x = OVERLAP_ADD(x, window=window, at=input.ndim - 1)
    return x.to(input.dtype)


def _rearranged(input: Tensor, moved: Tensor, shape: Sequence[int]) -> Tensor:
    """A copy of a permuted view, in a new shape and in the input's memory format."""
    copy = moved.clone(memory_format=MemoryFormat.contiguous_format).view(shape)
    return copy.contiguous(image_format(input._spec))


def _require_factor(name: str, input: Tensor, factor: int) -> None:
    if input.ndim < 3 or factor < 1:
        raise RuntimeError(
            f"{name} expects at least 3 dimensions and a positive factor, but got "
            f"{list(input.shape)} and {factor}"
        )


@namespaced
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Spread each run of `factor ** 2` channels over a square of pixels."""
    _require_factor("pixel_shuffle", input, factor := upscale_factor)
    *batch, depth, height, width = input.shape
    channels, excess = divmod(depth, factor * factor)
    if excess:
        raise RuntimeError(f"pixel_shuffle: {depth} channels are not divisible by {factor**2}")
    moved = input.unflatten(-3, (channels, factor, factor)).movedim((-4, -3), (-3, -1))
    return _rearranged(input, moved, (*batch, channels, height * factor, width * factor))


@namespaced
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    _require_factor("pixel_unshuffle", input, factor := downscale_factor)
    *batch, channels, height, width = input.shape
    if height % factor or width % factor:
        raise RuntimeError(f"pixel_unshuffle: {height}x{width} is not divisible by {factor}")
    rows, columns = height // factor, width // factor
    squares = input.view(*batch, channels, rows, factor, columns, factor)
    moved = squares.movedim((-3, -1), (-4, -3))
    return _rearranged(input, moved, (*batch, channels * factor * factor, rows, columns))


@namespaced
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Interleave the groups of channels."""
    _require_factor("channel_shuffle", input, groups)
    if input.shape[1] % groups:
        raise RuntimeError(f"cannot divide {input.shape[1]} channels in {groups} groups")
    moved = input.unflatten(1, (groups, input.shape[1] // groups)).transpose(1, 2)
    return _rearranged(input, moved, input.shape)


@namespaced
def native_channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """The same as `channel_shuffle`."""
    return channel_shuffle(input, groups)
