"""Reading PyTorch's checkpoints: a zip with a pickle, `data.pkl`, and a member for each storage."""

from __future__ import annotations

import contextlib
import io
import itertools
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from stridewise.eager.hints import Tensor
from stridewise.eager.runtime.memory import Array
from stridewise.serialization import permissions, vocabulary
from stridewise.serialization.storages import (
    CorruptFile,
    MapLocation,
    blaming,
    counts,
    place,
    read_bytes,
)
from stridewise.serialization.unpickling import DataUnpickler, globals_in
from stridewise.serialization.vocabulary import LoadedStorage

# PyTorch does not compress. This leaves room for a file that someone has zipped again.
MOST_EXPANSION = 20
LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of two fields that follow it.

# The keywords for Python's own unpickler if the caller trusts the file, and otherwise None.
Trust = dict[str, Any] | None


def read(
    file: IO[bytes], size: int, mapped: Array | None, map_location: MapLocation, trust: Trust
) -> Any:
    archive, storages = _Archive(file, size), {}

    def storage(identifier: tuple[Any, ...]) -> LoadedStorage:
        _, dtype, key, device, count = tuple.__iter__(identifier)
        name = "data/" + key
        if name not in storages:
            storages[name] = place(archive.read(name, mapped), device, map_location)
        data: Tensor = storages[name]
        if (claimed := counts([count], "storage sizes")[0] * dtype.itemsize) > len(data):
            raise CorruptFile(f"{name} should have {claimed} bytes, but has only {len(data)}")
        return LoadedStorage(data, dtype)

    if "byteorder" in archive.members and archive.read("byteorder").tobytes() != b"little":
        raise CorruptFile("its tensors are not little-endian")
    return unpickle(archive.read("data.pkl").tobytes(), storage, trust)


def unpickle(pickled: bytes, load_storage: Callable[[Any], Any], trust: Trust) -> Any:
    if trust is not None:
        return _TrustingUnpickler(pickled, load_storage, trust).load()
    allowed = permissions.by_name()

    def look_up(module: str, name: str) -> Any:
        if (found := vocabulary.permitted(module, name, allowed)) is None:
            raise pickle.UnpicklingError(
                f"the file needs `{'.'.join(vocabulary.modern(module, name))}`, but only tensors "
                "and plain values are loaded, so that no code from a file runs; save a "
                "state_dict() instead, or allow it with serialization.safe_globals, or if you "
                "trust the file, pass weights_only=False"
            )
        return found

    classes = {each for each in allowed.values() if isinstance(each, type)}
    with blaming("its contents"):
        return DataUnpickler(look_up, classes, load_storage, vocabulary.set_state).load(pickled)


def value_pickle(file: IO[bytes], size: int) -> bytes:
    return bytes(_Archive(file, size).read("data.pkl"))


def unsafe_globals(pickled: bytes) -> list[str]:
    allowed = permissions.by_name()
    with blaming("its contents"):
        refused = [at for at in globals_in(pickled) if vocabulary.permitted(*at, allowed) is None]
    return sorted({".".join(vocabulary.modern(*each)) for each in refused})


class _TrustingUnpickler(pickle.Unpickler):
    def __init__(
        self, pickled: bytes, load_storage: Callable[[Any], Any], options: dict[str, Any]
    ) -> None:
        super().__init__(io.BytesIO(pickled), **{"encoding": "utf-8", **options})
        self._load_storage = load_storage

    def persistent_load(self, identifier: Any) -> Any:
        return self._load_storage(identifier)

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "torch":
            return vocabulary.counterpart(module, name)
        return super().find_class(module, name)


@contextlib.contextmanager
def _blaming_the_archive() -> Iterator[None]:
    try:
        with blaming("its contents"):
            yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError) as error:
        raise CorruptFile(f"it is a truncated or damaged zip archive ({error})") from None


class _Archive:
    @_blaming_the_archive()
    def __init__(self, file: IO[bytes], size: int) -> None:
        self._zip = zipfile.ZipFile(file)
        listed = self._zip.infolist()
        self.members = {each.filename.partition("/")[2]: each for each in listed}
        if "data.pkl" not in self.members:
            raise CorruptFile("it is a zip archive, but not a PyTorch checkpoint: no data.pkl")
        if "constants.pkl" in self.members:
            raise CorruptFile("it is a TorchScript program, not a checkpoint")
        unpacked = sum(member.file_size for member in self.members.values())
        if unpacked > MOST_EXPANSION * size:
            raise CorruptFile(f"its {size} bytes claim to unpack to {unpacked}, as a zip bomb's do")
        # After `set_crc32_options(False)`, every CRC is zero. One zero among others is damage.
        if not any(member.CRC for member in listed):
            for member in listed:
                del member.CRC  # `zipfile` checks a member only if it has one.
        starts = sorted(member.header_offset for member in listed)
        self._ends = dict(itertools.pairwise([*starts, size]))

    @_blaming_the_archive()
    def read(self, name: str, mapped: Array | None = None) -> Array:
        """A member's bytes: where it can be, a part of the mapped file."""
        if name not in self.members:
            raise CorruptFile(f"the archive lacks its member {name}")
        member = self.members[name]
        is_encrypted = member.flag_bits & 1
        if is_encrypted or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise CorruptFile(f"its member {name} is encrypted or unusually compressed")
        with self._zip.open(member) as contents:  # This checks the member's header.
            if mapped is None or member.compress_type != zipfile.ZIP_STORED:
                return read_bytes(contents, member.file_size)
        lengths = LOCAL_HEADER.unpack_from(mapped, member.header_offset)
        start = member.header_offset + LOCAL_HEADER.size + sum(lengths)
        if start + member.file_size > self._ends[member.header_offset]:
            raise CorruptFile(f"its member {name} reaches beyond its place in the archive")
        return mapped[start : start + member.file_size]
