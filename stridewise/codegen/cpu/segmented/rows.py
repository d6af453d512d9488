"""What the kernels of this package share: which rows a task has, and which entries a row has."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from stridewise.codegen.cpu import operations
from stridewise.codegen.cpu.access import LINE_BYTES
from stridewise.codegen.cpu.accumulators import Reducer
from stridewise.codegen.cpu.emitter import run_stage
from stridewise.codegen.cpu.evaluator import Evaluator
from stridewise.codegen.cpu.frame import Frame
from stridewise.codegen.cpu.llvm import I64, Value, Variable
from stridewise.codegen.cpu.prefetch import AHEAD_BYTES
from stridewise.codegen.cpu.running.faults import report_fault
from stridewise.codegen.cpu.schedule import Schedule, place_buffers
from stridewise.codegen.cpu.target import Target
from stridewise.ir import loops, symbolic
from stridewise.ir.loops import Access, Kernel
from stridewise.ir.symbolic import Axis, Index, hint, next_power_of_two

MOST_LANES = 16
# A task has about so many terms: enough to pay for the searches that find its rows.
TASK_TERMS, LEAST_TASK_TERMS = 1 << 16, 1 << 13
WANTED_TASKS = 64
UNCACHED_BYTES = 1 << 19


class RowFrame(Frame):
    """A subclass computes a range of rows, or one row of which it is given the entries."""

    def __init__(self, target: Target, kernel: Kernel, vector: Axis) -> None:
        self.stage, *self.epilogue = kernel.stages
        self.segments, dtype = self.stage.segments, self.stage.buffer.dtype
        lanes = min(target.vector_bits // operations.register_type(dtype).bits, MOST_LANES)
        if vector is not self.segments.own:
            lanes = min(lanes, next_power_of_two(symbolic.greatest(vector.extent)))
        schedule = Schedule((), kernel.phases, lanes, vector)
        place_buffers(schedule, kernel.private, ())
        super().__init__(target, schedule.buffers, schedule.symbols, dtype)
        self.lanes, self.reducer = lanes, Reducer(self.function, self.stage, lanes)
        self.code = Evaluator(self.function, schedule, self.pointers)
        self.count = self.index(self.segments.entry.extent)

    @property
    def terms_per_entry(self) -> int:
        """In one task."""
        return 1

    @property
    def steps(self) -> int:
        total = hint(self.segments.row.extent + self.segments.entry.extent) * self.terms_per_entry
        terms = min(max(next_power_of_two(total // WANTED_TASKS), LEAST_TASK_TERMS), TASK_TERMS)
        return max(terms // self.terms_per_entry, 1)

    @property
    def grid(self) -> list[Index]:
        segments = self.segments
        if segments.own is not segments.row:
            return [segments.own.extent]
        return [symbolic.ceiling(segments.row.extent + segments.entry.extent, self.steps)]

    @property
    def work(self) -> Index:
        segments = self.segments
        inner = [
            x for x in self.stage.axes if x not in (segments.row, segments.entry, segments.own)
        ]
        steps = segments.entry.extent + segments.row.extent
        # Most chunks lie in no single row, and cost only a search.
        return steps * loops.iterations(inner) * (8 if segments.own is segments.row else 1)

    def task(self, place: Sequence[Value]) -> None:
        segments, number = self.segments, place[-1]
        with self.at(self.positions):
            if segments.own is segments.row:
                ends = [(number + more) * self.steps for more in (0, 1)]
                self.rows(*[self._rows_before(end, with_rows=True) for end in ends])
                return
            first, last = number * segments.chunk, (number + 1) * segments.chunk
            row = self._rows_before(first + 1, with_rows=False) - 1
            with self.function.when(row >= 0), self.function.when(self.bounds(row)[1] >= last):
                self.row(number, first, last)

    def rows(self, first: Value, last: Value) -> None:
        with self.function.loop(first, last) as row:
            self.row(row, *self.bounds(row))

    def row(self, position: Value, first: Value, last: Value) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def at(self, positions: Mapping[Any, Value], **changes: Any) -> Iterator[None]:
        """A scope. What its inner scopes share is computed at its start."""
        with self.code.inside(positions, **changes), self.code.about_to_nest():
            yield

    def raw_bounds(self, row: Value, mask: Value | None = None) -> tuple[Value, Value]:
        """With a mask, those of a vector of rows. The other lanes have no entries."""
        axis, bounds = self.segments.row, (self.segments.first, self.segments.last)
        with self.at({axis: row}, **{} if mask is None else {"vector": axis, "mask": mask}):
            first, last = map(self.code.value, bounds)
        if mask is not None:
            first, last = [mask.select(each.splat(self.lanes), 0) for each in (first, last)]
        if self.segments.checks:
            self._fail_if((first.compare("ugt", last) | last.compare("ugt", self.count)).any())
        return first, last

    def bounds(self, row: Value) -> tuple[Value, Value]:
        """Where a row's entries begin and end. The first is never beyond the second."""
        first, last = self.raw_bounds(row)
        last = last.intrinsic("umin", self.count)
        return first.intrinsic("umin", last), last

    def _rows_before(self, limit: Value, with_rows: bool) -> Value:
        """How many rows begin before an entry, or before a step. It is a binary search."""
        low, high = Variable(limit.like(0)), Variable(self.index(self.segments.row.extent))
        with self.function.forever() as found:
            self.function.require(low.get() < high.get(), found)
            middle = (low.get() + high.get()) >> 1
            first = self.bounds(middle)[0]
            is_before = (first + middle if with_rows else first) < limit
            low.set(is_before.select(middle + 1, low.get()))
            high.set(is_before.select(high.get(), middle))
        return low.get()

    def stretches(
        self, first: Value, last: Value, take_total: Callable[[Value], None]
    ) -> Iterator[tuple[Value, Value]]:
        """Yields the entries on either side of a row's whole chunks, whose totals are known."""
        function, chunk = self.function, self.segments.chunk
        if self.segments.total is None:
            yield first, last
            return
        low, high = (first + (chunk - 1)) & -chunk, last & -chunk
        start, stop = Variable(first), Variable((low < high).select(low, last))
        with function.forever() as done:
            yield start.get(), stop.get()
            function.require((low < high) & start.get().ne(high), done)
            with function.loop(low, high, chunk) as entry:
                take_total(entry)
            start.set(high)
            stop.set(last)

    def prefetch(
        self,
        axis: Axis,
        position: Value,
        count: int,
        reads: Iterable[Access] | None = None,
        ahead: int = AHEAD_BYTES,
    ) -> None:
        """What is stored for each of so many entries or rows, some bytes beyond this one."""
        for buffer, address in dict(self.stage.reads if reads is None else reads).items():
            is_stream = symbolic.coefficient(address, axis) == 1
            if is_stream and hint(buffer.nbytes) >= UNCACHED_BYTES:
                with self.at({axis: position}):
                    start = self.code.pointer(Access(buffer, address))
                for byte in range(0, count * buffer.dtype.itemsize, LINE_BYTES):
                    start.offset(ahead + byte).prefetch()

    def check_lookups(self) -> None:
        """In a scope that has an entry. What NumPy may have changed is checked as it is read."""
        for lookup in loops.lookups_in(*self.stage.indices) if self.segments.checks else ():
            value, size = self.code.value(lookup.narrow), self.code.index(lookup.size)
            if value.type.element != I64.element:
                size = size.cast("trunc", value.type.times(1))
            is_outside, mask = value.compare("uge", size), self.code.scope.mask
            self._fail_if((is_outside if mask is None else is_outside & mask).any())

    def _fail_if(self, condition: Value) -> None:
        with self.function.when(condition, rarely=True):
            report_fault(self.function)

    def finish(self, total: Value) -> None:
        """In a scope that has a part of the result."""
        self.code.store(self.stage.write, total)
        for stage in self.epilogue:
            run_stage(self.code, stage)
