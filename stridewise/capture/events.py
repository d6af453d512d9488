"""What can happen to a compiled call that its author may want to know, and what to do about it."""

from __future__ import annotations

import collections
import dataclasses
import warnings
from typing import TYPE_CHECKING, ClassVar

from stridewise.eager.capturing.reasons import remedy_for
from stridewise.eager.capturing.source import SourceLine, user_line

if TYPE_CHECKING:
    from stridewise.capture.compile.traces import CompiledTrace

MOST_RECOMPILES = 64  # The latest are remembered.


class CompilerWarning(UserWarning):
    """A function runs correctly, but not as fast as it was meant to."""


class GraphBreakError(RuntimeError):
    """A function that was compiled with `fullgraph=True` needed a tensor's value."""


class VerificationError(RuntimeError):
    """With `verify=True`, compiled code disagreed with the interpreter."""


@dataclasses.dataclass(frozen=True)
class Event:
    """Something that cost time, and the user's line that led to it."""

    kind: ClassVar[str]
    reason: str
    source: SourceLine

    @property
    def remedy(self) -> str:
        return remedy_for(self.reason)

    def __str__(self) -> str:
        return f"{self.kind} at {self.source}: {self.reason}; {self.remedy}"


class Break(Event):
    """A place where Python needed a value, so that one graph ends and the next begins."""

    kind = "graph break"


class Split(Event):
    """A place where the compiler itself chose to end a graph."""

    kind = "split"


class Recompile(Event):
    """A graph that had to be compiled after the function's first call."""

    kind = "recompile"


@dataclasses.dataclass(frozen=True)
class Fallback:
    """An operation that ran its eager kernel, and not generated code."""

    op: str
    reason: str
    source: SourceLine | None

    @property
    def remedy(self) -> str:
        return remedy_for(self.reason)

    def __str__(self) -> str:
        return f"{self.op} at {self.source}: {self.reason}; {self.remedy}"


@dataclasses.dataclass
class Observer:
    """Collects the events of one call, for `explain`."""

    traces: list[CompiledTrace] = dataclasses.field(default_factory=list)
    breaks: list[Break] = dataclasses.field(default_factory=list)
    splits: list[Split] = dataclasses.field(default_factory=list)
    fallbacks: list[Fallback] = dataclasses.field(default_factory=list)


class Log:
    """What compiling has cost one function over all its calls, backward passes included."""

    def __init__(self) -> None:
        self.graphs_compiled = self.kernels_compiled = 0
        self.recompiles: collections.deque[Recompile] = collections.deque(maxlen=MOST_RECOMPILES)
        self.warned_of: set[str] = set()

    def warn_once(self, topic: str, message: str) -> None:
        """The warning points at the user's line, and counts as this package's for filters."""
        if topic not in self.warned_of:
            self.warned_of.add(topic)
            warnings.warn_explicit(message, CompilerWarning, *user_line(), module="stridewise")
