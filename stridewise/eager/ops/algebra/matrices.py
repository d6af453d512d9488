"""What the operators of linear algebra share: validation, layouts and calls to LAPACK."""

from __future__ import annotations

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.spec import Spec, make_spec
from stridewise.eager.hints import Any, Callable, DType, Sequence, Tensor
from stridewise.eager.ops.shared.validation import require
from stridewise.eager.runtime.late_imports import scipy_module
from stridewise.eager.runtime.memory import allocate

Tensors = tuple[Tensor, ...]

LARGEST_SMALL = 32  # Matrices up to this size are factored a batch at a time, in double precision.


class LinAlgError(RuntimeError):
    """A matrix lacks what an operation needs of it, such as an inverse."""


def require_matrices(name: str, matrices: Tensor, square: bool = False) -> None:
    if matrices.ndim < 2:
        raise RuntimeError(f"{name}(): the input must have at least 2 dimensions")
    if square and matrices.shape[-1] != matrices.shape[-2]:
        raise RuntimeError(f"{name}() needs square matrices, but got {list(matrices.shape)}")


def require_factorable(name: str, matrices: Tensor, square: bool = False) -> None:
    require_matrices(name, matrices, square)
    if matrices.dtype.kind < Kind.FLOAT or matrices.dtype in dtypes.HALVES:
        raise RuntimeError(f"{name}() needs single or double precision, not {matrices.dtype.name}")


def require_success(info: Tensor, message: str) -> None:
    require(info == 0, message, LinAlgError)


def by_columns(like: Spec, shape: Sequence[int], dtype: DType | None = None) -> Spec:
    """New matrices whose columns are contiguous, as LAPACK makes them and PyTorch returns them."""
    *batch, rows, columns = shape
    *outer, column_stride, row_stride = like.new((*batch, columns, rows)).strides
    return like.new(shape, dtype).restrided(shape, (*outer, row_stride, column_stride))


def status_spec(matrices: Spec) -> Spec:
    """LAPACK's `info` for each matrix: zero, or the position at which it failed, from 1."""
    return matrices.new(matrices.shape[:-2], dtypes.int32)


def routine(name: str, matrices: Any) -> Any:
    """The LAPACK routine for an array's dtype."""
    return scipy_module("linalg.lapack").get_lapack_funcs(name, (matrices,))


def is_large(matrices: Any) -> bool:
    """Whether each is worth a call of LAPACK to itself, in its own precision."""
    return bool(matrices.shape[-1] > LARGEST_SMALL and matrices.size)


def copy_by_columns(matrices: Any) -> Any:
    """A copy in which LAPACK can work in place, and which is then laid out as a result is."""
    like = make_spec(matrices.shape, dtypes.from_numpy(matrices.dtype))
    copy = allocate(by_columns(like, like.shape))
    copy[...] = matrices
    return copy


def each_matrix(function: Callable[..., Any], *batches: Any) -> tuple[Any, ...]:
    """Apply a function that has several results to each matrix of batches that are not empty."""
    batch = batches[0].shape[:-2]
    results = [function(*[each[at] for each in batches]) for at in np.ndindex(batch)]
    if not batch:
        return tuple(map(np.asarray, results[0]))
    return tuple(np.reshape(parts, batch + np.shape(parts[0])) for parts in zip(*results))


def in_each_matrix(function: Callable[..., int | None], *batches: Any) -> Any:
    """Apply a function that works in place to each matrix. Returns the `info` that it gives."""
    batch = batches[0].shape[:-2]
    infos = [function(*[each[at] for each in batches]) or 0 for at in np.ndindex(batch)]
    return np.array(infos, np.int32).reshape(batch)


def diagonal_of(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1)
