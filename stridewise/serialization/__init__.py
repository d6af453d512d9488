"""Checkpoints: `save` writes safetensors files, and `load` also reads PyTorch's."""

from __future__ import annotations

import os
from typing import IO, Any

from stridewise.serialization import checksums, container, tree
from stridewise.serialization.files import File as File, reading, writing
from stridewise.serialization.storages import CorruptFile, MapLocation

__all__ = ["save", "load"]

_reading, _writing = reading, writing


def save(
    obj: object,
    f: File,
    pickle_module: None = None,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
) -> None:
    """Write tensors and plain values, nested in any way, to a path or a binary file object.

    A file at the path is replaced only once the new one is whole. The last two arguments choose
    among PyTorch's formats, and change nothing here.
    """
    _refuse_pickle_module(pickle_module)
    metadata, arrays = tree.flatten(obj)
    entries = container.entries_of(arrays)
    sealed = checksums.sealed(metadata, entries)
    header, contents = container.lay_out_entries(sealed, entries)
    with writing(f) as file:
        for part in (header, *contents):
            container.write_all(file, part)
        file.flush()
        if checksums.sealed(metadata, entries) != sealed:  # Or only `load` would find out.
            raise RuntimeError("a tensor changed while it was being saved; save a clone() of it")


def load(
    f: File,
    map_location: MapLocation = None,
    pickle_module: None = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
) -> Any:
    """Read what `save` wrote, a plain safetensors file, or PyTorch's zip format.

    No code from the file ever runs, whatever `weights_only` says. `mmap` is only a hint.
    """
    _refuse_pickle_module(pickle_module)
    is_path = isinstance(f, (str, os.PathLike))
    with reading(f) as file:
        try:
            return _read(file, map_location, is_path)
        except CorruptFile as error:
            name = repr(os.fspath(f)) if isinstance(f, os.PathLike | str) else "the file"
            raise RuntimeError(f"cannot load {name}: {error}") from None


def _read(file: IO[bytes], map_location: MapLocation, is_whole_file: bool) -> Any:
    start = file.tell()
    size = file.seek(0, os.SEEK_END) - start
    file.seek(start)
    opening = file.read(9)
    file.seek(start)
    if opening[8:] == b"{":
        metadata, entries = container.read(file, size, is_whole_file)
        value = tree.rebuild(metadata, entries, map_location)
        checksums.verify(metadata, entries)  # Last, since the other checks name causes better.
        return value
    if opening.startswith(b"PK\x03\x04"):
        from stridewise.serialization import pytorch  # It imports `zipfile`, which is slow.

        return pytorch.read(file, size, map_location)
    if len(opening) < 9:
        raise CorruptFile(f"it is empty or truncated: it has only {size} bytes")
    if opening.startswith(b"\x80"):
        raise CorruptFile("it is a bare pickle, or in the format of PyTorch 1.5 and older")
    raise CorruptFile(f"it is not a checkpoint in a known format: it starts with {opening!r}")


def _refuse_pickle_module(pickle_module: object) -> None:
    if pickle_module is not None:
        raise NotImplementedError("pickle_module is not supported: checkpoints hold no code")
