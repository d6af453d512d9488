"""Type promotion for composites, which must round a half type once, as a primitive does."""

from __future__ import annotations

from stridewise.eager import dtypes
from stridewise.eager.declare import operator
from stridewise.eager.dtypes import Kind, computed_in
from stridewise.eager.hints import DType, Operand, Tensor
from stridewise.eager.primitive import specs_of
from stridewise.eager.spec import common_dtype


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
    """The operands as tensors of the dtype that a result of `dtype` is computed in."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not tensors:
        raise TypeError("at least one operand must be a Tensor")
    wide = computed_in(dtype)
    return [
        each.to(wide) if isinstance(each, Tensor) else tensors[0].new_full((), each, dtype=wide)
        for each in operands
    ]


def upcast(x: Tensor) -> Tensor:
    """The tensor in the dtype that arithmetic on it runs in."""
    dtype = computed_in(x.dtype)
    return x if dtype is x.dtype else x.to(dtype)


def refuse_numbers(name: str, *operands: Operand) -> None:
    for operand in operands:
        if not isinstance(operand, Tensor):
            raise TypeError(f"{name}() expected a Tensor, not {type(operand).__name__}")


def require_real(name: str, *operands: Operand) -> None:
    if dtype_of(*operands).is_complex:
        raise NotImplementedError(f"{name} is not implemented for complex tensors")


def require_inexact(name: str, dtype: DType) -> None:
    if dtype.kind < Kind.FLOAT:
        raise RuntimeError(f"{name}() needs a floating-point or complex dtype, not {dtype.name}")
