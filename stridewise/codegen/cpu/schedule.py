"""How a kernel's loops run on a CPU: their order, which is the vector, and what a task is.

The lanes of a vector go either *along* each row, in the innermost loop of every phase, or
*across* neighbouring rows. Elementwise kernels have only rows, so they always go across.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from stridewise.codegen.cpu.target import Target
from stridewise.codegen.transforms import collapse, unroll
from stridewise.ir import loops, symbolic
from stridewise.ir.loops import Buffer, Expr, Kernel, Phase, Stage, StageKind
from stridewise.ir.symbolic import Axis, Index, Symbol, ceiling, hint, next_power_of_two, rounded_up
from stridewise.passes.graph.reductions import COLUMN_BLOCK, TINY

CHUNK = 4096  # Elements of the vector axis in one task.
STRIP = 1024  # The same, when each element has an accumulator in the first-level cache.
TILE = (32, 64)  # A transposed block: so many rows, of so many elements of the vector axis.
LARGE_TRANSPOSITION = 1 << 21  # Elements.
LEAST_COST = 4  # Instructions. With fewer, a loop waits for memory as long.
SCAN_COST = 16  # Instructions, for the running totals of a vector's lanes.
SCAN_TASKS = 4
MUCH_SHARED = 12  # Instructions.
MOST_TILES = 16  # Unrolling multiplies them, and they are on the stack.
SCRATCH_BYTES = 1 << 18  # What one task may keep on its stack.
STREAMING_BYTES = 1 << 25  # A result this large would only push everything else out of the cache.
SHUFFLED_STRIDES = range(2, 5)  # Short enough to load whole and shuffle, instead of gathering.


class Scratch(NamedTuple):
    """One row's part of a buffer, kept on the stack."""

    origin: Index
    length: int


@dataclasses.dataclass(eq=False)
class Schedule:
    """A task is one point of `outer`, with one chunk of `vector` and one block of `transposed`."""

    outer: tuple[Axis, ...]
    phases: tuple[Phase, ...]  # Their axes are in loop order.
    lanes: int
    vector: Axis | None = None  # The row axis that lanes go across; None for along.
    chunk: int = CHUNK
    # Across, with the vector loop inside the phases' loops, so that memory is read in order.
    in_strips: bool = False
    # Row axes that a task has a block of, whose loops are inside the vector's.
    inner: Sequence[tuple[Axis, int]] = ()
    transposed: Axis | None = None  # The axis along which `tiled` loads are contiguous.
    tiled: tuple[Expr, ...] = ()
    registers: frozenset[Buffer] = frozenset()
    scratch: dict[Buffer, Scratch] = dataclasses.field(default_factory=dict)
    streamed: frozenset[Buffer] = frozenset()

    @property
    def has_loops(self) -> bool:
        return any(phase.axes for phase in self.phases)

    @property
    def stages(self) -> list[Stage]:
        return [stage for phase in self.phases for stage in phase.stages]

    @property
    def tile_rows(self) -> int:
        """Memory beyond the caches is read faster in longer runs."""
        return TILE[0] * (2 if self.stages[0].points >= LARGE_TRANSPOSITION else 1)

    @property
    def blocks(self) -> list[tuple[Axis, int]]:
        """The axes that tasks divide among them, and how much of each one task has."""
        blocks = [(axis, 1) for axis in self.outer] + [*self.inner]
        blocks += [(self.transposed, self.tile_rows)] if self.transposed else []
        return blocks + ([(self.vector, self.chunk)] if self.vector else [])

    @property
    def tasks(self) -> Index:
        return symbolic.product([ceiling(axis.extent, size) for axis, size in self.blocks])

    @property
    def work(self) -> Index:
        """Roughly the instructions that the kernel would take without vectors."""
        return symbolic.total([loops.iterations(x.axes) * _effort(x) for x in self.stages])

    @property
    def buffers(self) -> list[Buffer]:
        """The buffers in memory, as the kernel takes them."""
        used = Kernel(self.outer, self.phases, frozenset()).buffers
        return [each for each in used if each not in self.registers and each not in self.scratch]

    @property
    def symbols(self) -> list[Symbol]:
        return Kernel(self.outer, self.phases, frozenset()).symbols


def _effort(stage: Stage) -> int:
    """For one point. A vector of 64-bit elements takes two registers."""
    return max(stage.cost, LEAST_COST) * max(stage.buffer.dtype.itemsize // 4, 1)


def schedule_loops(kernel: Kernel, target: Target, aligned: Collection[Buffer]) -> Schedule:
    """`aligned` holds the buffers that start on a cache line."""
    lanes = target.vector_bits // 32
    kernel = collapse(kernel)
    vector = _best_vector(kernel, lanes)
    phases = tuple(_ordered_phase(phase, lanes, along=vector is None) for phase in kernel.phases)
    vectors = [vector] if vector else [phase.axes[-1] for phase in phases if phase.axes]
    longest = max((hint(axis.extent) for axis in vectors), default=1)
    unrolled = [
        axis for axis in kernel.rows if axis is not vector and _is_worth_unrolling(kernel, axis)
    ]
    outer = [axis for axis in kernel.rows if axis is not vector and axis not in unrolled[-2:]]
    width = min(lanes, next_power_of_two(longest))
    schedule = Schedule(outermost_first(outer, kernel.stages), phases, width, vector)
    if vector is not None:
        _choose_blocking(schedule, vector, lanes)
    place_buffers(schedule, kernel.private, aligned)
    for axis in unrolled[-2:]:
        schedule.phases = tuple(unroll(phase, axis) for phase in schedule.phases)
    schedule.tiled = _tiled_loads(schedule.stages, vector, schedule.transposed)[:MOST_TILES]
    return schedule


def scans_in(phase: Phase) -> list[Stage]:
    return [stage for stage in phase.stages if stage.kind is StageKind.SCAN]


def _best_vector(kernel: Kernel, lanes: int) -> Axis | None:
    def across(axis: Axis) -> float:
        return sum(_cost(phase, axis, lanes, kernel) for phase in kernel.phases)

    along = 0.0
    for phase in kernel.phases:
        if phase.axes:
            last = [scan.reduced[-1] for scan in scans_in(phase)]
            along += min(_cost(phase, axis, lanes) for axis in last or phase.axes)
            along += sum(SCAN_COST * scan.points for scan in scans_in(phase))
            # Combining a vector's lanes takes a dozen dependent instructions.
            combining = sum(12 * lanes for stage in phase.stages if stage.reduction)
            along += combining * loops.points(kernel.rows)
        else:
            along += sum(stage.points * stage.cost * lanes for stage in phase.stages)
    best = min(reversed(kernel.rows), key=across, default=None)
    has_loops = any(phase.axes for phase in kernel.phases)
    return None if best is None or (has_loops and along <= across(best)) else best


def _cost(phase: Phase, vector: Axis, lanes: int, kernel: Kernel | None = None) -> float:
    """Roughly the instructions, times `lanes`, of a phase that has this axis for its vector."""
    extent = hint(vector.extent)
    waste = rounded_up(extent, lanes) / extent
    can_tile = kernel is not None and len(kernel.phases) == 1 and not phase.axes
    total = 0.0
    for stage in phase.stages:
        total += stage.points * stage.cost
        for access in (*stage.reads, stage.write):
            stride = symbolic.coefficient(access.address, vector)
            is_write = access == stage.write
            if stride in (0, 1):
                continue
            if stride == -1 or stride in SHUFFLED_STRIDES:
                price = 2 * abs(hint(stride or 1))
            elif can_tile and not is_write and _contiguous_axis(access.address, lanes):
                price = 4
            else:
                price = lanes * (4 if is_write else 2)
            axes = symbolic.axes_of(access.address)
            is_hoisted = bool(phase.axes) and axes.isdisjoint(phase.axes)
            total += price * (loops.points(axes) if is_hoisted else stage.points)
    return total * waste


def _contiguous_axis(address: Index, lanes: int) -> Axis | None:
    """The axis along which an address without divisions moves by one, if it is long enough."""
    axes = sorted(symbolic.axes_of(address))
    strides = {axis: symbolic.coefficient(address, axis) for axis in axes}
    if None in strides.values():
        return None
    return next((a for a in axes if strides[a] == 1 and hint(a.extent) > lanes // 2), None)


def _ordered_phase(phase: Phase, lanes: int, along: bool) -> Phase:
    if scans := scans_in(phase):
        return Phase(scans[0].reduced, phase.stages)
    axes = outermost_first(phase.axes, phase.stages)
    if along and axes:
        vector = min(reversed(axes), key=lambda axis: _cost(phase, axis, lanes))
        axes = (*[axis for axis in axes if axis is not vector], vector)
    return Phase(axes, phase.stages)


def outermost_first(axes: Sequence[Axis], stages: Sequence[Stage]) -> tuple[Axis, ...]:
    """Going by the largest buffer."""
    accesses = [access for stage in stages for access in (stage.write, *stage.reads)]
    accesses.sort(key=lambda access: -loops.points(symbolic.axes_of(access.address)))

    def strides(axis: Axis) -> list[int]:
        return [abs(hint(symbolic.coefficient(each.address, axis) or 0)) for each in accesses]

    return tuple(sorted(axes, key=strides, reverse=True))


def _is_worth_unrolling(kernel: Kernel, axis: Axis) -> bool:
    """A tiny axis is unrolled if its iterations share cache lines or costly values."""
    if not isinstance(axis.extent, int) or axis.extent > TINY:
        return False
    return any(
        any(symbolic.coefficient(each.address, axis) == 1 for each in (stage.write, *stage.reads))
        or any(e.cost > 2 and e.axes and axis not in e.axes for e in stage.exprs)
        or sum(e.cost for e in stage.exprs if e.axes and axis not in e.axes) > MUCH_SHARED
        for stage in kernel.stages
    )


def _choose_blocking(schedule: Schedule, vector: Axis, lanes: int) -> None:
    looping = [phase for phase in schedule.phases if phase.axes]
    if looping:
        streams = any(
            vector in axes and not axes.isdisjoint(phase.axes)
            for phase in looping
            for axes in [symbolic.axes_of(each.address) for each in loops.accesses_of(phase.stages)]
        )
        longest = max(symbolic.greatest(loops.iterations(phase.axes)) for phase in looping)
        is_wide = hint(vector.extent) > 2 * lanes
        schedule.in_strips = streams and is_wide and TINY < longest <= 2 * COLUMN_BLOCK
        schedule.chunk = STRIP if schedule.in_strips else schedule.lanes
        if streams and is_wide and longest > TINY and any(map(scans_in, looping)):
            _cut_scan(schedule, vector, lanes)
    elif schedule.lanes == lanes:
        for axis in schedule.outer:
            if 0 < len(_tiled_loads(schedule.stages, vector, axis, lanes)) <= 4:
                schedule.outer = tuple([each for each in schedule.outer if each is not axis])
                schedule.transposed, schedule.chunk = axis, TILE[1]
                return


def _cut_scan(schedule: Schedule, vector: Axis, lanes: int) -> None:
    """A scan cannot be split along its length as a reduction is, so its strips are narrower."""
    sums = [x for x in schedule.stages if x.reduction == "sum" and x.buffer.dtype.is_floating_point]
    if schedule.in_strips or not sums:  # A strip has no way to keep a long sum accurate.
        strips = ceiling(SCAN_TASKS, loops.points(schedule.outer))
        width = rounded_up(hint(ceiling(vector.extent, hint(strips))), lanes)
        schedule.in_strips, schedule.chunk = True, min(max(width, 2 * lanes), STRIP)


def _tiled_loads(
    stages: Sequence[Stage], vector: Axis | None, axis: Axis | None, lanes: int = 2
) -> tuple[Expr, ...]:
    """The loads that run along `axis`, while the vector runs along another."""
    if vector is None or axis is None or any(stage.guards for stage in stages):
        return ()
    written = {stage.buffer for stage in stages}
    return tuple(
        expr
        for expr in dict.fromkeys(load for stage in stages for load in stage.loads)
        if expr.detail[0] not in written
        and _contiguous_axis(expr.indices[0], lanes) is axis
        and symbolic.coefficient(expr.indices[0], vector) not in (0, 1, -1)
    )


def is_worth_streaming(buffer: Buffer) -> bool:
    return hint(buffer.nbytes) >= STREAMING_BYTES


def place_buffers(
    schedule: Schedule, private: frozenset[Buffer], aligned: Collection[Buffer]
) -> None:
    """Keep what only this kernel uses in registers, or on the stack, and stream large results."""
    registers, streamed, room = set(), set(), SCRATCH_BYTES
    for home in schedule.phases:
        for stage in home.stages:
            buffer = stage.buffer
            if sum(other.buffer is buffer for other in schedule.stages) > 1:
                continue
            reads = [
                (phase, read.address)
                for phase in schedule.phases
                for reader in phase.stages
                for read in reader.reads
                if read.buffer is buffer
            ]
            lasts_a_row = (stage.reduction or not home.axes) and not schedule.in_strips
            is_forwarded = all(
                at == stage.address and (phase is home or lasts_a_row) for phase, at in reads
            )
            if buffer not in private:
                if is_worth_streaming(buffer) and is_forwarded and buffer in aligned:
                    streamed.add(buffer)
            elif is_forwarded:
                registers.add(buffer)
            elif schedule.vector is None:
                local = symbolic.substitute(stage.address, dict.fromkeys(schedule.outer, 0))
                length = symbolic.greatest(symbolic.bounds(local)[1] + 1)
                is_whole = loops.iterations(stage.axes) == buffer.numel
                if is_whole and length * buffer.dtype.itemsize <= room:
                    schedule.scratch[buffer] = Scratch(stage.address - local, length)
                    room -= length * buffer.dtype.itemsize
    schedule.registers, schedule.streamed = frozenset(registers), frozenset(streamed)
