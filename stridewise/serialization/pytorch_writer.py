"""Writing PyTorch's checkpoints, with its names for tensors, but without importing it."""

from __future__ import annotations

import dataclasses
import functools
import io
import pickle
import struct
import zipfile
import zlib
from collections import OrderedDict
from typing import IO, Any, NoReturn

from stridewise.eager.core import dtypes, overrides
from stridewise.eager.core.storage import Storage
from stridewise.eager.hints import Device, DType, Layout, MemoryFormat, Size, Tensor
from stridewise.eager.ops.python.placement import TypedStorage
from stridewise.eager.ops.quantized.grids import QScheme
from stridewise.eager.ops.quantized.tensor import QuantizedTensor, unsupported
from stridewise.eager.ops.sparse.constructors import disassemble
from stridewise.eager.ops.sparse.tensor import SparseTensor
from stridewise.eager.runtime.memory import ALIGNMENT, Array
from stridewise.eager.runtime.sharing import elements_of
from stridewise.nn.parameter import Buffer, Parameter
from stridewise.serialization.container import write_all
from stridewise.serialization.storages import CHUNK_BYTES, changed_while_saved, values_of
from stridewise.serialization.vocabulary import STORAGE_DTYPES

STORAGE_CLASSES = {dtypes.named(name): f"{kind}Storage" for kind, name in STORAGE_DTYPES.items()}
PADDING = struct.Struct("<2sH")  # A field of a member's header: a tag, and the length of the rest.

Reduced = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class _Name:
    """A global of PyTorch's."""

    module: str
    name: str

    def __call__(self) -> NoReturn:
        raise TypeError("it is callable only since `pickle` insists")


_name = functools.cache(_Name)  # One object for each, so that the pickle spells it once.


class Checkpoint:
    """A value that has been pickled, so that whatever cannot be has failed before any writing."""

    def __init__(self, value: object, protocol: int) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file, protocol)
        pickler.dump(value)
        self._pickled, self._storages = file.getvalue(), list(pickler.storages)

    def write(self, file: IO[bytes]) -> None:
        stream = _Stream(file)
        with zipfile.ZipFile(stream, "w") as archive:  # type: ignore[call-overload]
            _add(archive, stream, "data.pkl", self._pickled)
            _add(archive, stream, "byteorder", b"little")
            for key, storage in enumerate(self._storages):
                _add(archive, stream, f"data/{key}", values_of(elements_of(storage)))
            _add(archive, stream, "version", b"3\n")


class _Stream:
    """A file that cannot seek, and counts from the archive's start."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._written, self.flush = file, 0, file.flush

    def write(self, data: bytes) -> int:
        write_all(self._file, data)
        self._written += len(data)
        return len(data)

    def tell(self) -> int:
        return self._written


def _add(archive: zipfile.ZipFile, stream: _Stream, name: str, data: Array | bytes) -> None:
    """A member whose bytes are aligned, so that it can be mapped."""
    member, contents = zipfile.ZipInfo(f"archive/{name}"), memoryview(data)
    is_large = len(contents) > zipfile.ZIP64_LIMIT // 2
    member.CRC = 0
    gap = -(stream.tell() + len(member.FileHeader(is_large)) + PADDING.size) % ALIGNMENT
    member.extra = PADDING.pack(b"FB", gap) + bytes(gap)
    with archive.open(member, "w", force_zip64=is_large) as target:
        for start in range(0, len(contents), CHUNK_BYTES):
            target.write(contents[start : start + CHUNK_BYTES].tobytes())
    if zlib.crc32(contents) != member.CRC:
        raise changed_while_saved()


class _Pickler(pickle._Pickler):
    """It is Python's pickler in Python: the one in C imports every name that it writes."""

    def __init__(self, file: IO[bytes], protocol: int) -> None:
        super().__init__(file, protocol)
        # Each has a key, and keeps the dtype of its first tensor.
        self.storages: dict[Storage, tuple[str, DType | None]] = {}

    def persistent_id(self, obj: Any) -> Reduced | None:
        if not isinstance(obj, (Storage, TypedStorage)) or obj.device.type == "meta":
            return None
        storage = obj._storage if isinstance(obj, TypedStorage) else obj
        key, dtype = self._entry(storage, getattr(obj, "dtype", None))
        if dtype is None:
            kind, count = _name("torch.storage", "UntypedStorage"), storage.nbytes()
        else:
            kind, count = _name("torch", STORAGE_CLASSES[dtype]), storage.nbytes() // dtype.itemsize
        return "storage", kind, key, str(storage.device), count

    def _entry(self, storage: Storage, dtype: DType | None) -> tuple[str, DType | None]:
        is_typed = dtype in STORAGE_CLASSES and not storage.nbytes() % dtype.itemsize
        entry = str(len(self.storages)), dtype if is_typed else None
        return self.storages.setdefault(storage, entry)

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if type(obj) in (DType, MemoryFormat, QScheme):
            obj = _name("torch", obj.name)
        elif obj is Tensor:
            obj = _name("torch", "Tensor")
        this: Any = self  # What is used here has no stubs.
        if type(obj) is _Name and id(obj) not in this.memo:
            this.write(pickle.GLOBAL + f"{obj.module}\n{obj.name}\n".encode())
            this.memoize(obj)
        else:
            super().save(obj, save_persistent_id)  # type: ignore[misc]

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is Size:
            return _name("torch", "Size"), (tuple(obj),)
        if kind is Device:
            return _name("torch", "device"), (str(obj),)
        if kind is Layout:
            return _name("torch.serialization", "_get_layout"), (f"torch.{obj.name}",)
        if kind is QuantizedTensor:
            return _with_class(self._reduce_quantized(obj), Tensor, vars(obj))
        if isinstance(obj, SparseTensor):
            return self._reduce_sparse(obj)
        if issubclass(kind, Tensor) and kind.__reduce_ex__ is Tensor.__reduce_ex__:
            with overrides.suspended():
                return self._reduce_tensor(obj)
        return NotImplemented

    def _reduce_tensor(self, tensor: Tensor) -> Reduced:
        kind = type(tensor)
        state = None if kind is Buffer else tensor.__getstate__()
        if kind is Parameter:
            return _reduce_parameter(tensor, state)
        return _with_class(self._reduce_plain(tensor), Tensor if kind is Buffer else kind, state)

    def _reduce_quantized(self, tensor: QuantizedTensor) -> Reduced:
        if tensor.is_meta:
            raise unsupported("saving from the meta device in PyTorch's format")
        levels, (scale, zero_point, axis) = tensor._levels, tensor._grid
        if axis is None:
            grid: Reduced = QScheme.per_tensor_affine, scale.item(), zero_point.item()
        else:  # PyTorch tells the two schemes apart by the zero points.
            grid = QScheme.per_channel_affine, scale.contiguous(), zero_point.contiguous(), axis
        storage, offset = TypedStorage(levels._storage, tensor.dtype), levels._offset
        layout = offset if levels.numel() else 0, levels._spec.shape, levels._spec.strides
        build = _name("torch._utils", "_rebuild_qtensor")
        return build, (storage, *layout, grid, False, OrderedDict())

    def _reduce_sparse(self, tensor: SparseTensor) -> Reduced:
        state = None if isinstance(tensor, Buffer) else vars(tensor)
        if isinstance(tensor, Parameter):
            return _reduce_parameter(tensor, state)
        layout, shape, is_coalesced, *parts = disassemble(tensor)
        fields = *parts, Size(shape), *([is_coalesced] if tensor.is_sparse else [])
        plain = _name("torch._utils", "_rebuild_sparse_tensor"), (layout, fields)
        return _with_class(plain, Tensor, state)

    def _reduce_plain(self, tensor: Tensor) -> Reduced:
        spec, storage = tensor._spec, tensor._storage
        layout = spec.shape, spec.strides, tensor.requires_grad
        if tensor.is_meta:
            return _name("torch._utils", "_rebuild_meta_tensor_no_storage"), (spec.dtype, *layout)
        fields: Reduced = storage, tensor._offset if spec.numel else 0, *layout, OrderedDict()
        if self._entry(storage, spec.dtype)[1] is spec.dtype:
            return _name("torch._utils", "_rebuild_tensor_v2"), fields
        return _name("torch._utils", "_rebuild_tensor_v3"), (*fields, spec.dtype)


def _reduce_parameter(parameter: Tensor, state: object) -> Reduced:
    fields: Reduced = parameter.detach(), parameter.requires_grad, OrderedDict()
    if state:
        return _name("torch._utils", "_rebuild_parameter_with_state"), (*fields, state)
    return _name("torch._utils", "_rebuild_parameter"), fields


def _with_class(plain: Reduced, kind: type, state: object) -> Reduced:
    """What rebuilds a plain tensor, and then gives it any subclass and attributes."""
    if kind is Tensor and not state:
        return plain
    build, arguments = plain
    return _name("torch._tensor", "_rebuild_from_type_v2"), (build, kind, arguments, state)
