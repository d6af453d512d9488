"""The operations of a stored graph. Files rely on these names and meanings, so none may change.

Elementwise instructions are the IR's, and a test holds their names. The others are written out,
because the IR is free to change them.
"""

from __future__ import annotations

from typing import NamedTuple

from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import DType
from stridewise.ir.ops import BOOLS, COMPUTED, FLOATS, INSTRUCTIONS, INTEGERS, STORED

NUMBERS = (*INTEGERS, *FLOATS, dtypes.float16, dtypes.bfloat16)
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


DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")
ELEMENTWISE = {
    name: Form(range(each.arity, each.arity + 1), BOOLS if each.conditions else each.takes)
    for name, each in INSTRUCTIONS.items()
    if not each.is_random
}
REDUCTIONS = _forms("sum prod amax amin", 1, COMPUTED, "dims")
GEOMETRY = ("stride", "padding", "dilation", "groups")
CONVOLUTIONS = _forms(
    "convolution convolution_input_gradient convolution_weight_gradient", 2, NUMBERS, *GEOMETRY
)
PRODUCTS = {
    **_forms("matmul", 2, NUMBERS),
    **CONVOLUTIONS,
    "attention": Form(range(3, 5), FLOATS, ("scale", "causal", "fill")),
}
# Quantized tensors: see `eager.ops.algebra.packed`.
DECODERS = {
    **_forms("unpack", 2, (dtypes.uint8,), "per_word", "group"),
    **_forms("dequantize", 3, (dtypes.int8,), "group", "least"),
}
SCANS = {
    **_forms("cumsum cumprod cummax cummin", 1, COMPUTED, "dim"),
    **_forms("recurrence", 2, FLOATS, "dim"),
}
SCATTERS = dict.fromkeys(
    ("scatter_prod", "scatter_amax", "scatter_amin"),
    Form(range(3, 67), BOOLS + NUMBERS, ("accumulate",)),
)
POSITIONS = {
    **_forms("ranked", 2, BOOLS + NUMBERS, "dim", "descending", "finds_nan"),
    **_forms("true_positions", 1, BOOLS),
}
CALLS = {**PRODUCTS, **POSITIONS}  # These are calls in the IR.
# The version of the format that first has each operation, if that is not 1.
SINCE = {**dict.fromkeys(DECODERS, 3), **dict.fromkeys([*SCANS, *SCATTERS, *POSITIONS], 4)}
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
    **SCANS,
    **SCATTERS,
    **CALLS,
    **DECODERS,
}
