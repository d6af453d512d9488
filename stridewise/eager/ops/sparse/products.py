"""Products in which a factor is sparse, or of which only some entries are wanted."""

from __future__ import annotations

import math

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.core.layout import broadcast_shapes
from stridewise.eager.core.wrappers import Operator
from stridewise.eager.hints import Any, Layout, Number, Size, Tensor
from stridewise.eager.ops.algebra.products import scaled
from stridewise.eager.ops.copying.joins import stack
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_same_dtype, unsupported_dtype
from stridewise.eager.ops.sparse import primitives
from stridewise.eager.ops.sparse.accessors import wrong_layout
from stridewise.eager.ops.sparse.caching import derived
from stridewise.eager.ops.sparse.conversions import (
    as_coo,
    as_written,
    compress,
    in_layout,
    with_index_dtype,
)
from stridewise.eager.ops.sparse.patterns import COO, Pattern
from stridewise.eager.ops.sparse.primitives import reduced, spread
from stridewise.eager.ops.sparse.shapes import broadcast, transposed
from stridewise.eager.ops.sparse.structure import Grouping
from stridewise.eager.ops.sparse.tensor import SparseTensor, coalesced, coo, handles, subject

REDUCTIONS = {
    "sum": "sum",
    "mean": "mean",
    "amax": "amax",
    "amin": "amin",
    "max": "amax",
    "min": "amin",
}
FACTORS = ("mat1", "mat", "batch1", "mat2", "vec", "batch2")  # As keywords, the left ones first.


def _groupings(pattern: Pattern, by_rows: bool, by_columns: bool, keyed: bool) -> list[Grouping]:
    """Only what an operation and its gradients need, since the columns may take a sort."""
    groupings = [
        pattern.grouping(axis) if is_wanted else Grouping()
        for axis, is_wanted in enumerate((by_rows, by_columns))
    ]
    if not keyed:
        return groupings
    return [Grouping(*x[:3], keys, *x[4:]) for x, keys in zip(groupings, pattern.keys())]


def _check_factors(a: Tensor, b: Tensor) -> None:
    for factor in (a, b):
        if not isinstance(factor, Tensor):
            raise TypeError(f"matmul() needs two tensors, not {type(factor).__name__}")
        if isinstance(factor, SparseTensor) and (factor.ndim < 2 or factor.dense_dim()):
            raise RuntimeError(
                "a sparse factor must be a matrix or a batch, with no dense dimension"
            )
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        shapes = " and ".join(["x".join(map(str, each.shape)) for each in (a, b)])
        raise RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({shapes})")
    require_same_dtype("matmul", a, b)
    if a.dtype is dtypes.bool_:
        raise unsupported_dtype("matmul", a.dtype)


def _times_matrix(a: SparseTensor, x: Tensor) -> Tensor:
    """In the dtype that it is computed in. Batches lie along a diagonal."""
    values, x = upcast(a._flat_entries()), upcast(x)
    rows, columns = _groupings(a._pattern, True, is_tracked(x), is_tracked(values))
    return primitives.product(values, x, rows, columns)


def _sparse_by_dense(a: SparseTensor, b: Tensor) -> Tensor:
    if b.ndim == 1:
        return _sparse_by_dense(a, b.unsqueeze(1)).squeeze(-1)
    if a.ndim == 2 and b.ndim == 2:
        return _times_matrix(a, b)
    (height, depth), width = a.shape[-2:], b.shape[-1]
    if a.ndim == 2:
        wide = b.movedim(-2, 0).flatten(1)
        return _times_matrix(a, wide).reshape(height, *b.shape[:-2], width).movedim(0, -2)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    tall = b.expand(*batch, depth, width).reshape(math.prod(batch) * depth, width)
    return _times_matrix(broadcast(a, (*batch, height, depth)), tall).reshape(*batch, height, width)


def _by_transposed(x: Tensor, a: SparseTensor) -> Tensor:
    """`x @ a.mT`."""
    if x.ndim == 1:
        return _sparse_by_dense(a, x)
    if a.ndim > 2:
        return _sparse_by_dense(a, x.mT).mT
    return _times_matrix(a, x.flatten(0, -2).t()).t().reshape(*x.shape[:-1], a.shape[0])


def _sparse_by_sparse(a: SparseTensor, b: SparseTensor) -> Tensor:
    if a.ndim != 2 or b.ndim != 2:
        raise a._unsupported("a product of two batches")
    left, right = as_coo(a), as_coo(b)
    sizes, places = (
        (a.shape[0], a.shape[1], b.shape[1]),
        [x._pattern.coordinates() for x in (left, right)],
    )
    indices = derived(primitives.meetings, tuple(places), Size(sizes))
    values = primitives.by_sparse(left._entries, right._entries, *places, indices, sizes=sizes)
    result = coo(indices, values, (sizes[0], sizes[2]), True)
    if a.is_sparse:
        return result
    return with_index_dtype(compress(result, Layout.sparse_csr, ()), a._pattern)


@handles("matmul")
def _matmul(func: Operator, input: Any, other: Any) -> Tensor:
    _check_factors(input, other)
    if not isinstance(input, SparseTensor):
        product = _by_transposed(input, transposed(other))
    elif isinstance(other, SparseTensor):
        return _sparse_by_sparse(input, other)
    else:
        product = _sparse_by_dense(input, other)
    return product.to(input.dtype).contiguous()


handles("mm mv bmm svd_lowrank pca_lowrank")(as_written)


@handles("linear")
def _linear(func: Operator, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (
        isinstance(weight, SparseTensor)
        and not isinstance(input, SparseTensor)
        and weight.ndim == 2
    ):
        _check_factors(input, transposed(weight))
        product = _by_transposed(input, weight).contiguous()
    else:
        product = input.matmul(weight.t())
    require_same_dtype("linear", input, bias)
    return (product if bias is None else product + bias.expand(product.shape)).to(input.dtype)


@handles("addmm addmv baddbmm")
def _add_product(func: Operator, input: Any, *args: Any, **kwargs: Any) -> Any:
    """The result is sparse only if all three operands are."""
    factors = [*args, *[kwargs[name] for name in FACTORS if name in kwargs]]
    are_sparse = [isinstance(each, SparseTensor) for each in (input, *factors)]
    if not (are_sparse[0] or all(are_sparse[1:])):
        return as_written(func, input, *args, **kwargs)
    if not all(are_sparse[1:]):
        raise input._unsupported(f"{func.__name__} of a dense product (see sparse.sampled_addmm)")
    require_same_dtype(func.__name__, input, *factors)
    beta, product = kwargs.get("beta", 1), factors[0].mm(factors[1])
    if not are_sparse[0]:
        input = (input if beta != 0 else input.new_zeros(())).expand(product.shape)
    elif beta == 0:
        return in_layout(scaled(product, kwargs.get("alpha", 1)), input.layout)  # type: ignore[arg-type]
    return scaled(input, beta or 1) + scaled(product, kwargs.get("alpha", 1))


@handles("addmm_ addmv_ baddbmm_")
def _add_product_in_place(func: Operator, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input.copy_(getattr(input, func.__name__[:-1])(*args, **kwargs))


def sampled_addmm(input: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> Tensor:
    """`beta * input + alpha * a @ b`, only at the entries of `input`."""
    if not isinstance(input, SparseTensor) or input.dense_dim() or input.ndim < 2:
        raise RuntimeError("sampled_addmm needs a sparse matrix, or a batch, as its first operand")
    if isinstance(a, SparseTensor) or isinstance(b, SparseTensor) or not 2 <= a.ndim == b.ndim:
        raise RuntimeError("sampled_addmm needs two dense matrices, or two batches, as factors")
    _check_factors(a, b)
    require_same_dtype("sampled_addmm", input, a)
    shape = (*a.shape[:-1], b.shape[-1])
    if a.shape[:-2] != b.shape[:-2] or input.shape not in (shape, shape[-2:]):
        shapes = ", ".join([str(list(each.shape)) for each in (input, a, b)])
        raise RuntimeError(f"sampled_addmm: the sizes {shapes} do not fit together")
    mask = coalesced(broadcast(input, shape))
    left, right = upcast(a).flatten(0, -2), upcast(b).mT.flatten(0, -2)
    rows, columns = _groupings(mask._pattern, is_tracked(left), is_tracked(right), True)
    values = scaled(primitives.sampled(left, right, rows, columns, mask._pattern.block), alpha)
    own = mask._flat_entries()
    if beta != 0:
        values = values + scaled(own, beta)
    elif is_tracked(own):  # It still gets a gradient, of zeros.
        values = where(own.new_zeros((), dtype=dtypes.bool_), own, values)
    return mask._with_flat_entries(values.to(input.dtype))


def reduced_product(a: Tensor, x: Tensor, reduce: str) -> Tensor:
    """A product whose terms are combined in another way. A row without entries gives zeros."""
    if reduce not in REDUCTIONS:
        raise RuntimeError(f"reduce must be sum, mean, amax or amin, but got {reduce!r}")
    if not isinstance(a, SparseTensor) or isinstance(x, SparseTensor) or not a.ndim == x.ndim == 2:
        raise RuntimeError("a product with a reduction needs a sparse matrix and a dense one")
    _check_factors(a, x)
    if reduce == "sum":
        return a @ x
    a = coalesced(as_coo(a) if a._pattern.block else a)
    a._pattern.check()
    rows, columns = _groupings(a._pattern, True, False, True)
    assert rows.starts is not None
    counts = rows.starts.diff()[:, None]
    if reduce == "mean":
        return (_times_matrix(a, x) / counts.clamp(min=1)).to(x.dtype)
    extremes = _extreme_terms(upcast(a._entries), upcast(x), rows, columns, REDUCTIONS[reduce])
    return where(counts > 0, extremes, 0).to(x.dtype)


def _extreme_terms(values: Tensor, x: Tensor, rows: Grouping, columns: Grouping, op: str) -> Tensor:
    """Of equal terms, the first gets the gradient."""
    count = values.shape[0]
    if not count:
        return primitives.product(values, x.detach(), rows, columns) + x[:0].sum(0)
    terms = values.detach()[:, None] * spread(x.detach(), columns)
    extremes = reduced(terms, rows, op)
    if not (is_tracked(values) or is_tracked(x)):
        return extremes
    is_extreme = (terms == spread(extremes, rows)) | terms.isnan()
    winners = reduced(where(is_extreme, x._new_arange(count)[:, None], count), rows, "amin")
    winners = winners.clamp(0, count - 1)
    assert columns.keys is not None
    return values[winners] * x.gather(0, columns.keys[winners].long().clamp(0, x.shape[0] - 1))


@operator(method=False)
def hspmm(mat1: Tensor, mat2: Tensor) -> Tensor:
    """A COO matrix times a dense one, with a dense row for each row that has entries."""
    raise wrong_layout("hspmm", mat1, [COO])


@handles("hspmm")
def _rows_of_product(func: Operator, mat1: Any, mat2: Tensor) -> SparseTensor:
    a = as_coo(subject(func, mat1))
    rows, grouping = a._pattern.merged([0])
    assert grouping.keys is not None
    indices = stack([grouping.keys.long(), a._pattern.coordinates()[1]])
    values = coo(indices, a._entries, (rows.shape[1], a.shape[1]), False).mm(mat2)
    return coo(rows, values, (a.shape[0], mat2.shape[1]), True)


@operator()
def smm(input: Tensor, mat2: Tensor) -> Tensor:
    """A COO matrix times a dense one, as a COO matrix."""
    raise wrong_layout("smm", input, [COO])


@handles("smm")
def _entries_of_product(func: Operator, input: Tensor, mat2: Tensor) -> Tensor:
    product = _rows_of_product(func, input, mat2)
    rows, width = product._pattern.parts[0][0], product.shape[1]
    indices = stack([rows.repeat_interleave(width), rows._new_arange(width).repeat(rows.shape[0])])
    return coo(indices, product._entries.flatten(), product.shape, True)


@operator()
def sspaddmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * smm(mat1, mat2)`, for a COO input."""
    return input * beta + smm(mat1, mat2) * alpha


handles("sspaddmm")(as_written)
