"""Condition numbers, ranks, pseudo-inverses, powers and chained products of matrices."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced, operator
from stridewise.eager.core.layout import integers
from stridewise.eager.core.primitive import Primitive, Samplewise
from stridewise.eager.core.spec import Spec
from stridewise.eager.hints import Any, Callable, Dims, DType, Sequence, Tensor
from stridewise.eager.ops.algebra import contractions
from stridewise.eager.ops.algebra.matrices import require_factorable, require_matrices
from stridewise.eager.ops.algebra.products import precise_matmul
from stridewise.eager.ops.algebra.solving import holds_vectors, inv, inv_ex
from stridewise.eager.ops.algebra.spectra import eigh, eigvalsh, svd, svdvals
from stridewise.eager.ops.copying.diagonals import identity_like
from stridewise.eager.ops.copying.joins import cat
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.reduction.norms import matrix_norm, squared_magnitude, vector_norm
from stridewise.eager.ops.shared.validation import require_inexact, require_same_dtype
from stridewise.eager.runtime.late_imports import scipy_module

Tolerance = Tensor | float | None


class LeastSquares(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


@namespaced
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """A vector norm over one dimension, and a matrix norm over two."""
    dims = tuple(range(input.ndim)) if dim is None else integers((dim,))
    if len(dims) not in (1, 2) and (ord is not None or dim is not None):
        raise RuntimeError(f"norm() needs one or two dimensions, but got {len(dims)}")
    if isinstance(ord, str) or (ord is not None and len(dims) == 2):
        return matrix_norm(input, ord, dims, keepdim, dtype=dtype)
    return vector_norm(input, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


@namespaced
def cond(input: Tensor, p: float | str | None = None) -> Tensor:
    """The norm of a matrix times that of its inverse."""
    require_factorable("cond", input)
    if not input.numel():
        return input.new_zeros(input.shape[:-2], dtype=input.dtype.to_real())
    if p is None or p in (2, -2):
        values = svdvals(input)
        return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    inverse, info = inv_ex(input)
    return where(info == 0, matrix_norm(input, p) * matrix_norm(inverse, p), math.inf)


def _significant(A: Tensor, values: Tensor, atol: Tolerance, rtol: Tolerance) -> Tensor:
    """Which singular values or eigenvalues of `A` are too large to count as zero."""
    absolute, relative = (x.unsqueeze(-1) if isinstance(x, Tensor) else x for x in (atol, rtol))
    if absolute is None:
        absolute = 0.0
    if relative is None:
        relative = (absolute <= 0) * (dtypes.finfo(A.dtype).eps * max(A.shape[-2:]))
    sizes = values.abs()
    largest = sizes.amax(-1, keepdim=True) if sizes.shape[-1] else sizes
    return (sizes > absolute) & (sizes > relative * largest)


@namespaced
def matrix_rank(
    input: Tensor,
    tol: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
) -> Tensor:
    """How many singular values exceed both `atol`, and `rtol` times the largest."""
    if tol is not None:
        atol, rtol = tol, 0.0
    values = eigvalsh(input.detach()) if hermitian else svdvals(input.detach())
    return _significant(input, values, atol, rtol).sum(-1)


def _pinv_derivative(grad: Tensor, a: Tensor, out: Tensor) -> Tensor:
    """Golub and Pereyra's formula (1973), which holds while the rank stays the same."""
    if a.shape[-2] > a.shape[-1]:  # Keep the square intermediates on the shorter side.
        return _pinv_derivative(grad.mH, a.mH, out.mH).mH
    adjoint = grad.mH
    outside_columns = precise_matmul(adjoint - precise_matmul(a, out, adjoint), out, out.mH)
    outside_rows = precise_matmul(out.mH, out, adjoint - precise_matmul(adjoint, out, a))
    return outside_columns + outside_rows - precise_matmul(out.mH, grad, out.mH)


# The value comes from singular vectors, whose own derivatives are infinite where values repeat.
PSEUDO_INVERSE = Primitive(
    "pseudo_inverse",
    "a, value",
    rule=lambda a, value: value.new(),
    kernel=lambda xp, a, value: value,
    derivatives={"a": _pinv_derivative},
    batching="leading",
)


@namespaced
def pinv(
    input: Tensor,
    rcond: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
) -> Tensor:
    """The pseudo-inverse. Singular values count as zero as they do in `matrix_rank`."""
    require_factorable("pinv", input)
    if not input.numel():
        return input.mT.clone()
    if hermitian:
        values, u = eigh(input.detach())
        vh = u.mH
    else:
        u, values, vh = svd(input.detach(), full_matrices=False)
    kept = _significant(input, values, atol, rtol if rcond is None else rcond)
    inverses = where(kept, 1 / values, 0).unsqueeze(-2)
    return PSEUDO_INVERSE(input, precise_matmul(vh.mH * inverses, u.mH))


@operator(out=False)
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    return pinv(input, rcond)


@namespaced
def lstsq(
    input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> LeastSquares:
    """The least `X` that minimises `input @ X - b`. `driver` only decides what else is returned."""
    driver = (driver or "gelsy").lower()
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(f"lstsq(): driver must be gels, gelsy, gelsd or gelss, not {driver!r}")
    require_factorable("lstsq", input)
    require_same_dtype("lstsq", input, b)
    if input.ndim - b.ndim not in (0, 1):
        raise RuntimeError(f"lstsq() cannot pair shapes {list(input.shape)} and {list(b.shape)}")
    vectors = holds_vectors(input, b)
    targets = b.unsqueeze(-1) if vectors else b
    rcond = 0.0 if driver == "gels" else rcond
    solution = precise_matmul(pinv(input, rcond), targets)
    values = svdvals(input.detach()).expand(*solution.shape[:-2], -1)
    rank = _significant(input, values, None, rcond).sum(-1)
    rows, columns = input.shape[-2:]
    has_residuals = rows > columns and driver != "gelsy"
    has_residuals = has_residuals and (driver == "gels" or bool((rank == columns).all()))
    residuals = nothing = values.new_empty(0)
    if has_residuals:
        residuals = squared_magnitude(precise_matmul(input, solution) - targets).sum(-2)
    return LeastSquares(
        solution.squeeze(-1) if vectors else solution,
        residuals,
        nothing.long() if driver == "gels" else rank,
        values.clone() if driver in ("gelsd", "gelss") else nothing,
    )


@operator()
def matrix_power(input: Tensor, n: int) -> Tensor:
    require_matrices("matrix_power", input, square=True)
    if n == 0:
        return input.clone().copy_(identity_like(input))
    base = inv(input) if n < 0 else input.clone() if n == 1 else input
    result = base
    for digit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if digit == "1" else result @ result
    return result


def _exponential_kernel(xp: Any, x: Any) -> Any:
    expm = scipy_module("linalg").expm
    return expm(x.astype(xp.promote_types(x.dtype, "float64"))) if x.size else x


def _exponential_derivative(grad: Tensor, x: Tensor) -> Tensor:
    """A corner of the exponential of a block triangle (Mathias, 1996)."""
    size = x.shape[-1]
    blocks = cat([cat([x.mH, grad], -1), cat([x.new_zeros(x.shape), x.mH], -1)], -2)
    return MATRIX_EXP(blocks)[..., :size, size:]


MATRIX_EXP: Primitive = Samplewise(
    "matrix_exp", rule=Spec.new, kernel=_exponential_kernel, derivative=_exponential_derivative
)


@operator(out=False)
def matrix_exp(input: Tensor) -> Tensor:
    require_matrices("matrix_exp", input, square=True)
    require_inexact("matrix_exp", input.dtype)
    return MATRIX_EXP(input)


@namespaced
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of matrices, in the cheapest order. The first and the last may be vectors."""
    ranks = [tensor.ndim for tensor in tensors]
    if len(ranks) < 2 or not {*ranks} <= {1, 2} or 1 in ranks[1:-1]:
        raise RuntimeError(f"multi_dot() needs two or more matrices, but got ranks {ranks}")
    sizes = [len(tensors[0]) if ranks[0] == 2 else 1, *map(len, tensors[1:])]
    sizes.append(tensors[-1].shape[1] if ranks[-1] == 2 else 1)

    @functools.cache
    def cheapest(start: int, end: int) -> tuple[int, int]:
        """The cost of a run of factors, and where to cut it."""
        outer = sizes[start] * sizes[end]
        plans = [
            (cheapest(start, cut)[0] + cheapest(cut, end)[0] + outer * sizes[cut], cut)
            for cut in range(start + 1, end)
        ]
        return min(plans, default=(0, start))

    return _chain_product(tensors, 0, len(tensors), cheapest)


def _chain_product(
    tensors: Sequence[Tensor], start: int, end: int, plan: Callable[[int, int], tuple[int, int]]
) -> Tensor:
    if end - start == 1:
        return tensors[start]
    cut = plan(start, end)[1]
    return _chain_product(tensors, start, cut, plan) @ _chain_product(tensors, cut, end, plan)


@namespaced
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """Dot products along `dim`, with `x` conjugated."""
    require_same_dtype("vecdot", x, y)
    require_inexact("vecdot", x.dtype)
    return (x.conj() * y).sum(dim)


@namespaced
def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    return contractions.cross(input, other, dim)


@namespaced
def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return A.diagonal(offset, dim1, dim2)


@namespaced
def vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """The powers of each element from 0 to `N - 1`, along a new last dimension."""
    x = x if x.ndim else x.view(1)
    count = x.shape[-1] if N is None else N
    if count < 2:
        raise RuntimeError("vander(): N must be greater than 1")
    factors = x.unsqueeze(-1).expand(*x.shape, count - 1)
    return cat([x.new_ones(*x.shape, 1), factors.cumprod(-1)], -1)


@operator(name="vander", method=False)
def _legacy_vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    if x.ndim != 1 or (N is not None and N < 0):
        raise RuntimeError("vander() needs a vector, and an N that is not negative")
    count = len(x) if N is None else N
    powers = vander(x, N=max(count, 2))[:, :count]
    return powers.contiguous() if increasing else powers.flip(1)


@operator(method=False)
def chain_matmul(*matrices: Tensor) -> Tensor:
    """See `linalg.multi_dot`."""
    if not matrices or any(each.ndim != 2 for each in matrices):
        raise RuntimeError("chain_matmul() needs one or more matrices")
    return multi_dot(matrices) if len(matrices) > 1 else matrices[0].clone()
