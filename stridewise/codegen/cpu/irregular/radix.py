"""A radix sort of int64 by some of their bits. For many words with short keys, it beats merging."""

from __future__ import annotations

from stridewise.codegen.cpu.llvm import I64, Value, Variable

DIGIT = 11  # Bits. The places that one pass writes to still fit in the cache.
LEVELS_PER_PASS = 4  # Of a merge sort, that cost as much.


def passes_for(key_bits: Value) -> Value:
    return (key_bits + (DIGIT - 1)) // DIGIT


def radix_sort(words: Value, spare: Value, count: Value, lowest: Value, key_bits: Value) -> Value:
    """Sort stably by so many bits from the `lowest` up. Returns the area that has the words."""
    function, passes = words.function, passes_for(key_bits)
    places, source, target = function.stack(I64, 1 << DIGIT), Variable(words), Variable(spare)
    with function.loop(0, passes) as number:
        bits = (key_bits + passes - 1) // passes
        old, new, digits = source.get(), target.get(), bits.like(1) << bits

        def advance(at: Value) -> tuple[Value, Value]:
            """A word, and its digit's counter before that goes up."""
            word = old.item(at, I64)
            counter = places.offset((word >> (lowest + number * bits)) & (digits - 1), I64)
            before = counter.load(I64)
            counter.store(before + 1)
            return word, before

        with function.loop(0, digits) as digit:
            places.offset(digit, I64).store(digit.like(0))
        with function.loop(0, count) as at:
            advance(at)
        _to_starts(places, digits)
        with function.loop(0, count) as at:
            word, place = advance(at)
            new.offset(place, I64).store(word)
        source.set(new)
        target.set(old)
    return source.get()


def _to_starts(counts: Value, length: Value) -> None:
    """Replace each count with the sum of those before it."""
    total = Variable(length.like(0))
    with counts.function.loop(0, length) as at:
        count = counts.item(at, I64)
        counts.offset(at, I64).store(total.get())
        total.set(total.get() + count)
