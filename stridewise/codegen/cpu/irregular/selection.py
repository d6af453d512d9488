"""Sorting a long row, or only those of its elements that can have the wanted ranks.

A few passes over the keys find two that enclose those ranks. The elements between them are packed,
each key above its position, so that a plain sort of integers is stable and yields the positions.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stridewise.codegen.cpu import access
from stridewise.codegen.cpu.irregular.compaction import GROUP, PositionList
from stridewise.codegen.cpu.irregular.keys import NAN_KEYS, Ranking, dimensions_of, widened
from stridewise.codegen.cpu.irregular.merging import PADDING, merge_sort
from stridewise.codegen.cpu.irregular.radix import LEVELS_PER_PASS, passes_for, radix_sort
from stridewise.codegen.cpu.llvm import I1, I64, Value, Variable
from stridewise.codegen.cpu.target import Target
from stridewise.eager.core import dtypes
from stridewise.ir import symbolic
from stridewise.ir.loops import Buffer, Call
from stridewise.ir.symbolic import Index, ceiling, hint

AREAS = 3  # Two for the merge sort, and one for the candidates.
TASKS_PER_THREAD = 4
FOLDED = 4  # So many vectors of keys share a test.
FEW = 32  # So few candidates are quicker to sort than to narrow down.
LONG = 2048  # From so many on, a radix sort may be the quicker.
LEAST_SHARE, MOST_SHARES = 8192, 8  # Each task reads the whole row, and has room for it.
SAMPLES = 1024

# Yields inside loops over some elements: a number among them, keys, positions and a mask.
Vectors = Iterator[tuple[Value, Value, Value, Value | None]]
Elements = Callable[[], Vectors]


class Bracket(NamedTuple):
    """The keys from `low` to `high`, and how many of a row's are below those."""

    low: Value
    high: Value
    below: Value


class RowByRow(Ranking):
    """Where rows are too few for the threads, each task sorts a *share* of a row's keys."""

    def __init__(self, target: Target, call: Call, threads: int) -> None:
        (batch, along), dim = dimensions_of(call), call.kernel.attrs["dim"]
        rows = symbolic.product([each.size for each in batch])
        self.is_whole = call.results[0].shape[dim] == along.size
        most_shares = min(hint(along.size) // LEAST_SHARE, MOST_SHARES) if self.is_whole else 1
        self.shares = max(min(threads // hint(rows), most_shares), 1)
        self.jobs, self.room = rows * self.shares, (ceiling(along.size, PADDING) + 2) * PADDING
        self.parts = min(hint(self.jobs), TASKS_PER_THREAD * threads)
        self.workspace = Buffer((self.parts * AREAS * self.room,), dtypes.int64, (1,))
        super().__init__(target, call, [self.workspace])
        self.width = max(target.vector_bits // self.key_type.bits, GROUP)  # Of a vector of keys.
        self.greatest = self.function.constant(self.key_type, 2 ** (self.key_type.bits - 1) - 1)
        self.least = self.greatest.like(-(2 ** (self.key_type.bits - 1)))

    @property
    def grid(self) -> Sequence[Index]:
        return [self.parts]

    def task(self, place: Sequence[Value]) -> None:
        # The tasks of one call run in turn, so they share the first one's memory, in the cache.
        first, room = self.function.parameters[1] * AREAS, self.index(self.room)
        self.words, self.spare, self.candidates = [
            self.pointers[self.workspace].offset((first + at) * room, I64) for at in range(AREAS)
        ]
        self.size = self.index(self.along.size)
        ends = [(place[0] + step) * self.index(self.jobs) // self.parts for step in (0, 1)]
        with self.function.loop(ends[0], ends[1]) as job:
            *row, share = self.digits(job, [*[each.size for each in self.batch], self.shares])
            self.row, result = self.row_at(row)
            if self.shares > 1:
                self._sort_share(result, share)
            elif self.is_whole:
                self._write(result, self._sorted(self._every_element, self.size), self.size)
            else:
                self._select(result)

    def _select(self, result: Value) -> None:
        start, wanted = self.start(), self.index(self.count)
        is_single = self.finds_nan or (self.count == 1 and start.number != 0)
        bracket = self._by_bisection(start) if is_single else self._by_groups(start)
        skipped = start - bracket.below
        count = self._filter(bracket, skipped + wanted)
        words = self._sorted(functools.partial(self._every_candidate, count), count)
        self._write(result, words.offset(skipped, I64), wanted)

    def _sort_share(self, result: Value, share: Value) -> None:
        """Every task takes the same sample of the row, so their shares meet."""
        function, samples = self.function, self.size.at_most(SAMPLES)
        with function.loop(0, samples) as at:
            self.words.offset(at, I64).store(widened(self._keys_of(at * (self.size // samples))))
        ranked = merge_sort(self.words, self.spare, samples)
        low, end = [
            self._narrowed(ranked.item((share + x) * samples // self.shares, I64)) for x in (0, 1)
        ]
        low, is_last = share.eq(0).select(self.least, low), share.eq(self.shares - 1)
        with function.when(is_last | (low < end)):
            below = Variable(function.constant(I64.times(self.width), 0))
            for _, keys, _, mask in self._every_element():
                is_below = keys < low if mask is None else (keys < low) & mask
                below.set(is_below.select(below.get() + 1, below.get()))
            high = is_last.select(self.greatest, end - 1)
            bracket = Bracket(low, high, below.get().folded(operator.add))
            count = self._filter(bracket, self.size + 1)
            words = self._sorted(functools.partial(self._every_candidate, count), count)
            first = result.offset(bracket.below * self.index(self.along.writes), I64)
            # Another thread may have changed the row between the two passes.
            self._write(first, words, count.at_most(self.size - bracket.below))

    def _keys_at(self, at: Value, mask: Value | None = None) -> Value:
        stride, type = self.stride(self.along.reads), self.stored.times(self.width)
        start = self.row.offset(at * stride, type)
        return self.keys(access.load_strided(start, type, stride, mask))

    def _every_element(self) -> Vectors:
        for at, mask in access.whole_and_rest(self.size, self.width):
            positions = at + self.function.vector(I64, range(self.width))
            yield at, self._keys_at(at, mask), positions, mask

    def _every_candidate(self, count: Value) -> Vectors:
        with self.function.loop(0, count, GROUP) as at:
            mask = access.lanes_below(count - at, GROUP)
            positions = self.candidates.offset(at, I64).load(I64.times(GROUP))
            yield at, self._keys_of(positions, mask), positions, mask

    def _keys_of(self, positions: Value, mask: Value | None = None) -> Value:
        places = self.row.offset(positions * self.index(self.along.reads), self.stored)
        if positions.type.lanes == 1:
            return self.keys(places.load(self.stored))
        return self.keys(access.gather(places, self.stored.times(positions.type.lanes), mask))

    def _extremes(self, elements: Elements, lanes: int) -> tuple[Value, Value]:
        low, high = Variable(self.greatest.splat(lanes)), Variable(self.least.splat(lanes))
        for _, keys, _, mask in elements():
            for variable, pick in ((low, Value.at_most), (high, Value.at_least)):
                extreme = pick(variable.get(), keys)
                variable.set(extreme if mask is None else mask.select(extreme, variable.get()))
        return low.get().folded(Value.at_most), high.get().folded(Value.at_least)

    def _by_groups(self, start: Value) -> Bracket:
        """If the least keys of k groups are at most some key, then so are the row's least k."""
        function, width, wanted = self.function, self.width, start + self.index(self.count)
        groups, high = (2 * wanted + (FEW - 1)) & -FEW, Variable(self.greatest)
        type = self.key_type.times(width)
        with function.when(groups * FOLDED <= self.size):
            with function.loop(0, groups, width) as at:
                self.spare.offset(at, type).store(self.greatest.splat(width))
            group = Variable(self.index(0))
            with function.loop(0, self.size & -(FOLDED * width), FOLDED * width) as at:
                least, following = self.spare.offset(group.get(), type), group.get() + width
                keys = [self._keys_at(at + number * width) for number in range(FOLDED)]
                least.store(functools.reduce(Value.at_most, [*keys, least.load(type)]))
                group.set(following.eq(groups).select(0, following))
            with function.loop(0, groups, width) as at:
                self.words.offset(at, I64).store(widened(self.spare.item(at, type)))
            ranked = merge_sort(self.words, self.spare, groups)
            high.set(self._narrowed(ranked.item(wanted - 1, I64)))
        return Bracket(self.least, high.get(), self.index(0))

    def _by_bisection(self, rank: Value) -> Bracket:
        """Halve the range of keys until few are in it. Each step only counts."""
        function, type = self.function, self.key_type.times(self.width)

        def kept() -> Vectors:
            for at, keys, positions, mask in self._every_element():
                self.spare.offset(at, type).store(keys)
                yield at, keys, positions, mask

        low, high = map(Variable, self._extremes(kept, self.width))
        self.spare.offset(self.size, type).store(self.greatest.splat(FOLDED * self.width))
        below, up_to = Variable(self.index(0)), Variable(self.size)
        if self.finds_nan:  # Then the first of the greatest keys is taken to have the rank.
            with function.when(high.get().eq(NAN_KEYS[self.key_type.bits])):
                low.set(high.get())
                below.set(rank)
        with function.forever() as done:
            function.require((up_to.get() - below.get() > FEW) & (low.get() < high.get()), done)
            middle = low.get() + (high.get() - low.get()).binary("lshr", 1)
            count = self._count_up_to(middle)
            for is_lower in function.either(count > rank):
                (high if is_lower else low).set(middle if is_lower else middle + 1)
                (up_to if is_lower else below).set(count)
        return Bracket(low.get(), high.get(), below.get())

    def _count_up_to(self, key: Value) -> Value:
        type = self.key_type.times(FOLDED * self.width)
        counts = Variable(self.function.constant(type, 0))
        with self.function.loop(0, self.size, type.lanes) as at:
            is_counted = self.spare.item(at, type) <= key
            counts.set(is_counted.select(counts.get() + 1, counts.get()))
        return widened(counts.get().folded(operator.add))

    def _filter(self, bracket: Bracket, needed: Value) -> Value:
        """List the positions of the keys in a bracket, and return how many they are."""
        function, width, found = self.function, self.width, PositionList(self.candidates)
        high, whole = Variable(bracket.high), self.size & -(FOLDED * width)

        def inside(keys: Value) -> Value:
            return (keys >= bracket.low) & (keys <= high.get())

        with function.loop(0, whole, FOLDED * width) as at:
            starts = [at + number * width for number in range(FOLDED)]
            chosen = [inside(self._keys_at(start)) for start in starts]
            with function.when(functools.reduce(operator.or_, chosen).any()):
                for condition, start in zip(chosen, starts):
                    found.extend(condition, start)
                # Once there are enough, one that ties with the greatest comes too late.
                high.set((found.count >= needed).select(bracket.high - 1, bracket.high))
        with function.loop(whole, self.size, width) as at:
            mask = access.lanes_below(self.size - at, width)
            found.extend(inside(self._keys_at(at, mask)) & mask, at)
        return found.count

    def _sorted(self, elements: Elements, count: Value) -> Value:
        """Words in the order of the elements, with their positions in the lowest bits."""
        bits, is_long = self._position_bits(), hint(self.count) >= LONG
        if self.key_type != I64 and not is_long:
            for at, keys, positions, _ in elements():
                self.words.offset(at, I64).store(widened(keys) << bits | positions)
            return merge_sort(self.words, self.spare, count)
        # Keys count from the least. If even so they do not fit, their last bits must wait.
        is_listed = self.shares > 1 or not self.is_whole
        low, high = map(widened, self._extremes(elements, GROUP if is_listed else self.width))
        key_bits = _bit_length(high - low)
        dropped = (key_bits + bits - 63).at_least(0)
        for at, keys, positions, _ in elements():
            kept = (widened(keys) - low).binary("lshr", dropped)
            self.words.offset(at, I64).store(kept << bits | positions)
        words = self._sorted_words(count, key_bits - dropped if is_long else None)
        if self.key_type == I64:
            last_bits = (dropped.like(1) << dropped) - 1
            with self.function.when(dropped > 0):
                self._settle_runs(words, count, lambda keys: (keys - low) & last_bits)
        return words

    def _sorted_words(self, count: Value, key_bits: Value | None) -> Value:
        areas = self.words, self.spare
        if key_bits is None:
            return merge_sort(*areas, count)
        words, levels = Variable(self.words), _bit_length(count) - 4
        for by_digits in self.function.either(passes_for(key_bits) * LEVELS_PER_PASS <= levels):
            if by_digits:
                words.set(radix_sort(*areas, count, self._position_bits(), key_bits))
            else:
                words.set(merge_sort(*areas, count))
        return words.get()

    def _settle_runs(self, words: Value, count: Value, last_bits: Callable[[Value], Value]) -> None:
        """Sort each run of words that differ only in their positions, by the rest of their keys."""
        function, bits, first = self.function, self._position_bits(), Variable(self.index(0))
        free = words.eq(self.words).select(self.spare, self.words)

        def word(memory: Value, at: Value) -> Value:
            return memory.item(at, I64)

        with function.loop(1, count + 1) as end:
            differs = ((word(words, end) ^ word(words, end - 1)) >> bits).ne(0)
            with function.when(differs | end.eq(count)):
                run, length = words.offset(first.get(), I64), end - first.get()
                first.set(end)
                with function.when(length > 1, rarely=True):
                    with function.loop(0, length) as at:
                        position = self._position_in(word(run, at))
                        key = last_bits(self._keys_of(position))
                        free.offset(at, I64).store(key << bits | position)
                    settled = merge_sort(free, self.candidates, length)
                    with function.loop(0, length) as at:
                        run.offset(at, I64).store(word(settled, at))

    def _write(self, result: Value, words: Value, count: Value) -> None:
        stride = self.along.writes
        if stride == 1:
            for at, mask in access.whole_and_rest(count, self.lanes):
                positions = self._position_in(words.offset(at, I64).load(self.zero.type))
                access.store(result.offset(at, I64), positions, 1, mask, False)
            return
        with self.function.loop(0, count) as at:
            position = self._position_in(words.item(at, I64))
            result.offset(at * self.index(stride), I64).store(position)

    def _position_bits(self) -> Value:
        return _bit_length(self.size) if self.key_type == I64 else self.index(31)

    def _position_in(self, words: Value) -> Value:
        return words & (self.index(1) << self._position_bits()) - 1

    def _narrowed(self, key: Value) -> Value:
        return key if self.key_type == I64 else key.cast("trunc", self.key_type)


def _bit_length(number: Value) -> Value:
    function = number.function
    return 64 - function.call(I64, "llvm.ctlz.i64", number, function.constant(I1, False))
