"""How one step of a program runs: its machine code, and the memory that this takes."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.codegen.cpu.kernels import (
    MachineKernel,
    compile_call,
    compile_chain,
    compile_kernel,
)
from stridewise.codegen.cpu.llvm import Value
from stridewise.codegen.cpu.products.chains.finding import Chain
from stridewise.codegen.cpu.schedule import is_worth_streaming
from stridewise.codegen.cpu.target import Target
from stridewise.codegen.transforms import rebased
from stridewise.eager.core import dtypes
from stridewise.ir.loops import Buffer, Call, Kernel

PARALLEL_WORK = 30_000  # With fewer instructions than this, waking another thread does not pay.
LOOPED_WORK = 10_000  # The same in a loop, which keeps the threads awake.
CLAIMED_WORK = 10_000  # About how many a thread takes on at a time.


class Invocation(NamedTuple):
    machine: MachineKernel | None  # None for an eager kernel.
    buffers: list[Buffer]  # Those that must be in memory.
    starts: list[int]  # How many bytes into each one the address is that the code takes.

    @classmethod
    def of(
        cls, machine: MachineKernel, buffers: list[Buffer], starts: dict[Buffer, int]
    ) -> Invocation:
        """`buffers` are the step's, and `starts` count elements."""
        taken = [buffers[at] for at in machine.buffers]
        if machine.workspace != 0:
            taken.append(Buffer((machine.workspace,), dtypes.uint8, (1,)))
        return cls(machine, taken, [starts.get(b, 0) * b.dtype.itemsize for b in taken])


def grain_for(tasks: Value, work: Value, least: int = PARALLEL_WORK) -> Value:
    """How many tasks a thread claims at a time, where only native code knows the sizes."""
    share = tasks * (CLAIMED_WORK * least // PARALLEL_WORK) // work.intrinsic("smax", 1)
    return (work >= least).select(share, tasks).intrinsic("smax", 1)


def invocation_of(step: Kernel | Call, target: Target, foreign: set[Buffer]) -> Invocation:
    """Buffers in `foreign` need not start on a cache line."""
    buffers, starts = step.buffers, dict[Buffer, int]()
    if isinstance(step, Call):
        machine = compile_call(step, target)
    elif isinstance(step, Chain):
        machine = compile_chain(step, target)
    else:
        shared = set(buffers) - step.private
        kernel, starts = rebased(step, {b for b in shared if not is_worth_streaming(b)})
        machine = compile_kernel(kernel, target, shared - foreign)
    return Invocation.of(machine, buffers, starts)
