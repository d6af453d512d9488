"""Looking up in a short table by permuting its vectors, which is quicker than a gather."""

from __future__ import annotations

from stridewise.codegen.cpu import access
from stridewise.codegen.cpu.llvm import I32, Type, Value
from stridewise.codegen.cpu.target import Target

MOST_PERMUTES = 8
FEATURES = {256: "avx2", 512: "avx512f"}  # What permutes a vector of so many bits.


def longest_table(target: Target, type: Type) -> int:
    """For vectors of this type. It is 0 if the processor cannot permute them."""
    is_whole = type.bits == 32 and type.bits * type.lanes == target.vector_bits
    can_permute = target.vector_bits in FEATURES and target.has(FEATURES[target.vector_bits])
    return MOST_PERMUTES * _reach(target) if is_whole and can_permute else 0


def looked_up(table: Value, length: int, places: Value, type: Type) -> Value:
    """`table[places]`, for a table with so many elements in memory."""
    function, words, places = table.function, I32.times(type.lanes), places.cast("trunc", I32)
    reach = _reach(function.module.target)

    def vector(first: int) -> Value:
        if first >= length:
            return function.constant(words, 0)
        left = function.integer(length - first)
        mask = access.lanes_below(left, type.lanes) if length - first < type.lanes else None
        return access.load(table.offset(first, I32), words, 1, mask)

    def permuted(first: int) -> Value:
        if reach == type.lanes:
            return function.call(words, "llvm.x86.avx2.permd", vector(first), places)
        low, high = vector(first), vector(first + type.lanes)
        return function.call(words, "llvm.x86.avx512.vpermi2var.d.512", low, places, high)

    parts, bit = [permuted(first) for first in range(0, length, reach)], reach
    while parts[1:]:
        is_odd, bit = (places & bit).ne(0), 2 * bit
        parts = [*map(is_odd.select, parts[1::2], parts[::2]), *parts[len(parts) & -2 :]]
    return parts[0].reinterpreted(type)


def _reach(target: Target) -> int:
    """How many elements one instruction chooses from."""
    return 32 if target.vector_bits == 512 else 8
