"""Put loops together, so that data is used while it is still in registers or in the cache.

Two kernels merge along the axes on which each touches only what the other touches in the same
iteration. Those become the rows of the new kernel, and the other axes its phases. So a chain of
elementwise loops becomes one loop, and softmax becomes three passes over each row.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stridewise.ir import loops, symbolic
from stridewise.ir.loops import Access, Buffer, Call, Kernel, Phase, Program, Stage, StageKind
from stridewise.ir.symbolic import Axis, Index, Substitution
from stridewise.passes.graph.reductions import TINY
from stridewise.passes.loops.bufferization import is_packed_lookup
from stridewise.passes.loops.dependence import digits, iteration_touching, may_collide, splitting

MOST_EXPRESSIONS = 400  # Beyond these, registers spill and compiling slows for no gain.
MOST_STAGES = 48
SMALL = 4096  # Work of so many points stays on one thread and in the cache, however it is fused.
SIMILAR = 4  # Loops within this factor of each other count as the same size.
WIDEST_TILE = 64  # A product whose rows are cut into multiples of this still has whole tiles.
LONG_SCAN, CHEAP_BESIDE_SCAN = 1 << 16, 40  # In points, and in instructions for each.
SIBLINGS = 4  # How many earlier readers of a buffer a new reader tries to join.


class Nest(NamedTuple):
    """Stages under common row loops."""

    rows: tuple[Axis, ...]
    stages: tuple[Stage, ...]

    @property
    def points(self) -> int:
        return max(stage.points for stage in self.stages)

    @property
    def reduces(self) -> bool:
        """Whether it has a reduction or a scan."""
        return any(stage.op for stage in self.stages)

    def substituted(self, mapping: Substitution) -> Nest:
        rows = loops.axes_replacing(self.rows, mapping)
        return Nest(rows, tuple([stage.substituted(mapping) for stage in self.stages]))


@dataclasses.dataclass(eq=False)
class Group:
    """A step of the program, and its place in the order of steps."""

    work: Nest | Call
    position: int
    before: set[Group]  # The steps that must come first.
    after: set[Group] = dataclasses.field(default_factory=set)
    merged_into: Group | None = None

    def current(self) -> Group:
        group = self
        while group.merged_into is not None:
            group = group.merged_into
        return group


def fuse(program: Program) -> Program:
    groups: list[Group] = []
    writer: dict[Buffer, Group] = {}
    readers: dict[Buffer, list[Group]] = collections.defaultdict(list)
    for position, step in enumerate(program.steps):
        if isinstance(step, Call):
            work: Nest | Call = step
            reads = [operand.buffer for operand in step.operands if operand.buffer]
            writes = tuple(step.results.values())
        else:
            (stage,) = step.stages
            work = Nest(step.rows, (stage,))
            reads, writes = [read.buffer for read in stage.reads], (stage.buffer,)
        before = {writer[buffer].current() for buffer in (*reads, *writes) if buffer in writer}
        before |= {reader.current() for buffer in writes for reader in readers.pop(buffer, ())}
        siblings = [each for buffer in dict.fromkeys(reads) for each in readers[buffer][-SIBLINGS:]]
        group = Group(work, position, before)
        groups.append(group)
        for earlier in before:
            earlier.after.add(group)
        for buffer in dict.fromkeys(reads):
            readers[buffer].append(group)
        writer.update(dict.fromkeys(writes, group))
        producers = sorted(before, key=lambda each: -each.position)
        for other in dict.fromkeys(each.current() for each in (*producers, *siblings)):
            _try_merging(other.current(), group.current())
    ordered = sorted((g for g in groups if g.merged_into is None), key=lambda g: g.position)
    return dataclasses.replace(program, steps=_finished([g.work for g in ordered], program))


def _try_merging(one: Group, other: Group) -> None:
    first, second = sorted((one, other), key=lambda group: group.position)
    if first is second or isinstance(first.work, Call) or isinstance(second.work, Call):
        return
    # One of the two must be able to move to the other's place.
    if all(each.position <= first.position for each in second.before):
        position = first.position
    elif all(each.position >= second.position for each in first.after):
        position = second.position
    else:
        return
    if (nest := merged(first.work, second.work)) is None:
        return
    for neighbour in second.before:
        neighbour.after.remove(second)
        neighbour.after.add(first)
    for neighbour in second.after:
        neighbour.before.remove(second)
        neighbour.before.add(first)
    first.before = (first.before | second.before) - {first, second}
    first.after = (first.after | second.after) - {first, second}
    first.work, first.position, second.merged_into = nest, position, first


def merged(first: Nest, second: Nest) -> Nest | None:
    """One nest that does the work of both, if there is one and it is better."""
    stages = first.stages + second.stages
    if len(stages) > MOST_STAGES or sum(len(stage.exprs) for stage in stages) > MOST_EXPRESSIONS:
        return None
    if any(stage.scatters or (stage.node and is_packed_lookup(stage.node)) for stage in stages):
        return None
    if second.stages[0].is_segmented:  # Other work only follows it.
        return None
    for mine, theirs in itertools.islice(_meeting_points(first, second), 4):
        left, right = _aligned(first, mine, second, theirs)
        rows = tuple([axis for axis in left.rows if axis in right.rows])
        if first.stages[0].is_segmented:
            is_good = rows == first.rows and _can_follow_segments(left, right)
        else:
            is_good = _is_profitable(left, right, rows)
        if is_good and _is_legal(left, right, rows):
            return Nest(rows, left.stages + right.stages)
    return None


def _conflicts(first: Sequence[Stage], second: Sequence[Stage]) -> Iterator[tuple[Stage, Access]]:
    """Each write of one side, with each access of the other that it must stay in order with."""
    for writers, others in ((first, second), (second, first)):
        accesses = _accesses_by_buffer(others)
        for writer in writers:
            for access in accesses.get(writer.buffer, ()):
                if may_collide(writer.write, access):
                    yield writer, access


def _accesses_by_buffer(stages: Sequence[Stage]) -> dict[Buffer, dict[Access, None]]:
    accesses: dict[Buffer, dict[Access, None]] = collections.defaultdict(dict)
    for stage in stages:
        for access in (stage.write, *stage.reads):
            accesses[access.buffer][access] = None
    return accesses


def _meeting_points(first: Nest, second: Nest) -> list[tuple[Index, Index]]:
    """Pairs of addresses in one buffer, the most telling first. Each suggests how loops line up."""
    accesses, points = _accesses_by_buffer(first.stages), max(first.points, second.points)
    written = {stage.buffer for stage in first.stages + second.stages}
    weights = {}
    for buffer, theirs in loops.accesses_of(second.stages):
        for _, mine in accesses.get(buffer, ()):
            weight = loops.points(symbolic.axes_of(mine))
            # Sharing a read is worth it only if that is much of what they read.
            is_much = weight * SIMILAR >= points
            if buffer in written or is_much:
                weights[mine, theirs] = (is_much and buffer in written, weight)
    return sorted(weights, key=weights.__getitem__, reverse=True)


def _aligned(first: Nest, mine: Index, second: Nest, theirs: Index) -> tuple[Nest, Nest]:
    """Rename and split axes, so that the two addresses are equal along as many as possible."""
    while mapping := splitting((iteration_touching(mine, theirs) or {}).values()):
        second, theirs = second.substituted(mapping), symbolic.substitute(theirs, mapping)
    for_first: Substitution = {}
    for_second: Substitution = {}
    matched: set[Axis] = set()
    for axis, index in (iteration_touching(mine, theirs) or {}).items():
        form, axes = digits(index), symbolic.axes_of(index)
        can_match = matched.isdisjoint(axes) and loops.iterations(axes) == axis.extent
        if form and can_match and symbolic.bounds(index) == (0, axis.extent - 1):
            matched |= axes
            if len(axes) == 1:
                for_second[form[0][0][0]] = axis.index
            else:
                for_first[axis] = index
    return first.substituted(for_first), second.substituted(for_second)


def _is_profitable(first: Nest, second: Nest, rows: tuple[Axis, ...]) -> bool:
    if any(stage.reduction == "dot" for stage in first.stages + second.stages):
        is_elementwise = len(rows) == len(first.rows) == len(second.rows)
        return is_elementwise and _is_product_with_epilogue(first.stages + second.stages, rows)
    small, large = sorted((first, second), key=lambda nest: nest.points)
    if not (first.reduces or second.reduces):
        return len(rows) == len(first.rows) == len(second.rows) and not _would_gather(first, second)
    if _would_be_serial(first, second, rows) or _would_be_serial(second, first, rows):
        return False
    is_once_a_row = large.reduces and small.points == loops.points(rows)
    return is_once_a_row or large.points <= max(SMALL, small.points * SIMILAR)


def _would_gather(first: Nest, second: Nest) -> bool:
    """Whether rows that are picked by plain loads would be turned by the same loop."""
    for stage in first.stages:
        picked = [read.address for read in stage.reads if any(loops.lookups_in(read.address))]
        for axis in stage.axes if len(picked) > 1 else ():
            addresses = stage.address, *picked
            if symbolic.hint(axis.extent) > TINY and all(
                symbolic.coefficient(x, axis) == 1 for x in addresses
            ):
                return any(symbolic.coefficient(x.address, axis) != 1 for x in second.stages)
    return False


def _would_be_serial(scan: Nest, other: Nest, rows: tuple[Axis, ...]) -> bool:
    """Whether costly work that threads could share would join a scan of a single row."""
    if rows or not other.rows or all(x.kind is not StageKind.SCAN for x in scan.stages):
        return False
    return (
        other.points > LONG_SCAN and sum(stage.cost for stage in other.stages) > CHEAP_BESIDE_SCAN
    )


def _is_product_with_epilogue(stages: Sequence[Stage], rows: tuple[Axis, ...]) -> bool:
    """Whether the other stages can follow a product tile by tile, without slowing it."""
    product, *others = sorted(stages, key=lambda stage: stage.reduction != "dot")
    factors, columns = {read.buffer for read in product.reads}, product.innermost
    if any(x.reduction or x.buffer in factors or set(x.axes) != set(rows) for x in others):
        return False
    assert product.node is not None
    is_cut = columns.extent != product.node.shape[product.node.order[-1]]
    return not (is_cut and columns.extent % WIDEST_TILE != 0) and all(
        symbolic.coefficient(access.address, columns) in (0, 1)
        for access in loops.accesses_of(others)
    )


def _can_follow_segments(first: Nest, second: Nest) -> bool:
    """Whether the second can work on each part of a row as soon as that is finished."""
    reduction, rows = first.stages[0], set(first.rows)
    operands = {read.buffer for read in reduction.reads}
    if reduction.segments.own is not reduction.segments.row:
        return False
    if any(x.op or x.buffer in operands or set(x.axes) != rows for x in second.stages):
        return False
    lanes = reduction.innermost if first.rows[1:] else first.rows[0]
    accesses = loops.accesses_of(second.stages)
    return all(symbolic.coefficient(each.address, lanes) in (0, 1) for each in accesses)


def _is_legal(first: Nest, second: Nest, rows: tuple[Axis, ...]) -> bool:
    for stage in first.stages + second.stages:
        if stage.op and len(stage.axes) - len(stage.reduced) != len(rows):
            return False  # A reduction or a scan has one total for each row.
    for writer, access in _conflicts(first.stages, second.stages):
        iteration = iteration_touching(writer.address, access.address) or {}
        if any(iteration.get(axis) != axis.index for axis in rows):
            return False
    return True


def _finished(steps: list[Nest | Call], program: Program) -> list[Kernel | Call]:
    kernels = [
        step if isinstance(step, Call) else Kernel(step.rows, _phases(step), frozenset())
        for step in steps
    ]
    users = collections.Counter(program.inputs + program.outputs)
    users.update(buffer for step in kernels for buffer in step.buffers)
    return [
        dataclasses.replace(step, private=frozenset(b for b in step.buffers if users[b] == 1))
        if isinstance(step, Kernel)
        else step
        for step in kernels
    ]


def _phases(nest: Nest) -> tuple[Phase, ...]:
    """Put each stage into the earliest loop over its axes in which its inputs are ready."""
    phases: list[Phase] = []
    for stage in nest.stages:
        axes = tuple([axis for axis in stage.axes if axis not in nest.rows])
        place = None
        for at in reversed(range(len(phases))):
            conflicts = list(_conflicts(phases[at].stages, [stage]))
            is_pointwise = all(w.address == a.address and not w.reduction for w, a in conflicts)
            orders = {x.reduced for x in (*phases[at].stages, stage) if x.kind is StageKind.SCAN}
            if is_pointwise and set(phases[at].axes) == set(axes) and len(orders) < 2:
                place = at
            if conflicts:
                break
        if place is None:
            phases.append(Phase(axes, (stage,)))
        else:
            phases[place] = Phase(phases[place].axes, (*phases[place].stages, stage))
    return tuple(phases)
