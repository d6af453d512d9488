"""The bytes that a tensor and its views share."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from stridewise.eager.capturing.reasons import needs_memory
from stridewise.eager.core.devices import Device
from stridewise.eager.core.state import CAPTURE, ThreadState, local
from stridewise.eager.runtime import platform
from stridewise.eager.runtime.memory import Array, flat_bytes, is_on_gpu

if TYPE_CHECKING:
    from stridewise.eager.core.primitive import Primitive
    from stridewise.eager.core.tensor import Tensor


class Pending(Protocol):
    """Work that has been put off."""

    def flush(self, reason: str) -> None:
        """Do it now, because of `reason`."""


class Recorder(Pending, Protocol):
    """What the runtime needs to know of graph capture, which defers operations."""

    # Captures the backward pass of what this recorder records.
    backward_scope: Callable[[], AbstractContextManager[object]] | None
    # While it is held, no other thread flushes this recorder, or starts to defer a write.
    writing: AbstractContextManager[object]

    def record(self, primitive: Primitive, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
        """Defer an operation, and return its pending result."""

    def perform(self, effect: Callable[..., Sequence[Any]], args: Sequence[Any]) -> Sequence[Any]:
        """See `effects.perform`."""

    def note_obstacle(self, reason: str) -> None:
        """Something is done that the recorded operations alone would not repeat."""

    def note_warning(self) -> None:
        """An operator is about to give one."""

    def look_at(self, tensor: Tensor, reason: str) -> Array:
        """A tensor's values, for Python to make numbers of."""

    def size_from(self, count: Tensor, reason: str) -> int:
        """A tensor's one integer, which is to be a size. A direct call may find another."""

    def range_of(self, tensor: Tensor) -> tuple[int | None, int | None]:
        """The least and greatest that its integers can be, as far as the trace proves them."""

    def uses(self, storage: Storage) -> bool:
        """Whether it reads or writes the storage."""


class ActiveRecorder(Recorder, Protocol):
    """A recorder that a thread has entered."""

    thread: ThreadState

    def close(self) -> None:
        """Stop recording, and run what is pending."""


class Sharing(Protocol):
    """Memory that another library was given, or gave to us."""

    read_only: bool

    def is_live(self) -> bool:
        """Whether anyone else can still reach the memory."""


class Dependent(Protocol):
    """Something that was computed from a storage's contents, and is kept for later calls."""

    def expire(self) -> None:
        """The contents have changed, or may."""


# A storage's role. That of a weight is only a hint that it seldom changes.
ORDINARY, WEIGHT, EXPOSED = "ordinary", "weight", "exposed"

ACTIVE_RECORDERS: set[ActiveRecorder] = set()

# Held by whoever reads memory and writes it back where eager mode would lose no other thread's
# update: in adding to a gradient, and in handing a storage from one recorder to another.
WRITING = threading.RLock()
platform.release_in_children(WRITING)


class Storage:
    """An untyped buffer. While `recorder` is set, its contents have yet to be computed."""

    __slots__ = (
        "memory", "device", "keys", "recorder", "version", "saves", "readers", "sharing", "_nbytes",
        "role", "dependents", "__weakref__",
    )  # fmt: skip

    def __init__(self, memory: Array, nbytes: int, device: Device) -> None:
        self.memory = memory  # Any array without gaps that covers the bytes; None if none exist.
        self.device = device
        self.keys = 0  # Dispatch keys. They are here because a write through one view affects all.
        self.recorder: Pending | None = None
        self.version: Any = None  # What the recorder calls the pending contents.
        self.saves = 0  # How many of its handles the tape holds.
        self.readers: weakref.WeakSet[Pending] | None = None  # Other than the active recorders.
        self.sharing: Sharing | None = None
        self._nbytes = nbytes
        self.role = ORDINARY
        self.dependents: set[weakref.ref[Dependent]] | None = None

    def nbytes(self) -> int:
        return self._nbytes

    size = __len__ = nbytes

    def data_ptr(self) -> int:
        """Whoever has the address can write through it, unseen."""
        self.role = EXPOSED
        self.expire_dependents()
        return self.address()

    def address(self) -> int:
        """`data_ptr`, for those who will not write."""
        self.settle(needs_memory("data_ptr()"))
        if self.memory is None or not self._nbytes:
            return 0
        if is_on_gpu(self.memory):
            return int(self.memory.data.ptr)
        return int(self.memory.__array_interface__["data"][0])

    def bytes(self) -> Array:
        """The memory as a flat array of bytes."""
        return flat_bytes(self.memory)

    def settle(self, reason: str) -> None:
        """Make the contents current, before they are read."""
        if (recorder := local.state.recorder) is not None:
            recorder.note_obstacle(reason)
        while (pending := self.recorder) is not None:  # A flush may leave a recipe in its place.
            pending.flush(reason)

    def mark_computed(self) -> None:
        self.keys &= ~CAPTURE
        self.recorder = self.version = None
        if self.dependents:
            self.expire_dependents()

    def mark_as_weight(self) -> None:
        if self.role is ORDINARY:
            self.role = WEIGHT

    @property
    def is_watched(self) -> bool:
        """Whether its dependents would hear of any change."""
        return self.role is not EXPOSED and not (self.sharing and self.sharing.is_live())

    def add_dependent(self, dependent: Dependent) -> None:
        """The set is never replaced, so no thread can undo what another has added."""
        if self.dependents is None:
            self.dependents = set()
        self.dependents.add(weakref.ref(dependent, self.dependents.discard))

    def expire_dependents(self) -> None:
        """Before a write, and after it too, since another thread may have read half of it."""
        if dependents := self.dependents:
            for reference in dependents.copy():
                if (dependent := reference()) is not None:
                    dependent.expire()
                dependents.discard(reference)

    def add_reader(self, reader: Pending) -> None:
        if self.readers is None:
            self.readers = weakref.WeakSet()
        self.readers.add(reader)

    def settle_readers(self, reason: str, but: Recorder | None = None) -> None:
        """Finish every deferred use of the contents, before they are changed."""
        for recorder in tuple(ACTIVE_RECORDERS):
            if recorder is not but and recorder.uses(self):
                recorder.flush(reason)
        for reader in tuple(self.readers or ()):  # Second, since those flushes may have added some.
            reader.flush(reason)
        self.expire_dependents()  # Last, for the same reason.

    def __repr__(self) -> str:
        return f"<storage of {self._nbytes} bytes on {self.device}>"
