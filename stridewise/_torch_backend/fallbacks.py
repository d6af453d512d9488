"""What does not run as generated code, and why."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from torch import fx

from stridewise.capture.compile.graphs import CompiledGraph
from stridewise.eager.capturing.source import SourceLine


class Unsupported(Exception):
    """Why PyTorch has to run something."""


class Fallback(NamedTuple):
    """What the option `on_fallback` is called with."""

    op: str
    reason: str
    source: SourceLine | None = None

    def __str__(self) -> str:
        place = f" at {self.source}" if self.source else ""
        return f"{self.op}{place}: {self.reason}"


Report = Callable[[Fallback], object]


def left_to_pytorch(node: fx.Node, reason: str) -> Fallback:
    frames = re.findall(r'File "(.+)", line (\d+)', node.stack_trace or "")
    source = SourceLine(frames[-1][0], int(frames[-1][1])) if frames else None
    return Fallback(str(node.target), f"PyTorch runs it, as {reason}", source)


def eager_parts(compiled: CompiledGraph) -> list[Fallback]:
    """What a graph of ours leaves to our own eager kernels."""
    executable = compiled.executable
    if executable is None:
        return [Fallback("graph", "the compiler failed, so it is interpreted")]
    return [
        Fallback(call.name, "it has no generated code, so NumPy runs it")
        for call in executable.placement.calls
    ]
