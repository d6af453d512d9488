"""The safetensors layout: a length, a JSON header of that length, and the arrays' bytes."""

from __future__ import annotations

import json
import math
from typing import IO, Any, NamedTuple

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.runtime.memory import Array
from stridewise.serialization.storages import CorruptFile, blaming, counts, read_bytes

METADATA = "__metadata__"
MOST_HEADER_BYTES = 100_000_000  # Other readers refuse more.
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
CODES = {name: code for code, name in DTYPES.items()}


class Entry(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    data: Array  # Flat bytes.


def entries_of(arrays: dict[str, Array]) -> dict[str, Entry]:
    """What `read` will find for these arrays."""
    storable = {name: _storable(array) for name, array in arrays.items()}
    return {name: Entry(x.dtype, x.shape, _flat_bytes(x)) for name, x in storable.items()}


def lay_out(metadata: dict[str, str], arrays: dict[str, Array]) -> tuple[bytes, list[Array]]:
    """The header with its length, and the flat bytes that follow it."""
    return lay_out_entries(metadata, entries_of(arrays))


def lay_out_entries(
    metadata: dict[str, str], entries: dict[str, Entry]
) -> tuple[bytes, list[Array]]:
    fields: dict[str, Any] = {METADATA: metadata}
    contents, end = [], 0
    # With the widest elements first, every array is aligned and there are no gaps.
    for name, (dtype, shape, data) in sorted(entries.items(), key=lambda x: -x[1].dtype.itemsize):
        start, end = end, end + data.nbytes
        fields[name] = {"dtype": CODES[dtype.name], "shape": shape, "data_offsets": [start, end]}
        contents.append(data)
    header = json.dumps(fields, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > MOST_HEADER_BYTES:
        raise ValueError("cannot save over 100 MB of plain values; put long lists into tensors")
    return len(header).to_bytes(8, "little") + header, contents


def write_all(file: IO[bytes], data: Any) -> None:
    """An unbuffered file may take only a part at a time."""
    remaining = memoryview(data)
    while remaining:
        remaining = remaining[file.write(remaining) or len(remaining) :]


def _flat_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view("uint8")


def _storable(array: Array) -> Array:
    """Complex numbers become pairs, and what has no code becomes bytes."""
    if array.dtype.kind == "c":
        array = _flat_bytes(array).view(array.real.dtype).reshape(*array.shape, 2)
    return array if array.dtype.isnative and array.dtype.name in CODES else _flat_bytes(array)


def is_opening(first_bytes: bytes) -> bool:
    """Whether a file that starts so has this layout."""
    return first_bytes[8:9] == b"{"


def read(
    file: IO[bytes], size: int, is_whole_file: bool, mapped: Array | None = None
) -> tuple[dict[str, str], dict[str, Entry]]:
    """The metadata and the entries, from the `size` bytes that remain of a file.

    Given the file as it is `mapped`, the entries are parts of that.
    """
    length = int.from_bytes(file.read(8), "little")
    if length > size - 8:
        raise CorruptFile(f"it is truncated: its header needs {length} bytes, of {size - 8}")
    if length > MOST_HEADER_BYTES:
        raise CorruptFile(f"its header is too large: {length} bytes")
    with blaming("its header"):
        fields = json.loads(file.read(length))
        metadata = dict(fields.pop(METADATA, None) or {})
        spans = sorted((*_span_of(name, field), name) for name, field in fields.items())
    _check_tiling(spans, size - 8 - length, is_whole_file)
    if mapped is None:
        data = {name: read_bytes(file, end - start) for start, end, name in spans}
    else:
        data = {name: mapped[8 + length :][start:end] for start, end, name in spans}
    return metadata, {
        name: Entry(_dtype_of(field), tuple(field["shape"]), data[name])
        for name, field in fields.items()
    }


def _dtype_of(field: dict[str, Any]) -> np.dtype[Any]:
    return dtypes.numpy_named(DTYPES[field["dtype"]])


def _span_of(name: str, field: dict[str, Any]) -> tuple[int, int]:
    if field["dtype"] not in DTYPES:
        raise CorruptFile(f"{name!r} has the unsupported dtype {field['dtype']!r}")
    start, end = counts(field["data_offsets"], f"the offsets of {name!r}")
    shape = counts(field["shape"], f"the sizes of {name!r}")
    if (needed := math.prod(shape) * _dtype_of(field).itemsize) != end - start:
        raise CorruptFile(
            f"the shape {list(shape)} of {name!r} needs {needed} bytes, not {end - start}"
        )
    return start, end


def _check_tiling(spans: list[tuple[int, int, str]], available: int, is_whole_file: bool) -> None:
    """Since entries cannot overlap, a file never takes more memory than its size."""
    covered = 0
    for start, end, name in spans:
        if start != covered:
            raise CorruptFile(f"the data of {name!r} overlaps another entry's or leaves a gap")
        covered = end
    if covered > available:
        raise CorruptFile(f"it is truncated: it lists {covered} bytes of data but has {available}")
    if covered < available and is_whole_file:
        raise CorruptFile(f"it has {available - covered} bytes beyond the data that it lists")
