"""A chain as one kernel, which calls those of its rows."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.codegen.cpu.frame import Frame
from stridewise.codegen.cpu.llvm import I32, I64, POINTER, VOID, Value, Variable
from stridewise.codegen.cpu.products.chains.finding import HEIGHT, Chain, RowKernel
from stridewise.codegen.cpu.products.depthwise import DepthwiseEmitter, schedule_depthwise
from stridewise.codegen.cpu.products.emitter import ProductEmitter
from stridewise.codegen.cpu.products.schedule import schedule_product
from stridewise.codegen.cpu.schedule import Schedule
from stridewise.codegen.cpu.target import Target
from stridewise.eager.core import dtypes
from stridewise.ir import symbolic
from stridewise.ir.symbolic import Index, hint


class ChainEmitter(Frame):
    """Rows of the padded image are numbered as they would be if it existed."""

    def __init__(self, target: Target, chain: Chain) -> None:
        buffers = [buffer for buffer in chain.buffers if buffer not in chain.private]
        super().__init__(target, buffers, symbolic.symbols_in([chain.images]), dtypes.float32)
        self.chain, self.padded = chain, chain.between[0]
        self.codes = [self._define(target, at, part) for at, part in enumerate(chain.parts)]
        self.row_size = hint(self.padded.strides[HEIGHT])
        self.row_bytes = self.row_size * self.padded.dtype.itemsize

    def _define(self, target: Target, number: int, part: RowKernel) -> Schedule | ProductEmitter:
        emitter: DepthwiseEmitter | ProductEmitter
        if number == 1:
            emitter = DepthwiseEmitter(target, schedule_depthwise(part.kernel, target, ()))
        else:
            emitter = ProductEmitter(target, schedule_product(part.kernel, target, (), threads=1))
        emitter.emit()
        self.function.module.adopt(emitter.function, f"part{number}")
        return emitter.schedule if isinstance(emitter, DepthwiseEmitter) else emitter

    @property
    def grid(self) -> list[Index]:
        return [self.chain.images, symbolic.ceiling(self.chain.parts[1].rows, self.chain.band)]

    @property
    def work(self) -> Index:
        rows = [code.work * part.rows for code, part in zip(self.codes, self.chain.parts)]
        return self.chain.images * symbolic.total(rows)

    def task(self, place: Sequence[Value]) -> None:
        chain, function, (self.image, band) = self.chain, self.function, place
        first = band * chain.band
        self.window = self.scratch(chain.capacity, self.row_size)
        for filtered in chain.between[1:]:
            self.pointers[filtered] = function.stack(self.element, hint(filtered.strides[HEIGHT]))
        self._clear(first.like(0), chain.capacity)  # The margins stay so.
        oldest, ready = Variable(first * chain.stride), Variable(first * chain.stride)
        with function.loop(first, first + self.part(chain.parts[1].rows, first, chain.band)) as row:
            top = row * chain.stride
            with function.when(top + chain.taps - oldest.get() > chain.capacity):
                kept, rows = self.window.at(top - oldest.get(), 0), ready.get() - top
                function.call(POINTER, "memmove", self.window.start, kept, rows * self.row_bytes)
                oldest.set(top)
            with function.loop(ready.get(), top + chain.taps) as missing:
                self._expand(missing, missing - oldest.get())
            ready.set(top + chain.taps)
            self.pointers[self.padded] = self.window.at(top - oldest.get(), 0)
            for number in range(1, len(chain.parts)):
                self._run(number, row)

    def _expand(self, row: Value, slot: Value) -> None:
        part = self.chain.parts[0]
        margin = part.span(self.padded).start
        for is_inside in self.function.either((row - margin).compare("ult", part.rows)):
            if is_inside:
                self.pointers[self.padded] = self.window.at(slot - margin, 0)
                self._run(0, row - margin)
            else:
                self._clear(slot, 1)

    def _clear(self, slot: Value, rows: int) -> None:
        zero, nbytes = self.function.constant(I32, 0), slot.like(rows * self.row_bytes)
        self.function.call(POINTER, "memset", self.window.at(slot, 0), zero, nbytes)

    def _run(self, number: int, row: Value) -> None:
        code, steps = self.codes[number], self.chain.parts[number].steps
        arguments = self.function.stack(I64, len(code.buffers))
        for at, buffer in enumerate(code.buffers):
            by_image, by_row = (0, 0) if buffer in self.chain.between else steps[buffer]
            distance = (self.image * by_image + row * by_row) * buffer.dtype.itemsize
            arguments.offset(at, I64).store(self.pointers[buffer].offset(distance))
        self.function.call(VOID, f"part{number}", arguments, row.like(0), self.index(code.tasks))
