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
from stridewise.eager.autograd.history import producer
from stridewise.eager.autograd.modes import GradMode
from stridewise.eager.autograd.segments import differentiate, is_formula, nodes_in_scope
from stridewise.eager.custom.templates import tensors_in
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
    saved_bytes: int  # The memory that is kept only for the backward pass.
    eager_saved_bytes: int  # What eager mode would keep.
    backward: Report | None = None  # If a result requires grad.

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
        if self.backward is not None:
            yield f"\nSaved for backward: {self.saved_bytes} bytes, eager {self.eager_saved_bytes}"
            yield f"\n{self.backward}"


def explain_call(function: Callable[..., Any], args: Any, kwargs: Any) -> Report:
    name, observer = getattr(function, "__name__", type(function).__name__), Observer()
    recorder = Recorder(TraceCache(name, dynamic=False), observer=observer)
    with recording(local.state, None), recorder:
        result = function(*args, **kwargs)
    return _report(name, observer, _explain_backward(name, result, recorder.backward_scope))


def _explain_backward(name: str, result: Any, scope: object) -> Report | None:
    """Run the derivative formulas, and only those: no hook or custom backward is called."""
    seeds = [(edge, each) for each in tensors_in(result) if (edge := producer(each))]
    nodes = [
        node for node in nodes_in_scope([edge for edge, _ in seeds], scope) if is_formula(node)
    ]
    if not nodes:
        return None
    observer = Observer()
    with recording(local.state, None), GradMode(False):
        ones = [(edge, each.new_ones(each.shape)) for edge, each in seeds]
        try:
            with Recorder(TraceCache(name, dynamic=False), observer=observer):
                gradients = differentiate(nodes, ones, lambda edge: True)
        except RuntimeError:  # The call has run its own backward pass, or overwritten its inputs.
            return None
    return _report(f"backward of {name}", observer, None) if gradients else None


def _report(name: str, observer: Observer, backward: Report | None) -> Report:
    kernels: list[KernelReport] = []
    fallbacks, traces = list(observer.fallbacks), observer.traces
    for trace in traces:
        _describe(trace.compiled, kernels, fallbacks)
    return Report(
        name,
        [printer.graph_text(trace.compiled.graph, sources=True) for trace in traces],
        kernels,
        observer.breaks,
        observer.splits,
        fallbacks,
        sum(trace.kept_bytes for trace in traces),
        sum(trace.saved_bytes for trace in traces),
        backward,
    )


def _describe(
    compiled: CompiledGraph, kernels: list[KernelReport], fallbacks: list[Fallback]
) -> None:
    executable = compiled.variant.executable
    if executable is None:
        fallbacks.append(
            Fallback("graph", str(compiled.variant.failure), compiled.graph.nodes[-1].source)
        )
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
