"""Making quantized tensors, and what can be asked of one."""

from __future__ import annotations

from typing import overload

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.hints import Any, DType, Sequence, Tensor
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.quantized.grids import LIMITS, Grid, QScheme, packed
from stridewise.eager.ops.quantized.tensor import QuantizedTensor
from stridewise.eager.ops.shared.validation import require, within

# Of the scales that are taken from data: the least, and that of a tensor of zeros.
LEAST_SCALE, SCALE_OF_ZEROS = 6.0999998822808266e-05, 0.1


def _check(input: Tensor, dtype: DType) -> None:
    if input.dtype is not dtypes.float32:
        raise RuntimeError(f"only float32 tensors can be quantized, not {input.dtype.name}")
    if not isinstance(dtype, dtypes.DType):
        raise TypeError(f"argument 'dtype' must be a stridewise dtype, not {dtype!r}")
    if dtype not in dtypes.QUANTIZED:
        raise RuntimeError(f"dtype must be qint8, quint8 or qint32, not {dtype.name}")


def _quantized(input: Tensor, grid: Grid, dtype: DType) -> Tensor:
    return QuantizedTensor(grid.quantize(packed(input.detach()), dtype), grid)


def _own(given: Tensor, input: Tensor, dtype: DType) -> Tensor:
    """A copy, so that a later write to the caller's tensor changes no value."""
    return given.detach().to(input.device, dtype, copy=True)


def _scalar(name: str, given: Any, input: Tensor, dtype: DType) -> Tensor:
    if isinstance(given, Tensor):
        if given.numel() != 1:
            raise RuntimeError(f"{name} must have one element, but has {given.numel()}")
        return _own(given.reshape(()), input, dtype)
    if not isinstance(given, (int, float) if dtype.is_floating_point else int):
        raise TypeError(f"argument '{name}' cannot be a {type(given).__name__}")
    return input.new_full((), given, dtype=dtype)


@overload
def quantize_per_tensor(
    input: Tensor, scale: Tensor | float, zero_point: Tensor | int, dtype: DType
) -> Tensor: ...
@overload
def quantize_per_tensor(
    input: Sequence[Tensor], scale: Tensor, zero_point: Tensor, dtype: DType
) -> tuple[Tensor, ...]: ...
@operator(method=False, out=False)
def quantize_per_tensor(input: Any, scale: Any, zero_point: Any, dtype: DType) -> Any:
    """Round to the nearest `(q - zero_point) * scale`. A list takes vectors, with a grid each."""
    if isinstance(input, (list, tuple)):
        return tuple(
            quantize_per_tensor(each, scale[at], zero_point[at], dtype)
            for at, each in enumerate(input)
        )
    if not isinstance(input, Tensor):
        raise TypeError(f"argument 'input' must be Tensor, not {type(input).__name__}")
    _check(input, dtype)
    step = _scalar("scale", scale, input, dtypes.float64)
    zero = _scalar("zero_point", zero_point, input, dtypes.int64)
    low, high = LIMITS[dtype]
    if isinstance(zero_point, Tensor) or not low <= zero_point <= high:
        within(zero, low, high, "zero_point")
    return _quantized(input, Grid(step, zero, None), dtype)


@operator(method=False, out=False)
def quantize_per_channel(
    input: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: DType
) -> Tensor:
    """As `quantize_per_tensor`, with a grid for each slice along `axis`."""
    _check(input, dtype)
    if not 0 <= axis < input.ndim:
        raise RuntimeError(f"axis must be in the range [0, {input.ndim}), but got {axis}")
    if not scales.shape == zero_points.shape == (input.shape[axis],):
        raise RuntimeError(f"scales and zero_points must both have the shape [{input.shape[axis]}]")
    if not scales.is_floating_point():
        raise RuntimeError(f"scales must be floating-point, not {scales.dtype.name}")
    if zero_points.is_floating_point():
        step, zero = _own(scales, input, dtypes.float32), _own(zero_points, input, dtypes.float32)
    else:
        step, zero = _own(scales, input, dtypes.float64), _own(zero_points, input, dtypes.int64)
        within(zero, *LIMITS[dtype], "zero_points")
    return _quantized(input, Grid(step, zero, int(axis)), dtype)


@operator(method=False, out=False)
def quantize_per_tensor_dynamic(input: Tensor, dtype: DType, reduce_range: bool) -> Tensor:
    """Quantize on a grid that spans the values and zero. `reduce_range` uses only 7 bits."""
    if dtype is dtypes.float16:
        return input.contiguous().half()
    _check(input, dtype)
    if dtype is dtypes.qint32:
        raise RuntimeError("dynamic quantization needs qint8, quint8 or float16, not qint32")
    if not input.numel():
        raise RuntimeError("dynamic quantization needs a tensor with at least one element")
    low, high = (limit // 2 if reduce_range else limit for limit in LIMITS[dtype])
    least, greatest = input.detach().min().clamp(max=0), input.detach().max().clamp(min=0)
    require(least.isfinite() & greatest.isfinite(), "dynamic quantization needs finite values")
    return _quantized(input.contiguous(), _spanning(least, greatest, low, high), dtype)


def _spanning(least: Tensor, greatest: Tensor, low: int, high: int) -> Grid:
    """The grid whose levels from `low` to `high` reach from `least` to `greatest`."""
    exact = (greatest.double() - least.double()) / (high - low)
    exact = where(exact.float().reciprocal().isinf(), SCALE_OF_ZEROS, exact)
    scale = exact.clamp(min=LEAST_SCALE)
    stretch = scale.float() / exact.float()  # A range that is too narrow grows on both sides.
    below, above = (-least * stretch).double() / scale, (greatest * stretch).double() / scale
    zero = where(-low - below < high - above, low + below, high - above)
    return Grid(scale, zero.clamp(low, high).round().long(), None)


# What follows is for plain tensors. A quantized one has methods of its own.


@overload
def dequantize(input: Tensor) -> Tensor: ...
@overload
def dequantize(input: Sequence[Tensor]) -> tuple[Tensor, ...]: ...
@operator(method=False, out=False)
def dequantize(input: Any) -> Any:
    """The values of a tensor, or of each of a list, in float32."""
    if isinstance(input, (list, tuple)):
        return tuple([each.dequantize() for each in input])
    return input.dequantize()


@operator(name="dequantize", function=False, out=False)
def _dequantize(input: Tensor) -> Tensor:
    """The values, in float32."""
    return input.float()


def _not_quantized(asker: str, input: Tensor) -> NotImplementedError:
    return NotImplementedError(f"{asker} needs a quantized tensor, not one of {input.dtype.name}")


@operator(out=False)
def int_repr(input: Tensor) -> Tensor:
    """A copy of a quantized tensor's integers."""
    raise _not_quantized("int_repr", input)


@operator(function=False, out=False)
def qscheme(input: Tensor) -> QScheme:
    raise _not_quantized("qscheme", input)


@operator(out=False)
def q_scale(input: Tensor) -> float:
    raise _not_quantized("q_scale", input)


@operator(out=False)
def q_zero_point(input: Tensor) -> int:
    raise _not_quantized("q_zero_point", input)


@operator(out=False)
def q_per_channel_scales(input: Tensor) -> Tensor:
    raise _not_quantized("q_per_channel_scales", input)


@operator(out=False)
def q_per_channel_zero_points(input: Tensor) -> Tensor:
    raise _not_quantized("q_per_channel_zero_points", input)


@operator(out=False)
def q_per_channel_axis(input: Tensor) -> int:
    raise _not_quantized("q_per_channel_axis", input)
