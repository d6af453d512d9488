"""Pooling over sliding windows."""

from __future__ import annotations

import math

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced
from stridewise.eager.core.layout import integers
from stridewise.eager.hints import Any, Dims, Sequence, Tensor
from stridewise.eager.ops.neural.images import image_format
from stridewise.eager.ops.neural.windows import WINDOW_MAX, WINDOW_SUM, WINDOWS, Window, is_chosen
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.reduction.norms import flat_power
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import unsupported_dtype
from stridewise.nn.functional.arguments import for_each_rank, per_dimension, require_spatial

__all__ = [
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "lp_pool1d", "lp_pool2d", "lp_pool3d", "max_pool1d",
    "max_pool2d", "max_pool3d", "max_unpool1d", "max_unpool2d", "max_unpool3d",
    "max_pool1d_with_indices", "max_pool2d_with_indices", "max_pool3d_with_indices",
]  # fmt: skip

MANY_TAPS = 16  # A lone window with more is better served by a plain reduction.


def sliding_windows(
    sizes: Sequence[int],
    kernel_size: Dims,
    stride: Dims | None,
    padding: Dims,
    dilation: Dims,
    ceil_mode: bool = False,
) -> list[Window]:
    """A window for each of the last dimensions, which have the given sizes; the last first."""
    rank, windows = len(sizes), []
    dimensions = zip(
        range(-rank, 0),
        sizes,
        per_dimension("kernel_size", kernel_size, rank, 1),
        per_dimension("stride", kernel_size if stride in (None, (), []) else stride, rank, 1),
        per_dimension("padding", padding, rank, 0),
        per_dimension("dilation", dilation, rank, 1),
    )
    for dim, length, size, step, margin, spacing in dimensions:
        room = length + 2 * margin - (size - 1) * spacing - 1
        count = room // step + 1
        # A last window that hangs over the end counts if it starts within the input.
        if ceil_mode and room % step and count * step < length + margin:
            count += 1
        if count < 1:
            raise RuntimeError(
                f"Output size is too small: no window of size {kernel_size} fits in {list(sizes)}"
            )
        windows.append(Window(dim, length, count, size, step, margin, spacing))
    return windows[::-1]


def require_poolable(name: str, input: Tensor, rank: int) -> None:
    require_spatial(name, input, rank)
    if input.dtype is dtypes.bool_ or input.dtype.is_complex:
        raise unsupported_dtype(name, input.dtype)
    if 0 in input.shape[-rank:]:
        raise RuntimeError(f"{name}: only the batch may be empty, but got {list(input.shape)}")


def _pooling_windows(name: str, rank: int, input: Tensor, *geometry: Any) -> list[Window]:
    require_poolable(name, input, rank)
    windows = sliding_windows(input.shape[-rank:], *geometry)
    if any(window.padding > window.size // 2 for window in windows):
        raise RuntimeError(f"{name}: pad should be at most half of the kernel size")
    return windows


def _is_plain_reduction(window: Window) -> bool:
    is_lone = (window.count, window.padding, window.dilation) == (1, 0, 1)
    return is_lone and MANY_TAPS < window.size <= window.length


def window_sums(x: Tensor, window: Window) -> Tensor:
    if _is_plain_reduction(window):
        return x.narrow(window.dim, 0, window.size).sum(window.dim, keepdim=True)
    return WINDOW_SUM(x, window=window)


def window_maxima(x: Tensor, places: Tensor | None, window: Window) -> tuple[Tensor, Tensor | None]:
    """The maxima and, given a tensor that goes along with `x`, its elements in their places."""
    if _is_plain_reduction(window):
        maxima, taps = x.narrow(window.dim, 0, window.size).max(window.dim, keepdim=True)
        return maxima.clone(), None if places is None else places.gather(window.dim, taps)
    if places is not None:
        places = where(is_chosen(x, window), WINDOWS(places, window=window, at=0), 0).sum(0)
    return WINDOW_MAX(x, window=window), places


def flat_places(input: Tensor, rank: int) -> Tensor:
    """Each element's position among the flattened spatial dimensions."""
    sizes = input.shape[-rank:]
    return input._new_arange(math.prod(sizes)).view(sizes).expand(input.shape)


def like_images(result: Tensor, input: Tensor, rank: int) -> Tensor:
    """The result in the input's memory format, if that is a batch."""
    specs = [input._spec] if input.ndim == rank + 2 else []
    return result.contiguous(image_format(*specs))


def pooled_maxima(maxima: Tensor, places: Tensor | None, input: Tensor, rank: int) -> Any:
    maxima = like_images(maxima, input, rank).to(input.dtype)
    return maxima if places is None else (maxima, like_images(places, input, rank))


def max_pool(
    input: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    dilation: Dims = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    rank: int = 2,
) -> Any:
    """The maximum of each window of {signals}, and with `return_indices` its flat position too."""
    geometry = kernel_size, stride, padding, dilation, ceil_mode
    windows = _pooling_windows(f"max_pool{rank}d", rank, input, *geometry)
    x, places = upcast(input), flat_places(input, rank) if return_indices else None
    # With the last dimension first, a tie goes to the first element in row-major order. With it
    # last, its strided passes are shortest.
    for window in windows if return_indices or is_tracked(x) else reversed(windows):
        x, places = window_maxima(x, places, window)
    return pooled_maxima(x, places, input, rank)


def max_pool_with_indices(
    input: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    dilation: Dims = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    rank: int = 2,
) -> Any:
    """`max_pool{rank}d`, with the indices whatever `return_indices` says."""
    return max_pool(input, kernel_size, stride, padding, dilation, ceil_mode, True, rank=rank)


def _taps_counted(window: Window, like: Tensor, include_padding: bool) -> Tensor | int:
    """How many taps meet the input, or its padding, at each position."""
    margin = window.padding if include_padding else 0
    end = (window.count - 1) * window.stride + window.size - window.padding
    if margin == window.padding and end <= window.length + margin:
        return window.size
    starts = window.starts(like)
    return (starts + window.size).clamp(max=window.length + margin) - starts.clamp(min=-margin)


def avg_pool(
    input: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    rank: int = 2,
) -> Tensor:
    """The mean of each window of {signals}."""
    name, x = f"avg_pool{rank}d", upcast(input)
    windows = _pooling_windows(name, rank, input, kernel_size, stride, padding, 1, ceil_mode)
    if not input.dtype.is_floating_point and input.dtype is not dtypes.int64:
        raise unsupported_dtype(name, input.dtype)
    if divisor_override == 0:
        raise RuntimeError(f"{name}: divisor must be not zero")
    divisor: Tensor | int | None = divisor_override
    if divisor is None:
        divisor = 1
        for window in windows:
            divisor = divisor * _taps_counted(window, x, count_include_pad)
    # The last dimension comes last: its passes are strided, so they should be short.
    for window in reversed(windows):
        x = window_sums(x, window)
    x = x.div(divisor, rounding_mode=None if x.dtype.is_floating_point else "trunc")
    return like_images(x, input, rank).to(input.dtype)


@namespaced
def avg_pool1d(
    input: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of sequences."""
    return avg_pool(input, kernel_size, stride, padding, ceil_mode, count_include_pad, rank=1)


def lp_pool(
    input: Tensor,
    norm_type: float,
    kernel_size: Dims,
    stride: Dims | None = None,
    ceil_mode: bool = False,
    *,
    rank: int = 2,
) -> Tensor:
    """The p-th root of the sum of p-th powers in each window of {signals}."""
    if not norm_type:
        raise ValueError("norm_type must not be zero")
    if math.isinf(norm_type):
        sign = 1 if norm_type > 0 else -1
        extremes: Tensor = max_pool(
            sign * input.abs(), kernel_size, stride, ceil_mode=ceil_mode, rank=rank
        )
        return sign * extremes
    powers = upcast(input) ** norm_type
    means = avg_pool(powers, kernel_size, stride, ceil_mode=ceil_mode, rank=rank)
    sums = means * math.prod(per_dimension("kernel_size", kernel_size, rank, 1))
    return flat_power(sums, 1 / norm_type).to(input.dtype)


def max_unpool(
    input: Tensor,
    indices: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    output_size: Sequence[int] | None = None,
    *,
    rank: int = 2,
) -> Tensor:
    """Put the maxima from `max_pool{rank}d` back where they were, among zeros."""
    name = f"max_unpool{rank}d"
    require_spatial(name, input, rank)
    if indices.shape != input.shape or indices.dtype is not dtypes.int64:
        raise RuntimeError(f"{name}: expected int64 indices of shape {list(input.shape)}")
    kernel = per_dimension("kernel_size", kernel_size, rank, 1)
    steps = per_dimension("stride", kernel if stride is None else stride, rank, 1)
    dimensions = zip(input.shape[-rank:], kernel, steps, per_dimension("padding", padding, rank, 0))
    least = [(count - 1) * step + size - 2 * margin for count, size, step, margin in dimensions]
    sizes = least if output_size is None else integers((output_size,))
    sizes = sizes[2:] if len(sizes) == rank + 2 else sizes
    if len(sizes) != rank or any(abs(a - b) >= step for a, b, step in zip(sizes, least, steps)):
        raise ValueError(f"{name}: output_size {list(sizes)} is not within a stride of {least}")
    zeros = input.new_zeros(*input.shape[:-rank], math.prod(sizes))
    return zeros.scatter(-1, indices.flatten(-rank), input.flatten(-rank)).unflatten(-1, sizes)


max_pool1d, max_pool2d, max_pool3d = for_each_rank(max_pool)
max_pool1d_with_indices, max_pool2d_with_indices, max_pool3d_with_indices = for_each_rank(
    max_pool_with_indices
)
avg_pool2d, avg_pool3d = for_each_rank(avg_pool, (2, 3))  # `avg_pool1d` has no `divisor_override`.
lp_pool1d, lp_pool2d, lp_pool3d = for_each_rank(lp_pool)
max_unpool1d, max_unpool2d, max_unpool3d = for_each_rank(max_unpool)
