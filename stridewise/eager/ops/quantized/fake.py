"""Rounding to a grid of integers and back, to train a model that will be quantized."""

from __future__ import annotations

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import function
from stridewise.eager.core.layout import wrap_dim
from stridewise.eager.hints import Operand, Tensor
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.quantized.grids import multiply_add
from stridewise.eager.ops.shared.promotion import upcast, widened
from stridewise.eager.ops.shared.validation import require_floating, within


def _fake_quantize(input: Tensor, scale: Tensor, zero: Tensor, low: int, high: int) -> Tensor:
    """The gradient passes straight through the rounding, but not through the clamping."""
    require_floating("fake_quantize", input)
    if low > high:
        raise RuntimeError(f"quant_min={low} must not be greater than quant_max={high}")
    x, scale, zero = upcast(input), scale.detach(), within(zero.detach(), low, high, "zero_point")
    values, inverse = x.detach(), 1 / scale
    if zero.is_floating_point():
        levels = multiply_add(values, inverse, zero).round().double()
    else:
        levels = (values * inverse).round() + zero
    offsets = where(levels >= low, levels.clamp(max=high), low) - zero  # NaN becomes the least.
    result = (offsets if scale.ndim else offsets.float()) * scale  # The precisions are PyTorch's.
    if is_tracked(x):
        result = where((levels >= low) & (levels <= high), result + (x - x.detach()), result)
    return result.to(input.dtype)


@function
def fake_quantize_per_tensor_affine(
    input: Tensor, scale: Operand, zero_point: Operand, quant_min: int, quant_max: int
) -> Tensor:
    """The nearest `(q - zero_point) * scale`, for a whole `q` from `quant_min` to `quant_max`."""
    _, step, zero = widened(dtypes.float32, input.new_empty(0), scale, zero_point)
    return _fake_quantize(input, step.reshape(()), zero.reshape(()).long(), quant_min, quant_max)


@function
def fake_quantize_per_channel_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    """As `fake_quantize_per_tensor_affine`, with a grid for each slice along `axis`."""
    if not scale.shape == zero_point.shape == (input.size(axis),):
        raise RuntimeError(f"scale and zero_point must both have the shape [{input.size(axis)}]")
    shape = (len(scale), *[1] * (input.ndim - 1 - wrap_dim(axis, input.ndim)))
    return _fake_quantize(input, scale.view(shape), zero_point.view(shape), quant_min, quant_max)
