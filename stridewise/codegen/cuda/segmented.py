"""CUDA C for a segmented reduction: some lanes share each element's entries."""

from __future__ import annotations

import dataclasses

from stridewise.codegen.cuda.emitter import Emitter
from stridewise.codegen.cuda.facts import Facts
from stridewise.codegen.cuda.schedule import BLOCK, WARP, Loop, Pointwise
from stridewise.eager.cuda import language
from stridewise.eager.cuda.language import TYPES
from stridewise.ir import symbolic
from stridewise.ir.loops import Expr, Kernel
from stridewise.ir.ops import OPERATIONS
from stridewise.ir.symbolic import Axis, hint, next_power_of_two


class SegmentedEmitter(Emitter):
    """Neighbouring threads take neighbouring elements of a row, or if it has one, its entries.

    Every lane reaches the shuffles: one that is past the last element only has no entries.
    """

    def __init__(self, kernel: Kernel, facts: Facts) -> None:
        self.reduction, *self.epilogue = kernel.stages
        self.segments = segments = self.reduction.segments
        inner = sorted(kernel.rows[1:], key=self._stride, reverse=True)
        typical = hint(segments.entry.extent) // hint(segments.own.extent)
        self.lanes = 1 if inner else min(next_power_of_two(typical), WARP)
        self.elements = Loop((segments.own, *inner))
        threads = dataclasses.replace(self.elements, axes=(*self.elements.axes, Axis(self.lanes)))
        super().__init__(Pointwise(kernel, threads), facts, {})
        self._locate_thread()
        first, last = self._entries_of_row() if segments.own is segments.row else self._chunk()
        total = self._total(first, last)
        with self.code.block("if (is_inside && lane == 0)"):
            if self.reduction.buffer in self.code.pointers:
                self.code.line(f"{self.code.element(self.reduction.write)} = {total};")
            self.code.known.update(dict.fromkeys(self.flow.feeds[self.reduction], total))
            for stage in self.epilogue:
                self.stage(stage, {})

    def _stride(self, axis: Axis) -> int:
        return hint(symbolic.coefficient(self.reduction.address, axis) or 0)

    def _locate_thread(self) -> None:
        code, elements = self.code, self.elements
        thread = code.define("thread", f"{self.block} * {BLOCK} + threadIdx.x")
        code.line(f"const int lane = {thread} % {self.lanes};")
        code.line(
            f"const bool is_inside = {thread} / {self.lanes} < {code.index(elements.points)};"
        )
        element = code.define("element", f"is_inside ? {thread} / {self.lanes} : 0")
        code.known.update(zip(elements.axes, self.digits(element, elements.extents)))

    def _bound(self, bound: Expr) -> str:
        """Clamped, whatever it holds."""
        value, count = self.code.value(bound), self.code.index(self.segments.entry.extent)
        return self.code.define("e", f"{value} < 0 ? 0 : {value} > {count} ? {count} : {value}")

    def _entries_of_row(self) -> tuple[str, str]:
        last = self._bound(self.segments.last)
        return self._bound(self.segments.first), self.code.define("e", f"is_inside ? {last} : 0")

    def _chunk(self) -> tuple[str, str]:
        """Its entries if they all lie in one row, and otherwise none."""
        code, segments = self.code, self.segments
        first = code.define("e", f"{code.known[segments.own]} * {segments.chunk}")
        code.line(f"{code.index_type} low = 0, high = {code.index(segments.row.extent)} - 1;")
        with code.block("while (low < high)"):
            middle = code.known[segments.row] = code.define("i", "(low + high + 1) / 2")
            is_before = f"{code.value(segments.first)} <= {first}"
            code.line(f"if ({is_before}) low = {middle}; else high = {middle} - 1;")
        code.known[segments.row], end = "low", f"{first} + {segments.chunk}"
        is_whole = f"is_inside && {end} <= {self._bound(segments.last)}"
        return first, code.define("e", f"{is_whole} ? {end} : 0")

    def _total(self, first: str, last: str) -> str:
        code, segments, dtype = self.code, self.segments, self.reduction.buffer.dtype
        identity = OPERATIONS[str(self.reduction.op)].identity(dtype)
        code.line(f"{TYPES[dtype]} total = {language.constant(identity, dtype)};")
        if segments.total is None:
            self._take(segments.term, first, last, 1)
        else:
            chunk = segments.chunk
            low = code.define("e", f"({first} + {chunk - 1}) / {chunk} * {chunk}")
            low = code.define("e", f"{low} < {last} ? {low} : {last}")
            high = code.define("e", f"{low} + ({last} - {low}) / {chunk} * {chunk}")
            self._take(segments.term, first, low, 1)
            self._take(segments.total, low, high, chunk)
            self._take(segments.term, high, last, 1)
        combiner = language.combiner(self.reduction.combiner, dtype)
        total = f"sw::reduce<{self.lanes}, 1>(total, {combiner})" if self.lanes > 1 else "total"
        return code.define("v", total, TYPES[dtype])

    def _take(self, term: Expr, first: str, last: str, step: int) -> None:
        code, stage, segments = self.code, self.reduction, self.segments
        depth = Loop(tuple(x for x in stage.reduced if x not in (segments.row, segments.entry)))
        start = f"{code.index_type} entry = {first} + lane * {step}"
        with code.block(f"for ({start}; entry < {last}; entry += {self.lanes * step})"):
            code.known[segments.entry] = "entry"
            inner = f"for ({code.index_type} k = 0; k < {code.index(depth.points)}; k++)"
            with code.block(inner if depth.axes else None):
                code.known.update(zip(depth.axes, self.digits("k", depth.extents)))
                value = language.apply(stage.combiner, term.dtype, "total", code.value(term))
                code.line(f"total = {value};")
