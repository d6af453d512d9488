"""Reading and writing at positions that tensors give.

Both primitives index the leading dimensions with int64 tensors of one shape:
`INDEX(x, i, j)[b..., rest...]` is `x[i[b...], j[b...], rest...]`. Every other form of
advanced indexing is these two between views.
"""

from __future__ import annotations

import enum
import functools
import math

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core import dtypes, layout
from stridewise.eager.core.declare import function, operator
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.layout import with_size, wrap_dim
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec, common_device, make_spec
from stridewise.eager.core.writes import update, write
from stridewise.eager.hints import Any, Callable, Dims, Sequence, Tensor
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_indices, require_int64

FLATTENED_FROM = 512  # With fewer values, computing their addresses costs more than it saves.


class Bounds(enum.Enum):
    """Each of PyTorch's operators has its own idea of a bad index, and of what to raise."""

    WRAP = (True, IndexError)
    INDEX_ERROR = (False, IndexError)
    RUNTIME_ERROR = (False, RuntimeError)

    def __init__(self, allows_negative: bool, error: type[Exception]) -> None:
        self.allows_negative, self.error = allows_negative, error

    def __repr__(self) -> str:
        return self.name.lower()


def _unbroadcast(array: Any) -> Any:
    """The same array, with a size of 1 wherever it only repeats itself."""
    if all(array.strides):
        return array
    return array[tuple([slice(None) if stride else slice(1) for stride in array.strides])]


def _check_bounds(xp: Any, size: int, index: Any, bounds: Bounds) -> None:
    index = _unbroadcast(index)
    # Read as unsigned, a negative index is huge, so one pass settles the usual case.
    if not index.size or index.view("uint64").max() < size:
        return
    for extreme in (int(index.min()), int(index.max())):
        if not (-size if bounds.allows_negative else 0) <= extreme < size:
            raise bounds.error(f"index {extreme} is out of bounds for a dimension with size {size}")


def _outer_dims(strides: Sequence[int], indexed: int) -> int:
    """How many of the dimensions after the indexed ones lie outside them in memory.

    They do so in the result too, which spares `x[:, index]` two transpositions.
    """
    rest = strides[indexed:]
    return next((at for at, step in enumerate(rest) if not 0 < strides[0] < step), len(rest))


def moved_behind(count: int, behind: int, rank: int) -> list[int]:
    """The permutation that moves the first `count` dimensions behind the `behind` next ones."""
    return [*range(count, count + behind), *range(count), *range(count + behind, rank)]


def _index_rule(x: Spec, *indices: Spec, bounds: Bounds) -> Spec:
    shape = indices[0].shape + x.shape[len(indices) :]
    order = moved_behind(indices[0].ndim, _outer_dims(x.strides, len(indices)), len(shape))
    strides = layout.dense_strides(shape, reversed(order))
    return make_spec(shape, x.dtype, common_device([x, *indices]), strides)


def _flattened(
    xp: Any, x: Any, indices: tuple[Any, ...], bounds: Bounds
) -> tuple[Any, tuple[Any, ...]]:
    """A vector and an index that name the same elements, if that is worth it; else those given.

    NumPy is several times faster with one index into a vector than in any other case.
    """
    trailing = x.shape[len(indices) :]
    if x.ndim == 1 or indices[0].size * math.prod(trailing) < FLATTENED_FROM:
        return x, indices
    in_memory_order = x.transpose(sorted(range(x.ndim), key=lambda dim: -x.strides[dim]))
    if not in_memory_order.flags.c_contiguous:
        return x, indices
    positions = [_unbroadcast(index)[(..., *[None] * len(trailing))] for index in indices]
    positions += xp.indices(trailing, sparse=True)
    terms = []
    for position, size, stride in zip(positions, x.shape, x.strides):
        wrapped = position % size if bounds.allows_negative and position.min() < 0 else position
        terms.append(wrapped if stride == x.itemsize else wrapped * (stride // x.itemsize))
    addresses = functools.reduce(xp.add, sorted(terms, key=xp.size))
    return in_memory_order.reshape(-1), (xp.broadcast_to(addresses, indices[0].shape + trailing),)


def _index_kernel(xp: Any, x: Any, *indices: Any, bounds: Bounds) -> Any:
    if len(indices) == x.ndim:
        x, indices = _flattened(xp, x, indices, bounds)
        return x[indices]
    outer = _outer_dims(x.strides, len(indices))
    x = x.transpose(moved_behind(len(indices), outer, x.ndim)) if outer else x
    if len(indices) == 1 and x.flags.c_contiguous:
        picked = x.take(indices[0], outer)
    else:
        picked = x[(slice(None),) * outer + indices]
    return picked.transpose(moved_behind(outer, indices[0].ndim, picked.ndim)) if outer else picked


def _index_put_rule(
    x: Spec, values: Spec, *indices: Spec, accumulate: bool, bounds: Bounds
) -> Spec:
    common_device([x, values, *indices])
    return x if x.is_dense else x.new()


def combine_at(
    xp: Any, ufunc: Any, x: Any, values: Any, indices: tuple[Any, ...], bounds: Bounds
) -> None:
    """`x[indices] = ufunc(x[indices], values)`, with every duplicate counted."""
    x, indices = _flattened(xp, x, indices, bounds)
    if x.ndim == 1:
        indices, values = (indices[0].ravel(),), values.ravel()
    ufunc.at(x, indices, values)


def _index_put_update(
    xp: Any, x: Any, values: Any, *indices: Any, accumulate: bool, bounds: Bounds
) -> None:
    if accumulate:
        combine_at(xp, xp.add, x, values, indices, bounds)
        return
    if len(indices) == x.ndim:  # Whole rows are quicker to copy as rows.
        x, indices = _flattened(xp, x, indices, bounds)
    x[indices] = values


def _overwritten_derivative(grad: Tensor, indices: list[Tensor], accumulate: bool) -> Tensor:
    return grad if accumulate else put(grad, indices, grad.new_zeros(()), False)


INDEX = Primitive(
    "index",
    "x, *indices",
    rule=_index_rule,
    kernel=_index_kernel,
    check=lambda xp, specs, at, index, bounds: _check_bounds(
        xp, specs[0].shape[at - 1], index, bounds
    ),
    checked=slice(1, None),
    derivatives={
        "x": lambda grad, x_spec, indices: put(grad.new_zeros(x_spec.shape), indices, grad, True)
    },
    lowers_to="gather",
    batching="index",
)
INDEX_PUT = Primitive(
    "index_put",
    "x, values, *indices",
    rule=_index_put_rule,
    update=_index_put_update,
    check=lambda xp, specs, at, index, bounds, **how: _check_bounds(
        xp, specs[0].shape[at - 2], index, bounds
    ),
    checked=slice(2, None),
    derivatives={"x": _overwritten_derivative, "values": lambda grad, indices: pick(grad, indices)},
    lowers_to="scatter",
    batching="scatter",
)


def broadcast_indices(indices: Sequence[Tensor], bounds: Bounds) -> list[Tensor]:
    for index in indices:
        if index.dtype not in (dtypes.int64, dtypes.int32):
            raise bounds.error(f"indices must be int64 or int32, not {index.dtype.name}")
    try:
        shape = layout.broadcast_shapes(*[index._spec.shape for index in indices])
    except RuntimeError:
        shapes = ", ".join(str(list(index.shape)) for index in indices)
        raise IndexError(f"indexing tensors could not be broadcast together: {shapes}") from None
    widened = [index if index.dtype is dtypes.int64 else index.long() for index in indices]
    return [index if index._spec.shape == shape else index.expand(shape) for index in widened]


def pick(x: Tensor, indices: Sequence[Tensor], bounds: Bounds = Bounds.WRAP) -> Tensor:
    """`x[indices]`, where the indices are broadcast together."""
    return pick_behind(0, x, indices, bounds).contiguous()


def pick_behind(outer: int, x: Tensor, indices: Sequence[Tensor], bounds: Bounds) -> Tensor:
    """As `pick`, but in any layout, and with the indices' dimensions behind `outer` others."""
    indices = broadcast_indices(indices, bounds)
    picked = INDEX(x, *indices, bounds=bounds)
    return picked.permute(moved_behind(indices[0].ndim, outer, picked.ndim)) if outer else picked


def put(
    x: Tensor,
    indices: Sequence[Tensor],
    values: Tensor,
    accumulate: bool,
    bounds: Bounds = Bounds.WRAP,
    in_place: bool = False,
) -> Tensor:
    """`x[indices] = values`, or `+=` with every duplicate counted; on a copy unless `in_place`."""
    if values.dtype is not x.dtype:
        raise RuntimeError(f"cannot put {values.dtype.name} values into a {x.dtype.name} tensor")
    indices = broadcast_indices(indices, bounds)
    if accumulate and needs_widening(x, in_place):
        return combine_widened(
            lambda total, terms, in_place: put(total, indices, terms, True, bounds, in_place),
            x,
            indices,
            values,
            bounds,
            in_place,
        )
    operands = (x, values.expand(indices[0].shape + x.shape[len(indices) :]), *indices)
    if in_place:
        return update(INDEX_PUT, *operands, accumulate=accumulate, bounds=bounds)
    return INDEX_PUT(*operands, accumulate=accumulate, bounds=bounds)


def needs_widening(x: Tensor, in_place: bool) -> bool:
    """A sum of ones stalls at 256 in bfloat16, and at 2,048 in float16."""
    # Elements that are one in memory must see each other's updates, which a copy would hide.
    return x.dtype in dtypes.HALVES and not (
        in_place and layout.may_overlap_itself(x.shape, x.stride())
    )


def combine_widened(
    combine: Callable[[Tensor, Tensor, bool], Tensor],
    x: Tensor,
    indices: Sequence[Tensor],
    values: Tensor,
    bounds: Bounds,
    in_place: bool,
) -> Tensor:
    """`combine(x, values, in_place)`, which changes `x[indices]`, in float32 and rounded once."""
    if not in_place or is_tracked(x) or is_tracked(values):
        result = combine(upcast(x), upcast(values), False)
        return write(x, result) if in_place else result.to(x.dtype)
    # Only the named elements are converted, so a few rows of a large table cost a few rows.
    wide = x.new_empty(x.shape, dtype=dtypes.float32)
    put(wide, indices, upcast(pick(x, indices, bounds)), False, bounds, in_place)
    combine(wide, upcast(values), in_place)
    return put(x, indices, pick(wide, indices, bounds).to(x.dtype), False, bounds, in_place)


def coordinates(input: Tensor, dim: int, index: Tensor) -> list[Tensor]:
    """Each element's own position in `index`, except along `dim`, where it is the element."""
    if max(index.ndim, 1) != max(input.ndim, 1):
        raise RuntimeError("Index tensor must have the same number of dimensions as input tensor")
    dim, result = wrap_dim(dim, input.ndim), []
    for other, size in enumerate(index.shape or (1,)):
        if other == dim:
            result.append(index)
        elif size > input.shape[other]:
            raise RuntimeError(
                f"Size does not match at dimension {other}: expected index {list(index.shape)} to "
                f"be no larger than input {list(input.shape)} apart from dimension {dim}"
            )
        else:
            result.append(index._new_arange(size).view(size, *[1] * (index.ndim - 1 - other)))
    return result


def unravelled(flat: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """The coordinates of flat positions. The first is not wrapped, so it shows any bad position."""
    inner = []
    for size in reversed(shape[1:]):
        inner.append(flat % size)
        flat = flat // size
    return [flat, *reversed(inner)]


def at_least_vector(input: Tensor) -> Tensor:
    return input if input.ndim else input.view(1)


@operator()
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """Pick along `dim`: for 0, `out[i][j] = input[index[i][j]][j]`."""
    if not index.numel():
        wrap_dim(dim, input.ndim)
        return input.flatten()[:0].clone().view(index.shape)
    indices = coordinates(input, dim, index)
    picked = pick(at_least_vector(input), indices, Bounds.RUNTIME_ERROR)
    return picked._picked_from(input, indices) if sparse_grad else picked


@operator()
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` that a vector of indices names."""
    if index.ndim > 1:
        raise IndexError("index_select(): Index is supposed to be a vector")
    require_indices("index_select", index)
    dim, index = wrap_dim(dim, input.ndim), at_least_vector(index)
    if not input.ndim:
        if len(index) != 1:
            raise RuntimeError("index_select(): a 0-dimensional tensor takes exactly one index")
        return pick(input.view(1), [index], Bounds.INDEX_ERROR).view(())
    moved = input.permute(moved_behind(dim, 1, input.ndim)) if dim else input
    bounds = Bounds.RUNTIME_ERROR if dim else Bounds.INDEX_ERROR
    return pick_behind(dim, moved, [index], bounds).contiguous()


@function
def embedding(weight: Tensor, indices: Tensor) -> Tensor:
    """The rows of a table."""
    if weight.ndim != 2:
        raise RuntimeError("'weight' must be 2-D")
    require_indices("embedding", indices)
    return pick(weight, [indices], Bounds.INDEX_ERROR)


@operator()
def take(input: Tensor, index: Tensor) -> Tensor:
    """Pick from the tensor as if it were a flat vector."""
    require_int64("take", index)
    return pick(input.reshape(-1), [index])


@operator()
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """As `gather`, but the other dimensions are broadcast."""
    require_int64("take_along_dim", indices)
    if dim is None:
        return gather(input.reshape(-1), 0, indices.reshape(-1))
    if input.ndim != indices.ndim:
        raise RuntimeError("take_along_dim(): input and indices must have the same rank")
    if not input.ndim:
        return gather(input, dim, indices)
    dim = wrap_dim(dim, input.ndim)
    others = [with_size(x.shape, dim, 1) for x in (input, indices)]
    shape = [-1 if at == dim else n for at, n in enumerate(layout.broadcast_shapes(*others))]
    # PyTorch wraps every index round here, however large.
    return gather(input.expand(shape), dim, (indices % max(input.size(dim), 1)).expand(shape))


@operator(method=False, out=False)
def unravel_index(indices: Tensor, shape: Dims) -> tuple[Tensor, ...]:
    """The coordinates that positions in a flat vector have in a tensor of this shape."""
    if indices.dtype.kind is not Kind.INTEGER:
        raise TypeError(f"unravel_index() needs integers, but got {indices.dtype.name}")
    sizes = layout.integers((shape,))
    if min(sizes, default=0) < 0:
        raise ValueError(f"unravel_index(): the shape {list(sizes)} has a negative size")
    steps = layout.contiguous_strides(sizes)
    return tuple([indices.long() // step % size for size, step in zip(sizes, steps)])
