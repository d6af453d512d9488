"""Resizing images, one dimension at a time."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced
from stridewise.eager.core.layout import integers
from stridewise.eager.hints import Any, Callable, Dims, DType, MemoryFormat, Sequence, Tensor
from stridewise.eager.ops.copying.joins import stack
from stridewise.eager.ops.neural.resampling import RESAMPLE
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_floating
from stridewise.nn.functional.adaptive import adaptive_avg_pool
from stridewise.nn.functional.pooling import like_images

__all__ = ["interpolate", "upsample", "upsample_bilinear", "upsample_nearest"]

Factors = float | Sequence[float]
Taps = list[tuple[Tensor, Tensor]]  # Which element each result takes, and with what weight.

NEAREST = ("nearest", "nearest-exact")
RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "lanczos": 2, "trilinear": 3}


def cubic(distance: Tensor, slope: float = -0.75) -> Tensor:
    """Keys' interpolation kernel at distances up to 2, given its slope at 1."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    return where(distance <= 1, near, (((distance - 5) * distance + 8) * distance - 4) * slope)


# For antialiasing: how far each mode's filter reaches, and its weight at a distance.
FILTERS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "bilinear": (1, lambda distance: 1 - distance),
    "bicubic": (2, lambda distance: cubic(distance, -0.5)),
    "lanczos": (3, lambda distance: distance.sinc() * (distance / 3).sinc()),
}


@dataclasses.dataclass(frozen=True)
class Axis:
    """A dimension that is resized from `length` to `count`."""

    dim: int
    length: int
    count: int
    factor: float | None  # The user's, where it and not the ratio of the sizes is the scale.
    align_corners: bool

    @property
    def step(self) -> tuple[float, int]:
        """How far apart the results lie, in elements of the input, as a fraction."""
        if self.align_corners:
            return (self.length - 1, self.count - 1) if self.count > 1 else (0, 1)
        return (1 / self.factor, 1) if self.factor else (self.length, self.count)

    def step_like(self, like: Tensor, dtype: DType) -> Tensor:
        # Divided as a tensor, since a graph can follow whole sizes, but not their ratio.
        span, parts = self.step
        return like.new_full((), span, dtype=dtype) / parts

    def centres(self, like: Tensor, dtype: DType, offset: float = 0.5) -> Tensor:
        """Where the results lie, measured from the input's edge."""
        return (like._new_arange(self.count).to(dtype) + offset) * self.step_like(like, dtype)

    def sources(self, x: Tensor) -> Tensor:
        """Where the results lie, measured from the middle of the input's first element."""
        return self.centres(x, x.dtype, 0) if self.align_corners else self.centres(x, x.dtype) - 0.5

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        return RESAMPLE(x, index.long().clamp(0, self.length - 1), dim=self.dim)


def _nearest(x: Tensor, axis: Axis, exact: bool, by_pixels: bool) -> Tensor:
    """A result that lies between two elements takes the one that PyTorch's roundings lead to."""
    if by_pixels:
        if not exact and axis.factor and (ratio := axis.count / axis.length) in (1, 2):
            axis = dataclasses.replace(axis, factor=ratio)  # A factor of 2.01 may just double.
        return axis.take(x, axis.centres(x, dtypes.float32, 0.5 if exact else 0))
    dtype = dtypes.float64 if x.dtype is dtypes.float64 else dtypes.float32
    if not exact:
        return axis.take(x, axis.centres(x, dtype, 0).float())
    # In float64 a product of two float32 is exact, so this rounds as a fused multiply-add does.
    sources = (x._new_arange(axis.count).double() + 0.5) * axis.step_like(x, dtype).double() - 0.5
    return axis.take(x, (sources.to(dtype) + 0.5).float())


def _linear_taps(x: Tensor, axis: Axis) -> Taps:
    sources = axis.sources(x)
    # Only enlarging reaches before the first element. Since the graphs differ, `export` also
    # finds the length between enlarging and shrinking, at which nothing is blended.
    if axis.count > axis.length:
        sources = sources.clamp(min=0)
    below = sources.floor()
    return [(below, 1 - (sources - below)), (below + 1, sources - below)]


def _cubic_taps(x: Tensor, axis: Axis) -> Taps:
    sources = axis.sources(x)
    below = sources.floor()
    return [(below + tap, cubic((sources - below - tap).abs())) for tap in range(-1, 3)]


def _smoothing_taps(x: Tensor, axis: Axis, mode: str) -> Taps:
    """A filter that widens as the image shrinks, so that every element has its share."""
    span, parts = axis.step
    width, (radius, weight_at) = max(span / parts, 1), FILTERS[mode]
    centres = axis.centres(x, x.dtype)
    first = (centres - radius * width + 0.5).floor().clamp(min=0)
    elements = first + x._new_arange(2 * math.ceil(radius * width) + 1).unsqueeze(1)
    distances = ((elements - centres + 0.5) / width).abs()
    weights = where((distances < radius) & (elements < axis.length), weight_at(distances), 0)
    return list(zip(elements, weights / weights.sum(0)))


def _blend(x: Tensor, axis: Axis, taps: Taps) -> Tensor:
    along = (-1, *[1] * (x.ndim - 1 - axis.dim))
    terms = (axis.take(x, elements) * weights.view(along) for elements, weights in taps)
    return functools.reduce(Tensor.add, terms)


def _blend_bytes(x: Tensor, axis: Axis, taps: Taps) -> Tensor:
    """In fixed point, as image libraries do, so that each byte is the one that they give."""
    elements = stack([each for each, _ in taps]).clamp(0, axis.length - 1)
    weights = stack([each for _, each in taps])
    # Taps past an edge take the same element, and are rounded as one: the last has their sum.
    is_shared = (elements.unsqueeze(1) == elements).permute(2, 0, 1)
    sums = (is_shared.tril() * weights.t().unsqueeze(1)).sum(2).t()
    weights = where(is_shared.triu(1).any(2).t(), 0, sums)
    # As many bits as keep the largest weight within 16 bits, its sign included.
    scales = weights.new_full((), 2.0) ** (weights._new_arange(22) + 1)
    unit = where(sums.max() * scales + 0.5 < 2**15, scales, 1).max()
    whole = (weights * unit + weights.sign() * 0.5).int()
    total = _blend(x.int(), axis, list(zip(elements, whole)))
    return ((total + unit.int() // 2) // unit.int()).clamp(0, 255).to(x.dtype)


def _resize(x: Tensor, axis: Axis, mode: str, antialias: bool) -> Tensor:
    is_bytes = x.dtype is dtypes.uint8
    if axis.count == axis.length and (antialias or is_bytes or mode != "bicubic"):
        return x.clone()
    like = x.new_empty((), dtype=dtypes.float64) if is_bytes else x
    if antialias:
        taps = _smoothing_taps(like, axis, mode)
    else:
        taps = _cubic_taps(like, axis) if mode == "bicubic" else _linear_taps(like, axis)
    return _blend_bytes(x, axis, taps) if is_bytes else _blend(x, axis, taps)


def _goes_by_pixels(input: Tensor, counts: Sequence[int]) -> bool:
    """Whether PyTorch uses its kernel for small or channels-last images, which has other ties."""
    formats = MemoryFormat.channels_last, MemoryFormat.channels_last_3d
    is_channels_last = any(map(input._spec.has_format, formats))
    return (is_channels_last and input.shape[1] > 3) or (len(counts) == 2 and sum(counts) <= 128)


def _each(name: str, value: Any, rank: int) -> Sequence[Any]:
    values = value if isinstance(value, (list, tuple)) else [value] * rank
    if len(values) != rank:
        raise ValueError(f"the input has {rank} spatial dimensions, but {name} is {value}")
    return values


def _check_mode(mode: str, rank: int, align_corners: bool | None, antialias: bool) -> None:
    if mode not in RANKS and align_corners is not None:
        raise ValueError(f"align_corners can only be set with the modes {', '.join(RANKS)}")
    if antialias and not (mode in FILTERS and rank == 2):
        raise ValueError(f"antialias is only for the modes {', '.join(FILTERS)}, on 4D tensors")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("the lanczos mode needs antialias=True, and cannot align corners")
    if not (1 <= rank <= 3 if mode in (*NEAREST, "area") else RANKS.get(mode) == rank):
        raise NotImplementedError(f"interpolate has no mode {mode!r} for a {rank + 2}D input")


@namespaced
def interpolate(
    input: Tensor,
    size: Dims | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the dimensions after the batch and the channels, to a size or by a factor."""
    lengths, rank = input.shape[2:], input.ndim - 2
    _check_mode(mode, rank, align_corners, antialias)
    if (size is None) == (scale_factor is None) or (size is not None and recompute_scale_factor):
        raise ValueError("give either size, or scale_factor and perhaps recompute_scale_factor")
    factors = _each("scale_factor", scale_factor, rank)
    if size is None:
        size = [math.floor(length * float(factor)) for length, factor in zip(lengths, factors)]
    counts = integers((_each("size", size, rank),))
    if mode == "area":
        return adaptive_avg_pool(input, counts, rank=rank)
    if min(*lengths, *counts) < 1:
        raise RuntimeError(f"sizes should be greater than 0, but got {list(lengths)} and {counts}")
    if mode not in (*NEAREST, *FILTERS) or input.dtype is not dtypes.uint8:
        require_floating("interpolate", input)
    x, by_pixels = upcast(input), mode in NEAREST and _goes_by_pixels(input, counts)
    for dim in reversed(range(rank)):
        factor = None if recompute_scale_factor or factors[dim] is None else float(factors[dim])
        axis = Axis(dim + 2, lengths[dim], counts[dim], factor, bool(align_corners))
        if mode in NEAREST:
            x = _nearest(x, axis, mode == "nearest-exact", by_pixels)
        else:
            x = _resize(x, axis, mode, antialias)
    return like_images(x, input, rank).to(input.dtype)


def _warn_of_deprecation(function: Callable[..., Tensor]) -> None:
    warnings.warn(f"{function.__name__} is deprecated; use interpolate instead", stacklevel=4)


@namespaced
def upsample(
    input: Tensor,
    size: Dims | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """An old name of `interpolate`."""
    _warn_of_deprecation(upsample)
    return interpolate(input, size, scale_factor, mode, align_corners)


@namespaced
def upsample_nearest(
    input: Tensor, size: Dims | None = None, scale_factor: Factors | None = None
) -> Tensor:
    """An old name of `interpolate` in its "nearest" mode."""
    _warn_of_deprecation(upsample_nearest)
    return interpolate(input, size, scale_factor)


@namespaced
def upsample_bilinear(
    input: Tensor, size: Dims | None = None, scale_factor: Factors | None = None
) -> Tensor:
    """An old name of `interpolate` in its "bilinear" mode, with aligned corners."""
    _warn_of_deprecation(upsample_bilinear)
    return interpolate(input, size, scale_factor, "bilinear", align_corners=True)
