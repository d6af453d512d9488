"""PyTorch's checkpoints: a zip with a pickle, `data.pkl`, and a member for each storage."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import math
import zipfile
import zlib
from typing import IO, Any

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.hints import Device, DType, Sequence, Size, Tensor
from stridewise.nn.parameter import Parameter
from stridewise.serialization.storages import (
    CorruptFile,
    MapLocation,
    blaming,
    counts,
    place,
    read_bytes,
    view_of,
)
from stridewise.serialization.tree import plain_dtype
from stridewise.serialization.unpickling import DataUnpickler, as_key

# PyTorch does not compress. This leaves room for a file that someone has zipped again.
MOST_EXPANSION = 20
STORAGE_DTYPES = {
    "Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32",
    "Long": "int64", "Half": "float16", "BFloat16": "bfloat16", "Float": "float32",
    "Double": "float64", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
}  # fmt: skip


@dataclasses.dataclass
class TypedStorage:
    data: Tensor
    dtype: DType


@dataclasses.dataclass
class NumpyDType:
    """Stands in for a NumPy dtype, whose own `__setstate__` would believe any field offsets."""

    dtype: np.dtype[Any]


def read(file: IO[bytes], size: int, map_location: MapLocation) -> Any:
    try:
        with blaming("its contents"), zipfile.ZipFile(file) as archive:
            return _Archive(archive, size, map_location).load()
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError) as error:
        raise CorruptFile(f"it is a truncated or damaged zip archive ({error})") from None


class _Archive:
    def __init__(self, archive: zipfile.ZipFile, size: int, map_location: MapLocation) -> None:
        self._archive, self._map_location = archive, map_location
        self._members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        self._storages: dict[str, Tensor] = {}
        if "data.pkl" not in self._members:
            raise CorruptFile("it is a zip archive, but not a PyTorch checkpoint: no data.pkl")
        if "constants.pkl" in self._members:
            raise CorruptFile("it is a TorchScript program, not a checkpoint")
        unpacked = sum(member.file_size for member in self._members.values())
        if unpacked > MOST_EXPANSION * size:
            raise CorruptFile(f"its {size} bytes claim to unpack to {unpacked}, as a zip bomb's do")
        # After `set_crc32_options(False)`, every CRC is zero. One zero among others is damage.
        if not any(member.CRC for member in archive.infolist()):
            for member in archive.infolist():
                del member.CRC  # `zipfile` checks a member only if it has one.

    def load(self) -> Any:
        if "byteorder" in self._members and self._read("byteorder").tobytes() != b"little":
            raise CorruptFile("its tensors are not little-endian")
        pickled = self._read("data.pkl").tobytes()
        return DataUnpickler(NAMES, self._storage, _set_state).load(pickled)

    def _read(self, name: str) -> Any:
        if name not in self._members:
            raise CorruptFile(f"the archive lacks its member {name}")
        member = self._members[name]
        is_encrypted = member.flag_bits & 1
        if is_encrypted or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise CorruptFile(f"its member {name} is encrypted or unusually compressed")
        with self._archive.open(member) as contents:
            return read_bytes(contents, member.file_size)

    def _storage(self, identifier: tuple[Any, ...]) -> TypedStorage:
        _, dtype, key, device, count = tuple.__iter__(identifier)
        name = "data/" + key
        if name not in self._storages:
            self._storages[name] = place(self._read(name), device, self._map_location)
        data = self._storages[name]
        if (claimed := counts([count], "storage sizes")[0] * dtype.itemsize) > len(data):
            raise CorruptFile(f"{name} should have {claimed} bytes, but has only {len(data)}")
        return TypedStorage(data, dtype)


def _tensor(
    storage: TypedStorage,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
    requires_grad: bool = False,
    hooks: object = None,
    flags: dict[str, bool] | None = None,
) -> Tensor:
    if not (isinstance(storage, TypedStorage) and isinstance(storage.dtype, DType)):
        raise CorruptFile("its pickle builds a tensor on something that is not a storage")
    if flags and any(dict.values(flags)):
        raise CorruptFile("it holds a lazily conjugated or negated tensor; save a clone() of it")
    tensor = view_of(storage.data, storage.dtype, shape, strides, offset)
    return tensor.requires_grad_(requires_grad)


def _tensor_of_dtype(storage: TypedStorage, *fields: Any) -> Tensor:
    return _tensor(dataclasses.replace(storage, dtype=fields[5]), *fields[:5], *fields[6:])


def _tensor_with_attributes(build: Any, kind: str, fields: Any, attributes: object) -> Any:
    if not any(build is builder for builder in (_tensor, _tensor_of_dtype, _meta_tensor)):
        raise CorruptFile("its pickle builds a tensor from something else")
    return build(*tuple.__iter__(fields))


def _meta_tensor(dtype: DType, shape: Size, strides: Size, requires_grad: bool) -> Tensor:
    return view_of(None, dtype, shape, strides).requires_grad_(requires_grad)


def _parameter(data: Tensor, requires_grad: bool, *hooks_and_attributes: object) -> Parameter:
    return Parameter(data, requires_grad)


def _numpy_scalar(dtype: NumpyDType, data: bytes) -> Any:
    _check_numpy_data(dtype, (), data)
    return np.frombuffer(data, dtype.dtype, count=1)[0]


def _check_numpy_data(dtype: object, shape: Sequence[int], data: object) -> None:
    if not (isinstance(dtype, NumpyDType) and isinstance(data, bytes)):
        raise CorruptFile("its pickle builds a NumPy value from something that is not bytes")
    if math.prod(counts(shape, "an array's sizes")) * dtype.dtype.itemsize != len(data):
        raise CorruptFile("the sizes of a NumPy array do not match its data")


def _set_state(target: Any, state: Any) -> None:
    if isinstance(target, (collections.OrderedDict, argparse.Namespace)):
        vars(target).update(dict.items(state))
    elif isinstance(target, NumpyDType):
        target.dtype = target.dtype.newbyteorder(state[1])
    elif isinstance(target, np.ndarray):
        _, shape, dtype, is_fortran, data = tuple.__iter__(state)
        _check_numpy_data(dtype, shape, data)
        target.__setstate__((1, shape, dtype.dtype, is_fortran, data))
    else:
        raise CorruptFile(f"its pickle sets the state of a {type(target).__name__}")


def _keys(items: list[Any] | None = None) -> list[Any]:
    return list(map(as_key, () if items is None else list.copy(items)))


# No constructor is given bare: from `tensor.expand(10**12)`, `set` or `Size` would never return.
BUILTINS: dict[str, Any] = {
    "set": lambda items=None: set(_keys(items)),
    "frozenset": lambda items=None: frozenset(_keys(items)),
    "complex": complex,
    "bytes": lambda: b"",
}
NUMPY: dict[str, Any] = {"scalar": _numpy_scalar, "_reconstruct": lambda *_: np.empty(0)}
NAMES: dict[str, Any] = {
    **{
        f"{module}.{name}": BUILTINS[name]
        for module in ("builtins", "__builtin__")
        for name in BUILTINS
    },
    **{
        f"numpy.{core}.multiarray.{name}": NUMPY[name]
        for core in ("core", "_core")
        for name in NUMPY
    },
    **{f"torch.{kind}Storage": dtypes.named(name) for kind, name in STORAGE_DTYPES.items()},
    **{f"torch.{dtype.name}": dtype for dtype in dtypes.ALL},
    "torch.storage.UntypedStorage": dtypes.uint8,
    "torch.Size": lambda sizes: Size(tuple.__iter__(sizes)),
    "torch.device": Device,
    "torch.Tensor": "Tensor",
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_of_dtype,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta_tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "collections.OrderedDict": lambda: collections.OrderedDict(),
    "collections.Counter": lambda counted: collections.Counter(dict.copy(counted)),
    "argparse.Namespace": lambda: argparse.Namespace(),
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin1"),
    "numpy.ndarray": "ndarray",
    "numpy.dtype": lambda name, *_: NumpyDType(plain_dtype(name)),
}
