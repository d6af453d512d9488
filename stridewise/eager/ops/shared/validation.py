"""Checks on operands: of their types at once, and of their values through a primitive.

A composite that read values in Python would break a compiled graph. A meta tensor passes.
"""

from __future__ import annotations

import dataclasses
import math

from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.hints import Any, Callable, DType, Operand, Tensor


def refuse_numbers(name: str, *operands: Operand) -> None:
    for operand in operands:
        if not isinstance(operand, Tensor):
            raise TypeError(f"{name}() expected a Tensor, not {type(operand).__name__}")


def unsupported_dtype(name: str, dtype: DType) -> NotImplementedError:
    return NotImplementedError(f"{name} is not implemented for {dtype.name} tensors")


def no_derivative(name: str) -> Callable[[Any], Tensor]:
    """The formula for a gradient that PyTorch lacks too."""

    def refuse(grad: Any) -> Tensor:
        raise NotImplementedError(f"the derivative of {name} is not implemented")

    return refuse


def require_floating(name: str, input: Tensor) -> None:
    if not input.dtype.is_floating_point:
        raise unsupported_dtype(name, input.dtype)


def require_real(name: str, *operands: Operand) -> None:
    for operand in operands:
        if isinstance(operand, complex) or (isinstance(operand, Tensor) and operand.is_complex()):
            raise NotImplementedError(f"{name} is not implemented for complex tensors")


def require_inexact(name: str, dtype: DType) -> None:
    if dtype.kind < Kind.FLOAT:
        raise RuntimeError(f"{name}() needs a floating-point or complex dtype, not {dtype.name}")


def require_same_dtype(name: str, first: Tensor, *others: Tensor | None) -> None:
    for other in others:
        if other is not None and other.dtype is not first.dtype:
            raise RuntimeError(
                f"{name}() needs tensors of the same dtype, but got {first.dtype.name} and "
                f"{other.dtype.name}"
            )


def require_indices(name: str, index: Tensor) -> None:
    if index.dtype not in (dtypes.int64, dtypes.int32):
        raise RuntimeError(f"{name}() needs int64 or int32 indices, but got {index.dtype.name}")


def require_int64(name: str, index: Tensor) -> None:
    if index.dtype is not dtypes.int64:
        raise RuntimeError(f"{name}() needs int64 indices, but got {index.dtype.name}")


@dataclasses.dataclass(frozen=True)
class Range:
    """The values from `low` to `high`, both included, and one more that is `exempt`."""

    low: float
    high: float
    error: type[Exception] = dataclasses.field(repr=False)
    message: str = dataclasses.field(repr=False)  # A `{}` stands for the first value outside.
    exempt: float | None = None

    def enforce(self, input: Tensor) -> Tensor:
        """The tensor itself, unless one of its values is outside the range."""
        WITHIN(input, allowed=self)
        return input


def _check(xp: Any, specs: Any, position: int, x: Any, *, allowed: Range) -> None:
    inside = (x >= allowed.low) & (x <= allowed.high)
    if allowed.exempt is not None:
        inside |= x != x if math.isnan(allowed.exempt) else x == allowed.exempt
    if not inside.all():
        raise allowed.error(allowed.message.format(x[~inside][0].item()))


# Its check is all that matters. The result is never used.
WITHIN = Primitive(
    "within",
    "x",
    rule=lambda x, allowed: x.new((), dtypes.bool_),
    kernel=lambda xp, x, allowed: True,
    decomposition=lambda x, allowed: x.new_ones((), dtype=dtypes.bool_),
    check=_check,
    checked=slice(1),
    batching="checked",
)


def within(input: Tensor, low: float, high: float, what: str) -> Tensor:
    """The input, or an error that names `what` if an element is out of range."""
    message = f"{what} must be in the range [{low}, {high}], but got {{}}"
    return Range(low, high, RuntimeError, message).enforce(input)


def require(holds: Tensor, message: str, error: type[Exception] = RuntimeError) -> None:
    """Raise unless every element of a boolean tensor is true."""
    Range(True, True, error, message).enforce(holds)
