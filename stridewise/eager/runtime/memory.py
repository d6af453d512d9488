"""Arrays, and host memory: aligned blocks, of which the large ones are used again."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.eager.core.spec import Spec
from stridewise.eager.runtime.ownership import claim

Array = Any  # A NumPy array, or its counterpart on another device.

ALIGNMENT = 64  # A cache line, and the widest vector.
ALIGNED_FROM = 1 << 14  # Below this many bytes, aligning costs more than it saves.
KEPT_BYTES = 1 << 30
KEPT_BLOCKS = 128
SLACK = 1.5  # A block serves any size from its own down to this many times less.
GPU_BLOCK_FACTOR = 64


def is_on_gpu(array: Any) -> bool:
    """Whether it is one of CuPy's arrays. Asking needs no CuPy."""
    return type(array) is not np.ndarray and hasattr(type(array), "__cuda_array_interface__")


def on_host(array: Any) -> Any:
    """A GPU's array as a NumPy array, which waits for the GPU; anything else as it is."""
    if not is_on_gpu(array):
        return array
    with array.device:  # CuPy copies on the current GPU's stream, wherever the array is.
        return packed_on_gpu(array).get()


def packed_on_gpu(array: Array) -> Array:
    """Ready to be read. If CuPy has to pack an array for that, it forgets the current stream."""
    return array if array.flags.c_contiguous else array.copy()


def block_size(on_cpu: int, array: Array) -> int:
    """How much of an array a kernel should take at a time. A GPU pays for each launch."""
    return on_cpu * GPU_BLOCK_FACTOR if is_on_gpu(array) else on_cpu


def fits(array: Array, spec: Spec) -> bool:
    """Whether it is a NumPy array that a view with this spec would only repeat."""
    is_typed = type(array) is np.ndarray and array.dtype is spec.dtype.numpy
    return is_typed and array.shape == spec.shape and array.strides == spec.byte_strides


def flat_bytes(array: Array) -> Array:
    """The memory of an array without gaps."""
    if isinstance(array, np.ndarray):
        return array.ravel("K").view("uint8")
    return type(array)((array.nbytes,), "uint8", array.data)


class BlockCache:
    """Remembers recent blocks, and hands one out again once no array refers to it.

    Filling freshly mapped memory takes twice as long as filling memory that was used before.
    A new block replaces the unused ones that it can stand in for, so that sizes which keep changing
    do not leave one block each.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Each with its aligned offset, and the bytes that it has behind that; the latest last.
        self._blocks: list[tuple[Array, int, int]] = []
        self._nbytes = 0

    def take(self, nbytes: int) -> tuple[Array, int]:
        """A block, and an aligned offset in it that has `nbytes` behind it."""
        # A loop asks for what it has just let go. That needs no lock: one thread's claim wins.
        for entry in self._blocks[-2:]:
            if nbytes <= entry[2] <= nbytes * SLACK and (block := claim(entry)) is not None:
                return block, entry[1]
        # Never wait: the lock's holder may be a thread that a fork left behind.
        if not self._lock.acquire(blocking=False):
            return new_block(nbytes)
        try:
            found = self._remove_unused(nbytes, nbytes * SLACK)
            while found is None and self._remove_unused(nbytes / SLACK, nbytes):
                pass
            block, offset, room = found or (*new_block(nbytes), nbytes)
            self._blocks.append((block, offset, room))
            self._nbytes += block.size
            while self._nbytes > KEPT_BYTES or len(self._blocks) > KEPT_BLOCKS:
                self._nbytes -= self._blocks.pop(0)[0].size
            return block, offset
        finally:
            self._lock.release()

    def _remove_unused(self, least: float, most: float) -> tuple[Array, int, int] | None:
        """The latest block that has so many bytes, and that no array refers to."""
        position = len(self._blocks)
        for entry in reversed(self._blocks):
            position -= 1
            if least <= entry[2] <= most and (block := claim(entry)) is not None:
                self._nbytes -= block.size
                return block, *self._blocks.pop(position)[1:]
        return None


def new_block(nbytes: int) -> tuple[Array, int]:
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    return block, -block.ctypes.data % ALIGNMENT


_cache = BlockCache()


def allocator(spec: Spec, aligned: bool) -> Callable[[], Array]:
    """`allocate` for a kernel's result. Written just once, it repays aligning only when larger."""
    if spec.is_contiguous and spec.span * spec.dtype.itemsize < 4 * ALIGNED_FROM and not aligned:
        return functools.partial(np.empty, spec.shape, spec.dtype.numpy)
    return functools.partial(allocate, spec, aligned)


def allocate(spec: Spec, aligned: bool = False) -> Array:
    """An uninitialised array with exactly the spec's strides. A large one is always aligned."""
    dtype = spec.dtype
    nbytes = spec.span * dtype.itemsize
    if nbytes >= ALIGNED_FROM or aligned:
        return np.ndarray(spec.shape, dtype.numpy, *_cache.take(nbytes), spec.byte_strides)
    if spec.is_contiguous:
        return np.empty(spec.shape, dtype.numpy)
    return np.ndarray(spec.shape, dtype.numpy, np.empty(nbytes, np.uint8), 0, spec.byte_strides)
