"""Fast Fourier transforms of the columns of matrices: see `capture/compile/fourier.py`.

The stages decimate in frequency, in place. So the result is in digit-reversed order, which a
table undoes as it is stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.codegen.cpu import access
from stridewise.codegen.cpu.batched.butterflies import Point, butterfly
from stridewise.codegen.cpu.frame import Frame
from stridewise.codegen.cpu.llvm import I32, I64, Value
from stridewise.codegen.cpu.target import Target
from stridewise.codegen.cpu.vector_math import FUNCTIONS
from stridewise.ir.loops import Buffer, Call
from stridewise.ir.symbolic import Index, ceiling

# From a point of the lines, and a part, to its vector's address.
Slot = Callable[[Value, int], Value]


class Lines(NamedTuple):
    """A task's lines in memory: of real parts, of imaginary parts, or of both in turns."""

    start: Value
    along: Index
    across: Index
    parts: range


def radices(length: int) -> list[int]:
    found = []
    for radix in (8, 4, *range(2, length + 1)):
        # Two stages of 4 are quicker than one of 8 and one of 2.
        while length % radix == 0 and not (radix == 8 and length % 32 == 16):
            found.append(radix)
            length //= radix
    return found


class Transforms(Frame):
    """A task is a vector of neighbouring lines, of one matrix."""

    def __init__(self, target: Target, call: Call) -> None:
        super().__init__(target, call.buffers, call.symbols, call.operands[0].dtype)
        self.call, attrs = call, call.kernel.attrs
        self.batch, _, self.lines = call.operands[0].shape
        self.length: int = attrs["length"]
        self.sign, self.scale = attrs["sign"], attrs["scale"]
        self.whole = attrs["whole"]  # The length of the transform that this is the first half of.
        self.points = self.scratch(2 * self.length, self.lanes)
        roots = np.exp(self.sign * 2j * np.pi * np.arange(self.length) / self.length).view(float)
        self._roots = self.function.module.table(self.function, "roots", self.element, [*roots])
        places = np.arange(self.length).reshape(radices(self.length)).T.ravel()
        self._places = self.function.module.table(self.function, "places", I32, [*places])

    @property
    def grid(self) -> list[Index]:
        return [self.batch, ceiling(self.lines, self.lanes)]

    @property
    def work(self) -> Index:
        return self.tasks * (self.lanes * self.length * (4 * self.length.bit_length() + 16))

    def task(self, place: Sequence[Value]) -> None:
        self.matrix, self.first = place[0], place[1] * self.lanes
        self.count = self.part(self.lines, self.first, self.lanes)
        self.mask = access.mask_for(self.count, self.lanes)
        for lines in self._sources():
            self._move(lines, is_load=True)
        span = self.length
        for radix in radices(self.length):
            self._stage(span, radix)
            span //= radix
        if self.whole:
            self._twiddle()
        for lines in self._destinations():
            self._move(lines, is_load=False)

    def _lines(
        self, buffer: Buffer, strides: Sequence[Index], offset: Index, parts: range
    ) -> Lines:
        between, along, across = strides[:3]
        start = self.matrix * self.index(between) + self.first * self.index(across)
        pointer = self.pointers[buffer].offset(start + self.index(offset), self.element)
        return Lines(pointer, along, across, parts)

    def _sources(self) -> Iterator[Lines]:
        """A part that is a constant is filled in here."""
        real, imag = self.call.operands
        are_pairs = real.strides == imag.strides and imag.offset - real.offset == 1
        if real.buffer and real.buffer is imag.buffer and are_pairs and 2 in real.strides[1:]:
            yield self._lines(real.buffer, real.strides, real.offset, range(2))
            return
        for part, each in enumerate(self.call.operands):
            if each.buffer:
                yield self._lines(each.buffer, each.strides, each.offset, range(part, part + 1))
            else:
                with self.function.loop(0, self.length) as n:
                    self._slot(n, part).store(self.zero.like(each.value))

    def _destinations(self) -> list[Lines]:
        (buffer,) = self.call.results.values()
        attrs, points = self.call.kernel.attrs, self.length * self.lines
        strides = (points, 1, self.length) if attrs["by_rows"] else (points, self.lines, 1)
        if attrs["in_pairs"]:
            return [self._lines(buffer, [2 * stride for stride in strides], 0, range(2))]
        plane = self.batch * points
        return [self._lines(buffer, strides, plane * x, range(x, x + 1)) for x in range(2)]

    def _slot(self, n: Value, part: int) -> Value:
        return self.points.at(n * 2 + part, 0)

    def _get(self, n: Value) -> Point:
        return Point(*[self._slot(n, part).load(self.zero.type) for part in range(2)])

    def _set(self, n: Value, point: Point) -> None:
        for part, value in enumerate(point):
            self._slot(n, part).store(value)

    def _stage(self, span: int, radix: int) -> None:
        """Each run of `span` points becomes `radix` runs, which later stages transform."""
        function, step = self.function, span // radix
        with function.loop(0, self.length, span) as start, function.loop(0, step) as j:
            places = [start + j + at * step for at in range(radix)]
            results = butterfly(list(map(self._get, places)), self.sign)
            for k, (place, point) in enumerate(zip(places, results)):
                is_turned = k and step > 1
                self._set(place, point.times(*self._root(j * k, span)) if is_turned else point)

    def _root(self, power: Value, order: int) -> list[Value]:
        """The parts of a power of a root of unity."""
        table = self._roots.offset(power * (2 * self.length // order), self.element)
        return [table.item(part, self.element) for part in range(2)]

    def _place_of(self, frequency: Value) -> Value:
        return self._places.item(frequency, I32).cast("zext", I64)

    def _twiddle(self) -> None:
        """Turn frequency `k` of line `n` by `k * n / whole`. Two short tables give all of these."""
        function, fine = self.function, math.isqrt(self.length)
        table, numbers = self.scratch(2 * fine, self.lanes), function.vector(I32, range(self.lanes))
        lines = numbers + self.first.cast("trunc", I32)

        def turn(k: Value) -> list[Value]:
            steps = lines * k.cast("trunc", I32)
            steps = (steps > self.whole // 2).select(steps - self.whole, steps)
            angle = steps.cast("sitofp", self.element) * (self.sign * math.tau / self.whole)
            return [FUNCTIONS[name](angle) for name in ("cos", "sin")]

        with function.loop(0, fine) as k:
            for part, value in enumerate(turn(k)):
                table.at(k * 2 + part, 0).store(value)
        with function.loop(0, self.length, fine) as start:
            coarse = turn(start)
            with function.loop(0, (self.length - start).at_most(fine)) as k:
                factor = [table.at(k * 2 + part, 0).load(self.zero.type) for part in range(2)]
                place = self._place_of(start + k)
                self._set(place, self._get(place).times(*Point(*factor).times(*coarse)))

    def _move(self, lines: Lines, is_load: bool) -> None:
        """Between memory and the stack, in the way that suits the strides."""

        def slot(n: Value, part: int) -> Value:
            return self._slot(n if is_load else self._place_of(n), part)

        if lines.across == len(lines.parts):
            self._move_columns(lines, slot, is_load)
        elif lines.along == len(lines.parts):
            self._move_rows(lines, slot, is_load)
        else:
            self._move_elements(lines, slot, is_load)

    def _result(self, slot: Value) -> Value:
        value = slot.load(self.zero.type)
        return value if self.scale == 1 else value * self.scale

    def _move_columns(self, lines: Lines, slot: Slot, is_load: bool) -> None:
        fields = len(lines.parts)
        with self.function.loop(0, self.length) as n:
            start = lines.start.offset(n * self.index(lines.along), self.element)
            slots = [slot(n, part) for part in lines.parts]
            if not is_load:
                access.store_fields(start, list(map(self._result, slots)), self.mask)
                return
            values = access.load_fields(start, self.zero.type, fields, fields - 1, self.mask)
            for each, value in zip(slots, values):
                each.store(value)

    def _move_rows(self, lines: Lines, slot: Slot, is_load: bool) -> None:
        """In squares, of which the last overlaps another. Spare lanes take the last line."""
        function, lanes, fields = self.function, self.lanes, len(lines.parts)
        reals, across = self.length * fields, self.index(lines.across)
        width = min(lanes, reals)
        mask = access.mask_for(function.integer(width), lanes)
        steps = [function.integer(lane).at_most(self.count - 1) * across for lane in range(lanes)]
        with function.loop(0, self.length, width // fields) as unclipped:
            n = unclipped.at_most(self.length - width // fields)
            starts = [lines.start.offset(step + n * fields, self.element) for step in steps]
            slots = [slot(n + at // fields, lines.parts[at % fields]) for at in range(width)]
            if is_load:
                rows = [access.load(start, self.zero.type, 1, mask) for start in starts]
                for each, value in zip(slots, access.transposed(rows)):
                    each.store(value)
            else:
                columns = [*map(self._result, slots), *[self.zero] * (lanes - width)]
                # Backwards, so that the last line's own lane overwrites the spare ones.
                for start, value in reversed([*zip(starts, access.transposed(columns))]):
                    access.store(start, value, 1, mask, False)

    def _move_elements(self, lines: Lines, slot: Slot, is_load: bool) -> None:
        with self.function.loop(0, self.length) as n:
            numbers = self.function.vector(I64, range(self.lanes))
            steps = numbers * self.index(lines.across) + n * self.index(lines.along)
            for field, part in enumerate(lines.parts):
                pointers = lines.start.offset(steps + field, self.element)
                if is_load:
                    slot(n, part).store(access.gather(pointers, self.zero.type, self.mask))
                else:
                    access.scatter(pointers, self._result(slot(n, part)), self.mask)
