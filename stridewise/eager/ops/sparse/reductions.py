"""Sums, norms and softmax, over the entries that are stored."""

from __future__ import annotations

from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.layout import wrap_dim, wrap_dims
from stridewise.eager.core.wrappers import Operator
from stridewise.eager.hints import Any, Dims, DType, Tensor
from stridewise.eager.ops.copying.joins import stack
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_floating
from stridewise.eager.ops.sparse.conversions import as_coo, canonical, like
from stridewise.eager.ops.sparse.primitives import reduced, spread
from stridewise.eager.ops.sparse.tensor import SparseTensor, coalesced, coo, handles


def _elements(input: SparseTensor) -> SparseTensor:
    """With an entry for each element."""
    return as_coo(input) if input._pattern.block else input


def sum_over(input: SparseTensor, dims: tuple[int, ...], keepdim: bool) -> SparseTensor:
    """A coalesced COO tensor, in the input's dtype. It may have no sparse dimension."""
    source = _elements(input)
    pattern, values = source._pattern, source._flat_entries()
    if dense := [dim - pattern.rank + 1 for dim in dims if dim >= pattern.rank]:
        values = values.sum(dense, keepdim, dtype=values.dtype)
    kept = [dim for dim in range(pattern.rank) if dim not in dims]
    indices, grouping = pattern.merged(kept)
    shape = [1 if dim in dims else size for dim, size in enumerate(input.shape)]
    if not keepdim:
        shape = [size for dim, size in enumerate(shape) if dim not in dims]
    elif len(kept) < pattern.rank:
        rows, zeros = dict(zip(kept, indices.unbind())), indices.new_zeros(indices.shape[1])
        indices = stack([rows.get(dim, zeros) for dim in range(pattern.rank)])
    return coo(indices, reduced(values, grouping), shape, True)


@handles("sum")
def _sum(
    func: Operator,
    input: SparseTensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    if dim is None and not keepdim:
        return input._entries.sum(dtype=dtype)
    dims = wrap_dims(() if dim is None else dim, input.ndim) or tuple(range(input.ndim))
    wide = dtype or (dtypes.int64 if input.dtype.kind < Kind.FLOAT else input.dtype)
    source = SparseTensor(input._pattern, input._entries.to(wide))
    total = sum_over(source, dims if input.ndim else (), keepdim)
    if input.is_sparse and all(dim in dims for dim in range(input._pattern.rank)):
        return total.to_dense()
    return like(total, input._pattern) if keepdim and not input._pattern.block else total


def _all_values(func: Operator, input: SparseTensor, dim: Dims | None, keepdim: bool) -> Tensor:
    """For a reduction of the whole tensor, in which zeros count for nothing."""
    if keepdim or (dim is not None and len(wrap_dims(dim, input.ndim)) < input.ndim):
        raise input._unsupported(f"{func.__name__} with keepdim, or of only some dimensions,")
    return coalesced(input)._entries.flatten()


@handles("any count_nonzero")
def _count(
    func: Operator, input: SparseTensor, dim: Dims | None = None, keepdim: bool = False
) -> Any:
    return func(_all_values(func, input, dim, keepdim))


@handles("norm vector_norm")
def _norm(
    func: Operator,
    input: SparseTensor,
    p: Any = None,
    dim: Dims | None = None,
    keepdim: bool = False,
    dtype: DType | None = None,
    *,
    ord: Any = None,
) -> Any:
    """It serves `norm`, and two functions of `linalg`, which call the order `ord`."""
    order = ord if p is None else p
    if order is None:
        return func(_all_values(func, input, dim, keepdim), dtype=dtype)
    is_matrix_norm = func.__name__ == "norm" and "linalg" in func.__module__
    if is_matrix_norm or (order != "fro" and (order == "nuc" or order < 0)):
        raise input._unsupported(f"{func.__name__} of order {order!r}")
    return func(_all_values(func, input, dim, keepdim), order, dtype=dtype)


def softmax(input: SparseTensor, dim: int, is_log: bool) -> SparseTensor:
    """Entries that are not stored count as minus infinity."""
    require_floating("softmax", input)
    source = canonical(input) if input.is_sparse or input._pattern.block else input
    pattern, values, dim = source._pattern, source._flat_entries(), wrap_dim(dim, input.ndim)
    if dim >= pattern.rank:
        axis = dim - pattern.rank + 1
        result = values.log_softmax(axis) if is_log else values.softmax(axis)
    else:
        _, grouping = pattern.merged([each for each in range(pattern.rank) if each != dim])
        shifted = upcast(values) - spread(reduced(upcast(values), grouping, "amax"), grouping)
        powers = shifted.exp()
        totals = reduced(powers, grouping)
        if is_log:
            result = shifted - spread(totals.log(), grouping)
        else:
            result = powers / spread(totals, grouping)
    whole = source._with_flat_entries(result.to(values.dtype))
    return like(whole, input._pattern) if input._pattern.block else whole
