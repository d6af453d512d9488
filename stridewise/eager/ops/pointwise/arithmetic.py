"""The four operations, powers, and division with rounding."""

from __future__ import annotations

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import function, method, operator
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.elementwise import NUMERIC, REAL_NUMERIC, Elementwise, Promotion, Ufunc
from stridewise.eager.core.primitive import specs_of
from stridewise.eager.core.spec import OperandSpec, Spec
from stridewise.eager.core.writes import update_directly
from stridewise.eager.hints import Any, Callable, Number, Operand, Sequence, Tensor
from stridewise.eager.ops.copying.copies import unshared
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.promotion import dtype_of, upcast, widened
from stridewise.eager.ops.shared.validation import require_inexact, unsupported_dtype


def conjugate(value: Any) -> Any:
    """Gradients of complex functions are conjugated. Real values pass through."""
    if isinstance(value, Tensor):
        return value.conj() if value.dtype.is_complex else value
    return value.conjugate() if isinstance(value, complex) else value


def _refuse_bools(specs: Sequence[OperandSpec]) -> None:
    """Promotion would make `1 - mask` work, but PyTorch refuses it, so that code says `~mask`."""
    bools = sum(x.dtype is dtypes.bool_ if isinstance(x, Spec) else x is bool for x in specs)
    if bools == 2:
        raise RuntimeError(
            "Subtraction, the `-` operator, with two bool tensors is not supported; "
            "use `^` or `logical_xor()`"
        )
    if bools:
        name, using = ("Negation", "on") if len(specs) == 1 else ("Subtraction", "with")
        raise RuntimeError(
            f"{name}, the `-` operator, {using} a bool tensor is not supported; "
            "to invert a mask, use `~` or `logical_not()`"
        )


class _Minus(Elementwise):
    """Subtraction or negation."""

    def _rule(self, *specs: OperandSpec, **attrs: Any) -> Spec:
        _refuse_bools(specs)
        return super()._rule(*specs, **attrs)


ADD = Elementwise(
    "add",
    "a, b",
    kernel=Ufunc("add"),
    derivatives={"a": lambda grad: grad, "b": lambda grad: grad},
    lowers_to="add",
)
SUB = _Minus(
    "sub",
    "a, b",
    kernel=Ufunc("subtract"),
    accepts=NUMERIC,
    derivatives={"a": lambda grad: grad, "b": lambda grad: -grad},
    lowers_to="sub",
)
MUL = Elementwise(
    "mul",
    "a, b",
    kernel=Ufunc("multiply"),
    derivatives={
        "a": lambda grad, b: grad * conjugate(b),
        "b": lambda grad, a: grad * conjugate(a),
    },
    lowers_to="mul",
)
DIV = Elementwise(
    "div",
    "a, b",
    kernel=Ufunc("true_divide"),
    promotion=Promotion.TO_FLOAT,
    derivatives={
        "a": lambda grad, b: grad / conjugate(b),
        "b": lambda grad, a, b: -grad * conjugate(a / b / b),
    },
    lowers_to="div",
)
NEG = _Minus(
    "neg",
    "x",
    kernel=lambda xp, x: -x,  # Never in place: NumPy 2.4 misreads `x` if `out` is strided too.
    accepts=NUMERIC,
    derivatives={"x": lambda grad: -grad},
    lowers_to="neg",
)


def _scaled(primitive: Elementwise, input: Operand, other: Operand, alpha: Operand) -> Operand:
    """`alpha * other`, in the dtype that it is computed in beside `input`."""
    if not isinstance(alpha, Tensor) and alpha == 1:
        return other
    dtype, kind = dtype_of(input, other), dtype_of(alpha).kind
    if primitive is SUB:
        _refuse_bools(specs_of((input, other)))  # Scaled, a bool would be a number.
    if kind > max(dtype.kind, Kind.INTEGER):
        raise RuntimeError(f"for {dtype.name} tensors, alpha must not be {kind.name.lower()}")
    alpha = alpha != 0 if dtype is dtypes.bool_ else alpha
    return (upcast(other, dtype) if isinstance(other, Tensor) else other) * alpha


def _declare_sum(name: str, primitive: Elementwise, *aliases: str) -> Callable[..., Tensor]:
    def last_step(input: Tensor, other: Operand, *, alpha: Operand = 1) -> tuple[Any, ...]:
        return primitive, _scaled(primitive, input, other, alpha)

    @operator(
        name=name,
        inplace=True,
        symbol=name,
        aliases=aliases,
        primitive=primitive,
        last_step=last_step,
    )
    def combine(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
        """`input` plus or minus `alpha * other`."""
        scaled = _scaled(primitive, input, other, alpha)
        result = primitive(input, scaled)
        return result if scaled is other else result.to(dtype_of(input, other))

    return combine


add = _declare_sum("add", ADD)
sub = _declare_sum("sub", SUB, "subtract")


@operator(inplace=True, symbol="mul", aliases=["multiply"], primitive=MUL)
def mul(input: Operand, other: Operand) -> Tensor:
    return MUL(input, other)


@operator(inplace=True, symbol="truediv", primitive=DIV)
def true_divide(input: Operand, other: Operand) -> Tensor:
    # In PyTorch `2 / x` scales a reciprocal, so `x` may be overwritten before the backward pass.
    return DIV(input, other if isinstance(input, Tensor) else unshared(other))


@method
def __rdiv__(input: Tensor, other: Operand) -> Tensor:
    return DIV(other, unshared(input))


@operator(inplace=True, symbol="neg", aliases=["negative"], primitive=NEG)
def neg(input: Tensor) -> Tensor:
    return NEG(input)


@function
def rsub(input: Tensor, other: Operand, alpha: Number = 1) -> Tensor:
    """`other - alpha * input`."""
    return sub(other, input, alpha=alpha)


@operator(out=False, symbol="pos")
def positive(input: Tensor) -> Tensor:
    if input.dtype is dtypes.bool_:
        raise RuntimeError("the `+` operator is not supported on a bool tensor")
    return input


# Unlike `DIV`, it needs only its result for the gradient.
RECIPROCAL = Elementwise(
    "reciprocal",
    "x",
    kernel=lambda xp, x: 1 / x,
    promotion=Promotion.TO_FLOAT,
    decomposition=lambda x: DIV(1, x),
    derivatives={"x": lambda grad, out: -grad * conjugate(out * out)},
)


@operator(inplace=True, primitive=RECIPROCAL)
def reciprocal(input: Tensor) -> Tensor:
    return RECIPROCAL(input)


def _times(value: Operand, tensor: Tensor) -> Tensor:
    """Scale by a number, which is converted to the tensor's dtype instead of promoting it."""
    if isinstance(value, Tensor):
        return tensor * value.to(tensor.dtype)
    dtypes.check_fits(value, tensor.dtype)
    if tensor.dtype.kind is Kind.INTEGER:
        value = int(value.real)
    return tensor if value == 1 else tensor * value


def _declare_scaled_update(name: str, combine: Elementwise) -> None:
    def last_step(
        input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1
    ) -> tuple[Elementwise, Tensor]:
        if combine is DIV:
            require_inexact(name, dtype_of(tensor1, tensor2))
        a, b = widened(dtype_of(input, tensor1, tensor2), tensor1, tensor2)
        return ADD, combine(_times(value, a), b)

    @operator(name=name, inplace=True, last_step=last_step)
    def update(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
        """`input` plus `value` times the product, or the quotient, of two tensors."""
        _, term = last_step(input, tensor1, tensor2, value=value)
        # The term is a temporary, so where nothing watches, it can hold the sum.
        is_reused = term._spec is input._spec and update_directly(ADD, (term, input), {})
        total = term if is_reused else input.to(term.dtype) + term
        return total.to(dtype_of(input, tensor1, tensor2))


_declare_scaled_update("addcmul", MUL)
_declare_scaled_update("addcdiv", DIV)


@operator(inplace=True)
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`, measured from the nearer end so that both are exact."""
    dtype = input.dtype
    if dtype.kind < Kind.FLOAT:
        raise unsupported_dtype("lerp", dtype)
    for other in (end, weight if isinstance(weight, Tensor) and weight.ndim else end):
        if other.dtype is not dtype:
            raise RuntimeError(f"lerp() expected dtype {dtype.name} but got {other.dtype.name}")
    start, end = widened(dtype, input, end)
    step = end - start
    if not isinstance(weight, Tensor):
        return (start + step * weight if abs(weight) < 0.5 else end - step * (1 - weight)).to(dtype)
    weight = weight.to(step.dtype)
    near_start = weight.abs() < 0.5
    return (where(near_start, start, end) + step * where(near_start, weight, weight - 1)).to(dtype)


def _refuse_zero(xp: Any, specs: Any, position: int, divisor: Any) -> None:
    size = ADD.promoted(specs).itemsize
    if size < getattr(divisor, "itemsize", 8):  # It will wrap around, perhaps to zero.
        divisor = divisor % 256**size
    is_zero = divisor == 0  # A number may be symbolic, so it must not become an array.
    if is_zero.any() if hasattr(is_zero, "any") else is_zero:
        raise RuntimeError("ZeroDivisionError: integer division or modulo by zero")


def _trunc_divide(xp: Any, a: Any, b: Any) -> Any:
    return xp.trunc(a / b) if a.dtype.kind == "f" else (a - xp.fmod(a, b)) // b


def _division(name: str, kernel: Any, **derivatives: Any) -> Elementwise:
    return Elementwise(
        name,
        "a, b",
        kernel=kernel,
        accepts=REAL_NUMERIC,
        check=_refuse_zero,
        checked=slice(1, 2),
        derivatives=derivatives,
        lowers_to=name,
    )


def flat(grad: Tensor) -> Tensor:
    """The derivative of a step function."""
    return grad.new_zeros(grad.shape)


FLOOR_DIVIDE = _division("floor_divide", Ufunc("floor_divide"), a=flat, b=flat)
TRUNC_DIVIDE = _division("trunc_divide", _trunc_divide, a=flat, b=flat)
REMAINDER = _division(
    "remainder",
    Ufunc("remainder"),
    a=lambda grad: grad,
    b=lambda grad, a, b: -grad * FLOOR_DIVIDE(a, b),
)
FMOD = _division(
    "fmod", Ufunc("fmod"), a=lambda grad: grad, b=lambda grad, a, b: -grad * TRUNC_DIVIDE(a, b)
)


@operator(inplace=True, aliases=["divide"], primitive=DIV)
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """True division, or with `rounding_mode` "floor" or "trunc", a whole quotient."""
    divisions = {None: DIV, "floor": FLOOR_DIVIDE, "trunc": TRUNC_DIVIDE}
    if rounding_mode not in divisions:
        raise RuntimeError(f"rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
    if rounding_mode == "trunc" and dtype_of(input, other) in dtypes.HALVES:
        return DIV(input, other).trunc()  # PyTorch rounds the quotient to half precision first.
    return divisions[rounding_mode](input, other)


@operator(inplace=True, symbol="floordiv", primitive=FLOOR_DIVIDE)
def floor_divide(input: Operand, other: Operand) -> Tensor:
    return FLOOR_DIVIDE(input, other)


@operator(inplace=True, symbol="mod", primitive=REMAINDER)
def remainder(input: Operand, other: Operand) -> Tensor:
    """The remainder that has the divisor's sign, as Python's `%` does."""
    return REMAINDER(input, other)


@operator(inplace=True, primitive=FMOD)
def fmod(input: Tensor, other: Operand) -> Tensor:
    """The remainder that has the dividend's sign, as C's `fmod` does."""
    return FMOD(input, other)


def _power(xp: Any, a: Any, b: Any) -> Any:
    if a.dtype.kind != "i":
        return xp.power(a, b)
    # NumPy refuses negative integer exponents. They round to zero, unless the base is 1 or -1.
    return xp.where(b < 0, xp.where(abs(a) == 1, xp.power(a, b & 1), 0), xp.power(a, b * (b >= 0)))


def _power_by_base(grad: Tensor, a: Tensor, b: Any) -> Tensor:
    if not isinstance(b, Tensor) and b == 0:
        return flat(grad)
    slope: Tensor = grad * conjugate(b * a ** (b - 1))
    return where(b == 0, 0, slope) if isinstance(b, Tensor) else slope


def _power_by_exponent(grad: Tensor, a: Any, b: Tensor, out: Tensor) -> Tensor:
    base = a.to(out.dtype) if isinstance(a, Tensor) else out.new_full((), a)
    return grad * where((base == 0) & (b.real >= 0), 0, out * base.log()).conj()


POW = Elementwise(
    "pow",
    "a, b",
    kernel=_power,
    accepts=NUMERIC,
    derivatives={"a": _power_by_base, "b": _power_by_exponent},
    lowers_to="pow",
)

# PyTorch computes these powers so, which differs from `pow` at -0 and at minus infinity.
_SIMPLE_POWERS: dict[Number, Callable[[Tensor], Tensor]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: DIV(1, x),
    -2: lambda x: DIV(1, x * x),
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: x.rsqrt(),
}


@operator(inplace=True, symbol="pow")
def pow(input: Operand, exponent: Operand) -> Tensor:
    if isinstance(input, Tensor) and isinstance(exponent, (int, float)):
        dtype = dtype_of(input, exponent)
        if dtype.kind <= Kind.INTEGER and exponent < 0:
            raise RuntimeError("Integers to negative integer powers are not allowed.")
        if dtype is dtypes.bool_:
            return input.clone() if exponent else input.new_ones(input.shape)
        if exponent in _SIMPLE_POWERS:
            return _SIMPLE_POWERS[exponent](upcast(input, dtype)).to(dtype)
    return POW(input, exponent)


@operator(inplace=True)
def square(input: Tensor) -> Tensor:
    return pow(input, 2)
