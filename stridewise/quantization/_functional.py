"""What quantized layers compute.

Each function takes a `QuantizedWeight`'s `_operands()` first. They are trusted, so a direct call
guards only their arguments.
"""

from __future__ import annotations

from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core import autocast, dtypes
from stridewise.eager.core.layout import suggested_format
from stridewise.eager.core.state import local
from stridewise.eager.hints import DType, Sequence, Tensor
from stridewise.eager.ops.algebra import packed
from stridewise.eager.ops.copying.rearranging import constant_pad_nd
from stridewise.eager.ops.index import gathers
from stridewise.eager.ops.shared.validation import Range, require_indices
from stridewise.eager.runtime.derived import derived
from stridewise.nn.functional.arguments import per_channel, per_dimension, require_spatial
from stridewise.quantization._format import Format

Operands = tuple[Tensor, Tensor, DType, tuple[int, int, tuple[int, ...]]]


def _matrix(words: Tensor, scales: Tensor, format: Format) -> Tensor:
    matrix = packed.unpacked(words, scales, format.shape[0], format.bits)
    return matrix[:, : format.depth] if format.padding else matrix


def _result_dtype(name: str, input: Tensor, dtype: DType) -> DType:
    """Autocast and mixed dtypes are treated as in a float layer."""
    low = autocast.low_precision(input.device.type)
    if low and input.dtype.is_floating_point and dtypes.float64 not in (dtype, input.dtype):
        return low
    if input.dtype is not dtype:
        raise RuntimeError(
            f"{name}() needs tensors of the same dtype, but got {input.dtype.name} and {dtype.name}"
        )
    return dtype


@trusted
def dense(operands: Operands, transposed: bool) -> Tensor:
    """The weight as floats, which cannot be written to."""
    words, scales, dtype, layout = operands
    format = Format(*layout)

    def compute() -> Tensor:
        _, inputs, *taps = format.shape
        weight = _matrix(words, scales, format).unflatten(1, (*taps, inputs)).movedim(-1, 1)
        return (weight.t() if transposed else weight).to(dtype).contiguous()

    shape = format.shape[::-1] if transposed else format.shape
    return derived(compute, [words, scales], shape, dtype)


@trusted
def linear(operands: Operands, input: Tensor, bias: Tensor | None, rounds: bool) -> Tensor:
    words, scales, dtype, (bits, group, (outputs, inputs)) = operands
    dtype = _result_dtype("linear", input, dtype)
    if not input.ndim or input.shape[-1] != inputs:
        raise RuntimeError(f"linear: expected {inputs} features, but got shape {list(input.shape)}")
    x = input.float()
    x = constant_pad_nd(x, [0, -inputs % group]) if inputs % group else x
    x = packed.rounded_to_int8(x, group) if rounds else x
    product = packed.packed_linear(x, words, scales, outputs, bits)
    return (product if bias is None else product + bias).to(dtype)


@trusted
def embedding(operands: Operands, input: Tensor) -> Tensor:
    words, scales, dtype, (bits, group, (rows, width)) = operands
    if local.state.recorder is not None:  # Indices that are computed would each need a check.
        found = gathers.embedding(packed.unpacked(words, scales, rows, bits), input)
    else:
        require_indices("embedding", input)
        message = f"index {{}} is out of bounds for an embedding of {rows} rows"
        indices = Range(0, rows - 1, IndexError, message).enforce(input)
        found = packed.packed_rows(indices.long(), words, scales, bits)
    return (found[..., :width] if width % group else found).to(dtype).contiguous()


@trusted
def convolution(
    operands: Operands,
    input: Tensor,
    bias: Tensor | None,
    window: Sequence[int | Sequence[int]],
    groups: int,
    rounds: bool,
) -> Tensor:
    """`window` is the stride, the padding and the dilation."""
    words, scales, dtype, layout = operands
    format = Format(*layout)
    channels, taps = format.shape[1] * groups, format.shape[2:]
    rank = len(taps)
    require_spatial(f"conv{rank}d", input, rank)
    dtype = _result_dtype(f"conv{rank}d", input, dtype)
    if input.shape[-rank - 1] != channels:
        raise RuntimeError(f"conv{rank}d: expected {channels} channels in {list(input.shape)}")
    settings = zip(("stride", "padding", "dilation"), window, (1, 0, 1))
    stride, padding, dilation = (per_dimension(name, x, rank, least) for name, x, least in settings)
    is_batch = input.ndim == rank + 2
    x = input if is_batch else input.unsqueeze(0)
    matrix, group = _matrix(words, scales, format), format.group if rounds else None
    result = packed.packed_convolution(
        x.float(), matrix, taps, stride, padding, dilation, groups, group
    )
    result = result if bias is None else result + per_channel(bias, result.ndim)
    # The filters are channels-last, which must not show: model code may `view` the result.
    result = result.contiguous(memory_format=suggested_format(x.shape, x.stride()))
    return (result if is_batch else result.squeeze(0)).to(dtype)
