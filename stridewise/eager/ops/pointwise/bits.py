"""Operations that only integers have: bits and divisors."""

from __future__ import annotations

from stridewise.eager.core.declare import method, operator
from stridewise.eager.core.elementwise import INTEGRAL, NUMERIC, Elementwise, Ufunc
from stridewise.eager.hints import Any, Callable, Operand, Tensor


def _binary(
    name: str, ufunc: str, symbol: str | None, accepts: Any = INTEGRAL, is_instruction: bool = True
) -> Callable[[Operand, Operand], Tensor]:
    lowers_to = name if is_instruction else None
    primitive = Elementwise(name, "a, b", kernel=Ufunc(ufunc), accepts=accepts, lowers_to=lowers_to)

    @operator(name=name, inplace=True, symbol=symbol, primitive=primitive)
    def combine(input: Operand, other: Operand) -> Tensor:
        return primitive(input, other)

    return combine


bitwise_and = _binary("bitwise_and", "bitwise_and", "and")
bitwise_or = _binary("bitwise_or", "bitwise_or", "or")
bitwise_xor = _binary("bitwise_xor", "bitwise_xor", "xor")
bitwise_left_shift = _binary("bitwise_left_shift", "left_shift", "lshift", INTEGRAL & NUMERIC)
bitwise_right_shift = _binary("bitwise_right_shift", "right_shift", "rshift", INTEGRAL & NUMERIC)
gcd = _binary("gcd", "gcd", None, INTEGRAL & NUMERIC, is_instruction=False)
lcm = _binary("lcm", "lcm", None, INTEGRAL & NUMERIC, is_instruction=False)

BITWISE_NOT = Elementwise(
    "bitwise_not", "x", kernel=Ufunc("invert"), accepts=INTEGRAL, lowers_to="bitwise_not"
)


@operator(inplace=True, primitive=BITWISE_NOT)
def bitwise_not(input: Tensor) -> Tensor:
    return BITWISE_NOT(input)


@method
def __invert__(input: Tensor) -> Tensor:
    if input.dtype.kind not in INTEGRAL:
        raise TypeError(f"~ needs an integer or bool tensor, not {input.dtype.name}")
    return BITWISE_NOT(input)
