"""From a file's bytes to tensors, believing none of the sizes that the file states."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

from stridewise.eager.core import devices, dtypes
from stridewise.eager.core.spec import make_spec
from stridewise.eager.core.storage import Storage
from stridewise.eager.core.tensor import own
from stridewise.eager.hints import DeviceLike, DType, Tensor
from stridewise.eager.runtime import memory, moving
from stridewise.eager.runtime.memory import Array

MapLocation = DeviceLike | Mapping[str, DeviceLike] | Callable[[Storage, str], Any]
CHUNK_BYTES = 1 << 20
MOST_DIMENSIONS = 64
MISUSE = (ArithmeticError, AttributeError, LookupError, SyntaxError, TypeError, ValueError)


class CorruptFile(Exception):
    """What is wrong with a file. `load` adds the file's name."""


def changed_while_saved() -> RuntimeError:
    return RuntimeError("a tensor changed while it was being saved; save a clone() of it")


def values_of(tensor: Tensor) -> Array:
    return tensor.cpu()._read("save() needs a tensor's values")


@contextlib.contextmanager
def blaming(part: str) -> Iterator[None]:
    """Report the errors that values of the wrong kind cause as faults of that part of the file."""
    try:
        yield
    except RecursionError:
        raise CorruptFile(f"{part} is nested too deeply") from None
    except MISUSE as error:
        raise CorruptFile(f"{part} is malformed ({type(error).__name__}: {error})") from None


def counts(values: Sequence[Any], what: str) -> tuple[int, ...]:
    """Sizes, strides or offsets."""
    if not isinstance(values, (list, tuple)) or len(values) > MOST_DIMENSIONS:
        raise CorruptFile(f"{what} must be a list of at most {MOST_DIMENSIONS} integers")
    if not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise CorruptFile(f"{what} must be non-negative 64-bit integers")
    return tuple(values)


def read_bytes(file: IO[bytes], count: int) -> Array:
    """The next bytes, in memory that is aligned for any dtype."""
    buffer = memory.allocate(make_spec((count,), dtypes.uint8))
    filled = 0
    while filled < count:
        chunk = file.read(min(count - filled, CHUNK_BYTES))
        if not chunk:
            raise CorruptFile(f"it is truncated: {count - filled} bytes of a tensor are missing")
        buffer.data[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return buffer


def place(buffer: Array, saved_on: str, map_location: MapLocation) -> Tensor:
    """The bytes as a tensor, on the CPU unless `map_location` says otherwise."""
    tensor = own(buffer, make_spec(buffer.shape, dtypes.uint8))
    device: Any = map_location
    if isinstance(map_location, Mapping):
        device = map_location.get(saved_on)
    elif callable(map_location):
        device = getattr(map_location(tensor._storage, saved_on), "device", None)
    return tensor.to(device)


def view_of(
    data: Tensor | None,
    dtype: DType,
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
    offset: int = 0,
) -> Tensor:
    """A tensor over the bytes of `data`, or a meta tensor if there are none."""
    shape, (offset,) = counts(shape, "a tensor's sizes"), counts([offset], "offsets")
    if strides is not None and len(counts(strides, "a tensor's strides")) != len(shape):
        raise CorruptFile(f"a tensor has {len(shape)} sizes but {len(strides)} strides")
    try:
        spec = make_spec(shape, dtype, devices.META if data is None else data.device, strides)
    except RuntimeError as error:
        raise CorruptFile(f"a tensor's sizes are impossible: {error}") from None
    if data is None:
        return own(None, spec)
    needed = (offset + spec.span) * dtype.itemsize if spec.numel else 0
    if needed > len(data) or max(spec.byte_strides, default=0) >= 2**63:
        raise CorruptFile(
            f"a tensor of sizes {list(shape)}, strides {list(spec.strides)} and offset {offset} "
            f"reaches beyond its data, which has {len(data)} bytes"
        )
    if data.is_cpu and data._storage.address() % dtype.to_real().itemsize:
        # Kernels would copy it at each use.
        moving.move(data, moving.new_storage, "a misaligned part of a file is copied")
    return data._alias(spec, offset if spec.numel else 0)
