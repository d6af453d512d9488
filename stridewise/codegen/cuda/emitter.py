"""A scheduled kernel as a function in CUDA C."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from stridewise.codegen.cuda.dataflow import Dataflow, certain_exprs, certain_loads
from stridewise.codegen.cuda.evaluator import Evaluator
from stridewise.codegen.cuda.facts import Facts
from stridewise.codegen.cuda.schedule import (
    BLOCK,
    TILE,
    VECTOR_BYTES,
    Loop,
    Pointwise,
    Schedule,
    Tiled,
    is_vector,
)
from stridewise.eager.cuda import language
from stridewise.eager.cuda.language import TYPES
from stridewise.ir.loops import Access, Buffer, Kernel, Stage, accesses_of
from stridewise.ir.symbolic import Axis, Index, Symbol, terms_of


class DeviceKernel(NamedTuple):
    """A function whose parameters are the buffers, and then the symbols."""

    name: str
    function: str
    buffers: tuple[Buffer, ...]
    origins: tuple[int, ...]  # The byte of each buffer that its pointer must point to.
    symbols: tuple[Symbol, ...]
    is_wide: bool  # The symbols have 64 bits, not 32.
    blocks: Index
    threads: int

    @property
    def source(self) -> str:
        """All that NVRTC needs."""
        return f"{language.prelude()}\n{self.function}"


class Emitter:
    """Writes the work of one point, and the kernels that have nothing else."""

    def __init__(
        self, schedule: Schedule, facts: Facts, shares: Mapping[tuple[Axis, ...], int]
    ) -> None:
        self.schedule, self.facts, self.flow = schedule, facts, Dataflow(schedule.kernel, shares)
        self.written = {stage.buffer for stage in schedule.kernel.stages}
        self.exchanged: set[Buffer] = set()  # Threads pass values to each other through these.
        self.code = code = Evaluator("int64" if facts.is_wide else "int")
        for buffer in self.flow.in_memory:
            code.pointers[buffer] = code.fresh("out" if buffer in self.written else "in")
            code.origins[buffer] = _origin(buffer, schedule.kernel)
        self.block = f"({code.index_type})blockIdx.x"
        self.may_store = ""  # What stands before a store that some threads must skip.

    def finished(self) -> DeviceKernel:
        code, schedule = self.code, self.schedule
        parameters = [self._parameter(buffer, name) for buffer, name in code.pointers.items()]
        parameters += [f"{code.index_type} {name}" for name in code.symbols.values()]
        rest = "({}) {{\n{}\n}}\n".format(", ".join(parameters), "\n".join(code.lines))
        digest = hashlib.sha256(f"{schedule.threads}{rest}".encode()).hexdigest()
        name = f"{schedule.kernel.name}_{digest[:12]}"
        function = f'extern "C" __global__ void __launch_bounds__({schedule.threads})\n{name}{rest}'
        origins = tuple([start * buffer.dtype.itemsize for buffer, start in code.origins.items()])
        taken = tuple(code.pointers), origins, tuple(code.symbols)
        return DeviceKernel(
            name, function, *taken, self.facts.is_wide, schedule.blocks, schedule.threads
        )

    def pointwise(self, schedule: Pointwise) -> None:
        code = self.code
        point = code.define("point", f"{self.block} * {BLOCK} + threadIdx.x")
        code.line(f"if ({point} >= {code.index(schedule.loop.points)}) return;")
        self.point(schedule.loop, point, 0)

    def tiled(self, schedule: Tiled) -> None:
        code, stages = self.code, schedule.kernel.stages
        *outer, top, left = self.digits(code.define("square", self.block), schedule.extents)
        code.known.update(zip(schedule.outer, outer))
        tiles = {load: code.fresh("tile") for load in schedule.tiled}
        for load, tile in tiles.items():  # The spare column spreads a column over all the banks.
            code.line(f"__shared__ {TYPES[load.dtype]} {tile}[{TILE}][{TILE + 1}];")
        code.line(f"const int x = threadIdx.x % {TILE};")
        with self._over_square(schedule, f"{TILE} * {top} + x", f"{TILE} * {left} + y"):
            for load, tile in tiles.items():
                code.line(f"{tile}[y][x] = {code.value(load)};")
        code.line("__syncthreads();")
        with self._over_square(schedule, f"{TILE} * {top} + y", f"{TILE} * {left} + x"):
            code.known.update({load: f"{tile}[x][y]" for load, tile in tiles.items()})
            for stage in stages:
                self.stage(stage, {})

    @contextlib.contextmanager
    def _over_square(self, schedule: Tiled, down: str, across: str) -> Iterator[None]:
        code, step = self.code, BLOCK // TILE
        code.line("#pragma unroll")
        with code.block(f"for (int start = 0; start < {TILE}; start += {step})"):
            code.line(f"const int y = start + threadIdx.x / {TILE};")
            inside = []
            for axis, position in ((schedule.down, down), (schedule.across, across)):
                code.known[axis] = code.define("i", position)
                if not self.facts.is_multiple(axis.extent, TILE):
                    inside.append(f"{code.known[axis]} < {code.index(axis.extent)}")
            with code.block(f"if ({' && '.join(inside)})" if inside else None):
                yield

    def digits(self, number: str, extents: Sequence[Index]) -> list[str]:
        """A number in mixed radix, the most significant digit first."""
        code, digits = self.code, list[str]()
        unsigned = "uint64" if self.facts.is_wide else "unsigned"  # It divides more quickly.
        for extent in reversed(extents[1:]):
            digits.append(code.define("i", f"({unsigned}){number} % {code.operand(extent)}"))
            number = code.define("i", f"({unsigned}){number} / {code.operand(extent)}")
        return [number, *digits[::-1]] if extents else []

    def point(self, loop: Loop, number: str, phase: int) -> None:
        """A phase's stages at one point. Vectors are loaded before them all, and stored after."""
        code, stages = self.code, self.schedule.kernel.phases[phase].stages
        code.known.update(zip(loop.axes, self.digits(number, loop.extents)))
        if loop.width == 1:
            self.element(phase, "0", {})
            return
        axis, width = loop.axes[-1], loop.width
        first = code.known[axis] = code.define("i", f"{width} * {code.known[axis]}")
        is_whole = self.facts.is_multiple(axis.extent, width)
        left = None if is_whole else code.define("left", f"{code.index(axis.extent)} - {first}")
        count = "" if left is None else f", sw::minimum<{code.index_type}>({left}, {width})"
        self.hoist(stages, [axis])
        loaded = {
            load: code.define("pack", f"sw::load<{width}>(&{code.element(access)}{count})", "auto")
            for load in certain_loads(stages)
            if load in self.flow.fetched[phase]
            and is_vector(access := load.access, loop, stages, self.facts)
        }
        stored = {
            stage.write: code.fresh("pack")
            for stage in stages
            if stage.buffer in code.pointers and is_vector(stage.write, loop, stages, self.facts)
        }
        for access, pack in stored.items():
            code.line(f"sw::Pack<{TYPES[access.buffer.dtype]}, {width}> {pack};")
        code.line("#pragma unroll")
        with code.block(f"for (int e = 0; e < {width}; e++)" + f" if (e < {left})" * bool(left)):
            code.known[axis] = f"({first} + e)"
            code.known.update({load: f"{pack}.at[e]" for load, pack in loaded.items()})
            self.element(phase, "e", {access: f"{pack}.at[e]" for access, pack in stored.items()})
        for access, pack in stored.items():
            code.line(f"{self.may_store}sw::store(&{code.element(access)}, {pack}{count});")

    def element(self, phase: int, within: str, packed: Mapping[Access, str]) -> None:
        """The stages at one element, which is at `within` in its point."""
        for stage in self.schedule.kernel.phases[phase].stages:
            self.stage(stage, packed)

    def stage(self, stage: Stage, packed: Mapping[Access, str]) -> None:
        code, value = self.code, self.code.value(stage.value)
        if stage.combiner:
            place = f"&{code.element(stage.write)}"
            code.line(language.atomic(stage.combiner, stage.buffer.dtype, place, value))
        elif stage.write in packed:
            code.line(f"{packed[stage.write]} = {value};")
        elif stage.buffer in code.pointers:
            code.line(f"{self.may_store}{code.element(stage.write)} = {value};")
        code.known.update(dict.fromkeys(self.flow.feeds[stage], value))

    def hoist(self, stages: Sequence[Stage], axes: Sequence[Axis]) -> None:
        """Evaluate now what does not vary along some axes."""
        for expr in certain_exprs(stages):
            if expr.axes.isdisjoint(axes):
                self.code.value(expr)

    def _parameter(self, buffer: Buffer, name: str) -> str:
        # A compiler may move an access through a restricted pointer across a barrier.
        restrict = "" if buffer in self.exchanged else " __restrict__"
        return f"{'const ' * (buffer not in self.written)}{TYPES[buffer.dtype]}*{restrict} {name}"


def _origin(buffer: Buffer, kernel: Kernel) -> int:
    """An aligned element near where a kernel starts in a buffer.

    Addresses count from it, so the steps of an unrolled loop over slices have the same code.
    """
    accesses = accesses_of(kernel.stages)
    start = min(terms_of(x.address).get((), 0) for x in accesses if x.buffer is buffer)
    is_inside = isinstance(buffer.numel, int) and 0 < start < buffer.numel
    return start - start % (VECTOR_BYTES // buffer.dtype.itemsize) if is_inside else 0
