"""A scheduled kernel as an LLVM function that runs a range of its tasks.

    void kernel(int64 *arguments, int64 begin, int64 end)

The arguments are the addresses of the schedule's buffers, and then the values of its symbols.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from stridewise.codegen.cpu import access, operations
from stridewise.codegen.cpu.accumulators import BLOCK, InRegisters, InStrip, Strip
from stridewise.codegen.cpu.evaluator import Evaluator
from stridewise.codegen.cpu.irregular.scans import Scanner
from stridewise.codegen.cpu.llvm import I64, POINTER, VOID, Function, Module, Value, Variable
from stridewise.codegen.cpu.prefetch import prefetches
from stridewise.codegen.cpu.records import Records
from stridewise.codegen.cpu.schedule import TILE, Schedule, scans_in
from stridewise.codegen.cpu.target import Target
from stridewise.eager.core import dtypes
from stridewise.ir import loops, symbolic
from stridewise.ir.loops import Buffer, Expr, Phase, Stage, StageKind
from stridewise.ir.symbolic import Axis, Index, Symbol, ceiling, rounded_up

KERNEL = "kernel"
MOST_SEGMENTS = 5
LINE = 16  # Floats in a cache line, and lanes in the widest vector.

# Is given a scan's operands, and whether they are its first. Returns what is to be stored.
Scan = Callable[[Stage, Sequence[Value], Value], Value]


class Span(NamedTuple):
    """The part of an axis that a task has, when that is not all of it."""

    start: Value
    stop: Value


Place = tuple[Function, dict[Buffer, Value], dict[Any, Value]]  # With its pointers and sizes.


def define_kernel(target: Target, buffers: Sequence[Buffer], symbols: Sequence[Symbol]) -> Place:
    """The function, in a module of its own, and its arguments."""
    function = Module(target).define(KERNEL, VOID, arguments=POINTER, begin=I64, end=I64)
    slots = (function.parameters[0].offset(at, I64) for at in itertools.count())
    pointers = {buffer: next(slots).load(POINTER) for buffer in buffers}
    return function, pointers, {symbol: next(slots).load(I64) for symbol in symbols}


class Emitter:
    def __init__(self, target: Target, schedule: Schedule, place: Place | None = None) -> None:
        """With a place, its `tasks` become part of another function."""
        place = place or define_kernel(target, schedule.buffers, schedule.symbols)
        function, pointers, self.sizes = place
        self.schedule, self.function, self.lanes = schedule, function, schedule.lanes
        for buffer, scratch in schedule.scratch.items():
            pointers[buffer] = function.stack(operations.memory_type(buffer.dtype), scratch.length)
        self.code = Evaluator(function, schedule, pointers)
        self.spans: dict[Axis, Span] = {}
        self.prefetched = prefetches(schedule)

    def emit(self) -> str:
        self.tasks(*self.function.parameters[1:])
        return str(self.function.module)

    def tasks(self, begin: Value, end: Value) -> None:
        with self.function.loop(begin, end) as task, self.code.inside(self.sizes):
            self._locate(task)
            self.task()

    def task(self) -> None:
        schedule = self.schedule
        if schedule.transposed is not None:
            self._tile(schedule.transposed)
        elif schedule.vector is None:
            for phase in schedule.phases:
                self._phase_along(phase)
        elif schedule.in_strips:
            for phase in schedule.phases:
                self._phase_in_strip(phase, schedule.vector)
        else:
            self._vector_loop(schedule.vector, schedule.stages, self._phases_across)

    def _locate(self, task: Value) -> None:
        """Find a task's place on each axis from its number."""
        positions = dict(self.code.scope.positions)
        cut = [(a, size) for a, size in self.schedule.blocks if ceiling(a.extent, size) != 1]
        for number, (axis, size) in reversed(list(enumerate(cut))):
            count = self.code.index(ceiling(axis.extent, size))
            block = task  # What is left for the outermost axis needs no division.
            if number:
                block, task = task % count, task // count
            if axis in self.schedule.outer:
                positions[axis] = block
            else:
                start = block * size
                self.spans[axis] = Span(start, (start + size).at_most(self.code.index(axis.extent)))
        self.code.scope.positions = positions

    def _span(self, axis: Axis) -> Span:
        return self.spans.get(axis) or Span(self.code.index(0), self.code.index(axis.extent))

    @contextlib.contextmanager
    def _loops(self, axes: Sequence[Axis]) -> Iterator[None]:
        with contextlib.ExitStack() as nest:
            for axis in axes:
                span = self._span(axis)
                nest.enter_context(self.code.about_to_nest())
                position = nest.enter_context(self.function.loop(*span))
                nest.enter_context(self.code.inside({axis: position}))
            yield

    def _vector_loop(
        self, axis: Axis, stages: Sequence[Stage], body: Callable[[int], None], copies: int = 1
    ) -> None:
        """Run `body` on each vector of an axis. It is told which copy it is of an unrolled loop."""
        lanes, segments = self.lanes, _segments(axis, stages, self.lanes)
        if len(segments) == 1 and (address := self._worth_aligning(axis, stages)) is not None:
            self._aligned_vectors(axis, address, body)
            return
        step = lanes * (copies if len(segments) == 1 else 1)
        for low, high in segments:
            unrolled, whole = (low + (high - low) // size * size for size in (step, lanes))
            # Guards are decided by the range that the axis is known to be in.
            ranges = {**self.code.scope.ranges, axis: (low, high - 1)}
            for start, stop, size in (
                (low, unrolled, step),
                (unrolled, whole, lanes),
                (whole, high, lanes),
            ):
                if start != stop:
                    span, is_whole = self._clipped(axis, start, stop), (stop - start) % lanes == 0
                    self._vectors(axis, span, size, is_whole, body, ranges=ranges)

    def _worth_aligning(self, axis: Axis, stages: Sequence[Stage]) -> Index | None:
        """The address of a result that could be streamed, but for where its rows start."""
        loops_across = self.schedule.vector and self.schedule.has_loops
        if loops_across or any(stage.reduction for stage in stages):
            return None
        for stage in stages if symbolic.hint(axis.extent) >= 3 * LINE else ():
            start = stage.address - axis.index
            if stage.buffer in self.schedule.streamed and axis not in symbolic.axes_of(start):
                return None if start % self.lanes == 0 else stage.address
        return None

    def _aligned_vectors(self, axis: Axis, address: Index, body: Callable[[int], None]) -> None:
        """Whole cache lines are streamed, and what is left on either side is stored as usual."""
        lanes, (first, last) = self.lanes, self._span(axis)
        misfit = (first + self.code.index(address - axis.index)) * -1 & (LINE - 1)
        head = (first + misfit).at_most(last)
        tail = head + ((last - head) & -LINE)
        self._vectors(axis, Span(first, head), lanes, False, body)
        self._vectors(axis, Span(head, tail), lanes, True, body, aligned=address)
        self._vectors(axis, Span(tail, last), lanes, False, body)

    def _vectors(
        self,
        axis: Axis,
        span: Span,
        step: int,
        is_whole: bool,
        body: Callable[[int], None],
        **known: Any,
    ) -> None:
        """One loop. `known` is for its body's `Scope`."""
        lanes, code = self.lanes, self.code
        with code.about_to_nest(), self.function.loop(*span, step) as position:
            mask = None if is_whole else access.lanes_below(span.stop - position, lanes)
            for copy in range(step // lanes):
                at = {axis: position + copy * lanes if copy else position}
                with code.inside(at, vector=axis if lanes > 1 else None, mask=mask, **known):
                    body(copy)

    def _clipped(self, axis: Axis, start: Index, stop: Index) -> Span:
        first, last = self.code.index(start), self.code.index(stop)
        if axis not in self.spans:
            return Span(first, last)
        own = self.spans[axis]
        return Span(own.start.at_least(first), own.stop.at_most(last))

    def _step(self, phase: Phase, accumulate: Callable[[Stage, Value], None], scan: Scan) -> None:
        """One iteration of a phase."""
        for place in self.prefetched.get(phase, ()):
            self.code.pointer(place).prefetch(level=2 if self.schedule.transposed else 1)
        records = Records(self.code, phase.stages)
        for stage in phase.stages:
            records.load(stage)
            if stage.reduction:
                accumulate(stage, self.code.value(stage.value))
            elif stage.kind is StageKind.SCAN:
                is_first = self.code.index(symbolic.total(x.index for x in stage.reduced)).eq(0)
                values = [self.code.value(each) for each in stage.operands]
                self.code.store(stage.write, scan(stage, values, is_first))
            elif not records.store(stage):
                run_stage(self.code, stage)

    def _scans(self, phase: Phase) -> Scan:
        """What advances each of a phase's scans, whose totals are in registers."""
        is_along = self.schedule.vector is None
        scanners = {stage: Scanner(self.function, stage, self.lanes) for stage in scans_in(phase)}
        totals = {stage: Variable(each.start(is_along)) for stage, each in scanners.items()}

        def scan(stage: Stage, values: Sequence[Value], is_first: Value) -> Value:
            scanner, total = scanners[stage], totals[stage].get()
            if is_along:
                total, stored = scanner.along(total, values, is_first, self.code.scope.mask)
            else:
                total, stored = scanner.across(total, values, is_first)
            totals[stage].set(total)
            return stored

        return scan

    def _scans_in_strip(self, phase: Phase, length: int, row: Callable[[], Value]) -> Scan:
        scanners = {stage: Scanner(self.function, stage, self.lanes) for stage in scans_in(phase)}
        totals = {stage: Strip(each.start(False), length) for stage, each in scanners.items()}

        def scan(stage: Stage, values: Sequence[Value], is_first: Value) -> Value:
            total, stored = scanners[stage].across(totals[stage].get(row()), values, is_first)
            totals[stage].set(row(), total)
            return stored

        return scan

    def _accumulators(self, phase: Phase, copies: int, steps: int) -> dict[Stage, InRegisters]:
        is_long = steps > 2 * BLOCK or not all(isinstance(axis.extent, int) for axis in phase.axes)
        return {
            stage: InRegisters(self.function, stage, self.lanes, copies, is_long)
            for stage in phase.stages
            if stage.reduction
        }

    def _phase_along(self, phase: Phase) -> None:
        copies = _copies(phase, self.lanes)
        steps = loops.points(phase.axes) // (self.lanes * copies)
        totals, scan = self._accumulators(phase, copies, steps), self._scans(phase)

        def body(copy: int) -> None:
            mask = self.code.scope.mask
            self._step(phase, lambda stage, value: totals[stage].add(value, mask, copy), scan)

        with self._loops(phase.axes[:-1]):
            if phase.axes:
                self._vector_loop(phase.axes[-1], phase.stages, body, copies)
            else:
                body(0)
        for stage, total in totals.items():
            self.code.store(stage.write, total.result(over_lanes=True))

    def _phases_across(self, copy: int) -> None:
        for phase in self.schedule.phases:
            totals, scan = (
                self._accumulators(phase, 1, loops.points(phase.axes)),
                self._scans(phase),
            )
            with self._loops(phase.axes):
                self._step(phase, lambda stage, value: totals[stage].add(value, None, 0), scan)  # noqa: B023
            for stage, total in totals.items():
                self.code.store(stage.write, total.result(over_lanes=False))

    def _phase_in_strip(self, phase: Phase, vector: Axis) -> None:
        chunk, lanes, start = self.schedule.chunk, self.lanes, self._span(vector).start
        extent = vector.extent if isinstance(vector.extent, int) else chunk
        length = min(chunk, rounded_up(extent, lanes))
        totals = {s: InStrip(self.function, s, lanes, length) for s in phase.stages if s.reduction}

        def row() -> Value:
            return self.code.index(vector.index) - start

        scan = self._scans_in_strip(phase, length, row)

        def body(copy: int) -> None:
            self._step(phase, lambda stage, value: totals[stage].add(value, row()), scan)

        def finish(copy: int) -> None:
            for stage, total in totals.items():
                self.code.store(stage.write, total.totals.get(row()))

        with self._loops(phase.axes):
            self._unswitched(
                vector, phase.stages, lambda: self._vector_loop(vector, phase.stages, body)
            )
        if totals:
            self._vector_loop(vector, (), finish)

    def _unswitched(self, axis: Axis, stages: Sequence[Stage], loop: Callable[[], None]) -> None:
        """Test the guards that do not vary along an axis once, before its loop."""
        fixed = [
            c for c in _conditions(stages) if axis not in symbolic.axes_of(c) and _is_of_axes(c)
        ]
        if not fixed:
            loop()
            return
        holds = functools.reduce(operator.and_, [self.code.index(each) >= 0 for each in fixed])
        for condition, assumed in ((holds, frozenset(fixed)), (~holds, frozenset())):
            with self.code.about_to_nest(), self.function.when(condition):  # noqa: SIM117
                with self.code.inside({}, assumed=assumed, is_branch=True):
                    loop()

    def _tile(self, axis: Axis) -> None:
        """Transpose a block of each crosswise operand into the stack, and compute from there."""
        vector, lanes = self.schedule.vector, self.lanes
        assert vector is not None
        tiles = {load: self._transposed_block(load, axis, vector) for load in self.schedule.tiled}

        def body(copy: int) -> None:
            row = self.code.index(axis.index) - self._span(axis).start
            column = self.code.index(vector.index) - self._span(vector).start
            for load, tile in tiles.items():
                element = operations.memory_type(load.dtype)
                value = tile.offset(row * TILE[1] + column, element).load(element.times(lanes))
                self.code.scope.known[load] = value.ne(0) if load.dtype is dtypes.bool_ else value
            self._phases_across(copy)

        with self._loops([axis]):
            self._vector_loop(vector, (), body)

    def _transposed_block(self, load: Expr, axis: Axis, vector: Axis) -> Value:
        lanes, function = self.lanes, self.function
        element, place = operations.memory_type(load.dtype), load.access
        tile = function.stack(element, self.schedule.tile_rows * TILE[1])
        rows, columns = self._span(axis), self._span(vector)
        next_tile = (symbolic.coefficient(place.address, vector) or 0) * TILE[1]
        with (
            self.code.about_to_nest(),
            function.loop(*columns, lanes) as column,
            function.loop(*rows, lanes) as row,
        ):
            starts = []
            for lane in range(lanes):
                # Past the end, the last column is read again.
                at = column + lane
                at = at if vector.extent % lanes == 0 else at.at_most(columns.stop - 1)
                with self.code.inside({axis: row, vector: at}):
                    starts.append(self.code.pointer(place))
                    starts[-1].offset(self.code.index(next_tile), element).prefetch(level=2)
            count = None if axis.extent % lanes == 0 else rows.stop - row
            square = access.load_rows(starts, element.times(lanes), count)
            corner = (row - rows.start) * TILE[1] + (column - columns.start)
            for lane, value in enumerate(access.transposed(square)):
                tile.offset(corner + lane * TILE[1], element).store(value)
        return tile


def run_stage(code: Evaluator, stage: Stage) -> None:
    """One iteration of a map, or of a scatter whose lanes do not collide."""
    value = code.value(stage.value)
    code.store(stage.write, combined(stage, code.load(stage.write), value) if stage.op else value)


def combined(scatter: Stage, old: Value, value: Value) -> Value:
    dtype, wide = scatter.buffer.dtype, dtypes.computed_in(scatter.buffer.dtype)
    terms = [operations.convert(each, dtype, wide) for each in (old, value)]
    return operations.convert(operations.apply(scatter.combiner, wide, *terms), wide, dtype)


def _copies(phase: Phase, lanes: int) -> int:
    """How far to unroll: a light reduction would otherwise wait for each addition in turn."""
    reductions = sum(stage.reduction is not None for stage in phase.stages)
    if not reductions or symbolic.hint(phase.axes[-1].extent) < 8 * lanes:
        return 1
    cost = sum(stage.cost for stage in phase.stages)
    return 4 if cost <= 8 * reductions and reductions <= 2 else 2 if cost <= 16 * reductions else 1


def _conditions(stages: Sequence[Stage]) -> list[Index]:
    guards = [guard for stage in stages for guard in stage.guards]
    return list(dict.fromkeys(condition for guard in guards for condition in guard.indices))


def _is_of_axes(index: Index) -> bool:
    """Whether an index needs no data, which might be safe to load only under another guard."""
    return not any(loops.lookups_in(index))


def _segments(axis: Axis, stages: Sequence[Stage], lanes: int) -> list[tuple[Index, Index]]:
    """Cut an axis at whole vectors around where guards change, so that most need no mask."""
    cuts = set()
    for condition in _conditions(stages):
        slope = symbolic.coefficient(condition, axis)
        if not (isinstance(slope, int) and slope):
            continue
        if isinstance(start := condition - slope * axis.index, int):
            change = -(start // slope) if slope > 0 else start // -slope + 1
            cuts |= {change // lanes * lanes, rounded_up(change, lanes)}
    extent = axis.extent
    inside = sorted(cut for cut in cuts if isinstance(extent, int) and 0 < cut < extent)
    ends: list[Index] = [0, *inside, extent]
    return list(itertools.pairwise(ends)) if len(ends) <= MOST_SEGMENTS + 1 else [(0, extent)]
