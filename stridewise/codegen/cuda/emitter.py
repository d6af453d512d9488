"""A scheduled kernel as a function in CUDA C."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from stridewise.codegen.cuda.dataflow import Dataflow, access_of, certain_exprs, certain_loads
from stridewise.codegen.cuda.evaluator import Evaluator
from stridewise.codegen.cuda.facts import Facts
from stridewise.codegen.cuda.schedule import (
    BLOCK,
    MOST_UNROLLED,
    TILE,
    WARP,
    Loop,
    Pointwise,
    Rows,
    Schedule,
    Tiled,
    is_vector,
    schedule,
)
from stridewise.eager import dtypes
from stridewise.eager.cuda import language
from stridewise.eager.cuda.language import TYPES
from stridewise.eager.dtypes import DType
from stridewise.ir.graph import COMBINERS, identity_of
from stridewise.ir.loops import Access, Buffer, Expr, Kernel, Stage
from stridewise.ir.symbolic import Axis, Index, Symbol, hint
from stridewise.passes.dependence import may_collide

LONG_SUM = 1024  # A thread that adds up more float32 values than this does so in float64.


class DeviceKernel(NamedTuple):
    """A function whose parameters are the buffers, and then the symbols."""

    name: str
    function: str
    buffers: tuple[Buffer, ...]
    symbols: tuple[Symbol, ...]
    is_wide: bool  # The symbols have 64 bits, not 32.
    blocks: Index
    threads: int

    @property
    def source(self) -> str:
        """All that NVRTC needs."""
        return f"{language.prelude()}\n{self.function}"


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


class Emitter:
    """Writes the work of one point, and the kernels that have nothing else."""

    def __init__(
        self, plan: Schedule, facts: Facts, shares: Mapping[tuple[Axis, ...], int]
    ) -> None:
        self.plan, self.facts, self.flow = plan, facts, Dataflow(plan.kernel, shares)
        self.written = {stage.buffer for stage in plan.kernel.stages}
        self.exchanged: set[Buffer] = set()  # Threads pass values to each other through these.
        self.code = code = Evaluator({}, "int64" if facts.is_wide else "int")
        for buffer in self.flow.in_memory:
            code.pointers[buffer] = code.fresh("out" if buffer in self.written else "in")
        self.block = f"({code.index_type})blockIdx.x"
        self.may_store = ""  # What stands before a store that some threads must skip.

    def finished(self) -> DeviceKernel:
        code, plan = self.code, self.plan
        parameters = [self._parameter(buffer, name) for buffer, name in code.pointers.items()]
        parameters += [f"{code.index_type} {name}" for name in code.symbols.values()]
        rest = "({}) {{\n{}\n}}\n".format(", ".join(parameters), "\n".join(code.lines))
        digest = hashlib.sha256(f"{plan.threads}{rest}".encode()).hexdigest()
        name = f"{plan.kernel.name}_{digest[:12]}"
        function = f'extern "C" __global__ void __launch_bounds__({plan.threads})\n{name}{rest}'
        taken = tuple(code.pointers), tuple(code.symbols)
        return DeviceKernel(name, function, *taken, self.facts.is_wide, plan.blocks, plan.threads)

    def pointwise(self, plan: Pointwise) -> None:
        code = self.code
        point = code.define("point", f"{self.block} * {BLOCK} + threadIdx.x")
        code.line(f"if ({point} >= {code.index(plan.loop.points)}) return;")
        self.point(plan.loop, point, 0)

    def tiled(self, plan: Tiled) -> None:
        code, stages = self.code, plan.kernel.stages
        *outer, top, left = self.digits(code.define("square", self.block), plan.extents)
        code.known.update(zip(plan.outer, outer))
        tiles = {load: code.fresh("tile") for load in plan.tiled}
        for load, tile in tiles.items():  # The spare column spreads a column over all the banks.
            code.line(f"__shared__ {TYPES[load.dtype]} {tile}[{TILE}][{TILE + 1}];")
        code.line(f"const int x = threadIdx.x % {TILE};")
        with self._over_square(plan, f"{TILE} * {top} + x", f"{TILE} * {left} + y"):
            for load, tile in tiles.items():
                code.line(f"{tile}[y][x] = {code.value(load)};")
        code.line("__syncthreads();")
        with self._over_square(plan, f"{TILE} * {top} + y", f"{TILE} * {left} + x"):
            code.known.update({load: f"{tile}[x][y]" for load, tile in tiles.items()})
            for stage in stages:
                self.stage(stage, {})

    @contextlib.contextmanager
    def _over_square(self, plan: Tiled, down: str, across: str) -> Iterator[None]:
        code, step = self.code, BLOCK // TILE
        code.line("#pragma unroll")
        with code.block(f"for (int start = 0; start < {TILE}; start += {step})"):
            code.line(f"const int y = start + threadIdx.x / {TILE};")
            inside = []
            for axis, position in ((plan.down, down), (plan.across, across)):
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
        code, stages = self.code, self.plan.kernel.phases[phase].stages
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
            and is_vector(access := access_of(load), loop, stages, self.facts)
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
        for stage in self.plan.kernel.phases[phase].stages:
            self.stage(stage, packed)

    def stage(self, stage: Stage, packed: Mapping[Access, str]) -> None:
        code, value = self.code, self.code.value(stage.value)
        if stage.accumulates:
            place = f"&{code.element(stage.write)}"
            code.line(language.atomic("add", stage.buffer.dtype, place, value))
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


class Touch(NamedTuple):
    """An access to memory. In one loop, an address always belongs to the same lane."""

    access: Access
    writes: bool
    loop: tuple[Axis, ...]  # Outside any, every lane reads and the first one writes.

    def races_with(self, other: Touch) -> bool:
        if not ((self.writes or other.writes) and may_collide(self.access, other.access)):
            return False
        if self.loop or other.loop:
            return (self.loop, self.access) != (other.loop, other.access)
        return not (self.writes and other.writes)


class RowsEmitter(Emitter):
    """Writes a kernel with loops inside its rows.

    Every thread reaches every barrier: one that is past the last row repeats that row's work, and
    only stores nothing.
    """

    plan: Rows

    def __init__(self, plan: Rows, facts: Facts) -> None:
        super().__init__(plan, facts, _fixed_shares(plan))
        self._unfenced: list[Touch] = []  # Since the last barrier.
        self._kept: dict[Expr, str] = {}
        self._totals: dict[Stage, tuple[str, DType]] = {}
        self._locate_thread()
        for phase, loop in enumerate(plan.loops):
            if loop.axes:
                self._loop(phase, loop)
            else:
                self._once(phase)

    def _locate_thread(self) -> None:
        code, plan = self.code, self.plan
        lane, row = f"threadIdx.x % {plan.lanes}", f"threadIdx.x / {plan.lanes}"
        if plan.are_columns:
            lane, row = f"threadIdx.x / {plan.height}", f"threadIdx.x % {plan.height}"
        code.line(f"const int lane = {lane};")
        row = code.define("row", f"{self.block} * {plan.height} + {row}")
        self._first_lane = "if (lane == 0) "
        if not self.facts.is_multiple(plan.rows.points, plan.height):
            count = code.index(plan.rows.points)
            code.line(f"const bool is_inside = {row} < {count};")
            row = code.define("row", f"is_inside ? {row} : {count} - 1")
            self.may_store, self._first_lane = "if (is_inside) ", "if (is_inside && lane == 0) "
        code.known.update(zip(plan.rows.axes, self.digits(row, plan.rows.extents)))
        if plan.lanes > 1 and (plan.are_columns or plan.lanes > WARP):
            code.line(f"__shared__ uint64 shared[{plan.threads}];")

    def _once(self, phase: int) -> None:
        """Every lane computes these stages for itself."""
        for stage in self.plan.kernel.phases[phase].stages:
            fetched = [load for load in self.flow.fetched[phase] if load in stage.exprs]
            self._fence([Touch(access_of(load), False, ()) for load in fetched])
            self._store_once(stage, self.code.value(stage.value))

    def _store_once(self, stage: Stage, value: str) -> None:
        if stage.buffer in self.code.pointers:
            self._fence([Touch(stage.write, True, ())])
            self.code.line(f"{self._first_lane}{self.code.element(stage.write)} = {value};")
        self.code.known.update(dict.fromkeys(self.flow.feeds[stage], value))

    def _loop(self, phase: int, loop: Loop) -> None:
        code, plan, stages = self.code, self.plan, self.plan.kernel.phases[phase].stages
        reductions, trips = [stage for stage in stages if stage.reduction], plan.trips(loop)
        stores = [s.write for s in stages if not s.reduction and s.buffer in code.pointers]
        touches = [Touch(access_of(load), False, loop.axes) for load in self.flow.fetched[phase]]
        self._fence(touches + [Touch(access, True, loop.axes) for access in stores])
        self.hoist(stages, loop.axes)
        for load in (load for load, born in self.flow.kept.items() if born == phase):
            self._kept[load] = code.fresh("kept")
            code.line(f"{TYPES[load.dtype]} {self._kept[load]}[{trips}][{loop.width}];")
        for stage in reductions:
            self._start(stage, is_long=hint(trips) * loop.width > LONG_SUM)
        code.line(f"#pragma unroll{self._unrolling(phase, loop)}")
        with code.block(f"for ({code.index_type} trip = 0; trip < {code.index(trips)}; trip++)"):
            point = code.define("point", f"{plan.lanes} * trip + lane")
            is_even = self.facts.is_multiple(loop.points, plan.lanes)
            with code.block(None if is_even else f"if ({point} < {code.index(loop.points)})"):
                self.point(loop, point, phase)
        for stage in reductions:
            self._store_once(stage, self._combined(stage))

    def _unrolling(self, phase: int, loop: Loop) -> str:
        """An array stays in registers only if every index into it is a constant."""
        if any(self.plan.loops[born] == loop for born in self.flow.kept.values()):
            return ""
        cost = loop.width * sum(stage.cost for stage in self.plan.kernel.phases[phase].stages)
        return " 4" if 8 * cost <= MOST_UNROLLED else " 1"

    def element(self, phase: int, within: str, packed: Mapping[Access, str]) -> None:
        code, loop = self.code, self.plan.loops[phase]
        slots = {
            load: f"{name}[trip][{within}]"
            for load, name in self._kept.items()
            if self.plan.loops[self.flow.kept[load]] == loop
        }
        code.known.update({x: slot for x, slot in slots.items() if self.flow.kept[x] < phase})
        for stage in self.plan.kernel.phases[phase].stages:
            if stage.reduction:
                self._add(stage)
            else:
                self.stage(stage, packed)
        for load, slot in slots.items():
            if self.flow.kept[load] == phase:
                code.line(f"{slot} = {code.value(load)};")

    def _start(self, stage: Stage, is_long: bool) -> None:
        assert stage.reduction is not None
        dtype, total = stage.buffer.dtype, self.code.fresh("total")
        if is_long and stage.reduction == "sum" and dtype is dtypes.float32:
            dtype = dtypes.float64
        identity = language.constant(identity_of(stage.reduction, dtype), dtype)
        self.code.line(f"{TYPES[dtype]} {total} = {identity};")
        self._totals[stage] = total, dtype

    def _add(self, stage: Stage) -> None:
        assert stage.reduction is not None
        (total, dtype), value = self._totals[stage], self.code.value(stage.value)
        combined = language.apply(COMBINERS[stage.reduction], dtype, total, value)
        self.code.line(f"{total} = {combined};")

    def _combined(self, stage: Stage) -> str:
        """The lanes' totals as one, which every lane gets."""
        assert stage.reduction is not None
        (total, dtype), plan = self._totals[stage], self.plan
        if plan.lanes > 1:
            step = plan.height if plan.are_columns else 1
            combiner = language.combiner(COMBINERS[stage.reduction], dtype)
            shared = f", ({TYPES[dtype]}*)shared" if plan.lanes * step > WARP else ""
            total = f"sw::reduce<{plan.lanes}, {step}>({total}, {combiner}{shared})"
        return self.code.define("v", total, TYPES[stage.buffer.dtype])

    def _fence(self, touches: list[Touch]) -> None:
        """Put a barrier before accesses that another lane may not be ready for."""
        races = [new for new in touches if any(map(new.races_with, self._unfenced))]
        if races and self.plan.lanes > 1:
            self.code.line("__syncthreads();")
            self.exchanged |= {each.access.buffer for each in self._unfenced + touches}
            self.exchanged &= self.written
            self._unfenced = []
        self._unfenced += touches


def _fixed_shares(plan: Rows) -> dict[tuple[Axis, ...], int]:
    """How many elements a lane takes, in each loop that is fixed and short enough to unroll."""
    shares = {}
    for loop in plan.loops:
        phases = [phase for phase in plan.kernel.phases if phase.axes == loop.axes]
        cost = max(sum(stage.cost for stage in phase.stages) for phase in phases)
        trips = plan.trips(loop)
        if loop.axes and isinstance(trips, int) and trips * loop.width * cost <= 2 * MOST_UNROLLED:
            shares[loop.axes] = trips * loop.width
    return shares
