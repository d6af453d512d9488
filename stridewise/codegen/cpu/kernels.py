"""Compiling a kernel, once for all kernels that do the same."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection

from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.emitter import KERNEL, emit
from stridewise.codegen.cpu.schedule import schedule
from stridewise.codegen.cpu.target import Target
from stridewise.ir import symbolic
from stridewise.ir.loops import Buffer, Kernel
from stridewise.ir.printer import kernel_text
from stridewise.ir.symbolic import Index, Symbol

MOST_KERNELS = 2048  # Those that a graph still uses stay loaded beyond this.


@dataclasses.dataclass(frozen=True, eq=False)
class MachineKernel:
    source: str  # LLVM IR.
    library: jit.Library
    buffers: tuple[int, ...]  # Which of the kernel's buffers it takes.
    symbols: tuple[Symbol, ...]
    tasks: Index
    work: Index  # Roughly its instructions, times `lanes`.
    lanes: int

    @property
    def address(self) -> int:
        return self.library.address(KERNEL)


_cache: collections.OrderedDict[object, MachineKernel] = collections.OrderedDict()


def compile_kernel(kernel: Kernel, target: Target, aligned: Collection[Buffer]) -> MachineKernel:
    buffers = kernel.buffers
    sizes = [
        index
        for stage in kernel.stages
        for index in (*stage.indices, *[a.extent for a in stage.axes])
    ]
    symbols = frozenset(
        a for size in sizes for a in symbolic.atoms_of(size) if isinstance(a, Symbol)
    )
    traits = tuple([(b.dtype, b.numel, b in kernel.private, b in aligned) for b in buffers])
    key = (kernel_text(kernel), traits, symbols, target)
    with jit.LOCK:
        if key not in _cache:
            plan = schedule(kernel, target, aligned)
            source = emit(plan, target)
            library = jit.Library.of(source, target, [KERNEL])
            taken = tuple(map(buffers.index, plan.buffers))
            _cache[key] = MachineKernel(
                source, library, taken, tuple(plan.symbols), plan.tasks, plan.work, plan.lanes
            )
            if len(_cache) > MOST_KERNELS:
                _cache.popitem(last=False)
        _cache.move_to_end(key)
        return _cache[key]
