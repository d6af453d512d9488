"""Loop transformations that change no result."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence

from stridewise.ir import loops, symbolic
from stridewise.ir.loops import Buffer, Expr, Kernel, Phase, Stage
from stridewise.ir.symbolic import Axis, Division, Index, Substitution


def collapse(kernel: Kernel) -> Kernel:
    """Merge each pair of loops that only ever walks memory as one."""
    rows, phases = kernel.rows, list(kernel.phases)
    while mapping := _collapsing(rows, [stage for phase in phases for stage in phase.stages]):
        rows = loops.axes_replacing(rows, mapping)
        phases = [substituted(phase, mapping) for phase in phases]
    for at in range(len(phases)):
        while mapping := _collapsing(phases[at].axes, phases[at].stages):
            phases[at] = substituted(phases[at], mapping)
    return Kernel(rows, tuple(phases), kernel.private)


def unroll(phase: Phase, axis: Axis) -> Phase:
    """One copy of each stage for every value of a row axis."""
    copies = [substituted(phase, {axis: value}) for value in range(symbolic.hint(axis.extent))]
    return Phase(phase.axes, tuple(stage for copy in copies for stage in copy.stages))


def substituted(phase: Phase, mapping: Substitution) -> Phase:
    stages = tuple([stage.substituted(mapping) for stage in phase.stages])
    return Phase(loops.axes_replacing(phase.axes, mapping), stages)


def _collapsing(axes: Sequence[Axis], stages: Sequence[Stage]) -> Substitution:
    sums = {each for stage in stages for index in stage.indices for each in _sums(index)}
    for outer, inner in itertools.permutations(axes, 2):
        if all(_stride(each, outer) == _stride(each, inner) * inner.extent for each in sums):
            return {outer: 0, inner: Axis(outer.extent * inner.extent).index}
    return {}


def _sums(index: Index) -> Iterator[Index]:
    yield index
    yield from (atom.dividend for atom in symbolic.atoms_of(index) if isinstance(atom, Division))


def _stride(index: Index, axis: Axis) -> Index:
    """The axis's coefficient, leaving aside the atoms that it is inside of."""
    return symbolic.total(
        symbolic.product([atom.index for atom in term if atom is not axis]) * factor
        for term, factor in symbolic.terms_of(index).items()
        if axis in term
    )


def rebased(kernel: Kernel, movable: Collection[Buffer]) -> tuple[Kernel, dict[Buffer, int]]:
    """The kernel with addresses that count from the first element it uses, and where that is.

    The steps of an unrolled loop then have one text, so they are compiled once.
    """
    starts: dict[Buffer, int] = {}
    for buffer, address in loops.accesses_of(kernel.stages):
        start = symbolic.terms_of(address).get((), 0) if buffer in movable else 0
        starts[buffer] = max(min(start, starts.get(buffer, start)), 0)
    goes_by_data = (s.is_segmented or any(loops.lookups_in(*s.indices)) for s in kernel.stages)
    if not any(starts.values()) or any(goes_by_data):
        return kernel, {}

    @functools.cache
    def moved(expr: Expr) -> Expr:
        indices = (expr.indices[0] - starts[expr.detail[0]],) if expr.op == "load" else expr.indices
        return Expr(expr.op, expr.dtype, tuple(map(moved, expr.operands)), indices, expr.detail)

    def moved_stage(stage: Stage) -> Stage:
        address = stage.address - starts[stage.buffer]
        return dataclasses.replace(stage, address=address, value=moved(stage.value))

    phases = [Phase(axes, tuple(map(moved_stage, stages))) for axes, stages in kernel.phases]
    return dataclasses.replace(kernel, phases=tuple(phases)), starts
