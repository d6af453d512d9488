"""Truth values, and whether tensors are equal or close."""

from __future__ import annotations

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.hints import Callable, Tensor
from stridewise.eager.ops.pointwise.bits import bitwise_and, bitwise_or, bitwise_xor
from stridewise.eager.ops.shared.promotion import float_dtype_of
from stridewise.eager.ops.shared.validation import require_same_dtype


def _truth(input: Tensor) -> Tensor:
    return input if input.dtype is dtypes.bool_ else input != 0


def _logical(name: str, bitwise: Callable[..., Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    @operator(name=name, inplace=True)
    def combine(input: Tensor, other: Tensor) -> Tensor:
        return bitwise(_truth(input), _truth(other))

    return combine


logical_and = _logical("logical_and", bitwise_and)
logical_or = _logical("logical_or", bitwise_or)
logical_xor = _logical("logical_xor", bitwise_xor)


@operator(inplace=True)
def logical_not(input: Tensor) -> Tensor:
    return ~input if input.dtype is dtypes.bool_ else input == 0


@operator(out=False)
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether shapes and elements are the same. NaN equals nothing."""
    return input._spec.shape == other._spec.shape and bool((input == other).all())


@operator(out=False)
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Where `abs(input - other) <= atol + rtol * abs(other)`."""
    require_same_dtype("isclose", input, other)
    if rtol < 0 or atol < 0:
        raise RuntimeError(f"tolerances must not be negative, but rtol={rtol} and atol={atol}")
    close = input == other
    if equal_nan:
        close = close | (input.isnan() & other.isnan())
    if not (rtol or atol):
        return close
    dtype = float_dtype_of(input)
    actual, expected = input.detach().to(dtype), other.detach().to(dtype)
    error = (actual - expected).abs()
    return close | (error.isfinite() & (error <= atol + (rtol * expected).abs()))


@operator(out=False)
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())
