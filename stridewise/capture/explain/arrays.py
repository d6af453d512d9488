"""What `explain` tells of a NumPy function."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from stridewise.capture.arrays.function import ArrayFunction, Match, Options
from stridewise.capture.arrays.python.frames import Frame
from stridewise.capture.arrays.regions import DECLINED, FAILED, Region
from stridewise.capture.compile.cache import TraceCache
from stridewise.capture.events import Break, Fallback
from stridewise.capture.explain.report import KernelReport, PassReport, Report
from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.executable import default_target
from stridewise.codegen.cpu.routines.compiling import source_of
from stridewise.eager.capturing.reasons import Reason
from stridewise.eager.capturing.source import SourceLine
from stridewise.ir import printer
from stridewise.ir.graph import Graph
from stridewise.ir.loops import Call, Kernel
from stridewise.ir.routines import Run, flattened
from stridewise.passes.pipeline import CPU_PASSES, optimise

CALLED = Reason(
    "it has no generated code, so the routine calls it", "compiled code goes on after it"
)
SETBACKS = {
    FAILED: "a check on its values has failed",
    DECLINED: "an array that it writes is read-only, or shares memory with another",
}


class ObservedFunction(ArrayFunction):
    def __init__(self, function: Any, cache: TraceCache) -> None:
        super().__init__(function, cache, Options(races=False))
        self.regions: dict[Region, None] = {}
        self.breaks: list[Break] = []

    def run_region(self, frame: Frame, match: Match) -> int:
        region, line = match.region, frame.listing.lines[frame.position]
        outcome = super().run_region(frame, match)
        if outcome >= 0:
            self.regions[region] = None
            self.breaks += filter(None, [region.exits[outcome][1]])
        elif region.obstacle:
            self.breaks += self.breaks_of(region)
        else:
            self.breaks.append(Break(Reason(SETBACKS[outcome], "NumPy takes the call"), line))
        return outcome


@dataclasses.dataclass(repr=False)
class ArrayReport(Report):
    """Each region counts as one graph, though it has one for each stretch between two jumps."""

    _regions: list[list[Graph]] = dataclasses.field(default_factory=list)

    @property
    def graph_count(self) -> int:
        return len(self._regions)

    @functools.cached_property
    def graphs(self) -> list[str]:
        text = functools.partial(printer.graph_text, sources=True)
        return ["\n\n".join(map(text, graphs)) for graphs in self._regions]

    @functools.cached_property
    def passes(self) -> list[PassReport]:
        found: list[PassReport] = []

        def observe(number: int, name: str, ir: Any) -> None:
            found.append(PassReport(number, name, printer.text(ir, sources=True)))

        with jit.LOCK:
            for number, graphs in enumerate(self._regions):
                for graph in graphs:
                    optimise(graph, CPU_PASSES, functools.partial(observe, number))
        return found

    @property
    def products(self) -> list[SourceLine | None]:
        nodes = [node for graphs in self._regions for graph in graphs for node in graph.nodes]
        return [node.source for node in nodes if node.is_call and node.callee == "matmul"]


def explain_arrays(function: Any, args: Any, kwargs: Any, history: TraceCache | None) -> Report:
    observed = ObservedFunction(function, TraceCache(function.__name__))
    observed(args, kwargs)
    report = ArrayReport(function.__name__, [], [], observed.breaks, [], [], 0, 0)
    report.replay_reason = history.replay_reason if history else None
    for region in [each for each in observed.regions if not each.is_idle]:
        report._regions.append([x.graph for x in region.routine.steps if isinstance(x, Run)])
        with jit.LOCK:
            _describe(region, report)
    return report


def _describe(region: Region, report: Report) -> None:
    """Scalar code is shown as part of its routine, and only if that has loops or nothing else."""
    names = printer.Numbered({x: f"a{at}" for at, x in enumerate(region.routine.given)})
    whole, before = printer.routine_text(region.routine, names), len(report.kernels)
    steps = [step for step in flattened(region.routine.steps) if isinstance(step, (Kernel, Call))]
    inlined: list[Kernel | Call] = []
    for step in steps:
        if (source := source_of(step, default_target())) is None:
            report.fallbacks.append(Fallback(step.name, CALLED, next(iter(step.sources), None)))
        elif source:
            name = f"kernel {len(report.kernels)} ({step.name})"
            report.kernels.append(KernelReport(name, source, printer.step_text(step, names), step))
        else:
            inlined.append(step)
    if inlined and (region.has_loops or len(report.kernels) == before):
        phases = tuple([x for step in inlined if isinstance(step, Kernel) for x in step.phases])
        name = f"kernel {len(report.kernels)} (routine)"
        report.kernels.append(
            KernelReport(name, region.source, whole, Kernel((), phases, frozenset()))
        )
