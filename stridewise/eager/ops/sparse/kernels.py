"""The sparse primitives on NumPy's arrays."""

from __future__ import annotations

import math

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.hints import Any
from stridewise.eager.runtime.late_imports import scipy_module
from stridewise.eager.runtime.memory import Array

COMBINERS = {"sum": np.add, "amax": np.maximum, "amin": np.minimum}
SAMPLED_AT_ONCE = 1 << 16  # Elements of each factor, so that what is gathered stays in the cache.
CHANGED = "the indices of a sparse tensor have been changed through NumPy, and are out of bounds"


def reduce_segments(op: str, terms: Array, starts: Array) -> Array:
    starts = np.clip(starts, 0, len(terms))
    is_filled = starts[1:] > starts[:-1]
    identity = 0 if op == "sum" else dtypes.extremes(dtypes.from_numpy(terms.dtype))[op == "amin"]
    result = np.full((len(is_filled), *terms.shape[1:]), identity, terms.dtype)
    if len(firsts := starts[:-1][is_filled]):
        end = starts[1:][is_filled].max()
        result[is_filled] = COMBINERS[op].reduceat(terms[:end], firsts, 0, terms.dtype)
    return result


def dot_segments(a: Array, b: Array, starts: Array, dims: tuple[int, ...]) -> Array:
    every = list(range(a.ndim))
    terms = np.einsum(a, every, b, every, [dim for dim in every if dim not in dims])
    return reduce_segments("sum", np.expand_dims(terms, dims), starts)


def product(values: Array, x: Array, rows: Any) -> Array:
    sparse = scipy_module("sparse")
    starts, others, (height, depth) = rows.starts, rows.others, values.shape[1:] or (1, 1)
    shape = (len(starts) - 1) * height, len(x)
    if not rows.is_checked:
        _check(starts, others, len(x) // depth)
    if not (values.size and x.size):
        return np.zeros((shape[0], x.shape[1]), x.dtype)
    values = values if rows.order is None else values.take(rows.order, 0, mode="clip")
    kind = sparse.csr_array if values.ndim == 1 else sparse.bsr_array
    return kind((np.ascontiguousarray(values), others, starts), shape) @ x


def _check(starts: Array, others: Array, size: int) -> None:
    """SciPy believes any index."""
    is_rising = starts[0] == 0 and starts[-1] == len(others) and (starts[1:] >= starts[:-1]).all()
    if not is_rising or (others.size and others.view(f"u{others.itemsize}").max() >= size):
        raise RuntimeError(CHANGED)


def sampled(a: Array, b: Array, rows: Array, columns: Array, block: tuple[int, ...]) -> Array:
    (height, width), depth = block or (1, 1), a.shape[1]
    a = np.ascontiguousarray(a).reshape(len(a) // height, height, depth)
    b = np.ascontiguousarray(b).reshape(len(b) // width, width, depth)
    result = np.empty((len(rows), height, width), a.dtype)
    step = math.ceil(SAMPLED_AT_ONCE / (max(height, width) * max(depth, 1)))
    for start in range(0, len(rows), step):
        some = slice(start, start + step)
        left, right = a.take(rows[some], 0, mode="clip"), b.take(columns[some], 0, mode="clip")
        if block:
            np.matmul(left, right.mT, out=result[some])
        else:
            np.einsum("eik,ejk->eij", left, right, out=result[some])
    return result.reshape(len(rows), *block)


def _multiplied(a: Array, b: Array, a_at: Array, b_at: Array, sizes: tuple[int, ...]) -> Any:
    """SciPy checks coordinates. It leaves out the sums that are zero."""
    sparse = scipy_module("sparse")
    left = sparse.csr_array((a, tuple(a_at)), sizes[:2])
    result = left @ sparse.csr_array((b, tuple(b_at)), sizes[1:])
    result.sort_indices()
    return result.tocoo()


def meetings(a_at: Array, b_at: Array, sizes: tuple[int, ...]) -> Array:
    """The sorted coordinates at which a product has any term."""
    a, b = np.ones(a_at.shape[1], bool), np.ones(b_at.shape[1], bool)
    return np.array(_multiplied(a, b, a_at, b_at, sizes).coords, np.int64)


def sparse_by_sparse(
    a: Array, b: Array, a_at: Array, b_at: Array, at: Array, *, sizes: tuple[int, ...]
) -> Array:
    result = _multiplied(a, b, a_at, b_at, sizes)
    if not result.nnz:
        return np.zeros(at.shape[1], a.dtype)
    if np.array_equal(result.coords, at):
        return result.data
    present, wanted = result.row.astype(np.int64) * sizes[2] + result.col, at[0] * sizes[2] + at[1]
    places = np.searchsorted(present, wanted).clip(max=len(present) - 1)
    return np.where(present[places] == wanted, result.data[places], 0)
