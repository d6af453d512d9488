"""Storages over files that are mapped into memory: privately, or shared with other processes."""

from __future__ import annotations

import importlib
import os
import threading
import weakref
from typing import Any

import numpy as np

from stridewise.eager.core.devices import CPU
from stridewise.eager.core.storage import Storage
from stridewise.eager.runtime import platform
from stridewise.eager.runtime.sharing import SharedMemory, Window


class Mapping:
    """The first bytes of a file. Writes to a private mapping never reach the file."""

    def __init__(self, descriptor: int, nbytes: int, is_shared: bool, filename: str | None) -> None:
        self.nbytes, self.is_shared, self.filename = nbytes, is_shared, filename
        try:
            address, unmap = platform.map_file(descriptor, nbytes, is_shared)
        except OSError as error:
            message = f"cannot map {nbytes} bytes: {error.strerror}"
            raise OSError(error.errno, message, filename) from None
        weakref.finalize(self, unmap).atexit = False
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
        }

    def storage(self, start: int = 0, stop: int | None = None) -> Storage:
        """A storage over bytes that no other storage has; for one that may, see `Region.part`."""
        return Region(self, start, self.nbytes if stop is None else stop).storage()


class Region(SharedMemory):
    """A storage's part of a mapping. A private one that nothing overlaps is as good as our own."""

    def __init__(self, mapping: Mapping, start: int, stop: int) -> None:
        super().__init__()
        self.mapping, self.start, self.stop = mapping, start, stop
        # The regions that were cut from one another, for as long as their bytes can be reached.
        self._family: weakref.WeakKeyDictionary[Window, Region] = weakref.WeakKeyDictionary()

    def is_live(self) -> bool:
        return self.mapping.is_shared or bool(self.lent)

    def storage(self) -> Storage:
        nbytes = self.stop - self.start
        window = Window(np.asarray(self.mapping)[self.start : self.stop], nbytes, False)
        with _CUTTING:
            for other_window, other in self._family.items():
                if other.start < self.stop and self.start < other.stop:
                    other.lent.add(window)
                    self.lent.add(other_window)
            self._family[window] = self
        storage = Storage(np.asarray(window), nbytes, CPU)
        storage.sharing = self
        return storage

    def part(self, start: int, stop: int) -> Storage:
        """A storage over some of these bytes."""
        region = Region(self.mapping, self.start + start, self.start + stop)
        region._family = self._family
        return region.storage()


_CUTTING = threading.Lock()
platform.release_in_children(_CUTTING)


def mapping_of(storage: Storage) -> Mapping | None:
    return storage.sharing.mapping if isinstance(storage.sharing, Region) else None


def is_shared(storage: Storage) -> bool:
    mapping = mapping_of(storage)
    return mapping is not None and mapping.is_shared


def of_file(filename: str | os.PathLike[str], shared: bool, nbytes: int) -> Storage:
    """A file's first bytes. If it is shared, it is made or extended to have them."""
    if shared:  # So that it can be sent to other processes.
        importlib.import_module("stridewise.eager.runtime.transfer")
    if nbytes < 0:
        raise RuntimeError(f"cannot map a negative number of bytes: {nbytes}")
    try:
        descriptor = os.open(filename, os.O_RDWR | os.O_CREAT if shared else os.O_RDONLY, 0o600)
    except OSError as error:
        raise RuntimeError(f"unable to open file <{filename}>: {error.strerror}") from error
    try:
        if (size := os.fstat(descriptor).st_size) < nbytes:
            if not shared:
                raise RuntimeError(
                    f"file <{filename}> size <{size}> is smaller than the required mapping "
                    f"size <{nbytes}>"
                )
            os.ftruncate(descriptor, nbytes)
        name = os.path.abspath(filename) if shared else None
        return Mapping(descriptor, nbytes, shared, name).storage()
    finally:
        os.close(descriptor)
