"""Copies whose elements are reversed, rotated, repeated or padded."""

from __future__ import annotations

import math

from stridewise.eager.capturing.symbols import as_index
from stridewise.eager.core import dtypes, layout
from stridewise.eager.core.declare import method, operator
from stridewise.eager.core.layout import integers, with_size, wrap_dim, wrap_dims
from stridewise.eager.core.primitive import Primitive, Samplewise
from stridewise.eager.core.spec import Spec, make_spec
from stridewise.eager.hints import Any, Dims, MemoryFormat, Number, Sequence, Tensor
from stridewise.eager.ops.copying.joins import CAT
from stridewise.eager.ops.creation.factories import refuse_absurd_size
from stridewise.eager.ops.shared.sizes import deciding_size, is_counted_first
from stridewise.eager.ops.shared.validation import Range, require

Margins = tuple[tuple[int, int], ...]  # For each dimension, how much goes before and after.

FLIP: Primitive = Samplewise(
    "flip",
    rule=lambda x, dims: x.in_format(MemoryFormat.preserve_format),
    kernel=lambda xp, x, dims: xp.flip(x, dims),
    derivative=lambda grad, dims: FLIP(grad, dims=dims),
    lowers_to="as_strided",
)


@operator(out=False)
def flip(input: Tensor, *which: Any, dims: Sequence[int] | None = None) -> Tensor:
    """A copy in reverse order along each of `dims`."""
    dims = wrap_dims(integers(which if dims is None else (dims,)), input.ndim)
    return FLIP(input, dims=tuple(sorted(dims))) if dims and input.ndim else input.clone()


@operator(out=False)
def fliplr(input: Tensor) -> Tensor:
    if input.ndim < 2:
        raise RuntimeError("fliplr needs a tensor with at least 2 dimensions")
    return flip(input, 1)


@operator(out=False)
def flipud(input: Tensor) -> Tensor:
    if input.ndim < 1:
        raise RuntimeError("flipud needs a tensor with at least 1 dimension")
    return flip(input, 0)


@operator(out=False)
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Turn `k` quarters, from the first of `dims` towards the second."""
    if len(dims) != 2 or not all(-input.ndim <= dim < input.ndim for dim in dims):
        raise RuntimeError(f"rot90 needs two of the {input.ndim} dimensions, but got {list(dims)}")
    first, second = wrap_dims(dims, input.ndim)
    if k % 4 == 0:
        return input.clone(memory_format=MemoryFormat.contiguous_format)
    if k % 4 == 2:
        return flip(input, first, second)
    return flip(input, second if k % 4 == 1 else first).transpose(first, second)


def _in_suggested_format(x: Spec, shape: Sequence[int]) -> Spec:
    return x.new(shape).in_format(layout.suggested_format(x.shape, x.strides))


def _roll_by_joining(x: Tensor, *, shifts: tuple[int, ...]) -> Tensor:
    for dim, shift in enumerate(shifts):
        if shift:
            head, tail = x.split([x.shape[dim] - shift, shift], dim)
            x = CAT(tail, head, dim=dim)
    return x


ROLL: Primitive = Samplewise(
    "roll",
    rule=lambda x, shifts: _in_suggested_format(x, x.shape),
    kernel=lambda xp, x, shifts: xp.roll(x, shifts, tuple(range(x.ndim))),
    decomposition=_roll_by_joining,
    derivative=lambda grad, shifts: grad.roll([-n for n in shifts], range(len(shifts))),
)


@operator(out=False)
def roll(input: Tensor, shifts: Dims, dims: Dims | None = None) -> Tensor:
    """Shift elements round. Without `dims`, the tensor is shifted as one flat vector."""
    shifts, dims = integers((shifts,)), () if dims is None else integers((dims,))
    if len(shifts) != max(len(dims), 1):
        raise RuntimeError(f"roll: shifts {list(shifts)} and dims {list(dims)} must align")
    if not dims:
        return roll(input.reshape(-1), shifts, 0).view(input.shape)
    totals = [0] * input.ndim
    for shift, dim in zip(shifts, dims if input.numel() else ()):
        size = input.size(dim)
        totals[dim] = (totals[dim] + shift) % size
    if not any(totals):
        return input.clone(memory_format=layout.suggested_format(input.shape, input.stride()))
    return ROLL(input, shifts=tuple(totals))


def _spread(input: Tensor, shape: Sequence[int]) -> Tensor:
    return input.expand(shape).clone(memory_format=MemoryFormat.contiguous_format)


@method
def repeat(input: Tensor, *counts: Any, repeats: Sequence[int] | None = None) -> Tensor:
    """So many copies, one after another, along each dimension."""
    repeats = integers(counts if repeats is None else (repeats,))
    if len(repeats) < input.ndim or min(repeats, default=0) < 0:
        raise RuntimeError(f"cannot repeat shape {list(input.shape)} {list(repeats)} times")
    pairs = list(zip(repeats, (1,) * (len(repeats) - input.ndim) + input._spec.shape))
    spaced = input.view([each for _, size in pairs for each in (1, size)])
    copies = _spread(spaced, [each for pair in pairs for each in pair])
    return copies.view([math.prod(pair) for pair in pairs])


@operator(out=False)
def tile(input: Tensor, *counts: Any, dims: Sequence[int] | None = None) -> Tensor:
    """As `repeat`, but leading dimensions need no count."""
    dims = integers(counts if dims is None else (dims,))
    return repeat(input, (1,) * (input.ndim - len(dims)) + dims)


def _repeated_positions(xp: Any, counts: Any, *, total: int | None = None) -> Any:
    if counts.size and counts.min() < 0:
        raise RuntimeError("repeats can not be negative")
    if total not in (None, needed := int(counts.sum())):
        raise RuntimeError(f"output_size is {total}, but the repeats add up to {needed}")
    refuse_absurd_size(make_spec((needed,), dtypes.int64))
    return xp.repeat(xp.arange(len(counts), dtype=counts.dtype), counts)


REPEATED_POSITIONS = Primitive(
    "repeated_positions", "counts", rule=None, kernel=_repeated_positions
)


def _counted_positions(counts: Tensor, total: int | None) -> Tensor:
    """The same in operations that compile: a position is how many runs have ended before it."""
    require(counts.amin() >= 0, "repeats can not be negative")
    if total is None:
        total = deciding_size(counts.sum(), "repeat_interleave")
    else:
        message = f"output_size is {total}, but the repeats add up to {{}}"
        Range(total, total, RuntimeError, message).enforce(counts.sum())
    ends = counts.cumsum(0).clamp(0, total)  # Clamped indices need no check.
    ended = counts.new_zeros(total + 1).index_add(0, ends, counts.new_ones(counts.shape))
    return ended[:total].cumsum(0, dtype=counts.dtype).clamp(0, counts.shape[0] - 1)


@operator(out=False)
def repeat_interleave(
    input: Tensor,
    repeats: Tensor | int | None = None,
    dim: int | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    """Repeat each slice in its place. Given only counts, repeat each count's own position."""
    if repeats is None:
        if input.ndim != 1:
            raise RuntimeError("repeat_interleave needs a vector of repeats")
        if input.dtype not in (dtypes.int64, dtypes.int32):
            raise NotImplementedError(f"repeats must be int64 or int32, not {input.dtype.name}")
        if is_counted_first(input):
            return _counted_positions(input, output_size)
        return REPEATED_POSITIONS(input, total=output_size)
    input, dim = (input.flatten(), 0) if dim is None else (input, wrap_dim(dim, input.ndim))
    size = input.size(dim)
    if isinstance(repeats, Tensor):
        if repeats.shape not in ((), (1,), (size,)):
            raise RuntimeError(f"repeats {list(repeats.shape)} do not fit a size of {size}")
        positions = repeat_interleave(repeats.expand(size), output_size=output_size)
        return input.index_select(dim, positions)
    count = as_index(repeats)
    if count < 0 or output_size not in (None, size * count):
        raise RuntimeError(f"cannot repeat a size of {size} {count} times into {output_size}")
    shape = (*input.shape[: dim + 1], count, *input.shape[dim + 1 :])
    return _spread(input.unsqueeze(dim + 1), shape).flatten(dim, dim + 1)


def _padded_spec(x: Spec, value: Spec, *, margins: Margins) -> Spec:
    return _in_suggested_format(x, [size + sum(margin) for size, margin in zip(x.shape, margins)])


def _interior(shape: Sequence[int], margins: Margins) -> tuple[slice, ...]:
    return tuple([slice(before, before + size) for size, (before, _) in zip(shape, margins)])


def _pad_kernel(xp: Any, x: Any, value: Any, *, margins: Margins) -> Any:
    shape = [size + sum(margin) for size, margin in zip(x.shape, margins)]
    result, interior = xp.empty_like(x, shape=shape), _interior(x.shape, margins)
    result[interior] = x
    for dim, part in enumerate(interior):
        result[(*interior[:dim], slice(part.start))] = value
        result[(*interior[:dim], slice(part.stop, None))] = value
    return result


def _pad_by_joining(x: Tensor, value: Tensor, *, margins: Margins) -> Tensor:
    for dim, margin in enumerate(margins):
        if any(margin):
            before, after = (value.expand(with_size(x.shape, dim, n)) for n in margin)
            x = CAT(*[part for part in (before, x, after) if part.shape[dim]], dim=dim)
    return x


PAD = Primitive(
    "constant_pad",
    "x, value",
    rule=_padded_spec,
    kernel=_pad_kernel,
    decomposition=_pad_by_joining,
    derivatives={"x": lambda grad, x_spec, margins: grad[_interior(x_spec.shape, margins)]},
    batching="pad",
)


@operator(method=False, out=False)
def constant_pad_nd(input: Tensor, pad: Sequence[int], value: Number = 0) -> Tensor:
    """Add `pad[0]` and `pad[1]` elements round the last dimension, and so on. Negative crops."""
    pad = integers((pad,))
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise RuntimeError(f"pad {list(pad)} needs a pair for at most {input.ndim} dimensions")
    margins = [(0, 0)] * input.ndim
    for dim, before, after in zip(reversed(range(input.ndim)), pad[::2], pad[1::2]):
        margins[dim] = max(before, 0), max(after, 0)
        if before < 0 or after < 0:
            length = input.shape[dim] + min(before, 0) + min(after, 0)
            if length < 0:
                raise RuntimeError(f"pad {list(pad)} crops more than all of dimension {dim}")
            input = input.narrow(dim, max(-before, 0), length)
    if max(pad, default=0) <= 0:
        return input.clone()
    return PAD(input, input.new_full((), value), margins=tuple(margins))
