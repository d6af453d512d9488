"""Adding several products into each 32-bit lane at once, with the best that a processor has.

In each lane, the weights are four unsigned codes and the inputs four signed ones. All the ways
give the exact sum of their products, with the weights' offset taken out.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stridewise.codegen.cpu.llvm import I8, I16, I32, Type, Value
from stridewise.codegen.cpu.products.tiles import Sums
from stridewise.codegen.cpu.target import Target

# By the vector's bits: what the processor needs, and the names of `vpmaddubsw` and `vpmaddwd`.
X86 = {
    128: ("ssse3", "ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    256: ("avx2", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    512: ("avx512bw", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}


def pairs(inputs: Value, weights: Value, total: Value) -> Value:
    """Two bfloat16 products in each lane. It takes subnormal numbers for zero."""
    halves = [x.splat(total.type.lanes).reinterpreted(Type("bfloat")) for x in (weights, inputs)]
    return total.function.call(total.type, "llvm.x86.avx512bf16.dpbf16ps.512", total, *halves)


def for_bytes(target: Target, bits: int, least_input: int) -> Portable:
    width = target.vector_bits
    if width == 128 and target.has("dotprod"):
        return Arm(width, bits)
    has_vnni = target.has("avx512vnni") or (target.has("avxvnni") and width < 512)
    if has_vnni:
        return Vnni(width, bits)
    if not target.has(X86[width][0]):
        return Portable(width, bits)
    if bits == 4:
        return SmallProducts(width, bits)
    return Signs(width, bits) if least_input > -128 and width < 512 else Widening(width, bits)


class Portable:
    """One byte at a time."""

    is_offset = True  # Whether its sums include the weights' offset.

    def __init__(self, width: int, bits: int) -> None:
        self.width, self.bits = width, bits

    def start(self, negated_inputs: Value) -> Value:
        """What a group's sum starts from, given that of its inputs."""
        return negated_inputs << self.bits - 1 if self.is_offset else negated_inputs.like(0)

    def run(self, totals: Sums) -> Iterator[Sums]:
        """Yields what to add up to eight steps into."""
        yield totals

    def weights(self, words: Value, half: int) -> Any:
        return words if self.bits == 8 else words.binary("lshr", 4 * half) & 0x0F0F0F0F

    def inputs(self, words: Value) -> Any:
        return words

    def add(self, inputs: Any, weights: Any, total: Value) -> Value:
        for shift in range(0, 32, 8):
            total = total + (weights >> shift & 255) * (inputs << 24 - shift >> 24)
        return total

    def _bytes_to_pairs(self, unsigned: Value, signed: Value) -> Value:
        """Neighbouring products added in 16 bits, which saturate."""
        return _x86(X86[self.width][1], I16, unsigned.reinterpreted(I8), signed.reinterpreted(I8))

    def _pairs_to_lanes(self, a: Value, b: Value) -> Value:
        return _x86(X86[self.width][2], I32, a, b)


class Vnni(Portable):
    def add(self, inputs: Value, weights: Value, total: Value) -> Value:
        operands = total, weights.reinterpreted(I8), inputs.reinterpreted(I8)
        return _x86(f"avx512.vpdpbusd.{self.width}", I32, *operands)


class Arm(Portable):
    """`sdot` takes signed weights. Small codes can pass for such as they are."""

    def __init__(self, width: int, bits: int) -> None:
        super().__init__(width, bits)
        self.is_offset = bits < 8

    def weights(self, words: Value, half: int) -> Value:
        return words ^ 0x80808080 if self.bits == 8 else super().weights(words, half)

    def add(self, inputs: Value, weights: Value, total: Value) -> Value:
        operands = total, weights.reinterpreted(I8), inputs.reinterpreted(I8)
        return total.function.call(total.type, "llvm.aarch64.neon.sdot.v4i32.v16i8", *operands)


class SmallProducts(Portable):
    """Sixteen products of a 4-bit code and a byte fit in 16 bits."""

    def run(self, totals: Sums) -> Iterator[Sums]:
        zero = totals.rows[0][0].get().function.constant(I16.times(self.width // 16), 0)
        partial = Sums([[zero] * len(row) for row in totals.rows])
        yield partial
        for row, values in zip(totals.rows, partial.values()):
            for total, value in zip(row, values):
                total.set(total.get() + self._pairs_to_lanes(value, zero.like(1)))

    def add(self, inputs: Value, weights: Value, total: Value) -> Value:
        return total + self._bytes_to_pairs(weights, inputs)


class Signs(Portable):
    """With each weight's sign moved to its input, two products cannot saturate."""

    is_offset = False

    def weights(self, words: Value, half: int) -> tuple[Value, Value]:
        signed = (words ^ 0x80808080).reinterpreted(I8)
        return signed, (signed < 0).select(-signed, signed)

    def add(self, inputs: Value, weights: tuple[Value, Value], total: Value) -> Value:
        signed, magnitudes = weights
        name = "avx2.psign.b" if self.width == 256 else "ssse3.psign.b.128"
        sums = self._bytes_to_pairs(magnitudes, _x86(name, I8, inputs.reinterpreted(I8), signed))
        return total + self._pairs_to_lanes(sums, sums.like(1))


class Widening(Portable):
    """The even bytes and the odd ones, each in 16 bits."""

    def weights(self, words: Value, half: int) -> tuple[Value, Value]:
        halves = words.reinterpreted(I16)
        return halves & 255, halves.binary("lshr", 8)

    def inputs(self, words: Value) -> tuple[Value, Value]:
        halves = words.reinterpreted(I16)
        return halves << 8 >> 8, halves >> 8

    def add(self, inputs: Any, weights: Any, total: Value) -> Value:
        return sum(map(self._pairs_to_lanes, inputs, weights), total)


def _x86(name: str, element: Type, *operands: Value) -> Value:
    first = operands[0]
    result = element.times(first.type.bits * first.type.lanes // element.bits)
    return first.function.call(result, f"llvm.x86.{name}", *operands)
