"""The machine code of a routine, and of a rolled loop."""

from __future__ import annotations

import dataclasses
from typing import Any

from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.emitter import KERNEL
from stridewise.codegen.cpu.invocations import invocation_of
from stridewise.codegen.cpu.kernels import MachineKernel, has_code
from stridewise.codegen.cpu.routines.callbacks import Callback
from stridewise.codegen.cpu.routines.emitter import Code, RoutineEmitter
from stridewise.codegen.cpu.schedule import schedule_loops
from stridewise.codegen.cpu.target import Target
from stridewise.ir.loops import Call, Kernel, StageKind, iterations
from stridewise.ir.routines import Routine, flattened
from stridewise.passes.pipeline import CPU_PASSES
from stridewise.passes.routines.expansion import expand
from stridewise.passes.routines.lowering import lower_routine

MOST_INLINED = 16  # Points of a kernel that costs less than a call to it.


def routine_of(call: Call) -> Routine:
    return lower_routine(expand(call), CPU_PASSES)


def compile_repeat(call: Call, target: Target) -> MachineKernel:
    routine, places = routine_of(call), {each: at for at, each in enumerate(call.buffers)}
    machine = compile_routine(routine, target)
    assert not any(isinstance(each, Callback) for each in machine.callees or ()), (
        "errors would be lost"
    )
    return dataclasses.replace(machine, buffers=tuple([places[each] for each in routine.given]))


def compile_routine(routine: Routine, target: Target, is_scalar: bool = False) -> MachineKernel:
    """It must have been lowered. With `is_scalar`, LLVM optimises the code between its calls."""
    steps = list(flattened(routine.steps))
    code: dict[Any, Code] = {
        step: _code_of(step, target) for step in steps if isinstance(step, (Kernel, Call))
    }
    emitter = RoutineEmitter(target, routine, steps, code)
    source = jit.OPTIMISE * is_scalar + emitter.emit()
    return MachineKernel(
        source,
        jit.Library.of(source, target, [KERNEL]),
        buffers=tuple(range(len(routine.given))),
        symbols=tuple(emitter.symbols),
        tasks=1,
        work=1,
        lanes=1,
        workspace=emitter.workspace.nbytes + 1,
        callees=tuple(emitter.callees),
    )


def source_of(step: Kernel | Call, target: Target) -> str | None:
    """Of a routine's step; None if it calls back, and empty if it is part of the routine's own."""
    code = _code_of(step, target)
    if isinstance(code, Callback):
        return None
    machine: MachineKernel | None = getattr(code, "machine", None)
    return machine.source if machine else ""


def _code_of(step: Kernel | Call, target: Target) -> Code:
    if isinstance(step, Call) and not has_code(step.kernel):
        return Callback(step)
    if isinstance(step, Kernel) and _is_tiny(step):
        return schedule_loops(step, target, aligned=())
    return invocation_of(step, target, foreign=set(step.buffers))


def _is_tiny(kernel: Kernel) -> bool:
    counts = [iterations(stage.axes) for stage in kernel.stages]
    is_plain = all(stage.kind in (StageKind.MAP, StageKind.REDUCE) for stage in kernel.stages)
    is_few = all(isinstance(count, int) and count <= MOST_INLINED for count in counts)
    return is_plain and is_few and not kernel.product
