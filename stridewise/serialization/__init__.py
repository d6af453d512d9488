"""Checkpoints: `save` writes safetensors files, and `load` also reads PyTorch's."""

from __future__ import annotations

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from typing import IO, Any

from stridewise.serialization import checksums, container, tree
from stridewise.serialization.storages import CorruptFile, MapLocation

__all__ = ["save", "load"]

File = str | os.PathLike[str] | IO[bytes]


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
    with _writing(f) as file:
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
    with _reading(f) as file:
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


@contextlib.contextmanager
def _reading(f: File) -> Iterator[IO[bytes]]:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(f, "rb")) if isinstance(f, (str, os.PathLike)) else f
        if isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
            raise TypeError(f"expected a path or a binary file, but got {type(f).__name__}")
        yield file if file.seekable() else io.BytesIO(file.read())


@contextlib.contextmanager
def _writing(f: File) -> Iterator[IO[bytes]]:
    if not isinstance(f, (str, os.PathLike)):
        if isinstance(f, io.TextIOBase) or not hasattr(f, "write"):
            raise TypeError(f"expected a path or a binary file, but got {type(f).__name__}")
        yield f
    elif os.path.exists(f) and not os.path.isfile(f):  # A pipe or a device cannot be replaced.
        with open(f, "wb") as file:
            yield file
    else:
        with _replacing(os.path.realpath(f)) as replacement:
            yield replacement


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[IO[bytes]]:
    """A new file beside `path`, which takes its place if nothing goes wrong."""
    folder, name = os.path.split(path)
    if not os.path.isdir(folder):
        raise RuntimeError(f"Parent directory {folder} does not exist.")
    partial = os.path.join(folder, f".{name[:50]}.{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                os.chmod(partial, stat.S_IMODE(os.stat(path).st_mode))
            yield file
            os.fsync(file.fileno())  # Or a power cut could keep the new name and lose the data.
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)
