"""Compiling a kernel, once for all kernels that do the same."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Protocol

import cachetools

from stridewise.codegen.cpu import batched, jit, segmented
from stridewise.codegen.cpu.emitter import KERNEL, Emitter
from stridewise.codegen.cpu.frame import Frame
from stridewise.codegen.cpu.irregular import calls as irregular
from stridewise.codegen.cpu.irregular.scatters import ScatterEmitter, schedule_scatter
from stridewise.codegen.cpu.products import attention
from stridewise.codegen.cpu.products.chains.emitter import ChainEmitter
from stridewise.codegen.cpu.products.chains.finding import Chain
from stridewise.codegen.cpu.products.depthwise import (
    DepthwiseEmitter,
    is_depthwise,
    schedule_depthwise,
)
from stridewise.codegen.cpu.products.emitter import ProductEmitter
from stridewise.codegen.cpu.products.schedule import schedule_product
from stridewise.codegen.cpu.products.winograd import winograd_emitter
from stridewise.codegen.cpu.schedule import Schedule, schedule_loops
from stridewise.codegen.cpu.target import Target
from stridewise.eager.runtime.threads import get_num_threads
from stridewise.ir.graph import EagerKernel
from stridewise.ir.loops import Buffer, Call, Kernel
from stridewise.ir.printer import kernel_text
from stridewise.ir.repeats import REPEAT
from stridewise.ir.symbolic import Index, Symbol
from stridewise.passes.graph.batched import is_batched

MOST_KERNELS = 2048  # Those that a graph still uses stay loaded beyond this.


class Callee(Protocol):
    def address(self, name: str) -> int: ...


@dataclasses.dataclass(frozen=True, eq=False)
class MachineKernel:
    source: str  # LLVM IR. A kernel that came from the disk with its graph has none.
    library: jit.Library | None
    buffers: tuple[int, ...]  # Which of the kernel's buffers it takes.
    symbols: tuple[Symbol, ...]
    tasks: Index
    work: Index  # Roughly its instructions, times `lanes`.
    lanes: int
    workspace: Index = 0  # The bytes of one more buffer, which it takes after the others.
    callees: tuple[Callee, ...] | None = None  # What it calls, if it is a routine.

    @functools.cached_property
    def address(self) -> int:
        assert self.library is not None
        return self.library.address(KERNEL)


_cache = cachetools.LRUCache[object, MachineKernel](MOST_KERNELS)


def planned_threads() -> int:
    """A product or a scatter is cut into tasks to suit so many, which changes no sum."""
    return max(get_num_threads(), 2)


def compile_kernel(kernel: Kernel, target: Target, aligned: Collection[Buffer]) -> MachineKernel:
    buffers = kernel.buffers
    traits = tuple([(b.dtype, b.numel, b in kernel.private, b in aligned) for b in buffers])
    scatters = kernel.stages[0].scatters
    threads = planned_threads() if scatters or (kernel.product and not is_depthwise(kernel)) else 0

    def build() -> MachineKernel:
        if kernel.stages[0].is_segmented:
            rows = segmented.emitter_for(kernel, target)
            return _compiled(rows.emit(), rows, buffers, target)
        if scatters:
            scatter = schedule_scatter(kernel, target, threads)
            return _compiled(ScatterEmitter(target, scatter).emit(), scatter, buffers, target)
        if threads:
            product = schedule_product(kernel, target, aligned, threads)
            emitter = winograd_emitter(target, product, threads) or ProductEmitter(target, product)
            return _compiled(emitter.emit(), emitter, buffers, target)
        if kernel.product:
            schedule = schedule_depthwise(kernel, target, aligned)
            return _compiled(DepthwiseEmitter(target, schedule).emit(), schedule, buffers, target)
        schedule = schedule_loops(kernel, target, aligned)
        return _compiled(Emitter(target, schedule).emit(), schedule, buffers, target)

    return _cached((kernel_text(kernel), traits, frozenset(kernel.symbols), target, threads), build)


def compile_chain(chain: Chain, target: Target) -> MachineKernel:
    buffers = chain.buffers

    def build() -> MachineKernel:
        emitter = ChainEmitter(target, chain)
        return _compiled(emitter.emit(), emitter, buffers, target)

    names = {buffer: f"b{at}" for at, buffer in enumerate(buffers)}
    texts = [kernel_text(kernel, names) for kernel in chain.replaces]
    traits = [(buffer.dtype, buffer.shape, buffer in chain.private) for buffer in buffers]
    return _cached((*texts, *traits, chain.band, target), build)


def has_code(kernel: EagerKernel) -> bool:
    """Whether there is generated code for what would otherwise be an eager kernel."""
    return (
        kernel.name in attention.EMITTERS
        or kernel.primitive is REPEAT
        or irregular.has_code(kernel)
        or is_batched(kernel)
    )


def compile_call(call: Call, target: Target) -> MachineKernel:
    buffers, threads = call.buffers, planned_threads()

    def build() -> MachineKernel:
        if call.name in attention.EMITTERS:
            block = attention.EMITTERS[call.name](target, call)
            return _compiled(block.emit(), block, buffers, target)
        if is_batched(call.kernel):
            batch = batched.emitter_for(call, target)
            return _compiled(batch.emit(), batch, buffers, target)
        emitter = irregular.emitter_for(call, target, threads)
        machine = _compiled(emitter.emit(), emitter, buffers, target)
        return dataclasses.replace(machine, workspace=emitter.workspace_bytes)

    operands = [each._replace(buffer=None) for each in call.operands]
    results = [
        (position, buffer.shape, buffer.strides) for position, buffer in call.results.items()
    ]
    sharing = tuple(map(buffers.index, buffers))
    return _cached((str(call.kernel), *operands, *results, sharing, target, threads), build)


def _compiled(
    source: str,
    code: Schedule | Frame,
    buffers: list[Buffer],
    target: Target,
) -> MachineKernel:
    library = jit.Library.of(source, target, [KERNEL]) if target.is_loaded else None
    taken, symbols = tuple(map(buffers.index, code.buffers)), tuple(code.symbols)
    return MachineKernel(source, library, taken, symbols, code.tasks, code.work, code.lanes)


def _cached(key: object, build: Callable[[], MachineKernel]) -> MachineKernel:
    with jit.LOCK:
        if key not in _cache:
            _cache[key] = build()
        return _cache[key]
