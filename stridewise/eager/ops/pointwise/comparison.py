"""Comparing and choosing."""

from __future__ import annotations

import warnings
from typing import overload

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import method, operator
from stridewise.eager.core.elementwise import ANY_KIND, REAL, Elementwise, Promotion, Ufunc
from stridewise.eager.hints import Any, Callable, Operand, Tensor
from stridewise.eager.ops.shared.promotion import dtype_of
from stridewise.eager.ops.shared.validation import refuse_numbers


def _comparison(name: str, ufunc: str, *aliases: str) -> Callable[[Tensor, Operand], Tensor]:
    accepts = ANY_KIND if name in ("eq", "ne") else REAL
    primitive = Elementwise(
        name,
        "a, b",
        kernel=Ufunc(ufunc),
        promotion=Promotion.TO_BOOL,
        accepts=accepts,
        lowers_to=name,
    )

    @operator(name=name, inplace=True, symbol=name, aliases=aliases, primitive=primitive)
    def compare(input: Tensor, other: Operand) -> Tensor:
        return primitive(input, other)

    return compare


eq = _comparison("eq", "equal")
ne = _comparison("ne", "not_equal", "not_equal")
lt = _comparison("lt", "less", "less")
le = _comparison("le", "less_equal", "less_equal")
gt = _comparison("gt", "greater", "greater")
ge = _comparison("ge", "greater_equal", "greater_equal")

BRANCH_FREE_FROM = 4096  # Elements; below this, the extra calls cost more than they save.


def choose(xp: Any, condition: Any, a: Any, b: Any) -> Any:
    """NumPy's `where` branches on each element, which is ten times slower on an irregular mask."""
    if condition.size < BRANCH_FREE_FROM or a.dtype.kind != "f":
        return xp.where(condition, a, b)
    first, second = a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}")
    if not second.ndim and not second:
        return (first * condition).view(a.dtype)
    if not first.ndim and not first:
        return (second * ~condition).view(a.dtype)
    bits = (first ^ second) * condition
    bits ^= second
    return bits.view(a.dtype)


WHERE: Elementwise = Elementwise(
    "where",
    "condition, a, b",
    kernel=choose,
    conditions=1,
    derivatives={
        "a": lambda grad, condition: WHERE(condition, grad, 0),
        "b": lambda grad, condition: WHERE(condition, 0, grad),
    },
    lowers_to="where",
)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
@operator(method=False)
def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Any:
    """`input` where the condition holds and `other` elsewhere; given neither, its indices."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    if condition.dtype is dtypes.uint8:
        warnings.warn("a uint8 condition is deprecated; use a boolean one", stacklevel=3)
        condition = condition != 0
    if condition.dtype is not dtypes.bool_:
        raise RuntimeError(f"where expected a boolean condition, but got {condition.dtype.name}")
    result: Tensor = WHERE(condition, input, other)
    for number in (input, other):
        if isinstance(number, (int, float)):
            dtypes.check_fits(number, result.dtype)
    return result


@operator(name="where", function=False, out=False)
def _where_method(input: Tensor, condition: Tensor, other: Operand) -> Tensor:
    return where(condition, input, other)


@operator(inplace=True, out=False)
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    if mask.dtype is not dtypes.bool_:
        raise RuntimeError(f"masked_fill only supports boolean masks, but got {mask.dtype.name}")
    if isinstance(value, Tensor):
        if value.ndim:
            raise RuntimeError("masked_fill only supports a 0-dimensional value tensor")
        value = value.to(input.dtype)
    else:
        dtypes.check_fits(value, input.dtype)
        if dtypes.NUMBER_KINDS[value.__class__] > input.dtype.kind:
            value = dtypes.cast_number(value, input.dtype).item()
    return where(mask, value, input).contiguous()


def _share(grad: Tensor, loses: Tensor, ties: Tensor) -> Tensor:
    return where(loses, 0, where(ties, grad / 2, grad))


MAXIMUM: Elementwise = Elementwise(
    "maximum",
    "a, b",
    kernel=Ufunc("maximum"),
    accepts=REAL,
    derivatives={
        "a": lambda grad, a, b: _share(grad, a < b, a == b),
        "b": lambda grad, a, b: _share(grad, a > b, a == b),
    },
    lowers_to="maximum",
)
MINIMUM: Elementwise = Elementwise(
    "minimum",
    "a, b",
    kernel=Ufunc("minimum"),
    accepts=REAL,
    derivatives={
        "a": lambda grad, a, b: _share(grad, a > b, a == b),
        "b": lambda grad, a, b: _share(grad, a < b, a == b),
    },
    lowers_to="minimum",
)


@operator(primitive=MAXIMUM)
def maximum(input: Tensor, other: Tensor) -> Tensor:
    """The greater of each pair. NaN wins."""
    refuse_numbers("maximum", input, other)
    return MAXIMUM(input, other)


@operator(primitive=MINIMUM)
def minimum(input: Tensor, other: Tensor) -> Tensor:
    """The lesser of each pair. NaN wins."""
    refuse_numbers("minimum", input, other)
    return MINIMUM(input, other)


# The same values as maximum and minimum, but a tie gives the whole gradient to `x`.
CLAMP_MIN = Elementwise(
    "clamp_min",
    "x, bound",
    kernel=Ufunc("maximum"),
    accepts=REAL,
    decomposition=MAXIMUM,
    derivatives={
        "x": lambda grad, x, bound: where(x >= bound, grad, 0),
        "bound": lambda grad, x, bound: where(x < bound, grad, 0),
    },
)
CLAMP_MAX = Elementwise(
    "clamp_max",
    "x, bound",
    kernel=Ufunc("minimum"),
    accepts=REAL,
    decomposition=MINIMUM,
    derivatives={
        "x": lambda grad, x, bound: where(x <= bound, grad, 0),
        "bound": lambda grad, x, bound: where(x > bound, grad, 0),
    },
)
# Both bounds in one pass. Where they cross, the upper one wins.
CLAMP = Elementwise(
    "clamp",
    "x, low, high",
    kernel=Ufunc("clip"),
    accepts=REAL,
    decomposition=lambda x, low, high: MINIMUM(MAXIMUM(x, low), high),
    derivatives={
        "x": lambda grad, x, low, high: where((x >= low) & (x <= high), grad, 0),
        "low": lambda grad, x, low, high: where((x < low) & (low < high), grad, 0),
        "high": lambda grad, x, low, high: where((x > high) | (high < low), grad, 0),
    },
)


def _clamping(
    input: Tensor, min: Operand | None = None, max: Operand | None = None
) -> tuple[Elementwise, *tuple[Operand, ...]]:
    """The primitive for these bounds, followed by the bounds that it takes."""
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds:
        raise RuntimeError("clamp: at least one of 'min' or 'max' must not be None")
    refuse_numbers("clamp", input)
    for bound in bounds:
        if not isinstance(bound, Tensor):
            dtypes.check_fits(bound, dtype_of(input, *bounds))
    return CLAMP_MAX if min is None else CLAMP_MIN if max is None else CLAMP, *bounds


@operator(inplace=True, aliases=["clip"], last_step=_clamping)
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    primitive, *bounds = _clamping(input, min, max)
    return primitive(input, *bounds)


@operator(inplace=True, last_step=_clamping)
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    return clamp(input, min=min)


@operator(inplace=True, last_step=lambda input, max: _clamping(input, max=max))
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    return clamp(input, max=max)


@method
def __contains__(input: Tensor, element: Operand) -> bool:
    return bool((input == element).any())
