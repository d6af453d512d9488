"""CUDA C for a kernel with loops inside its rows: reductions, and the barriers between phases."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from stridewise.codegen.cuda.emitter import Emitter
from stridewise.codegen.cuda.facts import Facts
from stridewise.codegen.cuda.schedule import MOST_UNROLLED, WARP, Loop, Rows
from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import DType
from stridewise.eager.cuda import language
from stridewise.eager.cuda.language import TYPES
from stridewise.ir.loops import Access, Expr, Stage
from stridewise.ir.ops import OPERATIONS
from stridewise.ir.symbolic import Axis, hint
from stridewise.passes.loops.dependence import may_collide

LONG_SUM = 1024  # A thread that adds up more float32 values than this does so in float64.


class Touch(NamedTuple):
    """An access to memory. In one loop, an address always belongs to the same lane."""

    access: Access
    writes: bool
    loop: tuple[Axis, ...]  # Outside any, every lane reads and the first one writes.

    def races_with(self, other: Touch) -> bool:
        if not ((self.writes or other.writes) and may_collide(self.access, other.access)):
            return False
        if self.loop or other.loop:
            return (self.loop, self.access) != (other.loop, other.access)
        return not (self.writes and other.writes)


class RowsEmitter(Emitter):
    """Writes a kernel with loops inside its rows.

    Every thread reaches every barrier: one that is past the last row repeats that row's work, and
    only stores nothing.
    """

    schedule: Rows

    def __init__(self, schedule: Rows, facts: Facts) -> None:
        super().__init__(schedule, facts, _fixed_shares(schedule))
        self._unfenced: list[Touch] = []  # Since the last barrier.
        self._kept: dict[Expr, str] = {}
        self._totals: dict[Stage, tuple[str, DType, str]] = {}  # Name, dtype and combiner.
        self._locate_thread()
        for phase, loop in enumerate(schedule.loops):
            if loop.axes:
                self._loop(phase, loop)
            else:
                self._once(phase)

    def _locate_thread(self) -> None:
        code, schedule = self.code, self.schedule
        lane, row = f"threadIdx.x % {schedule.lanes}", f"threadIdx.x / {schedule.lanes}"
        if schedule.are_columns:
            lane, row = f"threadIdx.x / {schedule.height}", f"threadIdx.x % {schedule.height}"
        code.line(f"const int lane = {lane};")
        row = code.define("row", f"{self.block} * {schedule.height} + {row}")
        self._first_lane = "if (lane == 0) "
        if not self.facts.is_multiple(schedule.rows.points, schedule.height):
            count = code.index(schedule.rows.points)
            code.line(f"const bool is_inside = {row} < {count};")
            row = code.define("row", f"is_inside ? {row} : {count} - 1")
            self.may_store, self._first_lane = "if (is_inside) ", "if (is_inside && lane == 0) "
        code.known.update(zip(schedule.rows.axes, self.digits(row, schedule.rows.extents)))
        if schedule.lanes > 1 and (schedule.are_columns or schedule.lanes > WARP):
            code.line(f"__shared__ uint64 shared[{schedule.threads}];")

    def _once(self, phase: int) -> None:
        """Every lane computes these stages for itself."""
        for stage in self.schedule.kernel.phases[phase].stages:
            fetched = [load for load in self.flow.fetched[phase] if load in stage.exprs]
            self._fence([Touch(load.access, False, ()) for load in fetched])
            self._store_once(stage, self.code.value(stage.value))

    def _store_once(self, stage: Stage, value: str) -> None:
        if stage.buffer in self.code.pointers:
            self._fence([Touch(stage.write, True, ())])
            self.code.line(f"{self._first_lane}{self.code.element(stage.write)} = {value};")
        self.code.known.update(dict.fromkeys(self.flow.feeds[stage], value))

    def _loop(self, phase: int, loop: Loop) -> None:
        code, schedule, stages = self.code, self.schedule, self.schedule.kernel.phases[phase].stages
        reductions, trips = [stage for stage in stages if stage.reduction], schedule.trips(loop)
        stores = [s.write for s in stages if not s.reduction and s.buffer in code.pointers]
        touches = [Touch(load.access, False, loop.axes) for load in self.flow.fetched[phase]]
        self._fence(touches + [Touch(access, True, loop.axes) for access in stores])
        self.hoist(stages, loop.axes)
        for load in (load for load, born in self.flow.kept.items() if born == phase):
            self._kept[load] = code.fresh("kept")
            code.line(f"{TYPES[load.dtype]} {self._kept[load]}[{trips}][{loop.width}];")
        for stage in reductions:
            self._start(stage, is_long=hint(trips) * loop.width > LONG_SUM)
        code.line(f"#pragma unroll{self._unrolling(phase, loop)}")
        with code.block(f"for ({code.index_type} trip = 0; trip < {code.index(trips)}; trip++)"):
            point = code.define("point", f"{schedule.lanes} * trip + lane")
            is_even = self.facts.is_multiple(loop.points, schedule.lanes)
            with code.block(None if is_even else f"if ({point} < {code.index(loop.points)})"):
                self.point(loop, point, phase)
        for stage in reductions:
            self._store_once(stage, self._combined(stage))

    def _unrolling(self, phase: int, loop: Loop) -> str:
        """An array stays in registers only if every index into it is a constant."""
        if any(self.schedule.loops[born] == loop for born in self.flow.kept.values()):
            return ""
        cost = loop.width * sum(stage.cost for stage in self.schedule.kernel.phases[phase].stages)
        return " 4" if 8 * cost <= MOST_UNROLLED else " 1"

    def element(self, phase: int, within: str, packed: Mapping[Access, str]) -> None:
        code, loop = self.code, self.schedule.loops[phase]
        slots = {
            load: f"{name}[trip][{within}]"
            for load, name in self._kept.items()
            if self.schedule.loops[self.flow.kept[load]] == loop
        }
        code.known.update({x: slot for x, slot in slots.items() if self.flow.kept[x] < phase})
        for stage in self.schedule.kernel.phases[phase].stages:
            if stage.reduction:
                self._add(stage)
            else:
                self.stage(stage, packed)
        for load, slot in slots.items():
            if self.flow.kept[load] == phase:
                code.line(f"{slot} = {code.value(load)};")

    def _start(self, stage: Stage, is_long: bool) -> None:
        assert stage.reduction is not None
        dtype, total = stage.buffer.dtype, self.code.fresh("total")
        if is_long and stage.reduction == "sum" and dtype is dtypes.float32:
            dtype = dtypes.float64
        reduction = OPERATIONS[stage.reduction]
        identity = language.constant(reduction.identity(dtype), dtype)
        self.code.line(f"{TYPES[dtype]} {total} = {identity};")
        self._totals[stage] = total, dtype, reduction.combiner

    def _add(self, stage: Stage) -> None:
        (total, dtype, op), value = self._totals[stage], self.code.value(stage.value)
        self.code.line(f"{total} = {language.apply(op, dtype, total, value)};")

    def _combined(self, stage: Stage) -> str:
        """The lanes' totals as one, which every lane gets."""
        (total, dtype, op), schedule = self._totals[stage], self.schedule
        if schedule.lanes > 1:
            step = schedule.height if schedule.are_columns else 1
            combiner = language.combiner(op, dtype)
            shared = f", ({TYPES[dtype]}*)shared" if schedule.lanes * step > WARP else ""
            total = f"sw::reduce<{schedule.lanes}, {step}>({total}, {combiner}{shared})"
        return self.code.define("v", total, TYPES[stage.buffer.dtype])

    def _fence(self, touches: list[Touch]) -> None:
        """Put a barrier before accesses that another lane may not be ready for."""
        races = [new for new in touches if any(map(new.races_with, self._unfenced))]
        if races and self.schedule.lanes > 1:
            self.code.line("__syncthreads();")
            self.exchanged |= {each.access.buffer for each in self._unfenced + touches}
            self.exchanged &= self.written
            self._unfenced = []
        self._unfenced += touches


def _fixed_shares(schedule: Rows) -> dict[tuple[Axis, ...], int]:
    """How many elements a lane takes, in each loop that is fixed and short enough to unroll."""
    shares = {}
    for loop in schedule.loops:
        phases = [phase for phase in schedule.kernel.phases if phase.axes == loop.axes]
        cost = max(sum(stage.cost for stage in phase.stages) for phase in phases)
        trips = schedule.trips(loop)
        if loop.axes and isinstance(trips, int) and trips * loop.width * cost <= 2 * MOST_UNROLLED:
            shares[loop.axes] = trips * loop.width
    return shares
