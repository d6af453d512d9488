"""How tensors and their parts are pickled and copied.

Stored data must open for ever, so a pickle names only the `rebuild_` functions of this module,
with plain values as their arguments. Never move or rename them; add parameters only at the end.
"""

from __future__ import annotations

import copy
import copyreg
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from stridewise.eager.core import devices, dtypes, overrides
from stridewise.eager.core.layout import Layout, MemoryFormat
from stridewise.eager.core.spec import Size, make_spec
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.eager.ops.python.placement import TypedStorage
from stridewise.eager.ops.quantized.grids import QScheme
from stridewise.eager.ops.quantized.tensor import QuantizedTensor, assemble
from stridewise.eager.ops.sparse import constructors as sparse
from stridewise.eager.ops.sparse.tensor import SparseTensor
from stridewise.eager.runtime.backends import backend_of
from stridewise.eager.runtime.memory import Array
from stridewise.eager.runtime.moving import new_storage
from stridewise.eager.runtime.sharing import elements_of
from stridewise.nn.parameter import Parameter

Reduced = tuple[Any, ...]


def rebuild_tensor(
    storage: Storage | TypedStorage,
    dtype: str,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    requires_grad: bool,
    subclass: type[Tensor] | None,
) -> Tensor:
    if isinstance(storage, TypedStorage):  # As `load` makes them.
        storage = storage.untyped()
    spec = make_spec(shape, dtypes.named(dtype), storage.device, strides)
    end = (offset + spec.span) * spec.dtype.itemsize if spec.numel else 0
    if len(shape) != len(strides) or min((offset, *strides)) < 0 or end > storage.nbytes():
        raise RuntimeError(f"corrupt pickle: {spec} at offset {offset} lies outside its storage")
    with overrides.suspended():
        return wrap(storage, spec, offset, cls=subclass or Tensor).requires_grad_(requires_grad)


def rebuild_quantized(
    levels: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None
) -> Tensor:
    return assemble(levels, scale, zero_point, axis)


def rebuild_sparse(
    is_parameter: bool, layout: str, shape: Sequence[int], is_coalesced: bool, *parts: Tensor
) -> Tensor:
    """The parts are the indices and then the values."""
    tensor = sparse.assemble(Layout[layout], shape, is_coalesced, *parts)
    return Parameter(tensor, tensor.requires_grad) if is_parameter else tensor


def rebuild_storage(contents: bytes | int, device: str) -> Storage:
    """From little-endian bytes, or on the meta device from their number."""
    if isinstance(contents, int):
        return Storage(None, contents, devices.META)
    return _storage_of(np.frombuffer(contents, np.uint8), devices.resolve(device))


def rebuild_constant(kind: str, value: Any) -> Any:
    return _CONSTANTS[kind][1](value)


# Each kind's class, how an instance is made from a plain value, and how that value is found.
_CONSTANTS: dict[str, tuple[type, Any, Any]] = {
    "dtype": (dtypes.DType, dtypes.named, lambda dtype: dtype.name),
    "device": (devices.Device, devices.Device, str),
    "size": (Size, Size, tuple),
    "layout": (Layout, Layout.__getitem__, lambda layout: layout.name),
    "memory_format": (MemoryFormat, MemoryFormat.__getitem__, lambda order: order.name),
    "qscheme": (QScheme, QScheme.__getitem__, lambda scheme: scheme.name),
}
_KINDS = {entry[0]: kind for kind, entry in _CONSTANTS.items()}


def _reduce_constant(constant: Any) -> Reduced:
    kind = _KINDS[type(constant)]
    return rebuild_constant, (kind, _CONSTANTS[kind][2](constant))


def _bytes_in(storage: Storage) -> Array:
    return elements_of(storage)._read("pickling or copying needs a tensor's values")


def _storage_of(contents: Array, device: devices.Device) -> Storage:
    storage = new_storage(contents.size, device)
    backend_of(device).assign(storage.memory, contents)
    return storage


def _reduce_storage(storage: Storage) -> Reduced:
    contents = storage.nbytes() if storage.device is devices.META else _bytes_in(storage).tobytes()
    return rebuild_storage, (contents, str(storage.device))


def _copy_storage(storage: Storage, memo: dict[int, Any]) -> Storage:
    """The same as pickling it, with one copy fewer."""
    if storage.device is devices.META:
        return Storage(None, storage.nbytes(), storage.device)
    return _storage_of(_bytes_in(storage), storage.device)


def _reduce_tensor(tensor: Tensor, protocol: int) -> Reduced:
    """Views of one storage name one object, so they share it again when they are loaded."""
    spec, subclass = tensor._spec, None if type(tensor) is Tensor else type(tensor)
    layout = (spec.dtype.name, spec.shape, spec.strides, tensor._offset)
    arguments = (tensor._storage, *layout, tensor.requires_grad, subclass)
    return rebuild_tensor, arguments, tensor.__getstate__()


def _reduce_quantized(tensor: QuantizedTensor, protocol: int) -> Reduced:
    return rebuild_quantized, (tensor._levels, *tensor._grid), vars(tensor) or None


def _reduce_sparse(tensor: SparseTensor, protocol: int) -> Reduced:
    layout, *rest = sparse.disassemble(tensor)
    return rebuild_sparse, (isinstance(tensor, Parameter), layout.name, *rest), vars(tensor) or None


def _state_of(tensor: Tensor) -> Any:
    """What users and subclasses have added, in the form that `pickle` restores by default."""
    attributes, slots = cast(Any, object.__getstate__(tensor))
    added = {name: value for name, value in slots.items() if name not in Tensor.__slots__}
    return (attributes, added) if added else attributes


def _copy_tensor(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    if not tensor.is_leaf:
        raise RuntimeError(
            "Only Tensors created explicitly by the user (graph leaves) support the deepcopy "
            "protocol; use .detach() or .clone()"
        )
    is_sparse = isinstance(tensor, SparseTensor)
    reduced = _reduce_sparse(cast(Any, tensor), 4) if is_sparse else _reduce_tensor(tensor, 4)
    twin: Tensor = copy._reconstruct(tensor, memo, *reduced)  # type: ignore[attr-defined]
    if not isinstance(tensor, Parameter):  # A copy of a model starts without gradients.
        twin.grad = copy.deepcopy(tensor.grad, memo)
    return twin


for _class in _KINDS:
    copyreg.pickle(_class, _reduce_constant)
for _owner, _name, _method in (
    (Storage, "__reduce__", _reduce_storage),
    (Storage, "__deepcopy__", _copy_storage),
    (Tensor, "__reduce_ex__", _reduce_tensor),
    (Tensor, "__getstate__", _state_of),
    (Tensor, "__deepcopy__", _copy_tensor),
    (SparseTensor, "__reduce_ex__", _reduce_sparse),
    (QuantizedTensor, "__reduce_ex__", _reduce_quantized),
    (QuantizedTensor, "__deepcopy__", None),  # So `copy` goes by way of the parts.
):
    setattr(_owner, _name, _method)
