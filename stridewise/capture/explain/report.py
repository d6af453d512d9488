"""What `explain` tells of a call."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stridewise.capture.compile.cache import TraceCache
from stridewise.capture.compile.graphs import CompiledGraph, Compiler
from stridewise.capture.direct.tier import watch
from stridewise.capture.dynamic.history import History
from stridewise.capture.events import Break, Fallback, Observer, Recompile, Split
from stridewise.capture.explain.costs import Cost, TimingRecorder
from stridewise.capture.explain.page import page
from stridewise.capture.explain.stats import cache_of
from stridewise.capture.function import Settings
from stridewise.capture.replay.recorder import Recorder
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.routines.compiling import routine_of
from stridewise.codegen.cpu.target import host
from stridewise.eager.autograd.history import producer
from stridewise.eager.autograd.modes import GradMode
from stridewise.eager.autograd.segments import differentiate, is_formula, nodes_in_scope
from stridewise.eager.capturing.interrupts import recovers
from stridewise.eager.capturing.reasons import Reason
from stridewise.eager.capturing.source import SourceLine
from stridewise.eager.core.devices import CPU, META
from stridewise.eager.core.state import local, recording
from stridewise.eager.cuda import nvrtc
from stridewise.eager.custom.templates import tensors_in
from stridewise.ir import printer
from stridewise.ir.loops import Call, Kernel
from stridewise.ir.repeats import loop_in, nested
from stridewise.passes.graph.products import is_generated
from stridewise.passes.pipeline import IR, optimise


@dataclasses.dataclass(frozen=True, repr=False)
class KernelReport:
    """One generated kernel."""

    name: str
    source: str  # LLVM IR, or CUDA C that compiles by itself.
    loops: str  # What it computes, as loops over elements.
    ir: Kernel | Call
    target: str = "cpu"

    @property
    def lines(self) -> tuple[SourceLine, ...]:
        """The user's lines that were fused into it."""
        return self.ir.sources

    @property
    def assembly(self) -> str:
        """The host's, or PTX, which needs NVRTC but no GPU."""
        if self.target == "cuda":
            return nvrtc.compile(self.source, "sm_80").ptx
        return jit.assembly(self.source, host())

    @property
    def heading(self) -> str:
        return f"{self.name}, from {', '.join(map(str, self.lines))}"

    def __repr__(self) -> str:
        return f"{self.heading}\n{textwrap.indent(self.loops, '  ')}"


class PassReport(NamedTuple):
    """The IR as one pass left it."""

    graph: int  # Which of the call's graphs.
    name: str
    text: str


@dataclasses.dataclass(repr=False)
class Report:
    """How one call was compiled."""

    name: str
    compiled: list[CompiledGraph]
    kernels: list[KernelReport]
    breaks: list[Break]
    splits: list[Split]
    fallbacks: list[Fallback]
    saved_bytes: int  # The memory that is kept only for the backward pass.
    eager_saved_bytes: int  # What eager mode would keep.
    backward: Report | None = None  # If a result requires grad.
    recompiles: list[Recompile] = dataclasses.field(default_factory=list)  # Of earlier calls.
    replay_reason: str | None = None  # Why calls have to run its Python; None if they need not.
    costs: list[Cost] = dataclasses.field(default_factory=list)  # On the CPU, the greatest first.
    _has_telling_times: bool = False

    @functools.cached_property
    def graphs(self) -> list[str]:
        """As they were captured."""
        return [printer.graph_text(each.graph, sources=True) for each in self.compiled]

    @functools.cached_property
    def passes(self) -> list[PassReport]:
        """The IR after each pass, for each graph that has code."""
        return [
            PassReport(number, name, text)
            for number, each in enumerate(self.compiled)
            if each.executable is not None
            for name, text in _after_each_pass(each)
        ]

    @property
    def products(self) -> list[SourceLine | None]:
        """The line of each matrix product that runs as generated code."""
        graphs = [each.graph for each in self.compiled if each.executable and each.device is CPU]
        calls = [node for graph in graphs for node in nested(graph.nodes) if node.is_call]
        return [call.source for call in calls if call.callee == "matmul" and is_generated(call)]

    @property
    def graph_count(self) -> int:
        return len(self.compiled)

    @property
    def summary(self) -> str:
        counts = {
            "graph": self.graph_count,
            "kernel": len(self.kernels),
            **({"matrix product": len(self.products)} if self.products else {}),
            "break": len(self.breaks),
            "fallback": len(self.fallbacks),
        }
        return ", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())

    @property
    def savings(self) -> str:
        return f"Saved for backward: {self.saved_bytes} bytes, eager {self.eager_saved_bytes}"

    def notes(self) -> dict[str, list[str]]:
        """All that cost time, under headings, with lines and remedies."""
        sections: dict[str, Sequence[object]] = {
            "Breaks": self.breaks,
            "Splits": self.splits,
            "Fallbacks": self.fallbacks,
            "Recompiles": self.recompiles,
            "Why its Python runs on every call": [self.replay_reason] if self.replay_reason else [],
            "What took longest": self._costliest(),
        }
        return {title: _counted(events) for title, events in sections.items() if events}

    def _costliest(self) -> list[str]:
        """Only where there is a choice, or something that compiling does not help."""
        if not (self._has_telling_times and (len(self.costs) > 1 or self.fallbacks)):
            return []
        total = sum(each.seconds for each in self.costs)
        return [each.described(total) for each in self.costs[:1]]

    def html(self) -> str:
        """A self-contained page that draws each graph with its fusion groups."""
        return page(self)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write `html()` to a file."""
        Path(path).write_text(self.html(), encoding="utf-8", errors="replace")

    def __repr__(self) -> str:
        parts: list[object] = [f"{self.name}: {self.summary}"]
        parts += ["\n  ".join([title, *notes]) for title, notes in self.notes().items()]
        parts += self.kernels
        if self.backward is not None:
            parts += [self.savings, self.backward]
        return "\n\n".join(map(str, parts))


@recovers
def explain_call(
    function: Callable[..., Any], args: Any, kwargs: Any, target: str | None = None
) -> Report:
    name, observer = getattr(function, "__name__", type(function).__name__), Observer()
    cache, history = _fresh_cache(name, target), cache_of(function)
    if target in (None, "cpu"):
        model = history or Settings().new_cache(name)
        cache.freezes, cache.uses_winograd = model.freezes, model.uses_winograd
    recorder = TimingRecorder(cache, observer)
    with recording(local.state, None):
        result, found, _ = watch(recorder, function, args, kwargs, History())
    if recorder.is_idle:
        recorder.cache.note_idle_call(args, kwargs, result)
    backward = _explain_backward(name, result, recorder.backward_scope, target)
    report = _report(name, observer, backward, target)
    report.costs, report._has_telling_times = recorder.costs(), recorder.saw_large_operands
    if history is not None:
        report.recompiles, report.replay_reason = [*history.log.recompiles], history.replay_reason
    if isinstance(found, str):
        report.replay_reason = report.replay_reason or found
    return report


def _fresh_cache(name: str, target: str | None) -> TraceCache:
    cache = TraceCache(name, dynamic=False)
    cache.takes_meta, cache.rolls = target is not None, target != "cuda"
    return cache


def _explain_backward(name: str, result: Any, scope: object, target: str | None) -> Report | None:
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
            with Recorder(_fresh_cache(name, target), observer=observer):
                gradients = differentiate(nodes, ones, lambda edge: True)
        except RuntimeError:  # The call has run its own backward pass, or overwritten its inputs.
            return None
    return _report(f"backward of {name}", observer, None, target) if gradients else None


def _report(name: str, observer: Observer, backward: Report | None, target: str | None) -> Report:
    kernels: list[KernelReport] = []
    fallbacks, traces = list(observer.fallbacks), observer.traces
    graphs = [_for_target(trace.compiled, target) for trace in traces]
    for compiled in graphs:
        _describe(compiled, kernels, fallbacks)
    return Report(
        name,
        graphs,
        kernels,
        observer.breaks,
        observer.splits,
        fallbacks,
        sum(trace.kept_bytes for trace in traces),
        sum(trace.saved_bytes for trace in traces),
        backward,
    )


def _for_target(compiled: CompiledGraph, target: str | None) -> CompiledGraph:
    """The same graph, with code that is never run if it ran elsewhere."""
    if target in (None, compiled.generator.target):
        return compiled
    return Compiler(dynamic=False)(compiled.graph, CPU if target == "cpu" else META)


def _describe(
    compiled: CompiledGraph, kernels: list[KernelReport], fallbacks: list[Fallback]
) -> None:
    executable = compiled.executable
    if executable is None:
        failure = compiled.variant and compiled.variant.failure
        reason = failure or "compiling it was interrupted"
        fallbacks.append(Fallback("graph", reason, compiled.graph.nodes[-1].source))
        return
    assert compiled.binding is not None
    names = printer.buffer_names(executable.program)
    sources = compiled.generator.sources(executable, compiled.binding.sizes)
    for step in executable.program.steps:
        if isinstance(step, Call) and step not in sources:
            reason = Reason(
                "it has no generated code, so the graph calls its eager kernel",
                "the graph goes on; to fuse it, write it in simpler tensor operations",
            )
            fallbacks.append(Fallback(step.kernel.primitive.name, reason, step.source))
        elif step in sources:
            name, loops = f"kernel {len(kernels)} ({step.name})", printer.step_text(step, names)
            source = sources[step]
            if isinstance(step, Call) and loop_in(step.kernel):
                with jit.LOCK:
                    loops = printer.routine_text(routine_of(step), names)
            kernels.append(KernelReport(name, source, loops, step, compiled.generator.target))


def _after_each_pass(compiled: CompiledGraph) -> Iterator[tuple[str, str]]:
    results: list[tuple[str, IR]] = []
    with jit.LOCK:
        optimise(compiled.graph, compiled.generator.passes, lambda *after: results.append(after))
    return ((name, printer.text(ir, sources=True)) for name, ir in results)


def _counted(events: Sequence[object]) -> list[str]:
    counts = collections.Counter(map(str, events))
    return [text + (f" ({count} times)" if count > 1 else "") for text, count in counts.items()]
