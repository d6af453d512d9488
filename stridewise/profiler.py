"""Where a program's time and memory go: by operator, by kernel, and in copies that it hides."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from stridewise.eager.capturing.source import SourceLine
from stridewise.eager.runtime import profiling
from stridewise.eager.runtime.profiling import Event

__all__ = ["ProfilerAction", "ProfilerActivity", "profile", "record_function", "schedule"]


class ProfilerActivity(enum.Enum):
    """What to watch. Only the CPU ever has anything to show."""

    CPU = 0
    XPU = 1
    CUDA = 2


class ProfilerAction(enum.Enum):
    """What a schedule says of one step."""

    NONE = 0
    WARMUP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3


class HiddenCopy(NamedTuple):
    """The copies that one line made through an operator that is often free."""

    operator: str
    source: SourceLine
    calls: int
    nbytes: int


@dataclasses.dataclass
class Totals:
    """The sums over some events. Times are in microseconds, and memory is bytes allocated."""

    key: str
    input_shapes: list[list[int]]
    count: int = 0
    cpu_time_total: float = 0.0
    self_cpu_time_total: float = 0.0
    cpu_memory_usage: int = 0
    self_cpu_memory_usage: int = 0

    @property
    def name(self) -> str:
        return self.key

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / self.count

    def _add(self, event: Event) -> Self:
        duration = event.end - event.start
        inside = sum(child.end - child.start for child in event.children)
        self.count += 1
        self.cpu_time_total += duration / 1000
        self.self_cpu_time_total += (duration - inside) / 1000
        self.cpu_memory_usage += sum(each.nbytes for each in _walk([event]))
        self.self_cpu_memory_usage += event.nbytes
        return self


class EventList(list[Totals]):
    """The rows of a profile."""

    def __init__(self, rows: Iterable[Totals], copies: Sequence[HiddenCopy]) -> None:
        super().__init__(rows)
        self._copies = copies

    def __str__(self) -> str:
        return self.table()

    @property
    def self_cpu_time_total(self) -> float:
        return sum(row.self_cpu_time_total for row in self)

    def table(
        self,
        sort_by: str | None = None,
        row_limit: int = 100,
        max_name_column_width: int = 55,
        header: str | None = None,
    ) -> str:
        """The rows, greatest first by a field such as "cpu_time_total"; then the hidden copies."""
        rows = sorted(self, key=lambda row: -getattr(row, sort_by)) if sort_by else self
        rows = rows if row_limit < 0 else rows[:row_limit]
        total = self.self_cpu_time_total
        lines = [_cells(row, total, max_name_column_width) for row in rows]
        titles = ["Name", "Self CPU %", "Self CPU", "CPU total", "CPU time avg", "CPU Mem"]
        titles += ["Self CPU Mem", "# of Calls"]
        if any(row.input_shapes for row in rows):
            titles.append("Input Shapes")
        parts = [header, _columns(titles, lines), f"Self CPU time total: {_duration(total)}"]
        if self._copies:
            lines = [
                [c.operator, str(c.source), str(c.calls), _size(c.nbytes)] for c in self._copies
            ]
            parts.append("\n" + _columns(["Hidden copy", "Line", "# of Calls", "Copied"], lines))
        return "\n".join(filter(None, parts))


class profile:
    """Watch this thread's operations, as a context or between `start` and `stop`.

    Memory and the calling line are always recorded, whatever the options say.
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[[profile], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        acc_events: bool = False,
    ) -> None:
        if with_flops:
            raise NotImplementedError("the profiler does not count floating-point operations")
        self._schedule = schedule or (lambda step: ProfilerAction.RECORD)
        self._on_trace_ready, self._record_shapes = on_trace_ready, record_shapes
        self._accumulates = acc_events
        self._roots: list[Event] = []
        self._running = False
        self.step_num = 0

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        if self._records(self.step_num):
            profiling.start()
            self._running = True

    def stop(self) -> None:
        if self._running:
            self._running = False
            self._roots = (self._roots if self._accumulates else []) + profiling.stop()
            if self._on_trace_ready is not None:
                self._on_trace_ready(self)

    def step(self) -> None:
        """Tell the schedule that the next step begins."""
        saves = self._schedule(self.step_num) is ProfilerAction.RECORD_AND_SAVE
        self.step_num += 1
        if saves or not self._records(self.step_num):
            self.stop()
        if not self._running:
            self.start()

    def events(self) -> EventList:
        """One row for each event, in the order in which they began."""
        rows = (
            Totals(event.name, event.shapes if self._record_shapes else [])._add(event)
            for event in _walk(self._roots)
        )
        return EventList(rows, self.hidden_copies())

    def key_averages(self, group_by_input_shape: bool = False) -> EventList:
        """One row for each operator, kernel and label."""
        rows: dict[tuple[str, str], Totals] = {}
        for event in _walk(self._roots):
            shapes = event.shapes if group_by_input_shape else []
            rows.setdefault((event.name, str(shapes)), Totals(event.name, shapes))._add(event)
        return EventList(rows.values(), self.hidden_copies())

    def hidden_copies(self) -> list[HiddenCopy]:
        """Where `reshape`, `contiguous` or `flatten` had to copy; the most bytes first."""
        sizes: dict[tuple[str, SourceLine], list[int]] = {}
        for event in _walk(self._roots):
            if event.hidden_in is not None:
                sizes.setdefault((event.hidden_in, event.source), []).append(event.nbytes)
        copies = [HiddenCopy(*place, len(each), sum(each)) for place, each in sizes.items()]
        return sorted(copies, key=lambda copy: -copy.nbytes)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the events as JSON, for Perfetto or chrome://tracing."""
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": [_trace_entry(event) for event in _walk(self._roots)]}, file)

    def _records(self, step: int) -> bool:
        return self._schedule(step) in (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)


@contextlib.contextmanager
def record_function(name: str, args: str | None = None) -> Iterator[None]:
    """Give a block, or a function that it decorates, a row of its own in the profile."""
    with profiling.span(name):
        yield


def schedule(
    *, wait: int, warmup: int, active: int, repeat: int = 0, skip_first: int = 0
) -> Callable[[int], ProfilerAction]:
    """Cycles of `wait`, `warmup` and `active` steps, after `skip_first`; endless for `repeat=0`."""
    if min(wait, warmup, active - 1, repeat, skip_first) < 0:
        raise ValueError("a schedule needs an active step, and no negative counts")

    def action(step: int) -> ProfilerAction:
        cycle, position = divmod(step - skip_first, wait + warmup + active)
        if cycle < 0 or 0 < repeat <= cycle or position < wait:
            return ProfilerAction.NONE
        if position < wait + warmup:
            return ProfilerAction.WARMUP
        is_last = position == wait + warmup + active - 1
        return ProfilerAction.RECORD_AND_SAVE if is_last else ProfilerAction.RECORD

    return action


def _walk(events: Iterable[Event]) -> Iterator[Event]:
    for event in events:
        yield event
        yield from _walk(event.children)


def _trace_entry(event: Event) -> dict[str, object]:
    details = {"line": str(event.source), "bytes": event.nbytes, "input shapes": event.shapes}
    return {
        "name": event.name,
        "cat": "hidden_copy" if event.hidden_in else "cpu_op",
        "ph": "X",
        "ts": event.start / 1000,
        "dur": (event.end - event.start) / 1000,
        "pid": os.getpid(),
        "tid": threading.get_native_id(),
        "args": details,
    }


def _cells(row: Totals, total: float, name_width: int) -> list[str]:
    return [
        row.key[:name_width],
        f"{row.self_cpu_time_total / (total or 1):.2%}",
        *map(_duration, (row.self_cpu_time_total, row.cpu_time_total, row.cpu_time)),
        *map(_size, (row.cpu_memory_usage, row.self_cpu_memory_usage)),
        str(row.count),
        str(row.input_shapes),
    ]


def _columns(titles: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """A table with one column for each title: the first flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(titles, *lines)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
        for line in (titles, rule, *lines, rule)
    )


def _duration(microseconds: float) -> str:
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= scale:
            return f"{microseconds / scale:.3f}{unit}"
    return f"{microseconds:.3f}us"


def _size(nbytes: int) -> str:
    for unit, scale in (("GB", 1 << 30), ("MB", 1 << 20), ("KB", 1 << 10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.2f} {unit}"
    return f"{nbytes} B"
