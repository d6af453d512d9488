"""Transposing, selecting and joining. Only a compressed tensor's transpose or batch is a view."""

from __future__ import annotations

import math

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.core.layout import broadcast_shapes, integers, with_size, wrap_dim, wrap_dims
from stridewise.eager.core.wrappers import Operator
from stridewise.eager.hints import Any, Sequence, Tensor
from stridewise.eager.ops.copying.joins import cat, stack
from stridewise.eager.ops.index.searching import searchsorted
from stridewise.eager.ops.shared.validation import Range, require_indices
from stridewise.eager.ops.sparse.accessors import pattern_in, sparse_method, wrong_layout
from stridewise.eager.ops.sparse.conversions import as_coo, canonical, like
from stridewise.eager.ops.sparse.copies import emptied
from stridewise.eager.ops.sparse.patterns import COO, compressed_pattern, coo_pattern, swapped
from stridewise.eager.ops.sparse.tensor import SparseTensor, coo, handles, subject


def transposed(input: SparseTensor) -> SparseTensor:
    """A view, with the last two sparse dimensions exchanged."""
    pattern, values = input._pattern, input._entries
    entry = len(pattern.batch)
    view = values.transpose(entry + 1, entry + 2) if pattern.block else values.view(values.shape)
    return SparseTensor(pattern.transposed(), view)


@handles("permute")
def _permute(func: Operator, input: SparseTensor, *order: Any, dims: Any = None) -> SparseTensor:
    pattern, rank = input._pattern, input._pattern.rank
    dims = wrap_dims(integers(order or (dims,)), input.ndim)
    if len(dims) != input.ndim or max(dims[:rank], default=-1) >= rank:
        raise RuntimeError(f"{list(dims)} must order the sparse dimensions, then the dense ones")
    shape, outer = [input.shape[dim] for dim in dims], input._entries.ndim - input.dense_dim()
    values = input._entries.permute(*range(outer), *[outer + dim - rank for dim in dims[rank:]])
    values = values.clone() if input.is_sparse else values
    result = SparseTensor(pattern.changed([*input.shape[:rank], *shape[rank:]]), values)
    if dims[:rank] == tuple(range(rank)):
        return result
    if dims[:rank] == swapped(range(rank), rank):
        return transposed(result)
    source = as_coo(result)
    indices = source._pattern.coordinates()
    moved = coo(stack([indices[dim] for dim in dims[:rank]]), source._entries, shape, False)
    return like(moved, pattern)


@handles("transpose swapaxes")
def _transpose(func: Operator, input: SparseTensor, dim0: int, dim1: int) -> SparseTensor:
    first, second = wrap_dim(dim0, input.ndim), wrap_dim(dim1, input.ndim)
    dims = [
        second if dim == first else first if dim == second else dim for dim in range(input.ndim)
    ]
    return _permute(func, input, dims=dims)


@handles("t")
def _t(func: Operator, input: SparseTensor) -> SparseTensor:
    if input.ndim > 2:
        raise RuntimeError(f"t() expects a tensor with at most 2 dimensions, but got {input.ndim}")
    return _transpose(func, input, 0, -1)


handles("t_")(lambda func, input: input._become(input.t()))
handles("transpose_")(lambda func, input, dim0, dim1: input._become(input.transpose(dim0, dim1)))
handles("adjoint")(lambda func, input: input.mH)


def _own_values(input: SparseTensor, values: Tensor, shape: Sequence[int]) -> SparseTensor:
    return SparseTensor(input._pattern.changed(shape), values)


def _dense_axis(input: SparseTensor, dim: int) -> int:
    """Which dimension of the values a dense dimension is."""
    return dim + input._entries.ndim - input.ndim


@handles("unsqueeze")
def _unsqueeze(func: Operator, input: SparseTensor, dim: int) -> SparseTensor:
    dim = wrap_dim(dim, input.ndim + 1)
    shape, source = (*input.shape[:dim], 1, *input.shape[dim:]), as_coo(input)
    if dim > input._pattern.rank:
        return _own_values(input, input._entries.unsqueeze(_dense_axis(input, dim)), shape)
    indices, values = source._pattern.coordinates(), source._entries
    indices = cat([indices[:dim], indices.new_zeros(1, indices.shape[1]), indices[dim:]])
    result = coo(indices, values.view(values.shape), shape, source._pattern.is_coalesced)
    return like(result, input._pattern) if dim <= len(input._pattern.batch) else result


def _within(input: SparseTensor, dim: int, start: int, length: int) -> tuple[Tensor, Tensor]:
    """The coordinates and values of a COO tensor's entries in a range."""
    indices = input._pattern.coordinates()
    kept = ((indices[dim] >= start) & (indices[dim] < start + length)).nonzero()[:, 0]
    return indices.index_select(1, kept), input._entries[kept]


@handles("select select_copy")
def _select(func: Operator, input: SparseTensor, dim: int, index: int) -> Tensor:
    if not input.ndim:
        raise IndexError("select() cannot be applied to a 0-dim tensor")
    pattern, dim = input._pattern, wrap_dim(dim, input.ndim)
    if not -input.shape[dim] <= index < input.shape[dim]:
        raise IndexError(
            f"index {index} is out of range for a dimension of size {input.shape[dim]}"
        )
    shape, index = input.shape[:dim] + input.shape[dim + 1 :], int(index) % input.shape[dim]
    if dim >= pattern.rank:
        return _own_values(input, input._entries.select(_dense_axis(input, dim), index), shape)
    if dim < len(pattern.batch):
        starts, others, values = [x.select(dim, index) for x in (*pattern.parts, input._entries)]
        batch = compressed_pattern(pattern.layout, shape, starts, others, pattern.block)
        return SparseTensor(batch, values)
    source = as_coo(input)
    indices, values = _within(source, dim, index, 1)
    if pattern.rank == 1:
        return values.sum(0, dtype=values.dtype)
    result = coo(cat([indices[:dim], indices[dim + 1 :]]), values, shape, source.is_coalesced())
    return result if input.is_sparse else canonical(result)


@handles("narrow_copy")
def _narrow(func: Operator, input: SparseTensor, dim: int, start: int, length: int) -> Tensor:
    dim = wrap_dim(dim, input.ndim)
    if not (start >= 0 and 0 <= length <= input.shape[dim] - start):
        raise RuntimeError(f"{length} elements from {start} on exceed the size {input.shape[dim]}")
    shape = with_size(input.shape, dim, length)
    if dim >= input._pattern.rank:
        values = input._entries.narrow_copy(_dense_axis(input, dim), start, length)
        return _own_values(input, values, shape)
    source = as_coo(input)
    indices, values = _within(source, dim, start, length)
    indices[dim] -= start
    return like(coo(indices, values, shape, source.is_coalesced()), input._pattern)


@handles("index_select")
def _index_select(func: Operator, input: Any, dim: int, index: Tensor) -> Tensor:
    input = subject(func, input)
    if index.ndim != 1 or isinstance(index, SparseTensor):
        raise IndexError("index_select(): the index must be a dense vector")
    require_indices("index_select", index)
    dim = wrap_dim(dim, input.ndim)
    size, shape = input.shape[dim], with_size(input.shape, dim, index.shape[0])
    message = f"index {{}} is out of bounds for a dimension with size {size}"
    index = Range(-size, size - 1, IndexError, message).enforce(index).long() % max(size, 1)
    if dim >= input._pattern.rank:
        return _own_values(input, func(input._entries, _dense_axis(input, dim), index), shape)
    source = as_coo(input)
    indices, (wanted, places) = source._pattern.coordinates(), index.sort(stable=True)
    firsts = searchsorted(wanted, indices[dim])
    counts = searchsorted(wanted, indices[dim], right=True) - firsts
    entries = counts.repeat_interleave()  # Each is taken as often as the index names its slice.
    ranks = entries._new_arange(entries.shape[0]) + (firsts + counts - counts.cumsum(0))[entries]
    indices = indices.index_select(1, entries)
    indices[dim] = places[ranks]
    return like(coo(indices, source._entries[entries], shape, False), input._pattern)


@handles("__getitem__")
def _index(func: Operator, input: Any, key: Any) -> Tensor:
    """Integers, None, and slices without a step. The result is a copy."""
    result: Tensor = subject(func, input)
    items = list(key) if isinstance(key, tuple) else [key]
    dim, count = 0, len([each for each in items if each is not None and each is not ...])
    if count > result.ndim:
        raise IndexError(f"too many indices for a tensor of dimension {result.ndim}")
    for item in items:
        if item is ...:
            dim += input.ndim - count
        elif item is None:
            result, dim = result.unsqueeze(dim), dim + 1
        elif isinstance(item, slice) and item.step in (None, 1):
            start, stop, _ = item.indices(result.shape[dim])
            is_whole = stop - start == result.shape[dim]
            result = result if is_whole else result.narrow_copy(dim, start, max(stop - start, 0))
            dim += 1
        elif hasattr(item, "__index__") and type(item) is not bool and not getattr(item, "ndim", 0):
            result = result.select(dim, item.__index__())
        else:
            raise input._unsupported("indexing with a step, a list or a tensor (see index_select)")
    return result


@handles("unbind")
def _unbind(func: Operator, input: SparseTensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple([input.select(dim, at) for at in range(input.size(dim))])


handles("__iter__")(lambda func, input: iter(input.unbind()))


@handles("cat")
def _cat(func: Operator, tensors: Sequence[Any], dim: int = 0) -> Tensor:
    first = tensors[0]
    if not all(isinstance(each, SparseTensor) and each.layout is first.layout for each in tensors):
        raise RuntimeError("cat needs all its tensors to have one layout")
    rank, dim = first._pattern.rank, wrap_dim(dim, first.ndim)
    for each in tensors:
        is_alike = each.ndim == first.ndim and each._pattern.rank == rank
        if not (is_alike and with_size(each.shape, dim, 0) == with_size(first.shape, dim, 0)):
            shapes = f"{list(first.shape)} and {list(each.shape)}"
            raise RuntimeError(f"cannot join sparse tensors of sizes {shapes} along {dim}")
    shape = with_size(first.shape, dim, sum([each.shape[dim] for each in tensors]))
    indices, values, start = [], [], 0
    for source in map(as_coo, tensors):
        own, entries, size = source._pattern.coordinates(), source._entries, source.shape[dim]
        if dim < rank:
            own = own + (own._new_arange(rank)[:, None] == dim) * start
        else:
            padded = entries.new_zeros(entries.shape[0], *shape[rank:])
            entries = padded.slice_scatter(entries, dim - rank + 1, start, start + size)
        indices.append(own)
        values.append(entries)
        start += size
    return like(coo(cat(indices, 1), cat(values), shape, False), first._pattern)


@handles("stack")
def _stack(func: Operator, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat([each.unsqueeze(dim) for each in tensors], dim)


def _with_rank(tensors: Sequence[Tensor], rank: int) -> list[Tensor]:
    return [each[(None,) * (rank - each.ndim)] for each in tensors]


handles("vstack")(lambda func, tensors: cat(_with_rank(tensors, 2)))
handles("hstack")(lambda func, tensors: cat(tensors, int(tensors[0].ndim > 1)))


def broadcast(input: SparseTensor, shape: Sequence[int]) -> SparseTensor:
    """A copy, in which entries are repeated along the sparse dimensions that grow."""
    if input.shape == tuple(shape):
        return input
    if broadcast_shapes(input.shape, shape) != tuple(shape):
        raise RuntimeError(f"cannot broadcast {list(input.shape)} to {list(shape)}")
    source: Any = as_coo(input)[(None,) * (len(shape) - input.ndim)]
    rank = source._pattern.rank
    for dim in range(rank):
        if source.shape[dim] != shape[dim]:
            source = source.index_select(
                dim, source._entries.new_zeros(shape[dim], dtype=dtypes.int64)
            )
    values = source._entries.expand(-1, *shape[rank:]).clone()
    return like(_own_values(source, values, shape), input._pattern)


@operator(method=False, out=False)
def _sparse_broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    raise wrong_layout("_sparse_broadcast_to", input, [COO])


handles("_sparse_broadcast_to")(lambda func, input, size: broadcast(input, size))


@sparse_method
def sparse_resize_(input: Tensor, size: Sequence[int], sparse_dim: int, dense_dim: int) -> Tensor:
    """Give a COO tensor another size. With entries, its sparse dimensions can only grow."""
    raise wrong_layout("sparse_resize_", input, [COO])


@sparse_method
def sparse_resize_and_clear_(
    input: Tensor, size: Sequence[int], sparse_dim: int, dense_dim: int
) -> Tensor:
    """Drop all of a COO tensor's entries, and give it any size."""
    raise wrong_layout("sparse_resize_and_clear_", input, [COO])


@handles("sparse_resize_ sparse_resize_and_clear_")
def _resize(
    func: Operator, input: SparseTensor, size: Sequence[int], sparse_dim: int, dense_dim: int
) -> Tensor:
    pattern, shape = pattern_in(func, input, COO), integers((size,))
    if min([sparse_dim, dense_dim, *shape]) < 0 or sparse_dim + dense_dim != len(shape):
        raise RuntimeError(f"{list(shape)} is not {sparse_dim} sparse and {dense_dim} dense sizes")
    if math.prod(shape) >= 2**63:
        raise RuntimeError(f"a sparse tensor of size {list(shape)} has too many elements to count")
    if not input._nnz() or "clear" in func.__name__:
        none = emptied(input)
        indices, values = none._indices().new_empty(sparse_dim, 0), none._entries
        return input._become(coo(indices, values.view(0, *shape[sparse_dim:]), shape, True))
    is_alike = sparse_dim == pattern.rank and shape[sparse_dim:] == input.shape[sparse_dim:]
    if not (is_alike and all(new >= old for new, old in zip(shape, input.shape))):
        raise RuntimeError(
            "only the sparse sizes of a tensor with entries can change, and only grow"
        )
    grown = coo_pattern(pattern.coordinates(), shape, pattern.is_coalesced)
    return input._become(SparseTensor(grown, input._entries))
