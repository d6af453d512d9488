"""Windows that slide along one dimension. Pooling an image is pooling each dimension in turn.

A tap is one place within the window. A kernel makes one strided pass for each tap, over the
positions where it meets the input, so it never pads and never scatters.
"""

from __future__ import annotations

import dataclasses
import functools
import math

from stridewise.eager.core import dtypes
from stridewise.eager.core.layout import Shape, with_size
from stridewise.eager.core.primitive import Primitive, Samplewise
from stridewise.eager.core.spec import Spec
from stridewise.eager.hints import Any, DType, Iterator, Number, Sequence, Tensor
from stridewise.eager.ops.copying.joins import stack
from stridewise.eager.ops.copying.rearranging import constant_pad_nd
from stridewise.eager.ops.neural.images import image_spec
from stridewise.eager.ops.pointwise.comparison import where

UNROLLED_TAPS = 8  # Up to here a decomposition is elementwise, which fuses more freely.
Index = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Window:
    """At position `i`, tap `j` meets element `i * stride + j * dilation - padding`."""

    dim: int  # Negative, so that it holds whatever dimensions come before.
    length: int  # The input's size along `dim`.
    count: int  # The number of positions.
    size: int
    stride: int
    padding: int = 0
    dilation: int = 1

    def resized(self, shape: Sequence[int], size: int) -> Shape:
        return with_size(shape, self.dim, size)

    def taps(self) -> Iterator[tuple[int, Index, Index]]:
        """Each tap, the positions where it is inside the input, and the elements it meets there."""
        later = (slice(None),) * (-1 - self.dim)
        for tap in range(self.size):
            offset = tap * self.dilation - self.padding
            first = max(-(offset // self.stride), 0)
            last = min((self.length - 1 - offset) // self.stride, self.count - 1)
            if first <= last:
                start, stop = first * self.stride + offset, last * self.stride + offset + 1
                positions, elements = slice(first, last + 1), slice(start, stop, self.stride)
                yield tap, (..., positions, *later), (..., elements, *later)

    def starts(self, like: Tensor) -> Tensor:
        """The element that the first tap meets at each position, along `dim`."""
        positions = like._new_arange(self.count).view(self.count, *[1] * (-1 - self.dim))
        return positions * self.stride - self.padding

    def reframed(self, x: Tensor, before: int, length: int, fill: Number = 0) -> Tensor:
        """`x`, moved along `dim` by `before`, and cut or filled up to `length`."""
        after = length - before - x.shape[self.dim]
        widths = [0, 0] * (-1 - self.dim) + [before, after]
        return constant_pad_nd(x, widths, fill) if before or after else x

    def view(self, x: Tensor, fill: Number) -> Tensor:
        """What each tap meets at each position, with the taps as a new first dimension."""
        reach = (self.size - 1) * self.dilation + 1
        # What no tap meets is not cut off, so that odd and even lengths give one graph.
        length = max(self.length + 2 * self.padding, (self.count - 1) * self.stride + reach)
        spans = self.reframed(x, self.padding, length, fill).unfold(self.dim, reach, self.stride)
        return spans.narrow(self.dim - 1, 0, self.count)[..., :: self.dilation].movedim(-1, 0)


def tap_numbers(window: Window, like: Tensor) -> Tensor:
    """0, 1, ... along a dimension before all those of `like`."""
    return like._new_arange(window.size).int().view(window.size, *[1] * like.ndim)


def _windows_rule(x: Spec, *, window: Window, at: int) -> Spec:
    shape = window.resized(x.shape, window.count)
    return x.new((*shape[:at], window.size, *shape[at:]))


def _windows_kernel(xp: Any, x: Any, *, window: Window, at: int) -> Any:
    shape = window.resized(x.shape, window.count)
    result = xp.zeros((*shape[:at], window.size, *shape[at:]), x.dtype)
    taps = xp.moveaxis(result, at, 0)
    for tap, positions, elements in window.taps():
        taps[tap][positions] = x[elements]
    return result


def _overlap_add_rule(x: Spec, *, window: Window, at: int) -> Spec:
    return x.new(window.resized(x.shape[:at] + x.shape[at + 1 :], window.length))


def _overlap_add_kernel(xp: Any, x: Any, *, window: Window, at: int) -> Any:
    taps = xp.moveaxis(x, at, 0)
    result = xp.zeros(window.resized(taps.shape[1:], window.length), x.dtype)
    overlaps = (window.size - 1) * window.dilation >= window.stride
    for tap, positions, elements in window.taps():
        if overlaps:
            result[elements] += taps[tap][positions]
        else:
            result[elements] = taps[tap][positions]
    return result


def _overlap_add(x: Tensor, *, window: Window, at: int) -> Tensor:
    """Elements that lie a stride apart get the same taps, each shifted by whole positions."""
    dim, stride = window.dim, window.stride
    if window.size == stride and window.dilation == 1:
        phases = x.movedim(at, dim)
    else:
        rounds = math.ceil((window.padding + window.length) / stride)
        taps = x.unbind(at)
        sums = [x.new_zeros(window.resized(taps[0].shape, rounds))] * stride
        for tap, _, _ in window.taps():
            shift, phase = divmod(tap * window.dilation, stride)
            sums[phase] = sums[phase] + window.reframed(taps[tap], shift, rounds)
        phases = stack(sums, dim)
    return window.reframed(phases.flatten(dim - 1, dim), -window.padding, window.length)


# What each tap meets at each position, with the taps as a new dimension `at`.
WINDOWS: Primitive = Samplewise(
    "windows",
    rule=_windows_rule,
    kernel=_windows_kernel,
    decomposition=lambda x, window, at: window.view(x, 0).movedim(0, at),
    derivative=lambda grad, window, at: OVERLAP_ADD(grad, window=window, at=at),
)
OVERLAP_ADD: Primitive = Samplewise(
    "overlap_add",
    rule=_overlap_add_rule,
    kernel=_overlap_add_kernel,
    decomposition=_overlap_add,
    derivative=lambda grad, window, at: WINDOWS(grad, window=window, at=at),
)


def _lowest(dtype: DType) -> Number:
    return dtypes.extremes(dtype)[0]


def _pooled(x: Spec, *, window: Window) -> Spec:
    return image_spec(window.resized(x.shape, window.count), x)


def _combine(xp: Any, ufunc: Any, identity: Number, x: Any, window: Window) -> Any:
    shape, taps = window.resized(x.shape, window.count), list(window.taps())
    if len(taps) > 1 and all(x[elements].shape == shape for _, _, elements in taps[:2]):
        result, taps = ufunc(x[taps[0][2]], x[taps[1][2]]), taps[2:]
    else:
        result = xp.full_like(x, identity, shape=shape)
    for _, positions, elements in taps:
        ufunc(result[positions], x[elements], out=result[positions])
    return result


def _sum(x: Tensor, *, window: Window) -> Tensor:
    taps = window.view(x, 0)
    unrolled = window.size <= UNROLLED_TAPS
    return functools.reduce(Tensor.add, taps.unbind()) if unrolled else taps.sum(0)


WINDOW_SUM = Samplewise(
    "window_sum",
    rule=_pooled,
    kernel=lambda xp, x, window: _combine(xp, xp.add, 0, x, window),
    decomposition=_sum,
    derivative=lambda grad, window: OVERLAP_ADD(
        grad.expand(window.size, *grad.shape), window=window, at=0
    ),
)


def _greatest(taps: Tensor) -> Tensor:
    unrolled = len(taps) <= UNROLLED_TAPS
    return functools.reduce(Tensor.maximum, taps.unbind()) if unrolled else taps.amax(0)


def _max_kernel(xp: Any, x: Any, *, window: Window) -> Any:
    return _combine(xp, xp.maximum, _lowest(dtypes.from_numpy(x.dtype)), x, window)


def _argmax_kernel(xp: Any, x: Any, *, window: Window) -> Any:
    """Ranks the taps that hold the maximum, which unlike a masked assignment has no branches."""
    greatest = _max_kernel(xp, x, window=window)
    narrow = xp.uint8 if window.size < 256 else xp.int32
    rank = xp.zeros_like(greatest, narrow)
    for tap, positions, elements in window.taps():
        found = (x[elements] == greatest[positions]) * narrow(window.size - tap)
        xp.maximum(rank[positions], found, out=rank[positions])
    result = window.size - rank
    if not rank.all():
        for tap, positions, elements in window.taps():
            result[positions][x[elements] != x[elements]] = tap
    return result


def _argmax(x: Tensor, *, window: Window) -> Tensor:
    taps, numbers = window.view(x, _lowest(x.dtype)), tap_numbers(window, x)
    found = taps == _greatest(taps)
    if window.padding:
        found = found & (window.starts(x) + numbers * window.dilation >= 0)
    # The greatest score is that of the last NaN, or else that of the first maximum.
    scores = where(taps != taps, numbers, where(found, -numbers, -window.size))
    return _greatest(scores).abs()


def is_chosen(x: Tensor, window: Window) -> Tensor:
    """For each tap, as a new first dimension, where it is the one that `WINDOW_MAX` takes."""
    return tap_numbers(window, x) == WINDOW_ARGMAX(x, window=window)


WINDOW_MAX = Samplewise(
    "window_max",
    rule=_pooled,
    kernel=_max_kernel,
    decomposition=lambda x, window: _greatest(window.view(x, _lowest(x.dtype))),
    derivative=lambda grad, x, window: OVERLAP_ADD(
        where(is_chosen(x, window), grad, 0), window=window, at=0
    ),
)
# The first tap that holds the maximum. As in PyTorch, the last NaN outranks it.
WINDOW_ARGMAX = Samplewise(
    "window_argmax",
    rule=lambda x, window: x.new(window.resized(x.shape, window.count), dtypes.int32),
    kernel=_argmax_kernel,
    decomposition=_argmax,
)
