"""Checkpoints: safetensors files and PyTorch's."""

from __future__ import annotations

import os
import pickle
import typing
from collections.abc import Callable
from typing import IO, Any

from stridewise.eager.runtime.memory import Array
from stridewise.serialization import checksums, container, defaults, files, tree
from stridewise.serialization.files import File
from stridewise.serialization.permissions import (
    add_safe_globals,
    clear_safe_globals,
    get_safe_globals,
    safe_globals,
)
from stridewise.serialization.storages import CorruptFile, MapLocation, changed_while_saved

# The modules for PyTorch's formats are imported when they are needed, since `zipfile` is slow.

__all__ = [
    "add_safe_globals", "clear_safe_globals", "get_safe_globals",
    "get_unsafe_globals_in_checkpoint", "load", "safe_globals", "save",
]  # fmt: skip


def save(
    obj: object,
    f: File,
    pickle_module: Any = None,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    *,
    format: defaults.Format | None = None,
) -> None:
    """Write a value to a path or a binary file object.

    The `format` is "safetensors", which holds tensors and plain values, nested in any way, or
    "pytorch", which `torch.load` reads and which holds whatever can be pickled. By default it is
    the first, unless the value needs the second. A file at the path is replaced only once the new
    one is whole.
    """
    _refuse_pickle_module(pickle_module)
    if format not in (None, *typing.get_args(defaults.Format)):
        raise ValueError(f"format must be 'safetensors' or 'pytorch', not {format!r}")
    write = None
    if (format or defaults.format) == "safetensors":
        try:
            write = _safetensors_writer(obj)
        except tree.NotPlainData:
            if format is not None:
                raise
    if write is None:
        from stridewise.serialization.pytorch_writer import Checkpoint

        write = Checkpoint(obj, pickle_protocol).write
    with files.writing(f) as file:
        write(file)


def _safetensors_writer(obj: object) -> Callable[[IO[bytes]], None]:
    metadata, arrays = tree.flatten(obj)
    entries = container.entries_of(arrays)
    sealed = checksums.sealed(metadata, entries)
    header, contents = container.lay_out_entries(sealed, entries)

    def write(file: IO[bytes]) -> None:
        for part in (header, *contents):
            container.write_all(file, part)
        file.flush()
        if checksums.sealed(metadata, entries) != sealed:  # Or only `load` would find out.
            raise changed_while_saved()

    return write


def load(
    f: File,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Read what `save` wrote, a plain safetensors file, or a checkpoint of PyTorch's.

    Only code that `safe_globals` allows can run, unless `weights_only` is False: pass that only
    for a file that you trust. With `mmap`, the tensors of a file at a path are read as they are
    used, and their checksums are not checked. Writes to them never change the file.
    """
    _refuse_pickle_module(pickle_module)
    if unknown := pickle_load_args.keys() - {"encoding", "errors", "fix_imports"}:
        raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
    is_path = isinstance(f, (str, os.PathLike))
    trust = pickle_load_args if weights_only is False else None
    with files.loading(f) as (file, size, opening):
        kind = _kind_of(opening)
        if kind == "pickles":
            from stridewise.serialization import pytorch_legacy

            return pytorch_legacy.read(file, size, map_location, trust)
        mapped = files.mapped(file, size) if mmap and is_path else None
        if kind == "zip":
            from stridewise.serialization import pytorch

            return pytorch.read(file, size, mapped, map_location, trust)
        return _read_safetensors(file, size, mapped, map_location, is_path)


def _read_safetensors(
    file: IO[bytes], size: int, mapped: Array | None, map_location: MapLocation, is_whole: bool
) -> Any:
    metadata, entries = container.read(file, size, is_whole, mapped)
    value = tree.rebuild(metadata, entries, map_location)
    # Last, since the other checks name causes better.
    checksums.verify(metadata, entries, with_data=mapped is None)
    return value


def get_unsafe_globals_in_checkpoint(f: File) -> list[str]:
    """The classes and functions that a file names, and that `load` would now refuse."""
    from stridewise.serialization import pytorch, pytorch_legacy

    with files.loading(f) as (file, size, opening):
        kind = _kind_of(opening)
        if kind == "safetensors":
            return []
        pickled = (
            pytorch.value_pickle(file, size) if kind == "zip" else pytorch_legacy.value_pickle(file)
        )
        return pytorch.unsafe_globals(pickled)


def _kind_of(opening: bytes) -> str:
    if container.is_opening(opening):
        return "safetensors"
    if opening.startswith(b"PK\x03\x04"):
        return "zip"
    if len(opening) < 9:
        raise CorruptFile(f"it is empty or truncated: it has only {len(opening)} bytes")
    if opening.startswith(b"\x80"):
        return "pickles"
    raise CorruptFile(f"it is not a checkpoint in a known format: it starts with {opening!r}")


def _refuse_pickle_module(pickle_module: object) -> None:
    if pickle_module not in (None, pickle):
        raise NotImplementedError("no pickle_module is supported but Python's own `pickle`")
