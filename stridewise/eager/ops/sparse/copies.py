"""Copies of a sparse tensor, in any dtype and on any device, and new tensors like it."""

from __future__ import annotations

from stridewise.eager.core.wrappers import Operator
from stridewise.eager.hints import Any, Callable, Layout, MemoryFormat, Tensor
from stridewise.eager.ops.copying.copies import SHORT_NAMES
from stridewise.eager.ops.creation.factories import requested_shape
from stridewise.eager.ops.sparse.conversions import in_layout
from stridewise.eager.ops.sparse.patterns import (
    COO,
    compressed_pattern,
    coo_pattern,
)
from stridewise.eager.ops.sparse.tensor import SparseTensor, coalesced, handles, subject


@handles("detach")
def _detach(func: Operator, input: SparseTensor) -> Tensor:
    return SparseTensor(input._pattern, input._entries.detach())


def _with_parts(input: SparseTensor, values: Tensor, move: Callable[[Tensor], Tensor]) -> Any:
    pattern = input._pattern
    return SparseTensor(pattern.changed(parts=tuple([move(x) for x in pattern.parts])), values)


def _refuse_format(memory_format: MemoryFormat | None) -> None:
    if memory_format not in (None, MemoryFormat.preserve_format):
        raise RuntimeError(f"a sparse tensor cannot have the memory format {memory_format}")


@handles("clone")
def _clone(func: Operator, input: SparseTensor, *, memory_format: Any = None) -> Tensor:
    _refuse_format(memory_format)
    copy: Tensor = _with_parts(input, input._entries.clone(), func)
    return copy


@handles(" ".join(["to type_as cpu cuda pin_memory", *SHORT_NAMES]))
def _convert(func: Operator, input: Any, *args: Any, **kwargs: Any) -> Any:
    _refuse_format(kwargs.get("memory_format"))
    targets = [each._entries if isinstance(each, SparseTensor) else each for each in args]
    if not isinstance(input, SparseTensor):
        return func(input, *targets, **kwargs)
    values = func(input._entries, *targets, **kwargs)
    if values is input._entries:
        return input
    return _with_parts(input, values, lambda part: part.to(values.device))


@handles("type")
def _type(
    func: Operator, input: SparseTensor, dtype: Any = None, non_blocking: bool = False
) -> Any:
    if dtype is None:
        module, _, name = input._entries.type().rpartition(".")
        return f"{module}.sparse.{name}"
    plain = dtype.replace(".sparse.", ".") if isinstance(dtype, str) else dtype
    return _convert(func, input, plain)


@handles("share_memory_")
def _share(func: Operator, input: SparseTensor) -> Tensor:
    for part in (*input._pattern.parts, input._entries):
        func(part)
    return input


def emptied(input: SparseTensor) -> SparseTensor:
    """A tensor of the same kind, with no entries."""
    pattern, batches = input._pattern, len(input._pattern.batch)
    values = input._entries.narrow(batches, 0, 0).clone()
    others = pattern.parts[-1][..., :0].clone()
    if pattern.layout is COO:
        return SparseTensor(coo_pattern(others, pattern.shape, True), values)
    starts = others.new_zeros(pattern.parts[0].shape)
    return SparseTensor(
        compressed_pattern(pattern.layout, pattern.shape, starts, others, pattern.block), values
    )


@handles("zeros_like empty_like ones_like full_like rand_like randn_like")
def _like(
    func: Operator,
    input: Any,
    *args: Any,
    layout: Any = None,
    requires_grad: bool = False,
    **how: Any,
) -> Tensor:
    """With a sparse layout, only stored entries are filled."""
    source, name = subject(func, input).detach(), func.__name__
    assert isinstance(source, SparseTensor)
    _refuse_format(how.pop("memory_format", None))
    if layout is Layout.strided:
        result: Tensor = func(source._entries.new_empty(()).expand(source.shape), *args, **how)
        return result.requires_grad_(requires_grad)
    if name in ("ones_like", "full_like"):
        raise source._unsupported(f"{name} without layout=strided")
    if name == "zeros_like" or (source.is_sparse and name == "empty_like"):
        source = emptied(source)
    source = coalesced(source) if layout is None else in_layout(source, layout)
    values = func(source._entries, *args, **how)
    like: Tensor = _with_parts(source, values, lambda part: part.to(values.device, copy=True))
    return like.requires_grad_(requires_grad)


@handles("new_zeros new_empty")
def _new(
    func: Operator,
    input: Any,
    *args: Any,
    layout: Any = None,
    requires_grad: bool = False,
    **how: Any,
) -> Tensor:
    source = subject(func, input)
    layout = layout or source.layout
    if layout is Layout.strided:
        dense: Tensor = func(source._entries, *args, requires_grad=requires_grad, **how)
        return dense
    shape = requested_shape(args, how.pop("size", None))
    zeros: Tensor = func(source._entries, 0, **how)._new_sparse_zeros(shape, layout)
    return zeros.requires_grad_(requires_grad)


handles("zero_")(lambda func, input: input._become(emptied(input)))


@handles("copy_")
def _copy(func: Operator, input: Any, src: Any, non_blocking: bool = False) -> Tensor:
    """The values are written where they are, if there are as many."""
    if not isinstance(src, SparseTensor) or src.layout is not input.layout:
        raise RuntimeError("copy_ needs two tensors of one layout; convert the source first")
    if src.shape != input.shape and not input.is_sparse:
        raise RuntimeError(f"cannot copy a tensor of size {list(src.shape)} to {list(input.shape)}")
    copy = _with_parts(src, src._entries, lambda part: part.to(input.device, copy=True))
    if src.shape == input.shape and src._entries.shape == input._entries.shape:
        input._collect_gradient()
        input._entries.copy_(src._entries)
        input._pattern = copy._pattern
    else:
        input._become(SparseTensor(copy._pattern, src._entries.to(input._entries, copy=True)))
    result: Tensor = input
    return result
