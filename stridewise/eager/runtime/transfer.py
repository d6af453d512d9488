"""Shared memory: making it, and handing it to other processes.

Importing this, which is slow, teaches `multiprocessing` to send a shared storage as a handle.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import weakref
from multiprocessing import reduction, resource_tracker, util
from typing import Any

from stridewise.eager.core.storage import Storage
from stridewise.eager.runtime import platform
from stridewise.eager.runtime.mappings import Mapping, Region, is_shared

FOLDER = "/dev/shm"
STRATEGIES = {"file_descriptor", "file_system"} if os.path.isdir(FOLDER) else {"file_descriptor"}
AFTER_QUEUES = -20  # A process that exits first sends what is in its queues, at priority -5.

strategy = "file_descriptor"
# By device and inode, so that memory which comes again is not mapped again.
_known: weakref.WeakValueDictionary[tuple[int, int], SharedFile] = weakref.WeakValueDictionary()

Reduced = tuple[Any, ...]


class SharedFile(Mapping):
    """Memory that lasts for as long as a process or a message holds a descriptor or a name of it.

    Each holder has a name of its own, a hard link, so the kernel does the counting.
    """

    def __init__(self, descriptor: int, nbytes: int, link: str | None) -> None:
        super().__init__(descriptor, nbytes, is_shared=True, filename=None)
        self.link = link
        if link is None:
            self.descriptor = os.dup(descriptor)
            weakref.finalize(self, os.close, self.descriptor).atexit = False
        else:  # This also runs when a child exits, and never in a fork of the owner.
            util.Finalize(self, _unlink, (link,), exitpriority=AFTER_QUEUES)

    def __reduce__(self) -> Reduced:
        if self.link is None:
            return _receive_descriptor, (platform.sendable(self.descriptor), self.nbytes)
        os.link(self.link, link := _new_link())
        return _receive_link, (link, self.nbytes)


def new_shared(nbytes: int) -> Storage:
    """Zeros that processes can share."""
    link = _new_link() if strategy == "file_system" else None
    if link is not None:
        descriptor = os.open(link, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    elif hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("stridewise")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        if link is None:
            os.ftruncate(descriptor, max(nbytes, 1))
        else:  # The folder is often small, and a page that does not fit would kill the process.
            os.posix_fallocate(descriptor, 0, max(nbytes, 1))
    except OSError as error:
        _release(descriptor, link)
        raise RuntimeError(f"cannot allocate {nbytes} bytes of shared memory: {error}") from None
    return _adopt(descriptor, nbytes, link).storage()


def reduce_storage(storage: Storage) -> Any:
    """A handle on a storage that is shared, and a copy of any other."""
    region = storage.sharing
    if not (isinstance(region, Region) and is_shared(storage) and storage.nbytes()):
        return storage.__reduce__()
    return Mapping.storage, (region.mapping, region.start, region.stop)


def _reduce_named_file(mapping: Mapping) -> Reduced:
    return _receive_file, (mapping.filename, mapping.nbytes)


def _receive_file(filename: str, nbytes: int) -> Mapping:
    with open(filename, "r+b") as file:
        if os.fstat(file.fileno()).st_size < nbytes:
            raise RuntimeError(f"{filename} no longer has the {nbytes} bytes that were shared")
        return Mapping(file.fileno(), nbytes, is_shared=True, filename=filename)


def _receive_descriptor(handle: Any, nbytes: int) -> SharedFile:
    try:
        descriptor = platform.received(handle)
    except (ConnectionError, EOFError, FileNotFoundError, ProcessLookupError) as error:
        raise RuntimeError(
            "cannot receive a shared tensor, since the process that sent it has ended; keep that "
            "alive until then, or use set_sharing_strategy('file_system')"
        ) from error
    return _adopt(descriptor, nbytes, None)


def _receive_link(link: str, nbytes: int) -> SharedFile:
    return _adopt(os.open(link, os.O_RDWR), nbytes, link)


def _adopt(descriptor: int, nbytes: int, link: str | None) -> SharedFile:
    """Map a file, and take over its descriptor and its name."""
    try:
        status = os.fstat(descriptor)
        key = status.st_dev, status.st_ino
        if link is not None or (file := _known.get(key)) is None:
            file, link = SharedFile(descriptor, nbytes, link), None
            _known[key] = file
        return file
    finally:
        _release(descriptor, link)


def _release(descriptor: int, link: str | None) -> None:
    os.close(descriptor)
    if link is not None:
        _unlink(link)


def _new_link() -> str:
    """A name that the standard library's tracker removes if its owner is killed."""
    name = f"/stridewise_{os.urandom(12).hex()}"
    resource_tracker.register(name, "shared_memory")
    return FOLDER + name


def _unlink(link: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(link)
    resource_tracker.unregister(link.removeprefix(FOLDER), "shared_memory")


reduction.ForkingPickler.register(Storage, reduce_storage)
reduction.ForkingPickler.register(Mapping, _reduce_named_file)
