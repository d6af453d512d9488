"""CRC-32s of a checkpoint: one for each entry, so that each can be checked alone, and one of all
that describes them. They are metadata, which other readers pass over, and older files lack."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping

from stridewise.eager.runtime.memory import Array
from stridewise.serialization.container import Entry
from stridewise.serialization.storages import CorruptFile, blaming

PREFIX = "stridewise."
ENTRIES_KEY, HEADER_KEY = PREFIX + "entry_checksums", PREFIX + "header_checksum"


def sealed(metadata: Mapping[str, str], entries: Mapping[str, Entry]) -> dict[str, str]:
    """The metadata with the checksums."""
    of_entries = {name: _checksum(entry.data) for name, entry in entries.items()}
    listed = {**metadata, ENTRIES_KEY: json.dumps(of_entries, separators=(",", ":"))}
    return listed | {HEADER_KEY: _header_checksum(listed, entries)}


def verify(metadata: Mapping[str, str], entries: Mapping[str, Entry], with_data: bool) -> None:
    if ENTRIES_KEY not in metadata and HEADER_KEY not in metadata:
        return
    if metadata.get(HEADER_KEY) != _header_checksum(metadata, entries):
        raise CorruptFile("it is damaged: its header does not match its checksum")
    with blaming("its list of checksums"):
        expected = json.loads(metadata[ENTRIES_KEY])
        for name, entry in entries.items() if with_data else ():
            if _checksum(entry.data) != expected[name]:
                raise CorruptFile(
                    f"it is damaged: the data of {name!r} does not match its checksum"
                )


def _header_checksum(metadata: Mapping[str, str], entries: Mapping[str, Entry]) -> str:
    """Of what the header says, not of its bytes: another writer may reorder it, or add metadata."""
    ours = {key: text for key, text in metadata.items() if key.startswith(PREFIX)}
    ours.pop(HEADER_KEY, None)
    types = {name: (entry.dtype.name, entry.shape) for name, entry in entries.items()}
    return _checksum(json.dumps([ours, types], separators=(",", ":"), sort_keys=True).encode())


def _checksum(data: Array | bytes) -> str:
    return f"{zlib.crc32(data):08x}"
