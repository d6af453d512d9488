"""Type promotion for composites, which must round a half type once, as a primitive does."""

from __future__ import annotations

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.core.dtypes import Kind, computed_in
from stridewise.eager.core.primitive import specs_of
from stridewise.eager.core.spec import common_dtype
from stridewise.eager.hints import DType, Operand, Tensor


@operator(method=False, out=False)
def result_type(tensor: Operand, other: Operand) -> DType:
    """The dtype of `tensor + other`."""
    return dtype_of(tensor, other)


def dtype_of(*operands: Operand) -> DType:
    for operand in operands:
        if not isinstance(operand, (Tensor, int, float, complex)):
            raise TypeError(f"expected a Tensor or a number, not {type(operand).__name__}")
    return common_dtype(specs_of(operands))


def float_dtype_of(*operands: Operand) -> DType:
    """The common dtype, where integers become the default float."""
    dtype = dtype_of(*operands)
    return dtype if dtype.kind >= Kind.FLOAT else dtypes.get_default_dtype()


def widened(dtype: DType, *operands: Operand) -> list[Tensor]:
    """`upcast` for several operands, which turns numbers into tensors too."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not tensors:
        raise TypeError("at least one operand must be a Tensor")
    wide = computed_in(dtype)
    return [
        each.to(wide) if isinstance(each, Tensor) else tensors[0].new_full((), each, dtype=wide)
        for each in operands
    ]


def upcast(x: Tensor, dtype: DType | None = None) -> Tensor:
    """The tensor in the dtype that a result of `dtype`, by default its own, is computed in."""
    wide = computed_in(dtype or x.dtype)
    return x if wide is x.dtype else x.to(wide)
