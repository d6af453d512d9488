"""What a kernel asks of memory before it needs it.

The processor guesses well while a loop reads steadily. It does not while a row's later phases
compute, nor when a tile reads a little of many rows.
"""

from __future__ import annotations

from stridewise.codegen.cpu.schedule import TILE, Schedule
from stridewise.eager.core.dtypes import int64
from stridewise.ir import symbolic
from stridewise.ir.loops import Access, Buffer, Expr, Lookup, Phase, lookups_in
from stridewise.ir.symbolic import Axis, Index, Symbol, hint

LARGE_BYTES = 1 << 23  # A smaller buffer is likely to be in some cache.
AHEAD_BYTES = 6144
AHEAD_ROWS = 2
AHEAD_LOOKUPS = 16


def prefetches(schedule: Schedule) -> dict[Phase, list[Access]]:
    """For the costliest phase, what each of its iterations fetches: one place in each input."""
    looping = [phase for phase in schedule.phases if phase.axes or schedule.vector]
    if not looping:
        return {}
    home = max(looping, key=lambda phase: sum(stage.cost for stage in phase.stages))
    vector, written = schedule.vector or home.axes[-1], {stage.buffer for stage in schedule.stages}
    known = {*schedule.outer, *home.axes, vector, schedule.transposed}
    reads = [
        read
        for stage in schedule.stages
        for read in stage.reads
        if read.buffer not in written
        and (schedule.transposed or hint(read.buffer.nbytes) >= LARGE_BYTES)
        and all(atom in known or type(atom) is Symbol for atom in symbolic.atoms_of(read.address))
        and symbolic.coefficient(read.address, vector) == 1
    ]
    # Of a stencil's reads, the one that leads comes last.
    reads.sort(key=lambda read: symbolic.terms_of(read.address).get((), 0))
    revisits_rows = schedule.vector is None and len(looping) > 1
    rows = schedule.outer[-1] if revisits_rows and schedule.outer else None
    leading = dict[Buffer, Index](reads).items()
    ahead = [Access(b, address + _distance(schedule, b, address, rows)) for b, address in leading]
    return {home: ahead + _later_lookups(schedule, home, written)}


def _later_lookups(schedule: Schedule, home: Phase, written: set[Buffer]) -> list[Access]:
    """Where each task reduces rows that data picks from large tables: those of a later task."""
    stages = home.stages
    if schedule.vector or not schedule.outer or any(stage.guards for stage in stages):
        return []
    reads, task = [read for stage in stages for read in stage.reads], schedule.outer[-1]
    if any(read.buffer in written for read in reads):
        return []
    later = Lookup.of(Expr("index", int64, (), (task.index + AHEAD_LOOKUPS,)), task.extent)
    return [
        Access(buffer, symbolic.substitute(address, {task: later}))
        for buffer, address in dict.fromkeys(reads)
        if hint(buffer.nbytes) >= LARGE_BYTES
        and symbolic.coefficient(address, home.axes[-1]) == 1
        and any(lookup.axes == {task} for lookup in lookups_in(address))
    ]


def _distance(schedule: Schedule, buffer: Buffer, address: Index, rows: Axis | None) -> Index:
    if schedule.transposed:
        return TILE[1]
    step = symbolic.coefficient(address, rows) if rows else None
    return step * AHEAD_ROWS if step else AHEAD_BYTES // buffer.dtype.itemsize
