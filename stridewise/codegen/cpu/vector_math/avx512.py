"""Instructions of AVX-512 that take floats apart, and look up tables held in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stridewise.codegen.cpu.llvm import I32, Type, Value

_CURRENT_ROUNDING = 4


def is_available(x: Value) -> bool:
    target = x.function.module.target
    return target.vector_bits == 512 and target.has("avx512f")


def in_whole_registers(function: Callable[[Value], Value], x: Value) -> Value:
    """Apply a function, padding or splitting `x` into the 512 bits that this module needs."""
    lanes, whole = x.type.lanes, 512 // x.type.bits
    if lanes == whole or not is_available(x):
        return function(x)
    if lanes < whole:
        padded = x.splat(whole) if lanes == 1 else x.shuffle([*range(lanes)] * (whole // lanes))
        return function(padded).shuffle(range(lanes))
    halves = range(lanes // 2), range(lanes // 2, lanes)
    low, high = (in_whole_registers(function, x.shuffle(half)) for half in halves)
    return low.shuffle(range(lanes), high)


def table_size(x: Value) -> int:
    """How many entries fit in the two registers that `look_up` reads."""
    return 2 * x.type.lanes


def look_up(table: Sequence[float], index: Value, like: Value) -> Value:
    """`table[index % len(table)]`."""
    function, type = like.function, like.type
    low = function.vector(type, table[: type.lanes])
    high = function.vector(type, table[type.lanes :])
    return function.call(type, _intrinsic("vpermi2var", like), low, index, high)


def scale(x: Value, exponent: Value) -> Value:
    """`x * 2 ** floor(exponent)`. An infinite exponent decides the result even if `x` is NaN."""
    return _unmasked("scalef", x, exponent)


def exponent(x: Value) -> Value:
    """`floor(log2(abs(x)))`, for zeros, subnormals and infinities too."""
    return _unmasked("getexp", x)


def mantissa(x: Value) -> Value:
    """`x` scaled by a power of two into [0.75, 1.5); 1 for zero and infinity, NaN if negative."""
    return _unmasked("getmant", x, x.function.constant(I32, 0b1111))


def rough_rsqrt(x: Value) -> Value:
    """`1 / sqrt(x)` to 14 bits."""
    return x.function.call(x.type, _intrinsic("rsqrt14", x), x, x, _every_lane(x))


def _intrinsic(name: str, x: Value) -> str:
    return f"llvm.x86.avx512.{name}.{'ps' if x.type.bits == 32 else 'pd'}.512"


def _every_lane(x: Value) -> Value:
    return x.function.constant(Type(f"i{x.type.lanes}"), -1)


def _unmasked(name: str, x: Value, *others: Value) -> Value:
    rounding = x.function.constant(I32, _CURRENT_ROUNDING)
    callee = _intrinsic(f"mask.{name}", x)
    return x.function.call(x.type, callee, x, *others, x, _every_lane(x), rounding)
