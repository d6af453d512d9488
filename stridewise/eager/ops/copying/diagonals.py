"""Triangles and diagonals of matrices."""

from __future__ import annotations

from stridewise.eager.capturing.symbols import as_index
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import function, operator
from stridewise.eager.core.layout import wrap_dims
from stridewise.eager.core.spec import Spec
from stridewise.eager.hints import Any, Tensor
from stridewise.eager.ops.creation.factories import IOTA, new_spec, refuse_absurd_size, source
from stridewise.eager.ops.pointwise.comparison import where


def _grid(matrices: Spec, offset: int) -> tuple[Tensor, Tensor]:
    """For each row, the column that a diagonal crosses it in; and all the columns."""
    if matrices.ndim < 2:
        raise RuntimeError(f"expected at least 2 dimensions, but got {list(matrices.shape)}")
    refuse_absurd_size(matrices.new(matrices.shape[-2:], dtypes.bool_))
    height, width = matrices.shape[-2:]
    rows, columns = (IOTA(like=matrices.new((n,), dtypes.int64)) for n in (height, width))
    if height + width < 2**31:  # Narrow integers are quicker to compare.
        rows, columns = rows.int(), columns.int()
    offset = max(-height, min(as_index(offset), width))
    return (rows + offset if offset else rows).unsqueeze(1), columns


@operator(inplace=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero everything above a diagonal."""
    crossing, column = _grid(input._spec, diagonal)
    return where(column <= crossing, input, False).contiguous()


@operator(inplace=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero everything below a diagonal."""
    crossing, column = _grid(input._spec, diagonal)
    return where(column >= crossing, input, False).contiguous()


def _eye_by_comparing(*, like: Spec) -> Tensor:
    crossing, column = _grid(like, 0)
    return (column == crossing).to(like.dtype)


EYE = source(
    "eye",
    "",
    kernel=lambda xp, like: xp.eye(*like.shape, dtype=like.dtype.numpy),
    decomposition=_eye_by_comparing,
)


@function
def eye(n: int, m: int | None = None, *, requires_grad: bool = False, **options: Any) -> Tensor:
    """Ones on the diagonal, and zeros elsewhere."""
    shape = as_index(n), as_index(n if m is None else m)
    spec = new_spec(shape, dtypes.get_default_dtype(), **options)
    return EYE(like=spec).requires_grad_(requires_grad)


def identity_like(matrices: Tensor) -> Tensor:
    """One identity matrix with the size, dtype and device of the given ones."""
    return eye(*matrices.shape[-2:], dtype=matrices.dtype, device=matrices.device)


@operator(out=False)
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Square matrices of zeros, with the last dimension on a diagonal."""
    size, shape = input.size(-1) + abs(offset), list(input.shape[:-1])
    for dim in sorted(wrap_dims((dim1, dim2), input.ndim + 1)):
        shape.insert(dim, size)
    matrices = input.new_zeros(shape)
    matrices.diagonal(offset, dim1, dim2).copy_(input)
    return matrices


@operator()
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """A matrix with a vector on a diagonal, or a copy of a matrix's diagonal."""
    if input.ndim not in (1, 2):
        raise RuntimeError(f"diag() needs a vector or a matrix, but got {input.ndim} dimensions")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@operator(out=False)
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    return diag_embed(input.reshape(-1), offset)


@operator(out=False)
def trace(input: Tensor) -> Tensor:
    if input.ndim != 2:
        raise RuntimeError(f"trace() needs a matrix, but got {input.ndim} dimensions")
    return input.diagonal().sum()


@operator(function=False, out=False)
def fill_diagonal_(input: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    """With `wrap`, the diagonal of a tall matrix starts again after skipping a row."""
    if input.ndim < 2 or (input.ndim > 2 and len(set(input.shape)) > 1):
        raise RuntimeError(f"fill_diagonal_ needs a matrix or a cube, not {list(input.shape)}")
    for block in input.split(input.shape[1] + 1) if wrap else [input]:
        while block.ndim > 1:
            block = block.diagonal()
        block.fill_(fill_value)
    return input


def _declare_triangle_indices(name: str, comparison: str) -> None:
    @operator(name=name, method=False, out=False)
    def indices(row: int, col: int, offset: int = 0, **options: Any) -> Tensor:
        spec = new_spec((as_index(row), as_index(col)), dtypes.int64, **options)
        crossing, column = _grid(spec, offset)
        inside: Tensor = getattr(column, comparison)(crossing)
        return inside.nonzero().t().contiguous().to(spec.dtype)


_declare_triangle_indices("tril_indices", "le")
_declare_triangle_indices("triu_indices", "ge")
