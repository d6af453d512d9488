"""A tensor's metadata as one immutable value: the abstract value that shape rules work on."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, SupportsIndex, overload

from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core import branding, layout
from stridewise.eager.core.devices import CPU, Device
from stridewise.eager.core.dtypes import (
    NUMBER_KINDS,
    DType,
    default_of,
    get_default_dtype,
    promote_types,
    refuse_quantized,
)
from stridewise.eager.core.layout import MemoryFormat, Shape, Strides


@trusted
class Size(tuple[int, ...]):
    """The shape of a tensor."""

    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    @overload
    def __getitem__(self, index: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Size: ...
    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return Size(item) if type(index) is slice else item

    def __add__(self, other: tuple[Any, ...]) -> Size:
        return Size(tuple.__add__(self, other))

    def __repr__(self) -> str:
        return f"{branding.package}.Size({list(self)})"


class Spec:
    """Shape, strides, dtype and device.

    Equal specs are one object, so that caches of shape rules and of traces hash an address.
    """

    __slots__ = (
        "shape", "strides", "dtype", "device", "size", "ndim", "numel", "span", "byte_strides",
        "is_contiguous", "is_dense", "__weakref__",
    )  # fmt: skip

    def __init__(self, shape: Shape, strides: Strides, dtype: DType, device: Device) -> None:
        refuse_quantized(dtype)
        if any(size < 0 for size in shape):
            raise RuntimeError(f"Trying to create tensor with negative dimension: {list(shape)}")
        if math.prod([size or 1 for size in shape]) * dtype.itemsize >= 2**63:
            raise RuntimeError(f"Storage size calculation overflowed with sizes={list(shape)}")
        self.shape, self.strides, self.dtype, self.device = shape, strides, dtype, device
        self.size = Size(shape)
        self.ndim = len(shape)
        self.numel: int = math.prod(shape)
        self.span = layout.span(shape, strides)
        self.byte_strides = tuple([stride * dtype.itemsize for stride in strides])
        dims = range(self.ndim)
        self.is_contiguous = not self.numel or layout.is_packed(shape, strides, reversed(dims))
        self.is_dense = self.is_contiguous or layout.is_packed(
            shape, strides, sorted(dims, key=strides.__getitem__)
        )

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.strides}, {self.dtype.name}, {self.device})"

    def restrided(self, shape: Sequence[int], strides: Sequence[int]) -> Spec:
        """The spec of a view."""
        return make_spec(shape, self.dtype, self.device, strides)

    def new(self, shape: Sequence[int] | None = None, dtype: DType | None = None) -> Spec:
        """The spec of a new contiguous tensor on the same device."""
        return make_spec(self.shape if shape is None else shape, dtype or self.dtype, self.device)

    def on(self, device: Device) -> Spec:
        """The same on another device."""
        return make_spec(self.shape, self.dtype, device, self.strides)

    def has_format(self, memory_format: MemoryFormat) -> bool:
        if memory_format in (MemoryFormat.contiguous_format, MemoryFormat.preserve_format):
            return self.is_contiguous
        order = layout.format_order(memory_format, self.ndim)
        return order is not None and layout.is_packed(self.shape, self.strides, order)

    def strides_in(self, memory_format: MemoryFormat) -> Strides:
        """The strides of a copy in the given format."""
        if memory_format is not MemoryFormat.preserve_format:
            order = layout.format_order(memory_format, self.ndim)
            if order is None:
                raise RuntimeError(f"a tensor of rank {self.ndim} cannot use {memory_format.name}")
        elif self.is_dense:
            return self.strides
        else:
            order = layout.operand_order(self.shape, [self.strides])
        return layout.dense_strides(self.shape, order)

    def in_format(self, memory_format: MemoryFormat) -> Spec:
        """The spec of such a copy."""
        return self.restrided(self.shape, self.strides_in(memory_format))


# A shape rule sees a tensor operand as its spec, and a Python number as its type.
OperandSpec = Spec | type

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Spec] = weakref.WeakValueDictionary()


def make_spec(
    shape: Sequence[int], dtype: DType, device: Device = CPU, strides: Sequence[int] | None = None
) -> Spec:
    """The one spec with these fields; contiguous unless strides are given."""
    shape = tuple(shape)
    strides = layout.contiguous_strides(shape) if strides is None else tuple(strides)
    key = (shape, strides, dtype, device)
    return _interned.get(key) or _interned.setdefault(key, Spec(*key))


def is_complex(spec: OperandSpec) -> bool:
    return spec.dtype.is_complex if isinstance(spec, Spec) else spec is complex


def common_dtype(operands: Sequence[OperandSpec]) -> DType:
    """Within a kind, tensors outrank 0-d tensors, which outrank Python numbers."""
    return _common_dtype(get_default_dtype(), *operands)


@functools.lru_cache(1024)
def _common_dtype(default: DType, *operands: OperandSpec) -> DType:
    """The default is here to be part of the cache's key."""
    tensors = [operand for operand in operands if isinstance(operand, Spec)]
    ranks = (
        [spec.dtype for spec in tensors if spec.ndim],
        [spec.dtype for spec in tensors if not spec.ndim],
        [default_of(NUMBER_KINDS[kind]) for kind in operands if isinstance(kind, type)],
    )
    result, *outranked = [functools.reduce(promote_types, rank) for rank in ranks if rank]
    for dtype in outranked:
        if dtype.kind > result.kind:  # A lower rank counts only if its kind is higher.
            result = result.to_complex() if result.is_floating_point else dtype
    return result


def common_device(operands: Sequence[OperandSpec]) -> Device:
    """The one device of the operands. A 0-d CPU tensor goes anywhere, like a number."""
    devices = {
        spec.device
        for spec in operands
        if isinstance(spec, Spec) and (spec.ndim or spec.device is not CPU)
    }
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {names}")
    return devices.pop() if devices else CPU


def elementwise_layout(operands: Sequence[OperandSpec]) -> tuple[Shape, Strides]:
    """The shape and strides of an elementwise result, which keeps its operands' order."""
    specs = [operand for operand in operands if isinstance(operand, Spec)]
    shape = layout.broadcast_shapes(*[spec.shape for spec in specs])
    is_uniform = all(spec.ndim == len(shape) and spec.shape == shape for spec in specs)
    if len(specs) == len(operands) and is_uniform:
        for memory_format in (MemoryFormat.contiguous_format, MemoryFormat.channels_last):
            if all(spec.has_format(memory_format) for spec in specs):
                return shape, specs[0].strides_in(memory_format)
        if all(spec.is_dense and spec.strides == specs[0].strides for spec in specs):
            return shape, specs[0].strides
    strides = [layout.broadcast_strides(spec.shape, spec.strides, shape) for spec in specs]
    return shape, layout.dense_strides(shape, layout.operand_order(shape, strides))
