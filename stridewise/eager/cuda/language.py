"""Types, constants and elementwise operations in CUDA C, for eager and generated kernels alike."""

from __future__ import annotations

import functools
import math
from importlib import resources

from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import DType, Number

TYPES = {
    dtypes.bool_: "bool",
    dtypes.uint8: "unsigned char",
    dtypes.int8: "signed char",
    dtypes.int16: "short",
    dtypes.int32: "int",
    dtypes.int64: "int64",
    dtypes.float16: "float16",
    dtypes.bfloat16: "bfloat16",
    dtypes.float32: "float",
    dtypes.float64: "double",
}

_ANY = {
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "where": "{0} ? {1} : {2}",
    "maximum": "sw::maximum({0}, {1})",
    "minimum": "sw::minimum({0}, {1})",
    "fmod": "sw::modulo({0}, {1})",
}
_IN_THE_C_LIBRARY = """
    sqrt exp exp2 expm1 log log2 log10 log1p pow hypot erf erfc lgamma floor ceil trunc copysign
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh nextafter
"""
_IN_THE_PRELUDE = "add sub mul neg trunc_divide floor_divide remainder philox"
_FLOAT = _ANY | {
    **{name: name + "{f}({all})" for name in _IN_THE_C_LIBRARY.split()},
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "fabs{f}({0})",
    "round": "rint{f}({0})",
    "signbit": "copysign{f}(1.0{f}, {0}) < 0",
    "remainder": "sw::float_remainder({0}, {1})",
    "floor_divide": "sw::float_floor_divide({0}, {1})",
    "trunc_divide": "trunc{f}({0} / {1})",
    "logaddexp": "sw::logaddexp({0}, {1})",  # No instruction: only an eager scan uses it.
}
_INTEGER = _ANY | {
    **{name: f"sw::{name}({{all}})" for name in _IN_THE_PRELUDE.split()},
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), "{0}"),
    "abs": "{0} < 0 ? sw::neg({0}) : {0}",
    "signbit": "{0} < 0",
    "pow": "sw::power({0}, {1})",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_not": "~{0}",
    "bitwise_left_shift": "sw::shift_left({0}, {1})",
    "bitwise_right_shift": "sw::shift_right({0}, {1})",
}
_BOOL = _INTEGER | {"add": "{0} | {1}", "mul": "{0} & {1}", "bitwise_not": "!{0}"}


def prelude() -> str:
    """What goes before every kernel."""
    return header("prelude.cuh")


@functools.cache
def header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def apply(op: str, dtype: DType, *operands: str) -> str:
    """An operation on names or constants of one dtype. Its result is for a variable to hold."""
    if dtype in dtypes.HALVES and op != "where":
        wide = apply(op, dtypes.float32, *[f"sw::widen({each})" for each in operands])
        return convert(wide, dtypes.float32, dtype)
    forms = _FLOAT if dtype.is_floating_point else _BOOL if dtype is dtypes.bool_ else _INTEGER
    return forms[op].format(*operands, f="f" * (dtype is dtypes.float32), all=", ".join(operands))


def convert(value: str, source: DType, target: DType) -> str:
    if source is target:
        return value
    if source in dtypes.HALVES:
        return convert(f"sw::widen({value})", dtypes.float32, target)
    if target in dtypes.HALVES:
        return f"sw::to_{target.name}({convert(value, source, dtypes.float32)})"
    if source.is_floating_point and target.itemsize < 4 and target is not dtypes.bool_:
        value = f"(int){value}"  # Straight to a narrow type, a GPU saturates where a CPU wraps.
    return f"({TYPES[target]}){value}"


def constant(value: Number, dtype: DType) -> str:
    """A literal of exactly that type."""
    exact = dtypes.cast_number(value, dtype)
    if dtype in dtypes.HALVES:
        return f"{TYPES[dtype]}{{{int(exact.view('uint16')):#x}}}"
    if dtype is dtypes.bool_:
        return "true" if exact else "false"
    if not dtype.is_floating_point:
        number = f"{exact}" if abs(int(exact)) < 2**31 else f"{int(exact) % 2**64:#x}ull"
        return f"(({TYPES[dtype]}){number})"
    if not math.isfinite(exact):
        bits = int(exact.view(f"u{dtype.itemsize}"))
        return f"sw::bit_cast<{TYPES[dtype]}>({bits:#x}{'u' if dtype.itemsize == 4 else 'ull'})"
    text = str(exact) + "f" * (dtype is dtypes.float32)  # The shortest that reads back the same.
    return f"({text})" if text[0] == "-" else text


def combiner(op: str, dtype: DType) -> str:
    """A binary operation as a function object."""
    kind = TYPES[dtype]
    return f"[]({kind} a, {kind} b) -> {kind} {{ return {apply(op, dtype, 'a', 'b')}; }}"


def atomic(op: str, dtype: DType, place: str, value: str) -> str:
    """A statement that combines a value into the element at a pointer, whoever else does so too."""
    if op == "add" and dtype.itemsize >= 4 and dtype is not dtypes.int64:
        return f"atomicAdd({place}, {value});"
    if op == "add" and dtype is dtypes.int64:
        return f"atomicAdd((uint64*)({place}), (uint64){value});"
    kind, changed = TYPES[dtype], apply(op, dtype, "old", value)
    return f"sw::atomically({place}, [=]({kind} old) -> {kind} {{ return {changed}; }});"
