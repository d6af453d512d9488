"""Streams and events. They are CuPy's, so the two libraries agree on the current stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from stridewise.cuda import _devices
from stridewise.cuda._devices import catch_up, gpu
from stridewise.eager.core.devices import Device, DeviceLike
from stridewise.eager.cuda import runtime

__all__ = ["Event", "Stream", "current_stream", "default_stream", "set_stream", "stream"]


class Stream:
    """A queue of work on one GPU. As a context, it is the current stream."""

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        """`priority` is a hint, which changes nothing here."""
        self.device, self._entered = gpu(device), list[contextlib.ExitStack]()
        with _devices.device(self.device):
            self._queue = runtime.library().cuda.Stream(non_blocking=True)

    @property
    def cuda_stream(self) -> int:
        """The driver's handle."""
        return int(self._queue.ptr)

    def query(self) -> bool:
        """Whether all its work is done."""
        catch_up("a stream is asked whether it is done")
        with _devices.device(self.device):
            return bool(self._queue.done)

    def synchronize(self) -> None:
        catch_up("synchronize() waits for a stream")
        with _devices.device(self.device):
            self._queue.synchronize()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

    def __enter__(self) -> Stream:
        self._entered.append(contextlib.ExitStack())
        self._entered[-1].enter_context(stream(self))
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().close()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"<stridewise.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"

    def _identity(self) -> tuple[Device, int]:
        return self.device, self.cuda_stream


class Event:
    """A mark in a stream. It belongs to the GPU on which it is first recorded."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        runtime.library()
        self.device: Device | None = None
        self._is_timed, self._blocks = enable_timing, blocking
        self._mark: Any = None

    def record(self, stream: Stream | None = None) -> None:
        catch_up("an event is recorded")
        stream = stream or current_stream()
        if self.device not in (None, stream.device):
            raise RuntimeError(f"an event of {self.device} cannot be recorded on {stream.device}")
        with _devices.device(stream.device):
            if self._mark is None:
                options = {"block": self._blocks, "disable_timing": not self._is_timed}
                self._mark, self.device = runtime.library().cuda.Event(**options), stream.device
            self._mark.record(stream._queue)

    def wait(self, stream: Stream | None = None) -> None:
        """Make a stream's later work wait for the event."""
        catch_up("a stream waits for an event")
        if self._mark is not None:
            stream = stream or current_stream()
            with _devices.device(stream.device):
                stream._queue.wait_event(self._mark)

    def query(self) -> bool:
        return self._mark is None or bool(self._mark.done)

    def synchronize(self) -> None:
        if self._mark is not None:
            self._mark.synchronize()

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds."""
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._mark is None or end_event._mark is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return float(runtime.library().cuda.get_elapsed_time(self._mark, end_event._mark))


def _wrapped(queue: Any, device: Device) -> Stream:
    wrapper = object.__new__(Stream)
    wrapper.device, wrapper._entered, wrapper._queue = device, [], queue
    return wrapper


def current_stream(device: DeviceLike = None) -> Stream:
    resolved = gpu(device)
    return _wrapped(runtime.library().cuda.get_current_stream(resolved.index), resolved)


def default_stream(device: DeviceLike = None) -> Stream:
    return _wrapped(runtime.library().cuda.Stream.null, gpu(device))


def set_stream(stream: Stream) -> None:
    """Make a stream, and its GPU, current on this thread."""
    catch_up("the stream changes")
    _devices.set_device(stream.device)
    stream._queue.use()


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    """`set_stream` for the length of a block. With None, nothing changes."""
    if stream is None:
        yield
        return
    with _devices.device(stream.device):
        before = current_stream()
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(before)
