"""The call record: what the direct tier needs to know of one recorded call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stridewise.capture.compile.traces import CompiledTrace
from stridewise.capture.replay.admission import ValueCheck
from stridewise.capture.replay.tracer import Input
from stridewise.eager.capturing.source import SourceLine, user_line
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.storage import Storage


class Run(NamedTuple):
    trace: CompiledTrace
    inputs: Sequence[Input]
    numbers: Sequence[Any]
    sources: Mapping[int, tuple[int, int]]  # Of the numbers that effects gave, by their positions.
    storages: Sequence[Storage] = ()  # The outputs, and then the saved ones.
    written: Sequence[Storage] = ()

    def used_numbers(self) -> list[int]:
        return [*self.trace.variables, *[at for at, _ in self.trace.constants]]


class Checked(NamedTuple):
    """A check on the values of an input, or of what a small graph of its own computes."""

    check: ValueCheck
    spec: Spec
    offset: int
    storage: Storage | None = None
    peek: Run | None = None


class Effect(NamedTuple):
    """See `effects.perform`."""

    function: Callable[..., Sequence[Any]]
    args: Sequence[Any]


@dataclasses.dataclass
class Journal:
    obstacle: tuple[str, SourceLine] | None = None  # The first thing that only the body can do.
    run: Run | None = None
    checks: list[Checked] = dataclasses.field(default_factory=list)
    effects: list[Effect] = dataclasses.field(default_factory=list)
    # For each copy of shared memory, the storage and the offset that it was taken from.
    snapshots: dict[Storage, tuple[Storage, int]] = dataclasses.field(default_factory=dict)
    rewrites_untouched: bool = False  # The graph stores elements that eager mode leaves alone.

    def note_obstacle(self, reason: str) -> None:
        self.obstacle = self.obstacle or (reason, user_line())
