"""From a kernel of the loop IR to its CUDA C."""

from __future__ import annotations

from stridewise.codegen.cuda.emitter import DeviceKernel, Emitter
from stridewise.codegen.cuda.facts import Facts
from stridewise.codegen.cuda.rows import RowsEmitter
from stridewise.codegen.cuda.schedule import Rows, Tiled, schedule
from stridewise.ir.loops import Kernel


def emit(kernel: Kernel, facts: Facts) -> DeviceKernel:
    plan = schedule(kernel, facts)
    if isinstance(plan, Rows):
        return RowsEmitter(plan, facts).finished()
    emitter = Emitter(plan, facts, {})
    if isinstance(plan, Tiled):
        emitter.tiled(plan)
    else:
        emitter.pointwise(plan)
    return emitter.finished()
