"""The steps that the elementary functions share, for floats and doubles alike."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.codegen.cpu.llvm import Operand, Type, Value, fma
from stridewise.codegen.cpu.vector_math import coefficients


def by_precision(x: Value, single: float, double: float) -> float:
    return single if x.type.bits == 32 else double


def fraction_bits(x: Value) -> int:
    return 23 if x.type.bits == 32 else 52


def exponent_bias(x: Value) -> int:
    return 127 if x.type.bits == 32 else 1023


def fitted(name: str, x: Value) -> Sequence[float]:
    """Constants from tools/fit_polynomials.py, in the precision of `x`."""
    return (coefficients.SINGLE if x.type.bits == 32 else coefficients.DOUBLE)[name]


def bits_of(x: Value) -> Value:
    return x.cast("bitcast", Type(f"i{x.type.bits}"))


def from_bits(bits: Value) -> Value:
    return bits.cast("bitcast", Type("float" if bits.type.bits == 32 else "double"))


def polynomial(x: Value, terms: Sequence[Operand]) -> Value:
    """Horner's rule. The constant term comes first."""
    total = fma(x, terms[-1], terms[-2])
    for term in reversed(terms[:-2]):
        total = fma(x, total, term)
    return total


def odd_polynomial(x: Value, square: Value, terms: Sequence[float]) -> Value:
    """`x * polynomial(square, terms)` where the first term is 1, with one rounding fewer."""
    return fma(x * square, polynomial(square, terms[1:]), x)


def at_most(x: Value, limit: float) -> Value:
    """Keeps NaN, and is one instruction on x86."""
    return (x > limit).select(limit, x)


def at_least(x: Value, limit: float) -> Value:
    return (x < limit).select(limit, x)


def rounder(x: Value) -> float:
    """Adding this to a small number rounds it to an integer, held in the sum's lowest bits."""
    return 1.5 * (1 << fraction_bits(x))


def nearest(x: Value, factor: float, steps: int = 1, bias: int = 0) -> tuple[Value, Value]:
    """`x * factor`, rounded to a multiple of `1 / steps`.

    Also gives an integer whose low bits are `bias` plus the number of those steps.
    """
    shift = (rounder(x) + bias) / steps
    shifted = x + shift if factor == 1 else fma(x, factor, shift)
    return shifted - shift, bits_of(shifted)


def remainder(x: Value, count: Value, period: Sequence[float]) -> Value:
    """`x - count * sum(period)`. The period comes in parts, so that cancellation loses nothing."""
    for part in period:
        x = fma(count, -part, x)
    return x


def power_of_two(biased_exponent: Value) -> Value:
    """The float whose exponent field holds the low bits of an integer."""
    return from_bits(biased_exponent << fraction_bits(biased_exponent))
