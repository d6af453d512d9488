"""The format of PyTorch 1.5 and older, which many published weights still have.

It is five pickles: a magic number, a version, facts of the machine, the value, and the keys of its
storages. Then comes each storage: a count of elements, and their bytes.
"""

from __future__ import annotations

import pickletools
from typing import IO, Any

from stridewise.eager.hints import DType
from stridewise.eager.runtime import moving
from stridewise.eager.runtime.sharing import elements_of
from stridewise.serialization.pytorch import Trust, unpickle
from stridewise.serialization.storages import (
    CorruptFile,
    MapLocation,
    blaming,
    counts,
    place,
    read_bytes,
)
from stridewise.serialization.vocabulary import LoadedStorage

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C


def read(file: IO[bytes], size: int, map_location: MapLocation, trust: Trust) -> Any:
    end = file.tell() + size
    pickled = value_pickle(file)
    keys = _plain(file)
    found: dict[str, LoadedStorage] = {}
    available = end - file.tell()

    def storage(identifier: tuple[Any, ...]) -> Any:
        nonlocal available
        if identifier[0] == "module":  # A class, with its source for comparison.
            return identifier[1]
        _, dtype, key, device, count, view = tuple.__iter__(identifier)
        if view is not None or not isinstance(dtype, DType):
            raise CorruptFile("it holds a view of a storage, or one of an unknown type")
        if str.__str__(key) not in found:
            nbytes = counts([count], "storage sizes")[0] * dtype.itemsize
            if (available := available - nbytes) < 0:
                raise CorruptFile("it is truncated: its storages need more bytes than it has")
            blank = elements_of(moving.new_storage(nbytes)).zero_()._raw_array()
            found[key] = LoadedStorage(place(blank, device, map_location), dtype)
        return found[key]

    value = unpickle(pickled, storage, trust)
    with blaming("its list of storages"):
        if sorted(keys) != sorted(found):
            raise CorruptFile("its list of storages does not match its pickle")
    for key in keys:
        target = found[key]
        if int.from_bytes(file.read(8), "little") != len(target):
            raise CorruptFile(f"it is truncated, or its storage {key} has the wrong size")
        # By way of another handle, so that the tensors' versions stay as they are.
        elements_of(target._storage).copy_(place(read_bytes(file, target.nbytes()), "cpu", None))
    return value


def value_pickle(file: IO[bytes]) -> bytes:
    """Check the first three pickles, and read the fourth."""
    try:
        is_checkpoint = _plain(file) == MAGIC_NUMBER
    except Exception:
        is_checkpoint = False
    if is_checkpoint is not True:
        raise CorruptFile("it is a bare pickle, not a checkpoint")
    _plain(file)
    with blaming("its header"):
        if not _plain(file)["little_endian"]:
            raise CorruptFile("its tensors are not little-endian")
    return _next_pickle(file)


def _plain(file: IO[bytes]) -> Any:
    return unpickle(_next_pickle(file), lambda identifier: None, None)


def _next_pickle(file: IO[bytes]) -> bytes:
    start = file.tell()
    with blaming("a pickle in it"):
        for _ in pickletools.genops(file):
            pass
    length = file.tell() - start
    file.seek(start)
    return file.read(length)
