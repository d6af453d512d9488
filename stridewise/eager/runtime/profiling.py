"""The Profile key: timing each kernel, and finding which operator and line asked for it."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from stridewise.eager.capturing.source import SourceLine, is_ours, user_line
from stridewise.eager.core.primitive import HANDLERS, Attrs, Primitive
from stridewise.eager.core.state import PROFILE, local
from stridewise.eager.core.tensor import Tensor

# Operators that are free for some layouts, and copy for others.
MAY_COPY = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}


@dataclasses.dataclass(eq=False)
class Event:
    """An operator, a kernel or a labelled block. Times are in nanoseconds."""

    name: str
    source: SourceLine
    shapes: list[list[int]]
    start: int = 0
    end: int = 0
    nbytes: int = 0  # Allocated by this event itself.
    hidden_in: str | None = None  # For a hidden copy, the operator that made it.
    children: list[Event] = dataclasses.field(default_factory=list)


class Recording:
    """The events of one thread, as a tree."""

    def __init__(self) -> None:
        self.roots: list[Event] = []
        self._open = [self.roots]  # The children of each event that has begun and not ended.
        self._operator: tuple[FrameType | None, Event] | None = None

    @contextlib.contextmanager
    def timed(self, event: Event, operator: Event | None = None) -> Iterator[Event]:
        (self._open[-1] if operator is None else operator.children).append(event)
        self._open.append(event.children)
        event.start = time.perf_counter_ns()
        try:
            yield event
        finally:
            event.end = time.perf_counter_ns()
            self._open.pop()
            if operator is not None:
                operator.start, operator.end = operator.children[0].start, event.end

    def operator_event(self, call: FrameType | None, name: str, kernel: Event) -> Event:
        """The event of the operator that runs in the frame `call`. Its first kernel makes it."""
        if call is None or self._operator is None or self._operator[0] is not call:
            self._operator = call, Event(f"aten::{name}", kernel.source, kernel.shapes)
            self._open[-1].append(self._operator[1])
        return self._operator[1]


class _Active(threading.local):
    recording: Recording | None = None


_active = _Active()


def start() -> None:
    if _active.recording is not None:
        raise RuntimeError("a profile is already running on this thread")
    _active.recording = Recording()
    local.state.included |= PROFILE


def stop() -> list[Event]:
    recording, _active.recording = _active.recording, None
    local.state.included &= ~PROFILE
    return [] if recording is None else recording.roots


def is_active() -> bool:
    return _active.recording is not None


def span(name: str, nbytes: int = 0) -> contextlib.AbstractContextManager[Event | None]:
    """Report a block of work, and the bytes that it allocates, if this thread is profiled."""
    recording = _active.recording
    if recording is None:
        return contextlib.nullcontext()
    return recording.timed(Event(name, user_line(), [], nbytes=nbytes))


def compiled_kernel(name: str, nbytes: int) -> contextlib.AbstractContextManager[Event | None]:
    """For the compiler, around a launch. `is_active` tells whether anyone is listening."""
    return span(f"compiled::{name}", nbytes)


def primitive_kernel(
    primitive: Primitive, operands: Sequence[Any]
) -> contextlib.AbstractContextManager[Event]:
    recording = _active.recording
    assert recording is not None
    shapes = [list(each._spec.shape) if isinstance(each, Tensor) else [] for each in operands]
    kernel = Event(f"kernel::{primitive.name}", user_line(), shapes)
    calls = operator_calls()
    if primitive.name == "copy":
        kernel.hidden_in = next((name for name, _ in calls if name in MAY_COPY), None)
    name, call = calls[0] if calls else (primitive.name, None)
    return recording.timed(kernel, recording.operator_event(call, name, kernel))


def operator_calls() -> list[tuple[str, FrameType]]:
    """The operators that are running, outermost first.

    Reading them off the stack spares every call a test for whether it is profiled.
    """
    calls = []
    frame: FrameType | None = sys._getframe(1)
    # The backward pass is not one operator: the steps of its formulas are.
    while frame and is_ours(frame) and not frame.f_globals["__name__"].endswith("autograd.engine"):
        if frame.f_code.co_qualname == "_entry_point.<locals>.entry":
            calls.append((frame.f_locals["name"], frame))
        frame = frame.f_back
    return calls[::-1]


def _profile(primitive: Primitive, keys: int, operands: Sequence[Any], attrs: Attrs) -> Any:
    if local.state.recorder is not None or not is_active():  # Recording is not running.
        return primitive.dispatch(keys, operands, attrs)
    with primitive_kernel(primitive, operands) as event:
        returned = primitive.dispatch(keys, operands, attrs)
    known = [each._storage for each in operands if isinstance(each, Tensor)]
    for result in returned if isinstance(returned, tuple) else (returned,):
        if result._storage not in known and not result.is_meta:
            event.nbytes += result._storage.nbytes()
    return returned


HANDLERS[PROFILE] = _profile
