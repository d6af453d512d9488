"""What `explain` tells of a call."""

from __future__ import annotations

import collections
import dataclasses
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from stridewise.capture.cache import TraceCache
from stridewise.capture.events import Break, Fallback, Observer
from stridewise.capture.graphs import CompiledGraph
from stridewise.capture.recorder import Recorder
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.target import host
from stridewise.eager.source import SourceLine
from stridewise.eager.state import local, recording
from stridewise.ir import printer
from stridewise.ir.loops import Call, Kernel


@dataclasses.dataclass(frozen=True, repr=False)
class KernelReport:
    """One generated kernel."""

    name: str
    source: str  # LLVM IR.
    loops: str  # What it computes, as loops over elements.
    lines: tuple[SourceLine, ...]  # The user's lines that were fused into it.

    @property
    def assembly(self) -> str:
        return jit.assembly(self.source, host())

    def __repr__(self) -> str:
        heading = f"{self.name}, from {', '.join(map(str, self.lines))}"
        return f"{heading}\n{textwrap.indent(self.loops, '  ')}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """How one call was compiled."""

    name: str
    graphs: list[str]  # As they were captured.
    kernels: list[KernelReport]
    breaks: list[Break]
    splits: list[Break]  # Where the compiler itself chose to end a graph.
    fallbacks: list[Fallback]

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        counted: dict[str, list[Any]] = {
            "graph": self.graphs,
            "kernel": self.kernels,
            "break": self.breaks,
            "fallback": self.fallbacks,
        }
        counts = [
            f"{len(items)} {noun}{'s' * (len(items) != 1)}" for noun, items in counted.items()
        ]
        yield f"{self.name}: {', '.join(counts)}"
        for title, events in (
            ("Breaks", self.breaks),
            ("Splits", self.splits),
            ("Fallbacks", self.fallbacks),
        ):
            if events:
                yield f"\n{title}"
            for text, count in collections.Counter(map(str, events)).items():
                yield f"  {text}" + (f" ({count} times)" if count > 1 else "")
        for kernel in self.kernels:
            yield f"\n{kernel}"


def explain_call(function: Callable[..., Any], args: Any, kwargs: Any) -> Report:
    observer = Observer()
    with recording(local.state, None), Recorder(TraceCache("explain", dynamic=False), observer=observer):
        result = function(*args, **kwargs)
    del result  # Only now: what is dropped earlier is never computed.
    kernels: list[KernelReport] = []
    fallbacks = list(observer.fallbacks)
    for trace in observer.traces:
        _describe(trace.compiled, kernels, fallbacks)
    graphs = [printer.graph_text(trace.compiled.graph, sources=True) for trace in observer.traces]
    name = getattr(function, "__name__", type(function).__name__)
    return Report(name, graphs, kernels, observer.breaks, observer.splits, fallbacks)


def _describe(
    compiled: CompiledGraph, kernels: list[KernelReport], fallbacks: list[Fallback]
) -> None:
    executable = compiled.variant.executable
    if executable is None:
        fallbacks.append(Fallback("graph", str(compiled.variant.failure), compiled.graph.nodes[-1].source))
        return
    names = printer.buffer_names(executable.program)
    for step in executable.program.steps:
        if isinstance(step, Call):
            reason = "it has no generated code, so the graph calls its eager kernel"
            fallbacks.append(Fallback(step.kernel.primitive.name, reason, step.source))
        elif isinstance(step, Kernel):
            lines = tuple(sorted({line for stage in step.stages for line in stage.sources}))
            source, loops = executable.kernels[step].source, printer.kernel_text(step, names)
            kernels.append(
                KernelReport(f"kernel {len(kernels)} ({step.name})", source, loops, lines)
            )
