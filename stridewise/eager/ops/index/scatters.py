"""Writing at positions that tensors give, or combining with what is there."""

from __future__ import annotations

import dataclasses
import functools
import inspect

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.layout import with_size, wrap_dim
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.writes import refuse_partial_overlap, update, write
from stridewise.eager.hints import Any, Callable, DType, Number, Operand, Tensor
from stridewise.eager.ops.index.gathers import (
    INDEX_PUT,
    Bounds,
    at_least_vector,
    broadcast_indices,
    combine_at,
    combine_widened,
    coordinates,
    needs_widening,
    pick,
    put,
    unravelled,
)
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.validation import require_indices, require_int64

UFUNCS = {"prod": "multiply", "amax": "maximum", "amin": "minimum"}
ROUNDING = ("sum", "mean", "prod")  # The reductions that do more than choose a value.


def _count(like: Tensor, indices: list[Tensor], flags: Tensor) -> Tensor:
    """How many of the true flags are sent to each element."""
    return put(like.new_zeros(like.shape, dtype=dtypes.int64), indices, flags.long(), True)


def _product_derivatives(
    grad: Tensor, x: Tensor, values: Tensor, indices: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """The product of all the other factors, found without dividing by zero."""
    is_zero = values == 0
    nonzero = where(is_zero, 1, values)
    product = INDEX_REDUCE(
        x.new_ones(x.shape), nonzero, *indices, reduce="prod", bounds=Bounds.WRAP
    )
    zeros = _count(x, indices, is_zero)
    # A lone zero stays in the product as a factor, which keeps second derivatives right.
    own_zero = where(is_zero, values, 0)
    zero = put(x.new_zeros(x.shape), indices, own_zero, True)

    def factor(count: Tensor, lone_zero: Tensor) -> Tensor:
        return where(count == 0, 1, where(count == 1, lone_zero, 0))

    other_zeros = factor(pick(zeros, indices) - is_zero.long(), pick(zero, indices) - own_zero)
    others = pick(x * product, indices) / nonzero * other_zeros
    return grad * (product * factor(zeros, zero)).conj(), pick(grad, indices) * others.conj()


def _reduce_derivatives(
    grad: Tensor, x: Tensor, values: Tensor, indices: list[Tensor], out: Tensor, reduce: str
) -> tuple[Tensor, Tensor]:
    if reduce == "prod":
        return _product_derivatives(grad, x, values, indices)
    kept, chosen = x == out, values == pick(out, indices)
    share = grad / (_count(x, indices, chosen) + kept)  # Ties share the gradient equally.
    return share * kept, pick(share, indices) * chosen


INDEX_REDUCE: Primitive = Primitive(
    "index_reduce",
    "x, values, *indices",
    rule=lambda *specs, reduce, bounds: INDEX_PUT.infer(
        specs, {"accumulate": True, "bounds": bounds}
    ),
    update=lambda xp, x, values, *indices, reduce, bounds: combine_at(
        xp, getattr(xp, UFUNCS[reduce]), x, values, indices, bounds
    ),
    check=INDEX_PUT.check,
    checked=INDEX_PUT.checked,
    derivatives={"x, values": _reduce_derivatives},
    lowers_to="scatter",
    batching="scatter",
)


def _neutral(reduce: str, dtype: DType) -> Number:
    if reduce not in ("amax", "amin"):
        return reduce == "prod"
    least, greatest = dtypes.extremes(dtype)
    return least if reduce == "amax" else greatest


@dataclasses.dataclass
class Delivery:
    """Values on their way into a tensor, whose dimension `dim` is indexed as if it were first."""

    indices: list[Tensor]
    values: Tensor
    bounds: Bounds
    dim: int = 0
    reduce: str | None = None  # None overwrites.
    include_self: bool = True
    alpha: Number = 1  # Scales the values.
    keeps_layout: bool = False  # Otherwise a copy is contiguous. PyTorch's operators vary.

    def into(self, input: Tensor, in_place: bool) -> Tensor:
        target = at_least_vector(input if in_place or self.keeps_layout else input.contiguous())
        target = target.movedim(self.dim, 0) if self.dim else target
        if self.values.dtype is not target.dtype:
            raise RuntimeError(f"cannot put {self.values.dtype.name} into {target.dtype.name}")
        if self.reduce in ROUNDING and needs_widening(target, in_place):
            result = combine_widened(
                self._combine, target, self.indices, self.values, self.bounds, in_place
            )
        else:
            result = self._combine(target, self.values, in_place)
        if in_place:
            return input
        result = result.movedim(0, self.dim) if self.dim else result
        return result if input.ndim else result.view(())

    def _combine(self, target: Tensor, values: Tensor, in_place: bool) -> Tensor:
        if self.alpha != 1:
            values = values * values.new_full((), self.alpha)
        if self.reduce is not None and not self.include_self:
            neutral = target.new_full((), _neutral(self.reduce, target.dtype))
            target = put(target, self.indices, neutral, False, self.bounds, in_place)
        if self.reduce in UFUNCS:
            return self._reduce(target, values, in_place)
        adds = self.reduce is not None
        total = put(target, self.indices, values, adds, self.bounds, in_place)
        if self.reduce != "mean":
            return total
        counts = _count(total, self.indices, total.new_ones(())) + self.include_self
        rounding = "floor" if total.dtype.kind < Kind.FLOAT else None
        mean = total.div(counts.clamp(min=1), rounding_mode=rounding).to(total.dtype)
        return write(total, mean) if in_place else mean

    def _reduce(self, target: Tensor, values: Tensor, in_place: bool) -> Tensor:
        operands = (values, *broadcast_indices(self.indices, self.bounds))
        attrs = {"reduce": self.reduce, "bounds": self.bounds}
        if not in_place:
            return INDEX_REDUCE(target, *operands, **attrs)
        if is_tracked(target) or is_tracked(values):
            # The derivative needs the values that are about to be overwritten.
            return write(target, INDEX_REDUCE(target.clone(), *operands, **attrs))
        return update(INDEX_REDUCE, target, *operands, **attrs)


def _both_forms(plan: Callable[..., Delivery]) -> Callable[..., Tensor]:
    """Declare `name` and `name_` from a function that says what they write, and where."""

    def form(in_place: bool) -> Callable[..., Tensor]:
        @functools.wraps(plan)
        def deliver(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            for argument in args if in_place else ():
                refuse_partial_overlap(input, argument)
            return plan(input, *args, **kwargs).into(input, in_place)

        signature = inspect.signature(plan).replace(return_annotation="Tensor")
        setattr(deliver, "__signature__", signature)  # noqa: B010
        return deliver

    name = plan.__name__.lstrip("_")
    operator(name=f"{name}_", function=False, out=False)(form(in_place=True))
    return operator(name=name)(form(in_place=False))


def _elements(input: Tensor, dim: int, index: Tensor, src: Operand, **how: Any) -> Delivery:
    """For `dim` 0, `src[i][j]` goes to `[index[i][j]][j]`."""
    values = at_least_vector(src) if isinstance(src, Tensor) else input.new_full((), src)
    if not index.numel():
        wrap_dim(dim, input.ndim)
        nowhere = [index.new_empty(0, dtype=dtypes.int64)] * max(input.ndim, 1)
        return Delivery(nowhere, values.flatten()[:0], Bounds.RUNTIME_ERROR, **how)
    index = at_least_vector(index)
    if not isinstance(src, Tensor):
        values = values.expand(index.shape)
    elif values.ndim != index.ndim or any(map(int.__gt__, index.shape, values.shape)):
        raise RuntimeError(f"Expected index {list(index.shape)} to fit in src {list(src.shape)}")
    elif values.shape != index.shape:
        values = values[tuple(map(slice, index.shape))]
    return Delivery(coordinates(input, dim, index), values, Bounds.RUNTIME_ERROR, **how)


def _slices(input: Tensor, dim: int, index: Tensor, source: Tensor, **how: Any) -> Delivery:
    """For `dim` 0, `source[i]` goes to `[index[i]]`."""
    dim = wrap_dim(dim, input.ndim)
    if index.ndim > 1:
        raise IndexError(f"index should be a vector, but has shape {list(index.shape)}")
    require_indices("index_add", index)
    index, source = at_least_vector(index), at_least_vector(source)
    wanted = with_size(input.shape or (1,), dim, index.shape[0])
    if source.shape != wanted:
        raise RuntimeError(f"source must have shape {list(wanted)}, not {list(source.shape)}")
    values = source.movedim(dim, 0) if dim else source
    return Delivery([index], values, Bounds.INDEX_ERROR, dim, **how)


def _known_reduction(reduce: str, *known: str) -> str:
    name = {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}.get(reduce, reduce)
    if reduce not in known:
        raise RuntimeError(f"reduce must be one of {', '.join(known)}, but got {reduce!r}")
    return name


@_both_forms
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
) -> Delivery:
    """The inverse of `gather`: for 0, `out[index[i][j]][j] = src[i][j]`."""
    source = value if src is None else src
    if source is None:
        raise TypeError("scatter() needs either `src` or `value`")
    reduce = None if reduce is None else _known_reduction(reduce, "add", "multiply")
    return _elements(input, dim, index, source, reduce=reduce)


@_both_forms
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Delivery:
    """The adjoint of `gather`: for 0, `out[index[i][j]][j] += src[i][j]`."""
    return _elements(input, dim, index, src, reduce="sum")


@_both_forms
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Delivery:
    """As `scatter_add`, for "sum", "prod", "mean", "amax" or "amin"."""
    reduce = _known_reduction(reduce, "sum", "prod", "mean", "amax", "amin", "max", "min")
    return _elements(input, dim, index, src, reduce=reduce, include_self=include_self)


@_both_forms
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Delivery:
    """The inverse of `index_select`: for 0, `out[index[i]] = source[i]`."""
    require_int64("index_copy", index)
    if source.ndim == input.ndim and at_least_vector(source).size(dim) != index.numel():
        raise IndexError(f"{index.numel()} indices do not fit a source of {list(source.shape)}")
    return _slices(input, dim, index, source)


@_both_forms
def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1
) -> Delivery:
    """The adjoint of `index_select`: for 0, `out[index[i]] += alpha * source[i]`."""
    return _slices(input, dim, index, source, reduce="sum", alpha=alpha)


@_both_forms
def index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Delivery:
    """As `index_add`, for "prod", "mean", "amax" or "amin"."""
    reduce = _known_reduction(reduce, "prod", "mean", "amax", "amin")
    return _slices(input, dim, index, source, reduce=reduce, include_self=include_self)


@_both_forms
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Delivery:
    """For `dim` 0, `out[index[i]] = value`."""
    if index.dtype is not dtypes.int64:
        raise IndexError(f"index_fill() needs int64 indices, but got {index.dtype.name}")
    if index.ndim > 1 or (isinstance(value, Tensor) and value.ndim):
        raise RuntimeError("index_fill() needs a vector of indices and a 0-dimensional value")
    value = value.to(input.dtype) if isinstance(value, Tensor) else input.new_full((), value)
    dim, index = wrap_dim(dim, input.ndim), at_least_vector(index)
    if is_tracked(value):
        # A slice that is named twice must still count once in the value's gradient.
        order = index._new_arange(len(index))
        latest = put(index.new_zeros(at_least_vector(input).shape[dim]), [index], order, False)
        counts = (pick(latest, [index]) == order).view([len(index), *[1] * (input.ndim - 1)])
        value = where(counts, value, value.detach())
    return Delivery([index], value, Bounds.WRAP, dim, keeps_layout=True)


@_both_forms
def _put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Delivery:
    """The inverse of `take`."""
    require_int64("put", index)
    if index.numel() != source.numel():
        raise IndexError(f"put() got {index.numel()} indices for {source.numel()} values")
    indices = unravelled(index.reshape(-1), [max(size, 1) for size in input.shape])
    values, reduce = source.reshape(-1), "sum" if accumulate else None
    return Delivery(indices, values, Bounds.WRAP, reduce=reduce, keeps_layout=True)
