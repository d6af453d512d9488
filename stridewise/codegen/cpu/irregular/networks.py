"""Sorting short rows with a network of comparisons, a row in each lane of a vector."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from stridewise.codegen.cpu import access
from stridewise.codegen.cpu.irregular.keys import (
    GREATEST,
    NAN_KEYS,
    Ranking,
    dimensions_of,
    widened,
)
from stridewise.codegen.cpu.llvm import I64, Value, Variable
from stridewise.codegen.cpu.target import Target
from stridewise.ir.loops import Call
from stridewise.ir.symbolic import Index, ceiling, hint

LONGEST_NETWORK = 32
MOST_KEPT = 16  # The best so far stay in registers.
INSERTIONS = 4096  # With more comparisons to a row, it is quicker to filter that row by itself.
FEWEST_ROWS = 4

# A key above its position in one integer, or if the key has 64 bits, the two apart. No two items
# of a row are equal, so any way of sorting them is stable.
Item = tuple[Value, ...]


def suits_networks(call: Call) -> bool:
    (batch, along), start = dimensions_of(call), call.operands[1]
    count = call.results[0].shape[call.kernel.attrs["dim"]]
    if not isinstance(count, int) or all(hint(each.size) < FEWEST_ROWS for each in batch):
        return False
    is_cheap = hint(along.size) * (count + 4) <= INSERTIONS or along.reads != 1
    is_top = start.value == 0 and not call.kernel.attrs["finds_nan"]
    return _is_short(along.size) or (is_top and count <= MOST_KEPT and is_cheap)


def _is_short(size: Index) -> bool:
    return isinstance(size, int) and size <= LONGEST_NETWORK


def comparators(size: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort."""
    for run in (1 << level for level in range((size - 1).bit_length())):
        for gap in (run >> level for level in range(run.bit_length())):
            for first in range(gap % run, size - gap, 2 * gap):
                lows = range(first, min(first + gap, size - gap))
                yield from ((x, x + gap) for x in lows if x // (2 * run) == (x + gap) // (2 * run))


def _in_order(a: Item, b: Item) -> tuple[Item, Item]:
    if len(a) == 1:
        return (a[0].at_most(b[0]),), (a[0].at_least(b[0]),)
    stays = (a[0] < b[0]) | (a[0].eq(b[0]) & (a[1] < b[1]))
    return tuple(map(stays.select, a, b)), tuple(map(stays.select, b, a))


class AcrossRows(Ranking):
    """LLVM drops the comparisons that no wanted rank depends on."""

    def __init__(self, target: Target, call: Call) -> None:
        super().__init__(target, call)
        self.batch.sort(key=lambda x: (min(hint(x.size), 2 * self.lanes), x.reads == 1))
        self.across = self.batch[-1]

    @property
    def grid(self) -> Sequence[Index]:
        return [*[each.size for each in self.batch[:-1]], ceiling(self.across.size, self.lanes)]

    def task(self, place: Sequence[Value]) -> None:
        top = place[-1] * self.lanes
        self.rows = self.part(self.across.size, top, self.lanes)
        source, result = self.row_at([*place[:-1], top])
        items = self._sorted(source) if _is_short(self.along.size) else self._best(source)
        self._write(result, [item[-1] if item[1:] else item[0] & 0xFFFFFFFF for item in items])

    def _sorted(self, source: Value) -> list[Item]:
        size, found = hint(self.along.size), dict[int, Item]()
        for first, width in self._squares(size):
            found = dict(enumerate(self._items(source, self.index(first), width), first)) | found
        items = [found[at] for at in range(size)]
        for low, high in comparators(size):
            items[low], items[high] = _in_order(items[low], items[high])
        wanted = self._wanted(items)
        for item in [found[at] for at in reversed(range(size)) if self.finds_nan]:
            is_nan = (item[0] if item[1:] else item[0] >> 32).eq(NAN_KEYS[self.key_type.bits])
            wanted = [tuple(map(is_nan.select, item, wanted[0]))]
        return wanted

    def _wanted(self, items: list[Item]) -> list[Item]:
        count, start = hint(self.count), self.start()
        if start.number is not None:
            return items[int(start.number) :][:count]

        def later(chosen: list[Item], rank: int) -> list[Item]:
            select = start.eq(rank).select
            return [tuple(map(select, new, old)) for new, old in zip(items[rank:], chosen)]

        return functools.reduce(later, range(1, len(items) - count + 1), items[:count])

    def _best(self, source: Value) -> list[Item]:
        """Each element sinks through the best so far."""
        function, size = self.function, self.index(self.along.size)
        worst, parts = self.zero.like(GREATEST), range(self.key_type.bits // 32)
        best = [[Variable(worst) for _ in parts] for _ in range(hint(self.count))]

        def insert(item: Item) -> None:
            for kept in best:
                better, item = _in_order(tuple(map(Variable.get, kept)), item)
                for variable, value in zip(kept, better):
                    variable.set(value)

        whole = size & -self.lanes
        with function.loop(0, whole, self.lanes) as first:
            for item in self._items(source, first, self.lanes):
                insert(item)
        with function.loop(whole, size) as first:
            insert(*self._items(source, first, 1))
        return [tuple(map(Variable.get, kept)) for kept in best]

    def _squares(self, size: int) -> list[tuple[int, int]]:
        """The start and width of each. The last overlaps the one before, and so needs no mask."""
        width = min(size, self.lanes)
        return [(min(first, size - width), width) for first in range(0, size, self.lanes)]

    def _items(self, source: Value, first: Value, width: int) -> list[Item]:
        """So many elements of each row."""
        type, (_, step, _) = self.stored.times(self.lanes), self.along
        source = source.offset(first * self.index(step), type)
        if step == 1 and width > 1:
            starts = self._row_starts(source, self.across.reads * type.bits // 8)
            mask = access.mask_for(self.index(width), self.lanes)
            columns = access.transposed([access.load(x, type, 1, mask) for x in starts])[:width]
        else:
            starts = [source.offset(self.index(step * at), type) for at in range(width)]
            stride, mask = self.stride(self.across.reads), access.mask_for(self.rows, self.lanes)
            columns = [access.load_strided(start, type, stride, mask) for start in starts]
        keys = [widened(self.keys(column)) for column in columns]
        if self.key_type == I64:
            return [(key, (first + at).splat(self.lanes)) for at, key in enumerate(keys)]
        return [(key << 32 | first + at,) for at, key in enumerate(keys)]

    def _write(self, result: Value, columns: list[Value]) -> None:
        if self.along.writes == 1:
            for first, width in self._squares(len(columns)):
                square = [columns[first + min(at, width - 1)] for at in range(self.lanes)]
                starts = self._row_starts(result.offset(first, I64), self.across.writes * 8)
                # Lanes past the last row may hold anything, so its own is written after them.
                for start, row in zip(starts[::-1], access.transposed(square)[::-1]):
                    start.store(row.shuffle(range(width)))
            return
        steps = self.function.vector(I64, range(self.lanes)) * self.index(self.across.writes)
        for at, column in enumerate(columns):
            start = result.offset(self.index(self.along.writes * at), I64)
            mask = access.mask_for(self.rows, self.lanes)
            if self.across.writes == 1:
                access.store(start, column, 1, mask, False)
            else:
                access.scatter(start.offset(steps, I64), column, mask)

    def _row_starts(self, first: Value, nbytes: Index) -> list[Value]:
        """Lanes past the last row repeat it."""
        rows = [self.index(lane) for lane in range(self.lanes)]
        if self.rows.number != self.lanes:
            rows = [row.at_most(self.rows - 1) for row in rows]
        return [first.offset(row * self.index(nbytes)) for row in rows]
