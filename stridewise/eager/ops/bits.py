"""Bitwise operations."""

from __future__ import annotations

from stridewise.eager.declare import operator
from stridewise.eager.elementwise import INTEGRAL, NUMERIC, Elementwise, Ufunc
from stridewise.eager.hints import Any, Operand, Tensor


def _bitwise(name: str, ufunc: str, symbol: str, accepts: Any = INTEGRAL) -> Any:
    primitive = Elementwise(name, "a, b", kernel=Ufunc(ufunc), accepts=accepts)

    @operator(name=name, inplace=True, symbol=symbol, primitive=primitive)
    def combine(input: Operand, other: Operand) -> Tensor:
        return primitive(input, other)

    return combine


bitwise_and = _bitwise("bitwise_and", "bitwise_and", "and")
bitwise_or = _bitwise("bitwise_or", "bitwise_or", "or")
bitwise_xor = _bitwise("bitwise_xor", "bitwise_xor", "xor")
bitwise_left_shift = _bitwise("bitwise_left_shift", "left_shift", "lshift", INTEGRAL & NUMERIC)
bitwise_right_shift = _bitwise("bitwise_right_shift", "right_shift", "rshift", INTEGRAL & NUMERIC)

BITWISE_NOT = Elementwise("bitwise_not", "x", kernel=Ufunc("invert"), accepts=INTEGRAL)


@operator(inplace=True, symbol="invert", primitive=BITWISE_NOT)
def bitwise_not(input: Tensor) -> Tensor:
    return BITWISE_NOT(input)
