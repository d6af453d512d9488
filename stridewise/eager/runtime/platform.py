"""What differs between Linux, macOS and Windows: forks, threads, cores, memory and files."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

# Without it, Linux refuses a private mapping that would not fit in memory if it were all written.
MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
MAP_FAILED = ctypes.c_void_p(-1).value
ATTRIBUTE_WORDS = 16  # More than any `pthread_attr_t` needs.
STACK_SIZE_IS_A_RESERVATION = 0x10000  # Or Windows commits the whole stack at once.
AT_HWCAP = 16
HWCAP_BITS = {"lse": 8, "fullfp16": 9, "dotprod": 20}  # On aarch64 Linux, by LLVM's names.


# The system's libraries.


@functools.cache
def _system_library() -> Any:
    """The C library, or on Windows kernel32."""
    if sys.platform == "win32":
        return ctypes.WinDLL("kernel32", use_last_error=True)
    return ctypes.CDLL(None, use_errno=True)


def _function(name: str, result: Any, *parameters: Any) -> Any:
    function = _system_library()[name]
    function.restype, function.argtypes = result, parameters
    return function


class SystemCalls(NamedTuple):
    """The names under which generated code finds what it needs of a system."""

    lock: str
    unlock: str
    wait: str  # It takes a condition, its lock, and then `wait_options`.
    wake_all: str
    give_way: str
    wait_options: tuple[int, ...] = ()
    monotonic_clock: int | None = None  # For `clock_gettime`, if there is that.
    has_lgamma_r: bool = True


_POSIX = SystemCalls(
    "pthread_mutex_lock", "pthread_mutex_unlock", "pthread_cond_wait", "pthread_cond_broadcast",
    "sched_yield",
)  # fmt: skip
# By the word for the system in LLVM's triples.
SYSTEM_CALLS = {
    "linux": _POSIX._replace(monotonic_clock=1),
    "apple": _POSIX._replace(monotonic_clock=6),
    "windows": SystemCalls(
        "AcquireSRWLockExclusive", "ReleaseSRWLockExclusive", "SleepConditionVariableSRW",
        "WakeAllConditionVariable", "SwitchToThread", wait_options=(-1, 0), has_lgamma_r=False,
    ),
}  # fmt: skip


# Processes and threads.


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there are forks."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


# The reentrant ones among the locks below. They last as long as the process.
LASTING_LOCKS: list[Any] = []


def release_in_children(lock: Any) -> None:
    """The child of a fork must not inherit a lock from a thread that it does not have."""
    if hasattr(lock, "_is_owned"):
        LASTING_LOCKS.append(lock)
    at_fork(after_in_child=lambda: lock._at_fork_reinit())


def hold_across_forks(lock: Any) -> None:
    """For a lock whose data a child could not use if it were half changed."""
    LASTING_LOCKS.append(lock)
    at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def creator_test() -> Callable[[], bool]:
    """In a child of `multiprocessing`, a test of whether the process that made it still lives."""
    import multiprocessing

    creator: Any = multiprocessing.parent_process()
    if sys.platform == "win32":
        return lambda: creator.is_alive()
    # Neither test is enough: the parent may be a fork server, which outlives the creator, and the
    # pipe that `is_alive` watches stays open while any fork of the creator has it.
    parent = os.getppid()
    return lambda: creator.is_alive() and os.getppid() == parent


def prepare_lock(lock: int, condition: int) -> None:
    """Make a native lock and a condition of the zeros at two addresses."""
    if sys.platform != "win32":  # There, zeros are all that they need.
        _system_library().pthread_mutex_init(ctypes.c_void_p(lock), None)
        _system_library().pthread_cond_init(ctypes.c_void_p(condition), None)


def start_thread(function: int, argument: int, stack_bytes: int) -> bool:
    """Run native code on a thread that Python does not know of. False if the system refuses."""
    library, size = _system_library(), ctypes.c_size_t(stack_bytes)
    work = ctypes.c_void_p(function), ctypes.c_void_p(argument)
    if sys.platform == "win32":
        create = library["CreateThread"]
        create.restype = ctypes.c_void_p
        if handle := create(None, size, *work, STACK_SIZE_IS_A_RESERVATION, None):
            library.CloseHandle(ctypes.c_void_p(handle))
        return bool(handle)
    attributes = (ctypes.c_int64 * ATTRIBUTE_WORDS)()
    library.pthread_attr_init(attributes)
    library.pthread_attr_setstacksize(attributes, size)
    failure = library.pthread_create(ctypes.byref(ctypes.c_void_p()), attributes, *work)
    library.pthread_attr_destroy(attributes)
    return not failure


def give_way() -> None:
    """Let another thread or process have this core."""
    if sys.platform == "win32":
        _system_library().SwitchToThread()
    else:
        os.sched_yield()


# The machine.


def usable_cores() -> frozenset[int]:
    if sys.platform == "linux":
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def arm_features() -> dict[str, bool]:
    """Those of this aarch64 processor that LLVM does not always find by itself."""
    if sys.platform != "linux":
        return dict.fromkeys(HWCAP_BITS, True)  # Every Mac has them.
    bits = _function("getauxval", ctypes.c_ulong, ctypes.c_ulong)(AT_HWCAP)
    return {name: bool(bits >> at & 1) for name, at in HWCAP_BITS.items()}


def physical_memory() -> int:
    """In bytes."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # A `MEMORYSTATUSEX`: its own size, and then the total.
        if not _system_library().GlobalMemoryStatusEx(status):
            raise ctypes.WinError(ctypes.get_last_error())
        return int(status[1])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


# Files.


def map_file(descriptor: int, nbytes: int, is_shared: bool) -> tuple[int, Callable[[], object]]:
    """The address of a file's first bytes, which can be written, and what unmaps them."""
    length = max(nbytes, 1)
    if sys.platform == "win32":  # It cannot map an empty file.
        access = mmap.ACCESS_WRITE if is_shared else mmap.ACCESS_COPY
        view = mmap.mmap(descriptor if nbytes else -1, length, access=access)
        return ctypes.addressof(ctypes.c_char.from_buffer(view)), view.close
    # Python's own `mmap` would keep a descriptor open for as long as each mapping lives.
    span = ctypes.c_void_p, ctypes.c_size_t
    flags = mmap.MAP_SHARED if is_shared else mmap.MAP_PRIVATE | MAP_NORESERVE
    map_ = _function("mmap", ctypes.c_void_p, *span, *[ctypes.c_int] * 3, ctypes.c_int64)
    address = map_(None, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if address == MAP_FAILED:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return address, functools.partial(_function("munmap", ctypes.c_int, *span), address, length)


def sendable(descriptor: int) -> Any:
    """What can be pickled for one other process, which gives it to `received`."""
    from multiprocessing import reduction

    if sys.platform == "win32":
        import _winapi
        import msvcrt

        access = _winapi.FILE_GENERIC_READ | _winapi.FILE_GENERIC_WRITE
        return reduction.DupHandle(msvcrt.get_osfhandle(descriptor), access)
    return reduction.DupFd(descriptor)


def received(handle: Any) -> int:
    """This process's own descriptor of a file that was sent to it."""
    if sys.platform == "win32":
        import msvcrt

        try:
            return msvcrt.open_osfhandle(handle.detach(), os.O_RDWR)
        except OSError as error:  # The handle is taken from the sender, which must still be there.
            raise ProcessLookupError(str(error)) from error
    return int(handle.detach())


class PrivateFolder(NamedTuple):
    """A folder that no other user can write to."""

    path: str
    descriptor: int | None  # Files are reached through it, so the folder that was checked is used.

    def _path_of(self, name: str) -> str:
        return os.path.join(self.path, name) if self.descriptor is None else name

    def names(self) -> list[str]:
        return os.listdir(self.path if self.descriptor is None else self.descriptor)

    def open(self, name: str, mode: str) -> IO[bytes]:
        """It follows no link, and does not wait for a pipe's other end."""
        if sys.platform == "win32":
            if os.path.islink(self._path_of(name)):
                raise PermissionError(f"{name} is a link")
            return open(self._path_of(name), mode)

        def opener(path: str, flags: int) -> int:
            flags |= os.O_NOFOLLOW | os.O_NONBLOCK
            return os.open(path, flags, 0o600, dir_fd=self.descriptor)

        return open(name, mode, opener=opener)

    def touch(self, name: str) -> None:
        os.utime(self._path_of(name), dir_fd=self.descriptor)

    def rename(self, old: str, new: str) -> None:
        place = self.descriptor
        os.replace(self._path_of(old), self._path_of(new), src_dir_fd=place, dst_dir_fd=place)

    def remove(self, name: str) -> None:
        os.unlink(self._path_of(name), dir_fd=self.descriptor)

    def status(self, name: str) -> os.stat_result:
        return os.lstat(self._path_of(name), dir_fd=self.descriptor)


@contextlib.contextmanager
def private_folder(path: str) -> Iterator[PrivateFolder]:
    """Raises `PermissionError` unless the folder is the user's alone."""
    if sys.platform == "win32":  # Windows keeps other users out of all that is in a profile.
        path, profile = os.path.realpath(path), os.path.realpath(os.path.expanduser("~"))
        if not os.path.normcase(path).startswith(os.path.normcase(os.path.join(profile, ""))):
            raise PermissionError(f"{path} is outside the user's profile")
        yield PrivateFolder(path, None)
        return
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not is_private(os.fstat(descriptor)):
            raise PermissionError(f"someone else can write to {path}")
        yield PrivateFolder(path, descriptor)
    finally:
        os.close(descriptor)


def is_private(status: os.stat_result) -> bool:
    """Whether a file in a private folder is the user's alone."""
    if sys.platform == "win32":  # It inherits the folder's permissions.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
