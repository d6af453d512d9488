"""The microkernels for a right factor that is in panels already. See `algebra.packed`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from stridewise.codegen.cpu import operations
from stridewise.codegen.cpu.access import LINE_BYTES
from stridewise.codegen.cpu.llvm import F32, I16, I32, I64, Type, Value, fma
from stridewise.codegen.cpu.products import dot_instructions
from stridewise.codegen.cpu.products.factors import Block, Right, Rows, Tile
from stridewise.codegen.cpu.products.tiles import Sums
from stridewise.eager.core import dtypes
from stridewise.eager.ops.algebra.packed import PANEL, WORD_BYTES

UNROLLED = 32  # Elements of a group.


class Streams:
    """One tile's part of a packed matrix, or of its scales: a vector from each of some panels."""

    def __init__(
        self, base: Value, element: Type, steps: Value, columns: list[Value], lanes: int
    ) -> None:
        """Each panel has so many steps, of one element for each column."""
        self._type = element.times(lanes)
        self.step_bytes = PANEL * element.bits // 8
        self.starts = [
            base.offset((column & -PANEL) * steps + (column & PANEL - 1), element)
            for column in columns
        ]

    def skip(self, steps: Value) -> Streams:
        self.starts = [start.offset(steps * self.step_bytes) for start in self.starts]
        return self

    def at(self, step: Value) -> list[Value]:
        return [start.offset(step * self.step_bytes).load(self._type) for start in self.starts]

    def fetcher(self, share: Value, shares: int) -> Callable[[Value], None]:
        """What asks for a step ahead of its use. So many tiles take turns with the panels."""
        panels = self.starts[:: max(PANEL // self._type.lanes, 1)]
        count, chosen = -(-len(panels) // shares), []
        for first in range(count):
            start = panels[first]
            for turn, other in enumerate(panels[first + count :: count], 1):
                start = (share >= turn).select(other, start)
            chosen.append(start)

        def fetch(step: Value) -> None:
            for start in chosen:
                for line in range(0, self.step_bytes, LINE_BYTES):
                    start.offset(step * self.step_bytes + line).prefetch(level=2)

        return fetch


class Panels(Right):
    def prepare(self, block: Block) -> None:
        self.per_word, self.group = (self.factor.packing[x] for x in ("per_word", "group"))

    def products(self, rows: Rows, column: Value, share: Value, block: Block) -> Iterator[Tile]:
        schedule, frame = self.schedule, self.frame
        word, depth = self.element if self.per_word == 1 else I32, frame.index(schedule.sizes[2])
        following = block.start + schedule.block[2]
        is_last, shares = following >= depth, schedule.block[0] // schedule.tile[0]
        later = is_last.select(column + schedule.block[1], column), is_last.select(0, following)

        def reader(base: Value, element: Type, size: int) -> Callable[[Value], list[Value]]:
            """Each step covers `size` of the depth. It fetches the same step of the next block."""
            steps = depth // size
            now, then = (
                Streams(base, element, steps, self.columns(at), frame.lanes).skip(k // size)
                for at, k in ((column, block.start), later)
            )
            fetch = then.fetcher(share, shares)

            def read(k: Value) -> list[Value]:
                fetch(k)
                return now.at(k)

            return read

        self._words = reader(frame.pointers[self.factor.buffer], word, self.per_word)
        sums = Sums([[frame.zero] * (self.tile // frame.lanes)] * rows.height)
        if not self.group:
            self._add_floats(sums, rows, block)
        else:
            scales = reader(frame.pointers[self.factor.extras[0]], I16, self.group)
            add_group = self._add_integers if schedule.multiplies_words else self._add_decoded
            with self.function.loop(0, block.length // self.group) as group:
                add_group(sums, rows, group, lambda: list(map(_widened, scales(group))))
        yield sums.values()

    def columns(self, first: Value) -> list[Value]:
        """Where each vector starts. Past the edge, a tile computes the last one again."""
        frame, lanes = self.frame, self.frame.lanes
        start, last = (
            frame.index(self.factor.start),
            frame.index(self.schedule.sizes[1] - 1) & -lanes,
        )
        return [
            start + (self.first + first + at).at_most(last) for at in range(0, self.tile, lanes)
        ]

    def _add_floats(self, sums: Sums, rows: Rows, block: Block) -> None:
        with self.function.loop(0, block.length // self.per_word) as step:
            words, k = self._words(step), step * self.per_word
            if self.per_word == 1:
                sums.add(lambda row: rows.scalar(row, k), list(map(self._widened, words)))
            elif self.schedule.multiplies_words:
                sums.add(lambda row: rows.address(row, k).load(I32), words, dot_instructions.pairs)
            else:
                sums.add(
                    lambda row: rows.scalar(row, k), [(x << 16).reinterpreted(F32) for x in words]
                )
                high = [(x & -(1 << 16)).reinterpreted(F32) for x in words]
                sums.add(lambda row: rows.scalar(row, k + 1), high)

    def _add_decoded(
        self, sums: Sums, rows: Rows, group: Value, scales: Callable[[], list[Value]]
    ) -> None:
        """Codes become floats in registers."""
        steps, bits, factors = self.group // self.per_word, 32 // self.per_word, scales()
        offsets = [factor * -(1 << bits - 1) for factor in factors]
        with self.function.loop(group * steps, (group + 1) * steps) as step:
            words = self._words(step)
            for at in range(self.per_word):
                shift, k = at % WORD_BYTES * 8 + at // WORD_BYTES * bits, step * self.per_word + at
                codes = [
                    (x.binary("lshr", shift) & (1 << bits) - 1).cast("sitofp", F32) for x in words
                ]
                weights = list(map(fma, codes, factors, offsets))  # Both steps are exact.
                sums.add(lambda row: rows.scalar(row, k), weights)  # noqa: B023

    def _add_integers(
        self, sums: Sums, rows: Rows, group: Value, scales: Callable[[], list[Value]]
    ) -> None:
        """A group's products are added up exactly, and then scaled once."""
        frame, left, per_word = self.frame, self.schedule.left, self.per_word
        dots = dot_instructions.for_bytes(
            self.function.module.target, 32 // per_word, left.packing["least"]
        )
        codes, own_scales, own_sums = (frame.pointers[x] for x in (left.buffer, *left.extras))
        starts = [rows.address(row, group * self.group) for row in range(len(sums.rows))]
        places = [
            (x.cast("ptrtoint", I64) - codes.cast("ptrtoint", I64)) // self.group for x in starts
        ]
        corrections = [dots.start(own_sums.item(x, I32).splat(frame.lanes)) for x in places]
        totals, run = (
            Sums([[x] * len(sums.rows[0]) for x in corrections]),
            math.gcd(self.group, UNROLLED),
        )

        def quad(addresses: list[Value], row: int) -> Any:
            return dots.inputs(addresses[row].load(I32).splat(frame.lanes))

        with self.function.loop(0, self.group, run) as first:
            step = group * (self.group // per_word) + first // per_word
            for partial in dots.run(totals):
                for at in self._steps(run // per_word, rows):
                    words = self._words(step + at)
                    for half in range(per_word // WORD_BYTES):
                        quads = [dots.weights(word, half) for word in words]
                        k = first + at * per_word + half * WORD_BYTES
                        inputs = [x.offset(k) for x in starts]
                        partial.add(functools.partial(quad, inputs), quads, dots.add)
        factors = scales()
        for place, outer, inner in zip(places, sums.rows, totals.values()):
            scale = own_scales.item(place, F32)
            for total, exact, factor in zip(outer, inner, factors):
                total.set(fma(exact.cast("sitofp", F32), factor * scale, total.get()))

    def _steps(self, count: int, rows: Rows) -> Iterator[int | Value]:
        """LLVM takes unrolled steps row by row, and so needs registers for all their weights."""
        if self.function.module.target.registers > 16 or rows.height == 1:
            yield from range(count)
            return
        with self.function.loop(0, count) as at:
            yield at


def _widened(scales: Value) -> Value:
    return operations.convert(scales, dtypes.bfloat16, dtypes.float32)
