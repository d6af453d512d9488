"""Functions of sparse tensors, and exchange with `scipy.sparse`."""

from __future__ import annotations

import contextlib
from typing import Self

from stridewise.eager import functions
from stridewise.eager.core.layout import wrap_dims
from stridewise.eager.hints import Dims, DType, Layout, Number, Sequence, Tensor
from stridewise.eager.ops.sparse import constructors, products, reductions
from stridewise.eager.ops.sparse.constructors import checks_invariants
from stridewise.eager.ops.sparse.conversions import in_layout
from stridewise.eager.ops.sparse.tensor import SparseTensor
from stridewise.sparse._scipy import from_scipy, to_scipy

__all__ = [
    "addmm", "check_sparse_tensor_invariants", "from_scipy", "log_softmax", "mm", "sampled_addmm",
    "softmax", "spdiags", "sum", "to_scipy",
]  # fmt: skip


def _sparse(name: str, input: Tensor, dtype: DType | None = None) -> SparseTensor:
    converted = input.to(dtype) if isinstance(input, SparseTensor) and dtype else input
    if not isinstance(converted, SparseTensor):
        raise NotImplementedError(f"sparse.{name} needs a sparse tensor; use .to_sparse() first")
    return converted


def mm(sparse: Tensor, dense: Tensor, reduce: str | None = None) -> Tensor:
    """A product of matrices. With `reduce`, the "sum", "mean", "amax" or "amin" of its terms."""
    return sparse.mm(dense) if reduce is None else products.reduced_product(sparse, dense, reduce)


def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`."""
    return input.addmm(mat1, mat2, beta=beta, alpha=alpha)


def sampled_addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    *,
    beta: Number = 1,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`beta * input + alpha * mat1 @ mat2` of dense factors, only at the entries of `input`."""
    result = products.sampled_addmm(input, mat1, mat2, beta, alpha)
    if out is not None:
        _sparse("sampled_addmm", result)._store("sampled_addmm", result, out)
    return result if out is None else out


def sum(input: Tensor, dim: Dims | None = None, dtype: DType | None = None) -> Tensor:
    """The sum along some dimensions. It is dense if they include all the sparse ones."""
    source = _sparse("sum", input, dtype)
    if dim is None:
        return source.sum(dtype=dtype)
    dims, rank = wrap_dims(dim, source.ndim), source._pattern.rank
    if len([each for each in dims if each < rank]) < rank:
        return reductions.sum_over(source, dims, False)
    outer = source._entries.ndim - source.dense_dim()
    dense = [each - rank + outer for each in dims if each >= rank]
    return source._entries.sum([*range(outer), *dense], dtype=dtype)


def softmax(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """Softmax over the stored entries: the others count as minus infinity."""
    return reductions.softmax(_sparse("softmax", input, dtype), dim, is_log=False)


def log_softmax(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, at the stored entries."""
    return reductions.softmax(_sparse("log_softmax", input, dtype), dim, is_log=True)


def spdiags(
    diagonals: Tensor, offsets: Tensor, shape: Sequence[int], layout: Layout | None = None
) -> Tensor:
    """A matrix with a diagonal at each offset. Element `j` of a diagonal goes in column `j`."""
    rows, steps = functions.atleast_2d(diagonals), offsets.reshape(-1).tolist()
    if rows.ndim != 2 or len(shape) != 2 or min(shape) < 0 or offsets.is_floating_point():
        raise RuntimeError("spdiags needs rows of diagonals, integer offsets, and two sizes")
    if not len(rows) == len(steps) == len(set(steps)):
        raise RuntimeError("spdiags needs an offset for each diagonal, and no offset twice")
    return in_layout(constructors.diagonals(rows, steps, shape), layout or Layout.sparse_coo)


class check_sparse_tensor_invariants(contextlib.ContextDecorator):
    """Within it, constructors also refuse indices that should be sorted and distinct, but are not.

    Indices that lead out of bounds are refused in any case.
    """

    def __init__(self, enable: bool = True) -> None:
        self._is_on, self._before = enable, list[bool]()

    @staticmethod
    def is_enabled() -> bool:
        return checks_invariants.get()

    @staticmethod
    def enable() -> None:
        checks_invariants.set(True)

    @staticmethod
    def disable() -> None:
        checks_invariants.set(False)

    def __enter__(self) -> Self:
        self._before.append(checks_invariants.get())
        checks_invariants.set(self._is_on)
        return self

    def __exit__(self, *exception: object) -> None:
        checks_invariants.set(self._before.pop())
