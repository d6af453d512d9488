"""What can happen to a compiled call that its author may want to know."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from stridewise.eager.source import SourceLine

if TYPE_CHECKING:
    from stridewise.capture.traces import CompiledTrace


class CompilerWarning(UserWarning):
    """A function runs correctly, but not as fast as it was meant to."""


class GraphBreakError(RuntimeError):
    """A function that was compiled with `fullgraph=True` needed a tensor's value."""


@dataclasses.dataclass(frozen=True)
class Break:
    """A place where one graph ends and the next begins."""

    reason: str
    source: SourceLine

    def __str__(self) -> str:
        return f"graph break at {self.source}: {self.reason}"


@dataclasses.dataclass(frozen=True)
class Fallback:
    """An operation that ran its eager kernel, and not generated code."""

    op: str
    reason: str
    source: SourceLine | None

    def __str__(self) -> str:
        return f"{self.op} at {self.source}: {self.reason}"


@dataclasses.dataclass
class Observer:
    """Collects the events of one call, for `explain`."""

    traces: list[CompiledTrace] = dataclasses.field(default_factory=list)
    breaks: list[Break] = dataclasses.field(default_factory=list)
    splits: list[Break] = dataclasses.field(default_factory=list)
    fallbacks: list[Fallback] = dataclasses.field(default_factory=list)
