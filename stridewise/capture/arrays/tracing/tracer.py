"""The abstract interpreter. It follows every path through a function, earliest position first."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from stridewise.capture.arrays.library import dispatch, iteration, numbers
from stridewise.capture.arrays.python.frames import RETURNED, Frame
from stridewise.capture.arrays.python.listing import Listing
from stridewise.capture.arrays.tracing import integers, loops, paths
from stridewise.capture.arrays.tracing.blocks import Block, Writer
from stridewise.capture.arrays.tracing.context import TRACER, NeedsConstant, Retry, Unsupported
from stridewise.capture.arrays.tracing.loops import Lesson, Rolled, Way
from stridewise.capture.arrays.tracing.paths import Path
from stridewise.capture.arrays.tracing.sources import History, Sources
from stridewise.capture.arrays.tracing.values import Abstract, Array, Number
from stridewise.capture.events import Break
from stridewise.eager.capturing.reasons import Reason
from stridewise.eager.core.state import local, recording
from stridewise.ir import routines, symbolic
from stridewise.ir.symbolic import Index

R = TypeVar("R")

MOST_INSTRUCTIONS, MOST_PATHS, DEEPEST = 40_000, 24, 24
# NumPy takes at least so many seconds for an operation, and for each byte of its result.
PER_OPERATION, PER_BYTE = 3e-8, 2.5e-11
UNSTEADY = "a loop changes the shapes or types of its variables"
REMEDY = "it runs in NumPy, and compiled code goes on after it"


class TooLong(BaseException):
    """The function has too many instructions, or ways through them, to be worth following."""


@dataclasses.dataclass
class Lessons:
    """What earlier attempts at one region have found."""

    breaks: dict[int, Break] = dataclasses.field(default_factory=dict)  # By their positions.
    loops: dict[tuple[Listing, int], Lesson] = dataclasses.field(default_factory=dict)
    has_huge_integers: bool = False
    needs_constants: bool = False  # There is a break that knowing the arguments might avoid.


class Tracer:
    def __init__(self, frame: Frame, history: History, lessons: Lessons) -> None:
        self.writer, self.lessons = Writer(), lessons
        self.sources = sources = Sources(history, is_at_start=frame.position == 0)
        self.exits: list[tuple[Path, Break | None]] = []
        self.operations = 0
        self.failure: str | None = None
        self.numpy_seconds, self._budget = 0.0, MOST_INSTRUCTIONS
        variables = {}
        for slot in sorted(frame.live):
            if slot in frame.variables:
                variables[slot] = sources.variable(f"args[{slot}]", frame.variables[slot])
            else:
                sources.script.require(f"{slot} not in args")
        stack = [sources.variable(f"kwargs[{at}]", value) for at, value in enumerate(frame.stack)]
        self.first = dataclasses.replace(frame, variables=variables, stack=stack)
        self.path = Path(Block(self.writer), [self.first.copy()], {}, {})

    def within(self, action: Callable[..., R], *args: Any) -> R:
        """Do something as the trace in progress. Miniatures may overflow as they please."""
        token = TRACER.set(self)
        try:
            with recording(local.state, None), np.errstate(all="ignore"):
                return action(*args)
        finally:
            TRACER.reset(token)

    def trace(self) -> None:
        self.exits += [(path, None) for path in self._run(self.path)]

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return dispatch.call(function, args, kwargs)

    def inline(self, frame: Frame) -> Any:
        """Follow a call to its end, and return its result."""
        if len(self.path.frames) >= DEEPEST:
            raise Unsupported("calls are nested too deeply")
        self.path.frames.append(frame)
        older_cells = set(self.path.cells)
        returned = self._run(self.path)
        if len(returned) != 1:
            raise Unsupported(f"`{frame.listing.code.co_name}` returns values of several kinds")
        self.path = returned[0]
        result = self.path.frames.pop().stack.pop()
        self.path.forget_cells(older_cells, result)
        self.enter(self.path)
        return result

    def lesson_for(self, listing: Listing, top: int) -> Lesson:
        return self.lessons.loops.setdefault((listing, top), Lesson())

    def resolve_top(self) -> Any:
        stack = self.path.frame.stack
        stack[-1] = self.sources.resolve(stack[-1])
        return stack[-1]

    def enter(self, path: Path) -> None:
        """Make it the path that operations are added to."""
        self.path, frame, depth = path, path.frame, len(path.frames)
        ends = frame.listing.loops
        path.loops = {
            (level, top): loop
            for (level, top), loop in path.loops.items()
            if level < depth or (level == depth and top <= frame.position <= ends[top])
        }
        self.writer.is_in_loop = any(isinstance(each, Rolled) for each in path.loops.values())
        if frame.position != RETURNED:
            self.writer.source = frame.listing.lines[frame.position]
        path.forget_the_dead()

    def _run(self, path: Path) -> list[Path]:
        """Until the running frame has returned on every path that is still in the region."""
        waiting = [path]
        while waiting:
            first = min(map(_turn, waiting))
            ready = self._merged([each for each in waiting if _turn(each) == first])
            waiting = [each for each in waiting if _turn(each) != first]
            if first[0] == math.inf:
                return ready
            self._budget -= len(ready)
            if self._budget < 0:
                raise TooLong
            if len(ready) > MOST_PATHS:
                raise self._too_many(ready[0])
            while ready:
                waiting += self._step(ready.pop(0))
        return []

    def _too_many(self, path: Path) -> BaseException:
        """Paths have multiplied that cannot be merged, as those that filter a list do."""
        if len(path.frames) > 1:
            return Unsupported("what a call builds depends on values")
        for _, top in reversed(path.loops):
            if (lesson := self.lesson_for(path.frame.listing, top)).way is not Way.IN_PYTHON:
                lesson.way = Way.IN_PYTHON
                return Retry()
        return TooLong()

    def _merged(self, ready: list[Path]) -> list[Path]:
        merged: list[Path] = []
        for path in ready:
            self.enter(path)
            if not any(paths.merge(each, path) for each in merged):
                merged.append(path)
        return merged

    def _step(self, path: Path) -> list[Path]:
        self.enter(path)
        listing, position = path.frame.listing, path.frame.position
        is_outermost = len(path.frames) == 1
        if is_outermost and position in self.lessons.breaks:
            self.exits.append((path, self.lessons.breaks[position]))
            return []
        if position in listing.doomed and self.writer.steps:
            path.block.flush()
            self.writer.note_check()  # NumPy will run it all again, and raise.
            path.block.leave(self.writer.end)
            return []
        around = list(path.loops.values())
        try:
            going = loops.arrive(self, path) if position in listing.loops else self.advance(path)
            if going is None and not is_outermost:
                raise Unsupported(UNSTEADY)
        except Exception as error:
            if not is_outermost and not isinstance(error, NeedsConstant):
                raise
            raise self._learn_from(error, around, listing, position, is_outermost) from None
        if going is None:
            reason = Reason(UNSTEADY, "each trip is compiled by itself")
            self.exits.append((path, Break(reason, listing.lines[position])))
        return going or []

    def _learn_from(
        self,
        error: Exception,
        around: list[Any],
        listing: Listing,
        position: int,
        is_outermost: bool,
    ) -> BaseException:
        if isinstance(error, NeedsConstant):
            for loop in reversed(around):
                if isinstance(loop, Rolled) and loop.lesson.may_unroll(loop.trips):
                    loop.lesson.way = Way.UNROLLED
                    return Retry()
        if not is_outermost:
            return Unsupported(str(error))
        self.lessons.needs_constants |= self.sources.has_variables
        reason = Reason(reason_for(error), REMEDY)
        self.lessons.breaks[position] = Break(reason, listing.lines[position])
        return Retry()

    def advance(self, path: Path) -> list[Path]:
        """Follow one instruction."""
        frame, start = path.frame, path.frame.position
        op, argument, count = frame.instruction
        going = [path]
        if op == "apply":
            result = self.call(argument, frame.popped(count), {})
            going = [path := self.path]  # A callee's paths may have merged into another.
            path.frame.stack.append(result)
            path.frame.position += 1
            self._charge(path, result)
        elif op == "global":
            frame.stack.append(self.sources.global_(frame.globals, frame.builtins, argument))
            frame.position += 1
        elif op == "branch":
            going = self._branch(path, argument, bool(count))
        elif op == "next":
            going = self._next(path)
        elif op == "unknown":
            raise Unsupported(f"the instruction {argument} has no translation")
        else:
            if op == "store":
                iteration.forbid_iterators(frame.stack[-1:])
            frame.move()
        for each in going:
            each.has_jumped_back = RETURNED < each.frame.position <= start
        return going

    def _charge(self, path: Path, result: Any) -> None:
        if isinstance(result, Abstract):
            self.operations += 1
            is_new = isinstance(result, Array) and not (result.is_view or result.memory.givens)
            nbytes = symbolic.hint(result.numel) * result.dtype.itemsize if is_new else 0
            trips = math.prod(
                each.trips for each in path.loops.values() if isinstance(each, Rolled)
            )
            self.numpy_seconds += trips * (PER_OPERATION + nbytes * PER_BYTE)

    def _branch(self, path: Path, target: int, jumps_if: bool) -> list[Path]:
        truth = self.call(bool, [path.frame.stack.pop()], {})
        sides = {truth: path} if isinstance(truth, bool) else self._fork(path, truth)
        for outcome, each in sides.items():
            each.frame.position = target if outcome == jumps_if else each.frame.position + 1
        return list(sides.values())

    def _fork(self, path: Path, truth: Number) -> dict[bool, Path]:
        condition = numbers.stored(truth)
        return {True: path.fork(routines.scalar_in(condition.memory.buffer)), False: path}

    def split(self, path: Path, index: Index) -> tuple[Path | None, Path | None]:
        """The paths on which it is at least 0, and on which it is not."""
        if (holds := integers.decide(index)) is not None:
            return (path, None) if holds else (None, path)
        other = path.fork(routines.is_less(index, 0))
        path.block.known["holds", index] = True
        return path, other

    def _next(self, path: Path) -> list[Path]:
        iterator = self.resolve_top()
        inside, outside = self.split(path, iteration.remaining(iterator) - 1)
        if inside:
            at = iteration.position_of(iterator)
            inside.frame.stack[-1:] = (
                iteration.moved(iterator, at + 1),
                iteration.item_at(iterator, at),
            )
            inside.frame.position += 1
        return [each for each in (inside, outside and self.end_iteration(outside)) if each]

    def end_iteration(self, path: Path) -> Path:
        path.frame.stack.pop()
        path.frame.position = path.frame.instruction.argument
        return path


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"tracing it raised {error!r}"


def _turn(path: Path) -> tuple[float, ...]:
    """A path that has jumped back waits for all that are still in the loop."""
    position = path.frame.position
    if position == RETURNED:
        return (math.inf,)
    return (
        (path.frame.listing.loops[position], 1, -position) if path.has_jumped_back else (position,)
    )
