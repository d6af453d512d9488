"""The elementwise operations as LLVM instructions, with PyTorch's answers at the edges."""

from __future__ import annotations

import operator
from collections.abc import Callable

from stridewise.codegen.cpu import float8
from stridewise.codegen.cpu.llvm import F16, F32, F64, I1, I8, I16, I32, I64, Function, Type, Value
from stridewise.codegen.cpu.vector_math import FUNCTIONS
from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import DType, Kind, Number
from stridewise.eager.runtime import philox

_TYPES = {
    dtypes.bool_: I1,
    dtypes.uint8: I8,
    dtypes.uint16: I16,
    dtypes.uint32: I32,
    dtypes.uint64: I64,
    dtypes.int8: I8,
    dtypes.int16: I16,
    dtypes.int32: I32,
    dtypes.int64: I64,
    dtypes.float16: F16,
    dtypes.bfloat16: I16,  # Only ever converted, and that with integer instructions.
    **dict.fromkeys(dtypes.FLOAT8, I8),  # So are these.
    dtypes.float32: F32,
    dtypes.float64: F64,
}


def register_type(dtype: DType) -> Type:
    return _TYPES[dtype]


def memory_type(dtype: DType) -> Type:
    return I8 if dtype is dtypes.bool_ else _TYPES[dtype]


def constant(function: Function, value: Number, dtype: DType) -> Value:
    exact = dtypes.cast_number(value, dtype)
    number = exact.view(f"i{dtype.itemsize}") if dtype.name in dtypes.EXTENSIONS else exact
    return function.constant(register_type(dtype), number.item())


def apply(op: str, dtype: DType, *operands: Value) -> Value:
    """`dtype` is that of the operands, which may mix scalars and vectors."""
    if op == "where":
        condition, a, b = operands
        return condition.select(a, b)
    operands = tuple(operands[0].function.unify(*operands))
    if dtype.is_floating_point:
        return (_FLOAT.get(op) or _EITHER.get(op) or FUNCTIONS[op])(*operands)
    if dtype is dtypes.bool_ and op in _BOOL:
        return _BOOL[op](*operands)
    if dtype is dtypes.bool_ and op not in _SIGN_BLIND:
        result = apply(op, dtypes.int16, *[each.cast("zext", I16) for each in operands])
        return result if result.type.bits == 1 else result.cast("trunc", I1)
    if not dtype.is_signed and op in _UNSIGNED:
        return _UNSIGNED[op](*operands)
    return (_INTEGER.get(op) or _EITHER[op])(*operands)


def convert(value: Value, source: DType, target: DType) -> Value:
    if source is target:
        return value
    if source in dtypes.FLOAT8:
        return convert(float8.decode(value, source), dtypes.float32, target)
    if source in dtypes.HALVES:
        if source is dtypes.float16:
            return convert(value.cast("fpext", F32), dtypes.float32, target)
        return convert((value.cast("zext", I32) << 16).cast("bitcast", F32), dtypes.float32, target)
    if target in dtypes.FLOAT8:
        return float8.encode(convert(value, source, dtypes.float32), target)
    if target in dtypes.HALVES:
        value = convert(value, source, dtypes.float32)
        return value.cast("fptrunc", F16) if target is dtypes.float16 else _to_bfloat16(value)
    type = register_type(target)
    if target is dtypes.bool_:
        return value.ne(0)
    if source.is_floating_point and target.is_floating_point:
        return value.cast("fpext" if type.bits > value.type.bits else "fptrunc", type)
    if source.is_floating_point:
        whole = value.cast("fptosi", I64 if type == I64 or target is dtypes.uint32 else I32)
        if target is dtypes.uint64:
            whole = (value >= 2.0**63).select(value.cast("fptoui", I64), whole)
        # Out of range there is no right answer, but there must be some answer.
        return _resized(value.function.emit(whole.type, f"freeze {whole}"), type, signed=True)
    if target.kind is Kind.FLOAT:
        return value.cast("sitofp" if source.is_signed else "uitofp", type)
    return _resized(value, type, source.is_signed)


def _resized(value: Value, type: Type, signed: bool) -> Value:
    if type.bits == value.type.bits:
        return value
    return value.cast(
        "trunc" if type.bits < value.type.bits else "sext" if signed else "zext", type
    )


def _to_bfloat16(value: Value) -> Value:
    """Round to nearest, ties to even."""
    bits = value.cast("bitcast", I32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return value.ne(value).select(0x7FC0, rounded).cast("trunc", I16)


def _float_extreme(beats: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """NaN wins, and of two zeros the second."""

    def extreme(a: Value, b: Value) -> Value:
        if b.number is None or b.number != b.number:
            # The inner choice is one instruction, and already lets a NaN in `b` through.
            return a.ne(a).select(a, beats(a, b).select(a, b))
        is_beaten = beats(b, a) if b.number else beats(b, a) | a.eq(b)
        return is_beaten.select(b, a)

    return extreme


def _signs_differ(remainder: Value, divisor: Value) -> Value:
    return remainder.ne(0) & ((remainder < 0) ^ (divisor < 0))


def _float_remainder(a: Value, b: Value) -> Value:
    remainder = FUNCTIONS["fmod"](a, b)
    shifted = _signs_differ(remainder, b).select(remainder + b, remainder)
    return remainder.eq(0).select(a.like(0).intrinsic("copysign", b), shifted)


def _float_floor_divide(a: Value, b: Value) -> Value:
    """As Python's `//`: `floor(a / b)` is one too high when the quotient rounds up to a whole."""
    remainder = FUNCTIONS["fmod"](a, b)
    quotient = (a - remainder) / b
    quotient = _signs_differ(remainder, b).select(quotient - 1, quotient)
    whole = quotient.intrinsic("floor")
    whole = (quotient - whole > 0.5).select(whole + 1, whole)
    signed = quotient.eq(0).select(a.like(0).intrinsic("copysign", a / b), whole)
    return b.eq(0).select(a / b, signed)


def _trunc_divide(a: Value, b: Value) -> Value:
    """The processor traps on 0, which masked lanes hold, and on the least integer over -1."""
    is_unsafe = (b + 1).compare("ult", 2)
    return is_unsafe.select(a * b, a.binary("sdiv", is_unsafe.select(1, b)))


def _fmod(a: Value, b: Value) -> Value:
    return a - _trunc_divide(a, b) * b


def _floor_divide(a: Value, b: Value) -> Value:
    quotient = _trunc_divide(a, b)
    return _signs_differ(a - quotient * b, b).select(quotient - 1, quotient)


def _unsigned_divide(a: Value, b: Value) -> Value:
    return a // b.intrinsic("umax", 1)  # Masked lanes hold 0.


def _unsigned_power(a: Value, b: Value) -> Value:
    result, square = a.like(1), a
    is_known = b.number is not None and b.number >= 0
    for bit in range(int(b.number or 1).bit_length() if is_known else a.type.bits):
        result, square = ((b >> bit) & 1).ne(0).select(result * square, result), square * square
    return result


def _integer_power(a: Value, b: Value) -> Value:
    is_unit = a.eq(1) | a.eq(-1)
    return (b < 0).select(is_unit.select((b & 1).ne(0).select(a, 1), 0), _unsigned_power(a, b))


def _shift_left(a: Value, b: Value) -> Value:
    return b.compare("ult", a.type.bits).select(a << b.intrinsic("umin", a.type.bits - 1), 0)


def _shift_in_zeros(a: Value, b: Value) -> Value:
    shifted = a.binary("lshr", b.intrinsic("umin", a.type.bits - 1))
    return b.compare("ult", a.type.bits).select(shifted, 0)


def _philox(seed: Value, position: Value) -> Value:
    """The word at a position of a seed's stream; see `eager.philox`."""

    def halves(wide: Value) -> tuple[Value, Value]:
        return wide.cast("trunc", I32), wide.binary("lshr", 32).cast("trunc", I32)

    (a, b), keys = halves(position >> 2), halves(seed)
    c = d = a.like(0)
    for round in range(philox.ROUNDS):
        low_a, high_a = halves(a.cast("zext", I64) * philox.MULTIPLIERS[0])
        low_c, high_c = halves(c.cast("zext", I64) * philox.MULTIPLIERS[1])
        a = high_c ^ b ^ (keys[0] + round * philox.KEY_STEPS[0])
        c = high_a ^ d ^ (keys[1] + round * philox.KEY_STEPS[1])
        b, d = low_c, low_a
    is_odd, is_late = (position & 1).ne(0), (position & 2).ne(0)
    return is_late.select(is_odd.select(d, c), is_odd.select(b, a)).cast("zext", I64)


Operation = Callable[..., Value]

_EITHER: dict[str, Operation] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")
    },
    "eq": Value.eq,
    "ne": Value.ne,
}
_FLOAT: dict[str, Operation] = {
    "div": operator.truediv,
    "abs": lambda x: x.intrinsic("fabs"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "trunc": lambda x: x.intrinsic("trunc"),
    "round": lambda x: x.intrinsic("roundeven"),
    "copysign": lambda a, b: a.intrinsic("copysign", b),
    "signbit": lambda x: x.cast("bitcast", Type(f"i{x.type.bits}")) < 0,
    "maximum": _float_extreme(operator.gt),
    "minimum": _float_extreme(operator.lt),
    "remainder": _float_remainder,
    "floor_divide": _float_floor_divide,
    "trunc_divide": lambda a, b: (a / b).intrinsic("trunc"),
}
_INTEGER: dict[str, Operation] = {
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda x: x),
    "abs": lambda x: (x < 0).select(-x, x),
    "signbit": lambda x: x < 0,
    "maximum": Value.at_least,
    "minimum": Value.at_most,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift": _shift_left,
    "bitwise_right_shift": lambda a, b: a >> b.intrinsic("umin", a.type.bits - 1),
    "trunc_divide": _trunc_divide,
    "floor_divide": _floor_divide,
    "fmod": _fmod,
    "remainder": lambda a, b: a - _floor_divide(a, b) * b,
    "pow": _integer_power,
    "philox": _philox,
}
_UNSIGNED: dict[str, Operation] = {
    "lt": lambda a, b: a.compare("ult", b),
    "le": lambda a, b: a.compare("ule", b),
    "gt": lambda a, b: a.compare("ugt", b),
    "ge": lambda a, b: a.compare("uge", b),
    "abs": lambda x: x,
    "signbit": lambda x: x.ne(x),
    "maximum": lambda a, b: a.intrinsic("umax", b),
    "minimum": lambda a, b: a.intrinsic("umin", b),
    "bitwise_right_shift": _shift_in_zeros,
    **dict.fromkeys(("trunc_divide", "floor_divide"), _unsigned_divide),
    **dict.fromkeys(("fmod", "remainder"), lambda a, b: a - _unsigned_divide(a, b) * b),
    "pow": _unsigned_power,
}
_BOOL: dict[str, Operation] = {
    **dict.fromkeys(("add", "maximum"), operator.or_),
    **dict.fromkeys(("mul", "minimum"), operator.and_),
}
_SIGN_BLIND = (
    "add", "sub", "mul", "neg", "eq", "ne", "bitwise_and", "bitwise_or", "bitwise_xor",
    "bitwise_not",
)  # fmt: skip
