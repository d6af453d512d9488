"""From a kernel of the loop IR to its CUDA C."""

from __future__ import annotations

from stridewise.codegen.cuda.emitter import DeviceKernel, Emitter
from stridewise.codegen.cuda.facts import Facts
from stridewise.codegen.cuda.rows import RowsEmitter
from stridewise.codegen.cuda.schedule import Rows, Tiled, schedule_loops
from stridewise.codegen.cuda.segmented import SegmentedEmitter
from stridewise.ir.loops import Kernel


def emit(kernel: Kernel, facts: Facts) -> DeviceKernel:
    if kernel.stages[0].is_segmented:
        return SegmentedEmitter(kernel, facts).finished()
    schedule = schedule_loops(kernel, facts)
    if isinstance(schedule, Rows):
        return RowsEmitter(schedule, facts).finished()
    emitter = Emitter(schedule, facts, {})
    if isinstance(schedule, Tiled):
        emitter.tiled(schedule)
    else:
        emitter.pointwise(schedule)
    return emitter.finished()
