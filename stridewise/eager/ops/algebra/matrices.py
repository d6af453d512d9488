"""What the operators of linear algebra share: validation, layouts and calls to LAPACK."""

from __future__ import annotations

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.spec import Spec
from stridewise.eager.hints import Any, Callable, DType, Sequence, Tensor
from stridewise.eager.ops.shared.validation import require

Tensors = tuple[Tensor, ...]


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
    from scipy.linalg import lapack

    return lapack.get_lapack_funcs(name, (matrices,))


def each_matrix(function: Callable[..., Any], *batches: Any) -> tuple[Any, ...]:
    """Apply a function that has several results to each matrix of batches that are not empty."""
    batch = batches[0].shape[:-2]
    results = [function(*[each[at] for each in batches]) for at in np.ndindex(batch)]
    return tuple(np.reshape(parts, batch + np.shape(parts[0])) for parts in zip(*results))


def diagonal_of(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1)
