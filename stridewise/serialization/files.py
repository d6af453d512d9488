"""Opening what `save` and `load` are given: a path, or a binary file object."""

from __future__ import annotations

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from typing import IO

import numpy as np

from stridewise.eager.runtime.mappings import Mapping
from stridewise.eager.runtime.memory import Array
from stridewise.serialization.storages import CorruptFile

File = str | os.PathLike[str] | IO[bytes]


@contextlib.contextmanager
def _reading(f: File) -> Iterator[IO[bytes]]:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(f, "rb")) if isinstance(f, (str, os.PathLike)) else f
        if isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
            raise TypeError(f"expected a path or a binary file, but got {type(f).__name__}")
        yield file if file.seekable() else io.BytesIO(file.read())


@contextlib.contextmanager
def loading(f: File) -> Iterator[tuple[IO[bytes], int, bytes]]:
    """A file, how many bytes remain, and the first nine. Its faults are reported with its name."""
    with _reading(f) as file:
        start = file.tell()
        size = file.seek(0, os.SEEK_END) - start
        file.seek(start)
        opening = file.read(9)
        file.seek(start)
        try:
            yield file, size, opening
        except CorruptFile as error:
            name = repr(os.fspath(f)) if isinstance(f, os.PathLike | str) else "the file"
            raise RuntimeError(f"cannot load {name}: {error}") from None


def mapped(file: IO[bytes], size: int) -> Array | None:
    """An open file's bytes, as a private mapping. None for a pipe, which `loading` has read."""
    if isinstance(file, io.BytesIO):
        return None
    return np.asarray(Mapping(file.fileno(), size, is_shared=False, filename=None))


@contextlib.contextmanager
def writing(f: File) -> Iterator[IO[bytes]]:
    if not isinstance(f, (str, os.PathLike)):
        if isinstance(f, io.TextIOBase) or not hasattr(f, "write"):
            raise TypeError(f"expected a path or a binary file, but got {type(f).__name__}")
        yield f
    elif os.path.exists(f) and not os.path.isfile(f):  # A pipe or a device cannot be replaced.
        with open(f, "wb") as file:
            yield file
    else:
        with replacing(os.path.realpath(f)) as replacement:
            yield replacement


@contextlib.contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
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
            file.flush()
            os.fsync(file.fileno())  # Or a power cut could keep the new name and lose the data.
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)
