"""The call record: what the direct tier needs to know of one recorded call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stridewise.capture.compile.traces import CompiledTrace
from stridewise.capture.replay.tracer import Input
from stridewise.eager.capturing.source import SourceLine, user_line
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.storage import Storage
from stridewise.eager.runtime.memory import Array, on_host


class Run(NamedTuple):
    trace: CompiledTrace
    inputs: Sequence[Input]
    numbers: Sequence[Any]
    sources: Mapping[int, tuple[int, int]]  # Of the numbers that effects gave, by their positions.
    storages: Sequence[Storage] = ()  # The outputs, and then the saved ones.
    written: Sequence[Storage] = ()

    def used_numbers(self) -> list[int]:
        return [*self.trace.variables, *[at for at, _ in self.trace.constants]]


class Place(NamedTuple):
    """A tensor, without its history."""

    storage: Storage
    spec: Spec
    offset: int


class EagerWrite(NamedTuple):
    """A write that cannot wait, since NumPy shares its target."""

    target: Place
    source: Any  # A place or a number.

    @property
    def written(self) -> Sequence[Storage]:
        return [self.target.storage]


class Checked(NamedTuple):
    """A check on values in memory, or on those that a small graph of its own computes."""

    check: Any  # Given the values, it raises if a call with those would go otherwise.
    spec: Spec
    offset: int
    runs_before: int
    storage: Storage | None = None
    peek: Run | None = None


class Unchanged(NamedTuple):
    """Python has looked at these bytes, so what it did next holds only for them."""

    contents: bytes

    def __call__(self, values: Array) -> None:
        if on_host(values).tobytes() != self.contents:
            raise ValueError("the values have changed")


class Effect(NamedTuple):
    """See `effects.perform`."""

    function: Callable[..., Sequence[Any]]
    args: Sequence[Any]
    values: Sequence[Any]


@dataclasses.dataclass
class Journal:
    obstacle: tuple[str, SourceLine] | None = None  # The first thing that only the body can do.
    runs: list[Run | EagerWrite] = dataclasses.field(default_factory=list)
    checks: list[Checked] = dataclasses.field(default_factory=list)
    # The values that Python has looked at, why, and where.
    reads: list[tuple[Array, str, SourceLine]] = dataclasses.field(default_factory=list)
    traces: list[CompiledTrace] = dataclasses.field(default_factory=list)  # All that ran.
    effects: list[Effect] = dataclasses.field(default_factory=list)
    # For each copy of shared memory, the storage and the offset that it was taken from.
    snapshots: dict[Storage, tuple[Storage, int]] = dataclasses.field(default_factory=dict)
    rewrites_untouched: bool = False  # The graph stores elements that eager mode leaves alone.

    def has_written(self, storage: Storage) -> bool:
        return any(storage in run.written for run in self.runs)

    def made(self) -> set[Storage]:
        return {x for run in self.runs if isinstance(run, Run) for x in run.storages}

    def note_obstacle(self, reason: str) -> None:
        self.obstacle = self.obstacle or (reason, user_line())
