"""Pooling to a given size, over windows that need not be equally wide or evenly spaced."""

from __future__ import annotations

import math

from stridewise.eager.core.layout import with_size
from stridewise.eager.hints import Any, Dims, Sequence, Tensor
from stridewise.eager.ops.neural.resampling import RESAMPLE
from stridewise.eager.ops.neural.windows import Window
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_floating
from stridewise.nn.functional.arguments import for_each_rank, per_dimension
from stridewise.nn.functional.pooling import (
    flat_places,
    like_images,
    pooled_maxima,
    require_poolable,
    window_maxima,
    window_sums,
)

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "adaptive_max_pool1d_with_indices",
    "adaptive_max_pool2d_with_indices", "adaptive_max_pool3d_with_indices",
    "fractional_max_pool2d", "fractional_max_pool3d", "fractional_max_pool2d_with_indices",
    "fractional_max_pool3d_with_indices",
]  # fmt: skip

OutputSize = int | Sequence[int | None]  # None keeps a dimension's size.
Ratios = float | Sequence[float]


class Bins:
    """`count` windows that cover a dimension evenly. Bin `i` starts at `i * length // count`."""

    def __init__(self, x: Tensor, dim: int, count: int) -> None:
        length = x.shape[dim]
        self.dim, self.is_even = x.ndim + dim, length % count == 0
        # Bins start at multiples of the common divisor, in units of 1 / count.
        size = math.ceil((length + count - math.gcd(length, count)) / count)
        # The window over what `spread` returns.
        self.window = Window(dim, count * size, count, size, size)
        if not self.is_even:
            bins = x._new_arange(count).unsqueeze(1)
            starts, ends = bins * length // count, ((bins + 1) * length + count - 1) // count
            self._elements, self._ends = starts + x._new_arange(size), ends
            self._widths = ends - starts

    def spread(self, x: Tensor) -> Tensor:
        """The bins side by side. A short one repeats its last element."""
        if self.is_even:
            return x
        return RESAMPLE(x, self._elements.minimum(self._ends - 1).flatten(), dim=self.dim)

    def means(self, x: Tensor) -> Tensor:
        if self.is_even:
            return window_sums(x, self.window) / self.window.size
        along = (-1, *[1] * (x.ndim - 1 - self.dim))
        inside = (self._elements < self._ends).view(along)
        return window_sums(where(inside, self.spread(x), 0), self.window) / self._widths.view(along)


def _counts(name: str, rank: int, input: Tensor, output_size: OutputSize) -> tuple[int, ...]:
    require_poolable(name, input, rank)
    require_floating(name, input)
    sizes = input.shape[-rank:]
    if not isinstance(output_size, Sequence):
        return per_dimension("output_size", output_size, rank, 0)
    if len(output_size) != rank:
        raise RuntimeError(f"{name}: output_size must have {rank} elements, not {output_size}")
    counts = [size if count is None else count for count, size in zip(output_size, sizes)]
    return per_dimension("output_size", counts, rank, 0)


def _nothing(input: Tensor, counts: Sequence[int]) -> Tensor:
    return input.flatten()[:0].clone().view(*input.shape[: -len(counts)], *counts)


def adaptive_avg_pool(input: Tensor, output_size: OutputSize, *, rank: int = 2) -> Tensor:
    """Shrink {signals} to a given size by averaging."""
    counts, x = _counts(f"adaptive_avg_pool{rank}d", rank, input, output_size), upcast(input)
    if 0 in counts:
        return _nothing(input, counts)
    if max(counts) == 1:
        return input.mean(tuple(range(-rank, 0)), keepdim=True)
    for dim, count in enumerate(counts, -rank):
        x = Bins(x, dim, count).means(x)
    return like_images(x, input, rank).to(input.dtype)


def adaptive_max_pool(
    input: Tensor, output_size: OutputSize, return_indices: bool = False, *, rank: int = 2
) -> Any:
    """Shrink {signals} to a given size by taking maxima."""
    counts, x = _counts(f"adaptive_max_pool{rank}d", rank, input, output_size), upcast(input)
    places = flat_places(input, rank) if return_indices else None
    if 0 in counts:
        places = None if places is None else _nothing(places, counts)
        return pooled_maxima(_nothing(input, counts), places, input, rank)
    for dim in range(-1, -rank - 1, -1):
        bins = Bins(x, dim, counts[dim])
        places = None if places is None else bins.spread(places)
        x, places = window_maxima(bins.spread(x), places, bins.window)
    return pooled_maxima(x, places, input, rank)


def adaptive_max_pool_with_indices(
    input: Tensor, output_size: OutputSize, return_indices: bool = False, *, rank: int = 2
) -> Any:
    """`adaptive_max_pool{rank}d`, with the indices whatever `return_indices` says."""
    return adaptive_max_pool(input, output_size, True, rank=rank)


def _fractional_counts(
    name: str, sizes: Sequence[int], output_size: Dims | None, ratio: Ratios | None
) -> tuple[int, ...]:
    if output_size is None:
        if ratio is None:
            raise ValueError(f"{name} needs an output_size or an output_ratio")
        ratios = ratio if isinstance(ratio, Sequence) else [ratio] * len(sizes)
        if len(ratios) != len(sizes):
            raise ValueError(f"{name}: output_ratio must have {len(sizes)} elements, not {ratio}")
        output_size = [int(size * each) for size, each in zip(sizes, ratios)]
    return per_dimension("output_size", output_size, len(sizes), 1)


def _scattered_starts(shifts: Tensor, count: int, last: int) -> Tensor:
    """From 0 to `last`, by steps of two sizes, in an order that a shift in [0, 1) decides."""
    numbers, step = shifts._new_arange(count), last / max(count - 1, 1)
    starts = ((numbers + shifts) * step).long() - (shifts * step).long()
    return where(numbers == count - 1, last, starts).clamp(0, last)


def fractional_max_pool(
    input: Tensor,
    kernel_size: Dims,
    output_size: Dims | None = None,
    output_ratio: Ratios | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
    *,
    rank: int = 2,
) -> Any:
    """Shrink {signals} by taking maxima, in windows that each channel spaces at random."""
    name, x = f"fractional_max_pool{rank}d", upcast(input)
    require_poolable(name, input, rank)
    require_floating(name, input)
    kernel, planes = per_dimension("kernel_size", kernel_size, rank, 1), input.shape[:-rank]
    counts = _fractional_counts(name, input.shape[-rank:], output_size, output_ratio)
    expected = (math.prod(planes[:-1]), planes[-1], rank)
    samples = x.new_empty(expected).uniform_() if _random_samples is None else _random_samples
    if samples.shape != expected:
        raise RuntimeError(f"{name}: _random_samples must have shape {list(expected)}")
    # As in PyTorch, an image's samples are in the order width, height.
    shifts = upcast(samples.flip(-1) if rank == 2 else samples).view(*planes, rank, 1)
    places = flat_places(input, rank) if return_indices else None
    for dim in range(-1, -rank - 1, -1):
        count, size, length = counts[dim], kernel[dim], x.shape[dim]
        if count + size - 1 > length:
            raise RuntimeError(f"{name}: {count} windows of size {size} do not fit in {length}")
        starts = _scattered_starts(shifts.select(-2, dim), count, length - size)
        taps = (starts.unsqueeze(-1) + x._new_arange(size)).flatten(-2)
        taps = taps.view(*planes, *with_size([1] * rank, rank + dim, count * size))
        taps = taps.expand(with_size(x.shape, x.ndim + dim, count * size))
        places = None if places is None else places.gather(dim, taps)
        window = Window(dim, count * size, count, size, size)
        x, places = window_maxima(x.gather(dim, taps), places, window)
    maxima = x.contiguous().to(input.dtype)
    return maxima if places is None else (maxima, places.contiguous())


def fractional_max_pool_with_indices(
    input: Tensor,
    kernel_size: Dims,
    output_size: Dims | None = None,
    output_ratio: Ratios | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
    *,
    rank: int = 2,
) -> Any:
    """`fractional_max_pool{rank}d`, with the indices whatever `return_indices` says."""
    sizes = kernel_size, output_size, output_ratio
    return fractional_max_pool(input, *sizes, True, _random_samples, rank=rank)


adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = for_each_rank(adaptive_avg_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = for_each_rank(adaptive_max_pool)
(
    adaptive_max_pool1d_with_indices,
    adaptive_max_pool2d_with_indices,
    adaptive_max_pool3d_with_indices,
) = for_each_rank(adaptive_max_pool_with_indices)
fractional_max_pool2d, fractional_max_pool3d = for_each_rank(fractional_max_pool, (2, 3))
fractional_max_pool2d_with_indices, fractional_max_pool3d_with_indices = for_each_rank(
    fractional_max_pool_with_indices, (2, 3)
)
