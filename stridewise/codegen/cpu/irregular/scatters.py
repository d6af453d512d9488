"""Scatters on all threads. Each element gets its updates from one task, in the program's order.

So the result is that of a single loop, however many tasks there are. They divide the axes on
which no two points can collide, or else the target: each then lists the updates that are its own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from stridewise.codegen.cpu.emitter import Emitter, Span, combined, run_stage
from stridewise.codegen.cpu.irregular.compaction import GROUP, PositionList
from stridewise.codegen.cpu.llvm import I8, I64, Type, Value
from stridewise.codegen.cpu.schedule import Schedule
from stridewise.codegen.cpu.target import Target
from stridewise.codegen.transforms import collapse, unroll
from stridewise.eager.core import dtypes
from stridewise.ir import loops, symbolic
from stridewise.ir.loops import Kernel, Lookup, Phase, Stage
from stridewise.ir.symbolic import Axis, Index, hint, next_power_of_two
from stridewise.passes.graph.reductions import TINY
from stridewise.passes.loops.dependence import digits

BATCH = 512  # A task lists its own among so many updates, and then makes them.
NARROWEST_SLICE = 16  # Finding the owner of a smaller update costs as much as making it.
MOST_OWNERS = 16
UNROLLED = 8
NEIGHBOURS = 3  # The logarithm of how many adjacent slices have one owner.


@dataclasses.dataclass(eq=False)
class ScatterSchedule(Schedule):
    """Lanes go along the last axis of the one phase."""

    # The index that decides whose an update is. The last of `outer` then counts the owners.
    divided: Lookup | None = None
    listed: Axis | None = None  # The axis of the updates that a task picks its own from.

    @property
    def work(self) -> Index:
        (phase,) = self.phases
        updates = loops.iterations(phase.stages[0].axes) * len(phase.stages)
        return super().work + updates * (4 * self.lanes if _is_by_lane(phase) else 4)


def schedule_scatter(kernel: Kernel, target: Target, threads: int) -> ScatterSchedule:
    (stage,) = kernel.stages
    merged = collapse(Kernel(_free_axes(stage), (Phase((), (stage,)),), frozenset()))
    (stage,), free = merged.stages, merged.rows
    steps = {axis: hint(_stride(stage, axis)) for axis in free}
    lookups = list(loops.lookups_in(stage.address))
    widest = max([hint(_stride(stage, each)) for each in lookups], default=0)
    outer = sorted([axis for axis in free if steps[axis] > widest], key=lambda axis: -steps[axis])
    inner = sorted([axis for axis in free if axis not in outer], key=lambda axis: -steps[axis])
    colliding = [axis for axis in stage.axes if axis not in free]
    if not colliding and not inner and outer:
        inner.append(outer.pop())
    phase = _without_odd_tail(Phase((*colliding, *inner), (stage,)), inner)
    longest = hint(phase.axes[-1].extent) if phase.axes else 1
    lanes = min(target.vector_bits // 32, next_power_of_two(longest))
    is_light = sum(expr.cost for expr in stage.exprs) <= 1 and stage.combiner in ("", "add")
    if _is_by_lane(phase) and is_light:
        lanes = 1  # With only loads to do, taking vectors apart costs more than they save.
    schedule = ScatterSchedule(tuple(outer), (phase,), lanes)
    is_wide = lanes >= GROUP and loops.points(inner) >= NARROWEST_SLICE
    if colliding and is_wide and loops.points(outer) < threads:
        fixed = [x for x in lookups if x.axes.isdisjoint(inner) and colliding[-1] in x.axes]
        if fixed:
            owners = Axis(min(next_power_of_two(threads), MOST_OWNERS))
            schedule.outer, schedule.listed = (*outer, owners), colliding[-1]
            schedule.divided = max(fixed, key=lambda lookup: hint(lookup.size))
    return schedule


def _is_by_lane(phase: Phase) -> bool:
    """Whether the lanes of a vector would write to elements that are not side by side."""
    return not phase.axes or symbolic.coefficient(phase.stages[0].address, phase.axes[-1]) != 1


def _as_axes(stage: Stage) -> tuple[Index, dict[Lookup, Axis]]:
    """The address, with an axis over all its values in the place of each index that is data."""
    axes = {lookup: Axis(lookup.size) for lookup in loops.lookups_in(stage.address)}
    return symbolic.substitute(stage.address, {x: axis.index for x, axis in axes.items()}), axes


def _free_axes(stage: Stage) -> tuple[Axis, ...]:
    """Points that differ along one of these never write the same element."""
    form = digits(_as_axes(stage)[0])
    return tuple([axis for axis in stage.axes if form and axis in dict(form[0])])


def _stride(stage: Stage, atom: Axis | Lookup) -> Index:
    address, axes = _as_axes(stage)
    return symbolic.coefficient(address, axes[atom] if isinstance(atom, Lookup) else atom) or 0


def _without_odd_tail(phase: Phase, inner: list[Axis]) -> Phase:
    """A masked store to one tiny slice would stall the load of its neighbour, so unroll those."""
    extent = inner[-1].extent if inner and len(phase.axes) > 1 else None
    if not isinstance(extent, int) or extent >= TINY:
        return phase
    return Phase(phase.axes[:-1], unroll(phase, inner.pop()).stages)


class ScatterEmitter(Emitter):
    schedule: ScatterSchedule

    def task(self) -> None:
        (phase,), listed = self.schedule.phases, self.schedule.listed
        if listed is None:
            self._updates(phase.axes)
            return
        at, function, code = phase.axes.index(listed), self.function, self.code
        with self._loops(phase.axes[:at]):
            extent = code.index(listed.extent)
            with code.about_to_nest(), function.loop(0, extent, BATCH) as first:
                own = self._own_updates(listed, Span(first, (first + BATCH).at_most(extent)))
                with code.about_to_nest(), function.loop(0, own.count) as number:  # noqa: SIM117
                    with code.inside({listed: own.memory.item(number, I64)}):
                        self._updates(phase.axes[at + 1 :])

    def _own_updates(self, axis: Axis, span: Span) -> PositionList:
        code, lookup, owners = self.code, self.schedule.divided, self.schedule.outer[-1]
        assert lookup is not None
        own = PositionList(self.function.stack(I64, BATCH + GROUP))
        shift = NEIGHBOURS if hint(lookup.size) >> NEIGHBOURS >= 8 * hint(owners.extent) else 0

        def note(copy: int) -> None:
            owner = code.index(lookup.index, every_lane=True) >> shift & hint(owners.extent) - 1
            assert code.scope.mask is not None
            own.extend(owner.eq(code.index(owners.index)) & code.scope.mask, code.index(axis.index))

        self._vectors(axis, span, self.lanes, False, note)
        return own

    def _updates(self, axes: Sequence[Axis]) -> None:
        stages = self.schedule.stages

        def body(copy: int) -> None:
            for stage in stages:
                if not _is_by_lane(self.schedule.phases[0]):
                    run_stage(self.code, stage)
                else:
                    self._lane_by_lane(stage)

        with self._loops(axes[:-1]):
            copies = UNROLLED if self.lanes == 1 and len(stages) == 1 else 1
            self._vector_loop(axes[-1], stages, body, copies) if axes else body(0)

    def _lane_by_lane(self, stage: Stage) -> None:
        """Addresses and values are computed as vectors. Only the updates must take turns."""
        code, function, lanes, mask = self.code, self.function, self.lanes, self.code.scope.mask
        addresses = code.index(stage.address, every_lane=True).splat(lanes)
        values = code.value(stage.value).splat(lanes)
        values = values.cast("zext", I8) if stage.buffer.dtype is dtypes.bool_ else values
        if mask is None:
            for lane in map(function.integer, range(lanes)):
                self._update(stage, _lane(addresses, lane), _lane(values, lane))
            return
        count = mask.reinterpreted(Type(f"i{lanes}")).cast("zext", I64).intrinsic("ctpop")
        with function.loop(0, count) as lane:
            self._update(stage, _lane(addresses, lane), _lane(values, lane))

    def _update(self, stage: Stage, address: Value, value: Value) -> None:
        place = self.code.pointers[stage.buffer].offset(address, value.type)
        if stage.combiner and stage.buffer.dtype is dtypes.bool_:
            value = combined(stage, place.load(I8).ne(0), value.ne(0)).cast("zext", I8)
        elif stage.combiner:
            value = combined(stage, place.load(value.type), value)
        place.store(value)


def _lane(vector: Value, at: Value) -> Value:
    if vector.type.lanes == 1:
        return vector
    return vector.function.emit(vector.type.times(1), f"extractelement {vector}, {at}")
