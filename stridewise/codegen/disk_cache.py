"""Machine code that outlives the process.

An entry is one file: a checksum, and then the code. Nothing here ever fails: what cannot be read
or trusted is a miss, and what cannot be written is compiled again next time.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat

from stridewise._version import __version__
from stridewise.eager.runtime import platform

MOST_BYTES = 1 << 27
BLOCK = 4096  # The least that a file takes on a disk.
SWEEPS = 32  # About how often the size is checked while `MOST_BYTES` are written.
CHECKSUM_BYTES = hashlib.sha256().digest_size
# The folder may hold other files too. They are never touched.
OUR_FILES = re.compile(r"[0-9a-f]{64}\.code(\.[0-9a-f]+)?")


def folder() -> str:
    """Where the entries are."""
    if chosen := os.environ.get("STRIDEWISE_CACHE_DIR"):
        return os.path.expanduser(chosen)
    import platformdirs

    return platformdirs.user_cache_dir("stridewise")


def key_for(*parts: str) -> str:
    """The name of the entry for everything that decides a piece of code."""
    return hashlib.sha256("\0".join((__version__, *parts)).encode()).hexdigest() + ".code"


def load(key: str) -> bytes | None:
    """The code that was stored under a key, if it is there, whole, and the user's own."""
    with (
        contextlib.suppress(OSError),
        platform.private_folder(folder()) as place,
        place.open(key, "rb") as file,
    ):
        status = os.fstat(file.fileno())
        is_trusted = stat.S_ISREG(status.st_mode) and platform.is_private(status)
        if is_trusted and status.st_size <= MOST_BYTES:
            checksum, code = file.read(CHECKSUM_BYTES), file.read()
            if checksum == _checksum(key, code):
                with contextlib.suppress(OSError):  # A read-only cache still serves.
                    place.touch(key)
                return code
    return None


def store(key: str, code: bytes) -> None:
    """Add an entry. Other processes see all of it or none."""
    with contextlib.suppress(OSError):
        os.makedirs(folder(), 0o700, exist_ok=True)
        with platform.private_folder(folder()) as place:
            if _is_time_to_sweep(key, len(code)):
                _sweep(place)
            draft = f"{key}.{os.urandom(8).hex()}"
            try:
                with place.open(draft, "xb") as file:
                    file.write(_checksum(key, code) + code)
                place.rename(draft, key)
            except BaseException:
                with contextlib.suppress(OSError):
                    place.remove(draft)
                raise


def _checksum(key: str, code: bytes) -> bytes:
    """It covers the key, so that a whole entry under the wrong name fails too."""
    return hashlib.sha256(key.encode() + code).digest()


def _is_time_to_sweep(key: str, nbytes: int) -> bool:
    """Draw lots, in proportion to size. So processes need no shared count, and no lock."""
    return int(key[:16], 16) % MOST_BYTES < SWEEPS * (nbytes + BLOCK)


def _sweep(place: platform.PrivateFolder) -> None:
    """Remove the least recently used entries, until there is room up to the next sweep."""
    entries = []
    for name in filter(OUR_FILES.fullmatch, place.names()):
        with contextlib.suppress(OSError):  # Another process may be sweeping too.
            status = place.status(name)
            entries.append((status.st_mtime_ns, status.st_size + BLOCK, name))
    room = MOST_BYTES * 2 // 3
    for _, nbytes, name in sorted(entries, reverse=True):
        room -= nbytes
        if room < 0:
            with contextlib.suppress(OSError):
                place.remove(name)
