"""Evenly spaced numbers."""

from __future__ import annotations

import math

from stridewise.eager.capturing.symbols import as_index, computed
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import function, operator
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.primitive import Primitive, specs_of
from stridewise.eager.core.spec import Spec, common_dtype
from stridewise.eager.hints import Any, DType, Operand, Tensor
from stridewise.eager.ops.copying.joins import cat
from stridewise.eager.ops.creation.factories import IOTA, filled, new_spec
from stridewise.eager.ops.shared.validation import unsupported_dtype


@function
def arange(
    start: Any = None,
    end: Any = None,
    step: Any = 1,
    *,
    requires_grad: bool = False,
    **options: Any,
) -> Tensor:
    """`start, start + step, ...`, stopping before `end`."""
    given = (0, start, step) if end is None else (0 if start is None else start, end, step)
    start, end, step = (each.item() if isinstance(each, Tensor) else each for each in given)
    if options.get("dtype") is dtypes.int64 and abs(start + end + step) < math.inf:
        start, end, step = (computed(int, each) for each in (start, end, step))
    is_finite = abs(start) < math.inf and abs(end) < math.inf
    if not (is_finite and abs(step) > 0) or (end - start) * step < 0:
        raise RuntimeError(f"arange cannot go from {start} to {end} in steps of {step}")
    whole = all(isinstance(each, int) for each in (start, end, step))
    if whole:
        count = (end - start + step - (1 if step > 0 else -1)) // step
    else:
        count = math.ceil(min((end - start) / step, 2.0**63))
    spec = new_spec((count,), dtypes.default_of(Kind.INTEGER if whole else Kind.FLOAT), **options)
    if spec.dtype.kind in (Kind.BOOL, Kind.COMPLEX):
        raise unsupported_dtype("arange", spec.dtype)
    is_exact = start % 1 == step % 1 == 0 and abs(start) + abs(end) + abs(step) < 2**53
    if is_exact or spec.dtype.kind is Kind.INTEGER:
        start, step, whole = computed(int, start), computed(int, step), True
    values: Tensor = IOTA(like=spec.new(dtype=dtypes.int64))
    values = values if whole else values.double()
    values = values if step == 1 else values * step
    values = (values if start == 0 else values + start).to(spec.dtype)
    return values.requires_grad_() if requires_grad else values


@operator(name="range", method=False)
def _inclusive_range(start: float, end: float, step: float = 1, **options: Any) -> Tensor:
    """As `arange`, but `end` is included, and the result is floating-point by default."""
    if not (math.isfinite(start + end) and step and (end - start) * step >= 0):
        raise RuntimeError(f"range cannot go from {start} to {end} in steps of {step}")
    options["dtype"] = options.get("dtype") or dtypes.get_default_dtype()
    count = int((end - start) / step) + 1
    beyond = start + (count - (0 if step % 1 == 0 else 0.5)) * step
    return arange(start, beyond, step, **options)


def _spec_between(start: Operand, end: Operand, steps: int, options: dict[str, Any]) -> Spec:
    if any(isinstance(each, Tensor) and each.ndim for each in (start, end)):
        raise RuntimeError("the start and the end must be numbers or 0-dimensional tensors")
    kind = max(common_dtype(specs_of((start, end))).kind, Kind.FLOAT)
    spec = new_spec((as_index(steps),), dtypes.default_of(kind), **options)
    if kind is Kind.COMPLEX and not spec.dtype.is_complex:
        raise RuntimeError(f"complex end points need a complex dtype, not {spec.dtype.name}")
    return spec


def _spaced_kernel(xp: Any, first: Any, last: Any, *, like: Spec) -> Any:
    result, half = xp.empty(like.shape, like.dtype.numpy), like.numel // 2
    offsets = xp.arange(like.numel - half, dtype=first.dtype)
    offsets *= (last - first) / (like.numel - 1)
    xp.add(first, offsets[:half], out=result[:half], casting="unsafe")
    xp.subtract(last, offsets, out=result[half:][::-1], casting="unsafe")
    return result


def _spaced(first: Tensor, last: Tensor, *, like: Spec) -> Tensor:
    half = like.numel // 2
    offsets = first._new_arange(like.numel - half) * ((last - first) / (like.numel - 1))
    return cat([first + offsets[:half], (last - offsets).flip(0)]).to(like.dtype)


# Two halves, each counted from its own end so that both ends are exact.
SPACED = Primitive(
    "spaced",
    "first, last",
    rule=lambda first, last, like: like,
    kernel=_spaced_kernel,
    decomposition=_spaced,
)


def _between(start: Operand, end: Operand, spec: Spec, dtype: DType | None = None) -> Tensor:
    """Computed in double precision, and left so unless a dtype is given."""
    wide = spec.new((), dtypes.complex128 if spec.dtype.is_complex else dtypes.float64)
    first, last = filled(wide, start), filled(wide, end)
    if spec.numel < 2:
        return first.expand(spec.shape).to(dtype, copy=True)
    return SPACED(first, last, like=wide.new(spec.shape, dtype))


@function
def linspace(
    start: Operand, end: Operand, steps: int, *, requires_grad: bool = False, **options: Any
) -> Tensor:
    """`steps` numbers from `start` to `end`, both included."""
    spec = _spec_between(start, end, steps, options)
    if spec.dtype.kind is Kind.INTEGER:
        start, end = (x.long() if isinstance(x, Tensor) else int(x.real) for x in (start, end))
    return _between(start, end, spec, spec.dtype).requires_grad_(requires_grad)


@function
def logspace(
    start: Operand,
    end: Operand,
    steps: int,
    base: float = 10.0,
    *,
    requires_grad: bool = False,
    **options: Any,
) -> Tensor:
    """`base ** linspace(start, end, steps)`."""
    spec = _spec_between(start, end, steps, options)
    if spec.dtype.kind is Kind.INTEGER and steps > 1:
        start, end = (x.long() if isinstance(x, Tensor) else int(x.real) for x in (start, end))
    return (base ** _between(start, end, spec)).to(spec.dtype).requires_grad_(requires_grad)
