"""A region: all that can be traced from one place in a function, as one native call."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.capture.arrays.python.frames import Frame
from stridewise.capture.arrays.tracing.context import Retry
from stridewise.capture.arrays.tracing.exits import Exits, scalar_in
from stridewise.capture.arrays.tracing.sources import History
from stridewise.capture.arrays.tracing.tracer import Lessons, TooLong, Tracer, reason_for
from stridewise.capture.arrays.tracing.values import Memory
from stridewise.capture.direct.script import listed
from stridewise.capture.events import Break
from stridewise.codegen.cpu.executable import default_target
from stridewise.codegen.cpu.routines.compiling import compile_routine
from stridewise.codegen.cpu.routines.launch import RoutineLaunch
from stridewise.ir.routines import Routine
from stridewise.passes.pipeline import CPU_PASSES
from stridewise.passes.routines.lowering import lower_routine

MOST_ATTEMPTS = 300
RAISES = "it raises on every path"
# Instead of the number of an exit. Nothing has changed, and NumPy has to do the work.
FAILED, DECLINED = -1, -2

Launch = Callable[[list[Any], tuple[int, ...]], object]  # Is given the arrays and the sizes.


class Region:
    """`entry(variables, stack)` gives MISS, or the sizes and a function that runs the region.

    That takes a `Launch`, updates the variables and the stack, and returns the number of an exit.
    Given None, it only returns the arrays that it would write.
    """

    def __init__(self, frame: Frame, history: History) -> None:
        self.obstacle: str | None = None  # Why NumPy has to take the rest of the call instead.
        tracer = _with_fewest_breaks(frame, history)
        self.exits: list[tuple[int, Break | None]] = [
            (x.frame.position, y) for x, y in tracer.exits
        ]
        self.stepped = set(tracer.lessons.breaks)  # The exits whose instruction Python has to run.
        self.numpy_seconds = tracer.numpy_seconds
        self.symbols, self._script = tracer.sources.symbols, tracer.sources.script
        self.launch: Launch = _do_nothing
        self.source, self.is_idle, self.has_loops = "", False, False
        try:
            lines = self._finish(tracer, frame) or [f"return {DECLINED}"]
        except (Exception, Retry) as error:
            self.obstacle, lines = f"its results cannot be rebuilt: {error}", [f"return {DECLINED}"]
        sizes = listed(each.name for each in self.symbols)
        self._script.statements += [
            f"def run(launch, scalar={self._script.constant(scalar_in)}):",
            *[textwrap.indent(line, "    ") for line in lines],
            f"return ({sizes}), run",
        ]
        self.entry = self._script.function()

    def _finish(self, tracer: Tracer, frame: Frame) -> list[str] | None:
        self.routine = Routine([], [], {})
        if not tracer.exits:
            self.obstacle = tracer.failure or RAISES
        elif self.breaks and frame.listing.obstacle:
            self.obstacle = f"{self.breaks[0].reason}, and {frame.listing.obstacle}"
        if self.obstacle:
            return None
        writer = tracer.writer
        was_idle, self.has_loops = not (writer.steps or writer.has_writes), writer.has_loops
        exits = tracer.within(Exits, tracer)
        arrays = {**tracer.sources.inputs, **exits.outputs}
        self.routine = Routine(
            [x.buffer for x in arrays], [*writer.steps, writer.end], writer.limits
        )
        self.is_idle = len(exits.ways) == 1 and was_idle and len(exits.outputs) == 1
        if self.is_idle:  # It only moves references about.
            return exits.ways[0]
        return [*exits.lines, *self._launching(tracer, arrays, exits), *_leaving(exits)]

    @property
    def breaks(self) -> list[Break]:
        return list(dict.fromkeys(found for _, found in self.exits if found))

    def _launching(self, tracer: Tracer, arrays: dict[Memory, str], exits: Exits) -> list[str]:
        script, status = self._script, exits.outputs[exits.status.memory]
        given = {x: tracer.sources.name(x.givens[0]) for x in arrays if x.givens}
        written = [name for x, name in given.items() if any(y.is_written for y in x.partners)]
        tests = [f"not {name}.flags.writeable" for name in written]
        for (first, a), (second, b) in itertools.combinations(given.items(), 2):
            # Afterwards, two that have changed places are told apart by their addresses.
            if a in written or b in written or second in first.partners:
                is_view = f"({a}.base is not None or {b}.base is not None)"  # Or they share none.
                tests.append(f"{a} is {b} or {is_view} and {script.call(_overlap, a, b)}")
        saved = {name: script.variable() for name in written if tracer.writer.may_fail_late}
        return [
            f"if launch is None: return [{listed(written)}]",
            *[f"if {test}: return {DECLINED}" for test in tests],
            *[f"{copy} = {name}.copy('K')" for name, copy in saved.items()],
            f"launch([{listed(arrays.values())}], ({listed(x.name for x in self.symbols)}))",
            f"status = {status}.item()",
            *[f"if not status: {name}[...] = {copy}" for name, copy in saved.items()],
        ]

    def compile(self) -> bool:
        """Returns whether there was anything to compile."""
        if self.obstacle or self.is_idle:
            return False
        routine = lower_routine(self.routine, CPU_PASSES)
        machine = compile_routine(routine, default_target(), is_scalar=self.has_loops)
        self.launch, self.source = RoutineLaunch(machine, self.symbols), machine.source
        return True


def _do_nothing(arrays: list[Any], sizes: tuple[int, ...]) -> None:
    """A routine that has not run has failed."""


def _with_fewest_breaks(frame: Frame, history: History) -> Tracer:
    """What has no translation for any number may have one for this number."""
    tracer = _traced(frame, history)
    if tracer.lessons.needs_constants and history.may_specialize():
        special = _traced(frame, History(dynamic=False))
        if special.exits and not any(found for _, found in special.exits):
            history.specializations += 1
            return special
    return tracer


def _traced(frame: Frame, history: History) -> Tracer:
    lessons = Lessons()
    for attempt in itertools.count():
        tracer = Tracer(frame, history, lessons)
        try:
            tracer.within(tracer.trace)
            break
        except (Retry, TooLong) as stop:
            if isinstance(stop, TooLong) or attempt == MOST_ATTEMPTS:
                tracer.exits, tracer.failure = [], "it is too long to be traced"
                break
        except Exception as error:  # Between two instructions, so no break would help.
            tracer.exits, tracer.failure = [], reason_for(error)
            break
    return tracer


def _leaving(exits: Exits) -> list[str]:
    lines = []
    for number, way in enumerate(exits.ways, 1):
        lines += [f"if status == {number}:", *[f"    {line}" for line in way]]
    return [*lines, f"return {FAILED}"]


def _overlap(a: Any, b: Any) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=1000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
