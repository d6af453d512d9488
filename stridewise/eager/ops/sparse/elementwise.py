"""Arithmetic that keeps zeros zero. All else would make a dense tensor, and so is refused."""

from __future__ import annotations

from stridewise.eager.core import dtypes
from stridewise.eager.core.layout import broadcast_shapes
from stridewise.eager.core.wrappers import Operator
from stridewise.eager.hints import Any, Tensor
from stridewise.eager.ops.copying.joins import cat
from stridewise.eager.ops.sparse.caching import derived
from stridewise.eager.ops.sparse.conversions import (
    add_into,
    as_coo,
    canonical,
    find,
    like,
    values_at,
)
from stridewise.eager.ops.sparse.shapes import broadcast
from stridewise.eager.ops.sparse.structure import united
from stridewise.eager.ops.sparse.tensor import (
    SparseTensor,
    coalesced,
    coo,
    handles,
    subject,
    summed,
)

LINEAR = "neg conj_physical"  # These can take duplicates one by one.
KEEPS_ZERO = """
    abs asin asinh atan atanh ceil deg2rad erf erfinv expm1 floor frac log1p nan_to_num rad2deg relu
    round sgn sign sin sinh sqrt square tan tanh trunc
"""
WITHOUT_IN_PLACE = "angle isinf isnan isneginf isposinf signbit"


def _in_place(names: str) -> str:
    return " ".join([f"{name}_" for name in names.split()])


def _on_values(func: Operator, input: SparseTensor, *args: Any, **kwargs: Any) -> Tensor:
    values = func(input._entries, *args, **kwargs)
    return input if values is input._entries else SparseTensor(input._pattern, values)


handles(f"{LINEAR} {_in_place(LINEAR)} positive conj resolve_conj")(_on_values)


@handles(f"{KEEPS_ZERO} {_in_place(KEEPS_ZERO)} {WITHOUT_IN_PLACE}")
def _on_sums(func: Operator, input: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A function of the elements, and so of the sums of duplicates."""
    target = subject(func, input)
    source = coalesced(target)
    result = _on_values(func, source, *args, **kwargs)
    is_in_place = func.__name__[-1] == "_" or kwargs.get("inplace")
    return target._become(source) if is_in_place and source is not target else result


@handles("fill_ normal_ uniform_")
def _fill(func: Operator, input: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Only the stored entries."""
    return _on_sums(func, input, *args, **kwargs)


def _is_scalar(operand: Any) -> bool:
    return not isinstance(operand, Tensor) or not (
        operand.ndim or isinstance(operand, SparseTensor)
    )


@handles("pow pow_")
def _power(func: Operator, input: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor) or not isinstance(input, SparseTensor):
        raise NotImplementedError("pow takes a sparse tensor only as the base of a number")
    if exponent == 0:
        raise RuntimeError("a sparse tensor to the power 0 would be dense; use .to_dense() first")
    return _on_sums(func, input, exponent)


@handles("div div_ true_divide true_divide_ floor_divide floor_divide_")
def _divide(func: Operator, input: Any, other: Any, **options: Any) -> Tensor:
    if not (isinstance(input, SparseTensor) and _is_scalar(other)):
        raise RuntimeError("a sparse tensor can only be divided, by a number or a 0-d dense tensor")
    rounds = options.get("rounding_mode") or func.__name__.startswith("floor")
    return (_on_sums if rounds else _on_values)(func, input, other, **options)


def _overwritten(target: SparseTensor, result: SparseTensor) -> Tensor:
    if result.shape != target.shape or not dtypes.can_cast(result.dtype, target.dtype):
        raise RuntimeError(
            f"a result of {result.dtype.name}{list(result.shape)} does not fit the sparse tensor "
            f"of {target.dtype.name}{list(target.shape)}"
        )
    return target._become(SparseTensor(result._pattern, result._entries.to(target.dtype)))


def _broadcast(input: SparseTensor, other: Tensor) -> SparseTensor:
    if input.shape == other.shape:
        return input
    return broadcast(input, broadcast_shapes(input.shape, other.shape))


@handles("mul")
def multiply(func: Operator, input: Any, other: Any) -> SparseTensor:
    if not isinstance(input, SparseTensor):
        input, other = other, input
    if _is_scalar(other):
        return SparseTensor(input._pattern, input._entries * other)
    input = _broadcast(input, other)
    if isinstance(other, SparseTensor):
        return _intersection(input, _broadcast(other, input))
    factors = values_at(other.expand(input.shape), input)
    result: SparseTensor = input._with_flat_entries(input._flat_entries() * factors)
    return result


def _intersection(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    if a._pattern.is_evidently(b._pattern):
        a, b = coalesced(a), coalesced(b)
        return SparseTensor(a._pattern, a._entries * b._entries)
    _require_alike("mul", a, b)
    left, right = canonical(a), canonical(b)
    indices = left._pattern.coordinates()
    places, is_shared = find(right, indices)
    kept = is_shared.nonzero()[:, 0]
    values = left._entries[kept] * right._entries[places[kept]]
    return like(coo(indices.index_select(1, kept), values, a.shape, True), a._pattern)


@handles("mul_")
def _multiply_in_place(func: Operator, input: Any, other: Any) -> Tensor:
    target = subject(func, input)
    if _is_scalar(other):
        return _on_values(func, target, other)
    return _overwritten(target, multiply(func, target, other))


def _require_alike(name: str, a: Tensor, b: Tensor) -> None:
    if a.shape != b.shape:
        raise RuntimeError(
            f"{name} needs tensors of one size, not {list(a.shape)}, {list(b.shape)}"
        )
    if isinstance(a, SparseTensor) and a.dense_dim() != b.dense_dim():
        raise RuntimeError(f"{name} needs sparse tensors with equally many dense dimensions")


def _signed(func: Operator, values: Tensor, alpha: Any) -> Tensor:
    scaled = values if type(alpha) is int and alpha == 1 else values * alpha
    if scaled.dtype is not values.dtype:  # As for dense tensors, `alpha` promotes nothing.
        if scaled.dtype.kind > dtypes.Kind.INTEGER:
            kind = scaled.dtype.kind.name.lower()
            raise RuntimeError(f"for {values.dtype.name} tensors, alpha must not be {kind}")
        scaled = scaled.to(values.dtype)
    return -scaled if func.__name__.startswith("sub") else scaled


def _refuse_dense_sum(func: Operator, input: Any, other: Any) -> None:
    if not (isinstance(input, Tensor) and isinstance(other, Tensor)):
        raise RuntimeError(f"{func.__name__} of a sparse tensor and a number would be dense")
    is_in_place = func.__name__[-1] == "_"
    if not isinstance(other, SparseTensor) and (input.is_sparse or is_in_place):
        raise RuntimeError(
            f"{func.__name__}(sparse, dense) is not supported; put the dense tensor first"
        )


@handles("add sub")
def _add(func: Operator, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    _refuse_dense_sum(func, input, other)
    dtype = dtypes.promote_types(input.dtype, other.dtype)
    if not isinstance(other, SparseTensor):
        return _signed(func, other.to(dtype), alpha) + input
    _require_alike(func.__name__, input, other)
    if not isinstance(input, SparseTensor):
        terms = _signed(func, other._flat_entries().to(dtype), alpha)
        return add_into(input.to(dtype, copy=True), other, terms)
    if input._pattern.is_evidently(other._pattern):
        return SparseTensor(input._pattern, func(input._entries, other._entries, alpha=alpha))
    a, b = as_coo(input), as_coo(other)
    places, grid = (a._pattern.coordinates(), b._pattern.coordinates()), a.shape[: a._pattern.rank]
    values = cat([a._entries.to(dtype), _signed(func, b._entries.to(dtype), alpha)])
    # A running sum of uncoalesced terms must not outgrow the dense tensor.
    is_crowded = values.shape[0] > grid.numel()
    are_coalesced = a._pattern.is_coalesced and b._pattern.is_coalesced
    if input.is_sparse and not (is_crowded or are_coalesced):
        return coo(cat(places, 1), values, input.shape, False)
    indices, grouping = derived(united, places, grid)
    return like(coo(indices, summed(values, grouping), input.shape, True), input._pattern)


@handles("add_ sub_")
def _add_in_place(func: Operator, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    """Adding to a dense tensor costs only the entries."""
    _refuse_dense_sum(func, input, other)
    _require_alike(func.__name__, input, other)
    if not dtypes.can_cast(other.dtype, input.dtype):
        raise RuntimeError(f"cannot add {other.dtype.name} to {input.dtype.name} in place")
    if not isinstance(input, SparseTensor):
        return add_into(input, other, _signed(func, other._flat_entries().to(input.dtype), alpha))
    if input._pattern.is_evidently(other._pattern):
        return _on_values(func, input, other._entries, alpha=alpha)
    return _overwritten(input, getattr(input, func.__name__[:-1])(other, alpha=alpha))


@handles("equal allclose")
def _compare(func: Operator, input: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
    """As the dense tensors would compare."""
    if not (isinstance(input, SparseTensor) and isinstance(other, SparseTensor)):
        raise NotImplementedError(
            f"{func.__name__} cannot compare a sparse tensor with a dense one"
        )
    if input.shape != other.shape and func.__name__ == "equal":
        return False
    return func(*aligned(input, other), *args, **kwargs)


def aligned(a: SparseTensor, b: SparseTensor) -> tuple[Tensor, Tensor]:
    """The values of both, wherever either has an entry."""
    union: Any = canonical(a).detach() + canonical(b).detach()
    return values_at(a, union), values_at(b, union)
