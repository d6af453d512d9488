"""How a kernel's loops map to threads. There are three ways:

    Pointwise   a thread takes one point, or a few neighbours that it moves 16 bytes at a time
    Tiled       the same, but operands that lie the other way round cross over in shared memory
    Rows        some threads, the *lanes*, share each row's loops and combine their reductions

In all three, neighbouring threads touch neighbouring memory.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from stridewise.codegen.cuda.dataflow import certain_loads
from stridewise.codegen.cuda.facts import Facts
from stridewise.codegen.transforms import collapse, substituted
from stridewise.ir import loops, symbolic
from stridewise.ir.loops import Access, Expr, Kernel, Phase, Stage
from stridewise.ir.symbolic import Axis, Index, ceiling, hint, next_power_of_two
from stridewise.passes.loops.dependence import may_collide

WARP = 32
BLOCK = 256
MOST_LANES = 512  # A larger block would leave each thread too few registers.
BUSY = 1 << 16  # About how many threads it takes to keep a GPU's memory busy.
LANE_SHARE = 16  # Elements of a row for each lane, when there are rows enough.
VECTOR_BYTES = 16
MOST_UNROLLED = 1600  # Instructions; beyond them, registers spill.
TILE = 32
MOST_TILES = 4  # Static shared memory ends at 48 KiB.
FAR = 1 << 40  # Stands in for a stride that data decide.


@dataclasses.dataclass(frozen=True)
class Loop:
    """Axes, outermost first, that are walked as one. A *point* is `width` steps of the last."""

    axes: tuple[Axis, ...]
    width: int = 1

    @property
    def extents(self) -> list[Index]:
        """In points."""
        extents = [axis.extent for axis in self.axes]
        return [*extents[:-1], *[ceiling(last, self.width) for last in extents[-1:]]]

    @property
    def points(self) -> Index:
        return symbolic.product(self.extents)


@dataclasses.dataclass(frozen=True)
class Pointwise:
    kernel: Kernel
    loop: Loop
    threads = BLOCK

    @property
    def blocks(self) -> Index:
        return ceiling(self.loop.points, BLOCK)


@dataclasses.dataclass(frozen=True)
class Tiled:
    """A block takes a square of `down` by `across`. The loads in `tiled` run along `down`."""

    kernel: Kernel
    outer: tuple[Axis, ...]
    down: Axis
    across: Axis
    tiled: tuple[Expr, ...]
    threads = BLOCK

    @property
    def extents(self) -> list[Index]:
        """In blocks."""
        squares = [ceiling(axis.extent, TILE) for axis in (self.down, self.across)]
        return [*[axis.extent for axis in self.outer], *squares]

    @property
    def blocks(self) -> Index:
        return symbolic.product(self.extents)


@dataclasses.dataclass(frozen=True)
class Rows:
    """A block takes `height` rows. `loops` has one for each phase, without axes if it has none."""

    kernel: Kernel
    rows: Loop
    loops: tuple[Loop, ...]
    lanes: int
    height: int
    are_columns: bool  # Memory runs across the rows, so neighbouring threads take different rows.

    @property
    def threads(self) -> int:
        return self.lanes * self.height

    @property
    def blocks(self) -> Index:
        return ceiling(self.rows.points, self.height)

    def trips(self, loop: Loop) -> Index:
        """How many points each lane takes."""
        return ceiling(loop.points, self.lanes)


Schedule = Pointwise | Tiled | Rows


def schedule_loops(kernel: Kernel, facts: Facts) -> Schedule:
    kernel = collapse(kernel)
    if any(phase.axes for phase in kernel.phases):
        return _rows(_with_common_loops(kernel), facts)
    stages = kernel.stages
    stores = [s.write for s in stages if s.buffer not in kernel.private and not s.scatters]
    rows = _by_stride(kernel.rows, stores or _accesses(stages))
    kernel = Kernel(rows, (Phase((), tuple(stages)),), kernel.private)
    return _tiled(kernel) or Pointwise(kernel, Loop(rows, _width(kernel, rows, stages, facts)))


def is_vector(access: Access, loop: Loop, stages: Sequence[Stage], facts: Facts) -> bool:
    """Whether a point's elements can move as one: loaded before its stages, or stored after."""
    buffer, address = access
    if loop.width == 1 or buffer in facts.misaligned:
        return False
    if symbolic.coefficient(address, loop.axes[-1]) != 1:
        return False
    is_written = any(stage.buffer is buffer for stage in stages)
    if is_written and any(x != access and may_collide(x, access) for x in _accesses(stages)):
        return False
    return facts.is_multiple(address - loop.axes[-1].index, loop.width)


def _tiled(kernel: Kernel) -> Tiled | None:
    rows, stages = kernel.rows, kernel.stages
    if len(rows) < 2 or stages[0].scatters or hint(rows[-1].extent) < TILE // 2:
        return None
    written = {stage.buffer for stage in stages}
    awkward = [
        load
        for load in certain_loads(stages)
        if load.detail[0] not in written
        and _stride(load.indices[0], rows[-1]) * load.dtype.itemsize > VECTOR_BYTES
        and not any(load.lookups())
    ]
    along = {
        axis: [load for load in awkward if _stride(load.indices[0], axis) == 1]
        for axis in rows[:-1]
        if hint(axis.extent) >= TILE // 2
    }
    if not any(along.values()):
        return None
    down = max(along, key=lambda axis: len(along[axis]))
    outer = tuple(axis for axis in rows[:-1] if axis is not down)
    return Tiled(kernel, outer, down, rows[-1], tuple(along[down][:MOST_TILES]))


def _rows(kernel: Kernel, facts: Facts) -> Rows:
    looped = [phase for phase in kernel.phases if phase.axes]
    rows = Loop(_by_stride(kernel.rows, _accesses(s for phase in looped for s in phase.stages)))
    are_columns = bool(rows.axes) and (
        sum(_waste(phase, rows.axes[-1]) for phase in looped)
        < sum(_waste(phase, phase.axes[-1]) for phase in looped)
    )
    widths: dict[tuple[Axis, ...], int] = {}
    for axes in [] if are_columns else [phase.axes for phase in looped]:
        stages = [stage for phase in looped if phase.axes == axes for stage in phase.stages]
        widths[axes] = widths.get(axes) or _width(kernel, axes, stages, facts)
    each = tuple(Loop(phase.axes, widths.get(phase.axes, 1)) for phase in kernel.phases)
    count, longest = hint(rows.points), max(each, key=lambda loop: hint(loop.points))
    lanes = _column_lanes(count, longest) if are_columns else _row_lanes(count, longest)
    height = min(max(BLOCK // lanes, WARP if are_columns else 1), next_power_of_two(count))
    return Rows(kernel, rows, each, lanes, max(height, WARP // lanes), are_columns)


def _row_lanes(rows: int, loop: Loop) -> int:
    """Each lane has a fair share of its row, or less if the GPU would otherwise idle."""
    points = hint(loop.points)
    wanted = max(points * loop.width // LANE_SHARE, BUSY // rows, 8)
    return min(next_power_of_two(min(wanted, points)), MOST_LANES)


def _column_lanes(rows: int, loop: Loop) -> int:
    """A lane to a row needs no combining, so there are more only while threads are short."""
    most = MOST_LANES // min(next_power_of_two(rows), WARP)
    return min(next_power_of_two(min(4 * BUSY // rows, hint(loop.points) // 4)), most)


def _with_common_loops(kernel: Kernel) -> Kernel:
    """Order each phase's axes, and give loops of one shape the same ones.

    A lane then meets the same elements in each, and can keep them in registers.
    """
    first: dict[tuple[Index, ...], tuple[Axis, ...]] = {}
    phases = []
    for phase in kernel.phases:
        alike = [s for p in kernel.phases if set(p.axes) == set(phase.axes) for s in p.stages]
        axes = _by_stride(sorted(phase.axes), _accesses(alike))
        common = first.setdefault(tuple(axis.extent for axis in axes), axes)
        renaming = {old: new.index for old, new in zip(axes, common) if old is not new}
        phases.append(Phase(common, substituted(phase, renaming).stages))
    return Kernel(kernel.rows, tuple(phases), kernel.private)


def _width(kernel: Kernel, axes: tuple[Axis, ...], stages: Sequence[Stage], facts: Facts) -> int:
    """The widest point in which most of what runs along the innermost axis moves as vectors."""
    if not axes or stages[0].scatters:
        return 1
    loads = [load.access for load in certain_loads(stages)]
    moving = [
        access
        for access in (*loads, *[stage.write for stage in stages])
        if access.buffer not in kernel.private and _stride(access.address, axes[-1]) == 1
    ]
    if not moving:
        return 1
    sizes = [access.buffer.dtype.itemsize for access in moving]
    width = min(VECTOR_BYTES // min(sizes), 2 * VECTOR_BYTES // max(sizes))
    width = min(width, max(VECTOR_BYTES // max(sizes), 4)) if min(sizes) == 1 else width
    cost = max(stage.cost for stage in stages) + sum(len(stage.exprs) for stage in stages)
    while width > 1:
        vectors = sum(is_vector(each, Loop(axes, width), stages, facts) for each in moving)
        fits = width <= hint(axes[-1].extent) and width * cost <= MOST_UNROLLED
        if fits and 2 * vectors >= len(moving):
            break
        width //= 2
    return width


def _waste(phase: Phase, axis: Axis) -> int:
    """Roughly the bytes that a phase moves in vain if neighbouring threads step along an axis."""
    return sum(
        loops.points(symbolic.axes_of(address)) * (min(_stride(address, axis) or 1, 8) - 1)
        for _, address in _accesses(phase.stages)
    )


def _by_stride(axes: Iterable[Axis], accesses: Sequence[Access]) -> tuple[Axis, ...]:
    """Outermost first. The accesses that cover the most memory decide."""
    by_size = sorted(accesses, key=_elements, reverse=True)
    largest = [list(alike) for _, alike in itertools.groupby(by_size, _elements)]

    def strides(axis: Axis) -> list[int]:
        return [min(_stride(x.address, axis) or FAR for x in alike) for alike in largest]

    return tuple(sorted(axes, key=strides, reverse=True))


def _elements(access: Access) -> int:
    return hint(access.buffer.numel)


def _accesses(stages: Iterable[Stage]) -> list[Access]:
    return list(dict.fromkeys(loops.accesses_of(stages)))


def _stride(address: Index, axis: Axis) -> int:
    stride = symbolic.coefficient(address, axis)
    return FAR if stride is None or symbolic.axes_of(stride) else abs(hint(stride))
