"""Convolutions, and their transposes."""

from __future__ import annotations

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced
from stridewise.eager.hints import Dims, Sequence, Tensor
from stridewise.eager.ops.copying.rearranging import constant_pad_nd
from stridewise.eager.ops.neural.convolution import CONVOLUTION, INPUT_GRADIENT, Geometry
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_same_dtype, unsupported_dtype
from stridewise.nn.functional.arguments import (
    for_each_rank,
    per_channel,
    per_dimension,
    require_spatial,
)

__all__ = [
    "conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d",
    "conv_transpose3d",
]  # fmt: skip


def _batch(name: str, rank: int, input: Tensor, weight: Tensor, groups: int) -> Tensor:
    """The input as a batch, once what every convolution needs is checked."""
    require_spatial(name, input, rank)
    require_same_dtype(name, input, weight)
    if input.dtype is dtypes.bool_:
        raise unsupported_dtype(name, input.dtype)
    if groups < 1 or weight.ndim != rank + 2 or len(weight) % groups or 0 in weight.shape[2:]:
        raise RuntimeError(f"{name}: a weight {list(weight.shape)} does not suit {groups} groups")
    if not len(weight):
        raise RuntimeError(f"{name}: expected at least one filter, but got {list(weight.shape)}")
    return upcast(input if input.ndim == weight.ndim else input.unsqueeze(0))


def _require_channels(x: Tensor, channels: int, weight: Tensor, groups: int) -> None:
    if x.shape[1] != channels:
        raise RuntimeError(
            f"Given groups={groups} and weight of size {list(weight.shape)}, expected input "
            f"{list(x.shape)} to have {channels} channels, but got {x.shape[1]} channels instead"
        )


def _finish(name: str, result: Tensor, input: Tensor, bias: Tensor | None) -> Tensor:
    require_same_dtype(name, input, bias)
    if bias is not None:
        if bias.shape != result.shape[1:2]:
            raise RuntimeError(
                f"{name}: expected a bias of size [{result.shape[1]}], but got {list(bias.shape)}"
            )
        result = result + per_channel(bias, result.ndim)
    return (result if result.ndim == input.ndim else result.squeeze(0)).to(input.dtype)


def _pad_ends(x: Tensor, amounts: Sequence[int]) -> Tensor:
    widths = [width for amount in reversed(amounts) for width in (0, amount)]
    return constant_pad_nd(x, widths) if any(amounts) else x


def _total_padding(mode: str, kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
    if mode not in ("same", "valid"):
        raise RuntimeError(f"Invalid padding string: '{mode}'")
    return [(size - 1) * step if mode == "same" else 0 for size, step in zip(kernel, dilation)]


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Dims = 1,
    padding: Dims | str = 0,
    dilation: Dims = 1,
    groups: int = 1,
    *,
    rank: int = 2,
) -> Tensor:
    """Correlate {signals} with filters of shape (outputs, inputs / groups, *kernel)."""
    name = f"conv{rank}d"
    x = _batch(name, rank, input, weight, groups)
    _require_channels(x, weight.shape[1] * groups, weight, groups)
    stride = per_dimension("stride", stride, rank, 1)
    dilation = per_dimension("dilation", dilation, rank, 1)
    if isinstance(padding, str):
        if padding == "same" and max(stride) > 1:
            raise RuntimeError("padding='same' is not supported for strided convolutions")
        totals = _total_padding(padding, weight.shape[2:], dilation)
        x, padding = _pad_ends(x, [total % 2 for total in totals]), [total // 2 for total in totals]
    geometry = Geometry(stride, per_dimension("padding", padding, rank, 0), dilation, groups)
    return _finish(name, CONVOLUTION(x, upcast(weight), geometry=geometry), input, bias)


def _transposed_sizes(
    sizes: Sequence[int], kernel: Sequence[int], extra: Sequence[int], geometry: Geometry
) -> list[int]:
    limits = list(map(max, geometry.stride, geometry.dilation))
    if any(amount >= limit for amount, limit in zip(extra, limits)):
        raise RuntimeError(f"output padding {list(extra)} must be less than stride or dilation")
    dimensions = zip(sizes, geometry.stride, geometry.padding, geometry.reach(kernel), extra)
    result = [
        (size - 1) * stride - 2 * padding + reach + amount
        for size, stride, padding, reach, amount in dimensions
    ]
    if min(*result, *sizes) < 1:
        raise RuntimeError(f"an input of size {list(sizes)} gives too small an output: {result}")
    return result


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Dims = 1,
    padding: Dims = 0,
    output_padding: Dims = 0,
    groups: int = 1,
    dilation: Dims = 1,
    *,
    rank: int = 2,
) -> Tensor:
    """The adjoint of `conv{rank}d`, with filters of shape (inputs, outputs / groups, *kernel)."""
    # It is the gradient of the convolution whose result has the input's shape.
    name = f"conv_transpose{rank}d"
    x, kernel = _batch(name, rank, input, weight, groups), weight.shape[2:]
    _require_channels(x, len(weight), weight, groups)
    geometry = Geometry(
        per_dimension("stride", stride, rank, 1),
        per_dimension("padding", padding, rank, 0),
        per_dimension("dilation", dilation, rank, 1),
        groups,
    )
    extra = per_dimension("output_padding", output_padding, rank, 0)
    sizes = _transposed_sizes(x.shape[2:], kernel, extra, geometry)
    # Output padding of a whole stride gives that convolution more positions than the input has.
    x = _pad_ends(x, [amount // step for amount, step in zip(extra, geometry.stride)])
    shape = (x.shape[0], weight.shape[1] * groups, *sizes)
    result = INPUT_GRADIENT(x, upcast(weight), geometry=geometry, shape=shape)
    return _finish(name, result, input, bias)


conv1d, conv2d, conv3d = for_each_rank(conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = for_each_rank(conv_transpose)


@namespaced
def conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    """`conv1d` of `(time, batch, channels)` with a weight of `(taps, inputs, outputs)`."""
    if input.ndim != 3 or weight.ndim != 3:
        raise RuntimeError("conv_tbc: the input and the weight must have three dimensions")
    result = conv1d(input.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad)
    return result.permute(2, 0, 1).contiguous()
