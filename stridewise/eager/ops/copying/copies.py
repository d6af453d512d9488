"""Copying: to another dtype, layout or device, and into an existing tensor."""

from __future__ import annotations

import builtins
from typing import TypeVar, cast

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core import devices, dtypes
from stridewise.eager.core.declare import method, operator
from stridewise.eager.core.layout import suggested_format
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec, make_spec
from stridewise.eager.core.writes import refuse_partial_overlap, write
from stridewise.eager.hints import Any, Device, DType, MemoryFormat, Operand, Tensor
from stridewise.eager.runtime.backends import HOST
from stridewise.eager.runtime.memory import on_host

T = TypeVar("T")

PRESERVE = MemoryFormat.preserve_format
UNCHANGED = ((), None, False, PRESERVE)  # The arguments of `to` that ask for nothing.


def _copy_rule(x: Spec, *, like: Spec) -> Spec:
    if x.device is devices.META and like.device is not devices.META:
        raise NotImplementedError("Cannot copy out of a meta tensor; it has no data")
    return like


def _copy_kernel(xp: Any, x: Any, *, like: Spec) -> Any:
    copy = HOST.allocate(like)
    x = dtypes.castable(on_host(x), like.dtype)
    if like.numel > 4096 and x.shape[-1] <= 4 and like.is_contiguous and not x.flags.c_contiguous:
        # NumPy pays for each run along the last dimension, so short ones go by columns.
        for column in range(x.shape[-1]):
            xp.copyto(copy[..., column], x[..., column], casting="unsafe")
    else:
        xp.copyto(copy, x, casting="unsafe")
    return copy


COPY = Primitive(
    "copy",
    "x",
    rule=_copy_rule,
    kernel=_copy_kernel,
    derivatives={"x": lambda grad: grad},
    lowers_to="convert",
    batching="like",
)


def _copy(input: Tensor, dtype: DType, device: Device, memory_format: MemoryFormat) -> Tensor:
    spec = input._spec
    return COPY(input, like=make_spec(spec.shape, dtype, device, spec.strides_in(memory_format)))


@operator(out=False)
def clone(input: Tensor, *, memory_format: MemoryFormat = PRESERVE) -> Tensor:
    return _copy(input, input.dtype, input.device, memory_format)


def unshared(value: T) -> T:
    """A copy of a tensor that is on the tape, so that a later write spares what is saved of it."""
    return cast(T, clone(value)) if isinstance(value, Tensor) and is_tracked(value) else value


@method
def _clone_like(input: Tensor, like: Spec) -> Tensor:
    """A copy with the given dense spec, which has the same shape."""
    return COPY(input, like=like)


@method
def contiguous(
    input: Tensor, memory_format: MemoryFormat = MemoryFormat.contiguous_format
) -> Tensor:
    """The tensor itself if it has the format, and otherwise a copy that does."""
    if input._spec.has_format(memory_format):
        return input
    if memory_format is PRESERVE:
        raise RuntimeError("contiguous() needs a definite memory format, not preserve_format")
    return _copy(input, input.dtype, input.device, memory_format)


@method
def to(
    input: Tensor,
    *targets: Any,
    dtype: DType | None = None,
    device: Any = None,
    non_blocking: builtins.bool = False,
    copy: builtins.bool = False,
    memory_format: MemoryFormat = PRESERVE,
) -> Tensor:
    """Convert to a device, a dtype or both, or to those of another tensor. May return `input`."""
    if len(targets) == 1 and type(targets[0]) is DType and dtype is None:
        dtype, targets = targets[0], ()
    if dtype is input._spec.dtype and (targets, device, copy, memory_format) == UNCHANGED:
        return input  # Composites ask for the dtype that they already have all the time.
    flags = [target for target in targets if isinstance(target, builtins.bool)]
    for target in targets[: len(targets) - len(flags)]:
        if isinstance(target, Tensor):
            dtype, device = target.dtype, target.device
        elif isinstance(target, (DType, type)):
            dtype = dtypes.resolve(target, input.dtype)
        elif target is not None:
            device = target
    spec = input._spec
    dtype, device = dtypes.resolve(dtype, spec.dtype), devices.resolve(device, spec.device)
    same_format = memory_format in (PRESERVE, suggested_format(spec.shape, spec.strides))
    is_unchanged = dtype is spec.dtype and device is spec.device and same_format
    if is_unchanged and not any([copy, *flags[1:]]):
        return input
    return _copy(input, dtype, device, memory_format)


@method
def type_as(input: Tensor, other: Tensor) -> Tensor:
    return to(input, other)


@method
def cpu(input: Tensor, memory_format: MemoryFormat = PRESERVE) -> Tensor:
    return to(input, devices.CPU, memory_format=memory_format)


def _declare_conversion(name: str, dtype: DType) -> None:
    @operator(name=name, function=False, out=False)
    def convert(input: Tensor, memory_format: MemoryFormat = PRESERVE) -> Tensor:
        return to(input, dtype, memory_format=memory_format)


SHORT_NAMES = {
    "bool": dtypes.bool_,
    "byte": dtypes.uint8,
    "char": dtypes.int8,
    "short": dtypes.int16,
    "int": dtypes.int32,
    "long": dtypes.int64,
    "half": dtypes.float16,
    "bfloat16": dtypes.bfloat16,
    "float": dtypes.float32,
    "double": dtypes.float64,
    "cfloat": dtypes.complex64,
    "cdouble": dtypes.complex128,
}
for _name, _dtype in SHORT_NAMES.items():
    _declare_conversion(_name, _dtype)


@method
def copy_(input: Tensor, src: Operand, non_blocking: builtins.bool = False) -> Tensor:
    """Overwrite with `src`, which is broadcast and converted."""
    if not isinstance(src, (Tensor, *dtypes.NUMBER_KINDS)):
        raise TypeError(f"copy_(): argument 'other' must be Tensor, not {type(src).__name__}")
    refuse_partial_overlap(input, src)
    return write(input, src)


@operator(out=False)
def fill_(input: Tensor, value: Operand) -> Tensor:
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(f"fill_ needs a 0-d value, but got one with {value.ndim} dimensions")
    # One value for all is well defined even where elements share memory.
    distinct = input
    for dim, stride in enumerate(input._spec.strides):
        if not stride and input._spec.shape[dim] > 1:
            distinct = distinct.narrow(dim, 0, 1)
    write(distinct, value)
    return input


@operator(method=False, out=False)
def fill(input: Tensor, value: Operand) -> Tensor:
    return fill_(input.clone(), value)


@operator(out=False)
def zero_(input: Tensor) -> Tensor:
    return fill_(input, 0)
