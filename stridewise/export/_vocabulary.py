"""The operations of a stored graph. Files rely on these names and meanings, so none may change.

The lists are written out, and not taken from the IR, because the IR is free to change.
"""

from __future__ import annotations

from typing import NamedTuple

from stridewise.eager import dtypes
from stridewise.eager.dtypes import DType

BOOLS = (dtypes.bool_,)
INTEGERS = (dtypes.uint8, dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64)
FLOATS = (dtypes.float32, dtypes.float64)
HALVES = (dtypes.float16, dtypes.bfloat16)
COMPUTED = BOOLS + INTEGERS + FLOATS  # Half types are only stored, converted and multiplied.
STORED = COMPUTED + HALVES
DTYPES = {dtype.name: dtype for dtype in STORED}


class Form(NamedTuple):
    """What an operation takes."""

    inputs: range
    dtypes: tuple[DType, ...] = STORED  # Those that its first input may have.
    attrs: tuple[str, ...] = ()


def _forms(
    names: str, count: int, allowed: tuple[DType, ...] = STORED, *attrs: str
) -> dict[str, Form]:
    return dict.fromkeys(names.split(), Form(range(count, count + 1), allowed, attrs))


DIVISIONS = _forms("floor_divide trunc_divide remainder fmod", 2, INTEGERS + FLOATS)
ELEMENTWISE = {
    **_forms("convert", 1),
    **_forms("neg abs floor ceil trunc round signbit", 1, COMPUTED),
    **_forms("sqrt exp exp2 expm1 log log2 log10 log1p erf erfc lgamma", 1, FLOATS),
    **_forms("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", 1, FLOATS),
    **_forms("add sub mul pow maximum minimum eq ne lt le gt ge", 2, COMPUTED),
    **DIVISIONS,
    **_forms("div atan2 hypot copysign nextafter", 2, FLOATS),
    **_forms("bitwise_not", 1, BOOLS + INTEGERS),
    **_forms("bitwise_and bitwise_or bitwise_xor", 2, BOOLS + INTEGERS),
    **_forms("bitwise_left_shift bitwise_right_shift", 2, INTEGERS),
    **_forms("where", 3, BOOLS),
}
REDUCTIONS = _forms("sum prod amax amin", 1, COMPUTED, "dims")
GEOMETRY = ("stride", "padding", "dilation", "groups")
CONVOLUTIONS = _forms(
    "convolution convolution_input_gradient convolution_weight_gradient",
    2,
    INTEGERS + FLOATS + HALVES,
    *GEOMETRY,
)
# These are calls in the IR.
PRODUCTS = {
    **_forms("matmul", 2, INTEGERS + FLOATS + HALVES),
    **CONVOLUTIONS,
    "attention": Form(range(3, 5), FLOATS, ("scale", "causal", "fill")),
}
FORMS = {
    **_forms("input", 0, STORED, "number"),
    **_forms("weight", 0, STORED, "name"),
    **_forms("constant", 0, STORED, "value"),
    **_forms("size", 0, STORED, "size"),
    **_forms("iota", 0),
    **_forms("as_strided", 1, STORED, "strides", "offset"),
    **_forms("write", 2, STORED, "strides", "offset"),
    "gather": Form(range(2, 66)),
    "scatter": Form(range(3, 67), STORED, ("accumulate",)),
    **ELEMENTWISE,
    **REDUCTIONS,
    **PRODUCTS,
}
