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
    is_all = dim is None or (not isinstance(dim, int) and not dim)
    dims = wrap_dims(range(input.ndim) if is_all or dim is None else dim, input.ndim)
    wide = dtype or (dtypes.int64 if input.dtype.kind < Kind.FLOAT else input.dtype)
    source = SparseTensor(input._pattern, input._entries.to(wide))
    total = sum_over(source, dims if input.ndim else (), keepdim)
    if input.is_sparse and all(dim in dims for dim in range(input._pattern.rank)):
        return total.to_dense()
    return like(total, input._pattern) if keepdim and not input._pattern.block else total


@handles("any count_nonzero norm vector_norm")
def _of_all_elements(func: Operator, input: SparseTensor, *args: Any, **options: Any) -> Tensor:
    """Zeros count for nothing in these, if they are taken over the whole tensor."""
    is_norm = func.__name__.endswith("norm")
    order = [*args[:is_norm], options.get("p"), options.get("ord")]
    is_whole = all(each in (None, False) for each in args[is_norm:]) and not options.get("keepdim")
    is_plain = all(each in (None, "fro") or (each != "nuc" and each >= 0) for each in order)
    is_matrix_norm = func.__name__ == "norm" and "linalg" in func.__module__ and any(order)
    if not (is_whole and is_plain and options.get("dim") is None) or is_matrix_norm:
        raise input._unsupported(f"{func.__name__} with these options")
    result: Tensor = func(coalesced(input)._entries.flatten(), *args, **options)
    return result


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
