"""Compiling a kernel, once for all kernels that do the same."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection

import cachetools

from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.emitter import KERNEL, emit
from stridewise.codegen.cpu.llvm import Module
from stridewise.codegen.cpu.products import attention
from stridewise.codegen.cpu.products.emitter import emit_product
from stridewise.codegen.cpu.products.schedule import ProductSchedule, schedule_product
from stridewise.codegen.cpu.schedule import Schedule, schedule
from stridewise.codegen.cpu.target import Target
from stridewise.eager.runtime.threads import get_num_threads
from stridewise.ir import symbolic
from stridewise.ir.loops import Buffer, Call, Kernel
from stridewise.ir.printer import kernel_text
from stridewise.ir.symbolic import Index, Symbol

MOST_KERNELS = 2048  # Those that a graph still uses stay loaded beyond this.


@dataclasses.dataclass(frozen=True, eq=False)
class MachineKernel:
    source: str  # LLVM IR.
    library: jit.Library | None
    buffers: tuple[int, ...]  # Which of the kernel's buffers it takes.
    symbols: tuple[Symbol, ...]
    tasks: Index
    work: Index  # Roughly its instructions, times `lanes`.
    lanes: int

    @property
    def address(self) -> int:
        assert self.library is not None
        return self.library.address(KERNEL)


_cache = cachetools.LRUCache[object, MachineKernel](MOST_KERNELS)


def compile_kernel(kernel: Kernel, target: Target, aligned: Collection[Buffer]) -> MachineKernel:
    buffers = kernel.buffers
    traits = tuple([(b.dtype, b.numel, b in kernel.private, b in aligned) for b in buffers])
    # A product is cut into tasks to suit the threads, which changes no sum.
    threads = max(get_num_threads(), 2) if kernel.product else 0

    def build() -> MachineKernel:
        plan: Schedule | ProductSchedule
        if threads:
            plan = schedule_product(kernel, target, aligned, threads)
            source = emit_product(plan, target)
        else:
            plan = schedule(kernel, target, aligned)
            source = emit(plan, target)
        library = _loaded(source, target)
        taken = tuple(map(buffers.index, plan.buffers))
        return MachineKernel(
            source, library, taken, tuple(plan.symbols), plan.tasks, plan.work, plan.lanes
        )

    return _cached((kernel_text(kernel), traits, frozenset(kernel.symbols), target, threads), build)


def is_compilable(call: Call) -> bool:
    """Whether there is generated code for what would otherwise be an eager kernel."""
    return call.name in attention.EMITTERS


def compile_call(call: Call, target: Target) -> MachineKernel:
    buffers = call.buffers

    def build() -> MachineKernel:
        emitter = attention.EMITTERS[call.name](Module(target), call)
        source, tasks = emitter.emit(), symbolic.product(emitter.grid)
        library, taken = _loaded(source, target), tuple(range(len(buffers)))
        return MachineKernel(
            source, library, taken, tuple(call.symbols), tasks, emitter.work, emitter.lanes
        )

    operands = [each._replace(buffer=None) for each in call.operands]
    results = [(position, buffer.strides) for position, buffer in call.results.items()]
    sharing = tuple(map(buffers.index, buffers))
    return _cached((str(call.kernel), *operands, *results, sharing, target), build)


def _loaded(source: str, target: Target) -> jit.Library | None:
    return jit.Library.of(source, target, [KERNEL]) if target.is_loaded else None


def _cached(key: object, build: Callable[[], MachineKernel]) -> MachineKernel:
    with jit.LOCK:
        if key not in _cache:
            _cache[key] = build()
        return _cache[key]
