"""Triangular factors: Cholesky, QR and LU."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import function, namespaced, operator
from stridewise.eager.core.primitive import Primitive, Samplewise
from stridewise.eager.core.spec import Spec
from stridewise.eager.hints import Any, Tensor
from stridewise.eager.ops.algebra.matrices import (
    Tensors,
    by_columns,
    copy_by_columns,
    diagonal_of,
    each_matrix,
    in_each_matrix,
    is_large,
    require_factorable,
    require_success,
    routine,
    status_spec,
)
from stridewise.eager.ops.algebra.products import precise_matmul
from stridewise.eager.ops.algebra.solving import solution_spec, solve_triangular, substitute
from stridewise.eager.ops.copying.diagonals import identity_like
from stridewise.eager.ops.copying.joins import cat
from stridewise.eager.ops.shared.validation import Range, require_same_dtype
from stridewise.eager.runtime.late_imports import scipy_module


class CholeskyFactor(NamedTuple):
    L: Tensor
    info: Tensor


class QRFactors(NamedTuple):
    Q: Tensor
    R: Tensor


class LUFactors(NamedTuple):
    P: Tensor
    L: Tensor
    U: Tensor


class PackedLU(NamedTuple):
    LU: Tensor
    pivots: Tensor


class CheckedLU(NamedTuple):
    LU: Tensor
    pivots: Tensor
    info: Tensor


def _cholesky_kernel(xp: Any, a: Any) -> tuple[Any, Any]:
    try:
        factor = None if is_large(a) else xp.linalg.cholesky(a)
    except xp.linalg.LinAlgError:  # NumPy refuses a whole batch, and does not say for which.
        factor, a = None, a.astype(xp.promote_types(a.dtype, "float64"))
    info = xp.zeros(a.shape[:-2], "int32")
    if factor is None:
        factor, potrf = copy_by_columns(a), routine("potrf", a)
        info = in_each_matrix(lambda each: potrf(each, lower=True, overwrite_a=True)[1], factor)
    # Not every LAPACK counts NaN as a failure. Once on the diagonal, it stays to the end.
    spoiled = xp.isnan(xp.diagonal(factor, 0, -2, -1)).sum(-1)
    return factor, xp.where((info == 0) & (spoiled > 0), a.shape[-1] - spoiled + 1, info)


def _hermitian_from_lower(x: Tensor) -> Tensor:
    return x.tril() + x.tril(-1).mH


def _cholesky_derivative(grad: Tensors, out: Tensors) -> Tensor:
    lower = out[0]
    middle = _hermitian_from_lower(precise_matmul(lower.mH, grad[0])) / 2
    half_done = solve_triangular(lower.mH, middle, upper=True)
    return solve_triangular(lower, half_done, upper=False, left=False)


CHOLESKY = Samplewise(
    "cholesky",
    rule=lambda a: (by_columns(a, a.shape), status_spec(a)),
    kernel=_cholesky_kernel,
    derivative=_cholesky_derivative,
)


@namespaced
def cholesky_ex(
    input: Tensor, *, upper: bool = False, check_errors: bool = False
) -> CholeskyFactor:
    """As `cholesky`, but a failure is reported in `info`."""
    require_factorable("cholesky", input, square=True)
    lower, info = CHOLESKY.several(input.mH if upper else input)
    if check_errors:
        require_success(info, "cholesky(): the input is not positive-definite")
    return CholeskyFactor(lower.mH if upper else lower, info)


@operator()
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """The lower triangle `L` with `L @ L.mH = input`, or if `upper`, its adjoint."""
    return cholesky_ex(input, upper=upper, check_errors=True).L


def _cholesky_solve_kernel(xp: Any, lower: Any, b: Any) -> Any:
    half_done = substitute(xp, lower, b, upper=False, unit=False)
    return substitute(
        xp,
        (lower.conj() if lower.dtype.kind == "c" else lower).mT,
        half_done,
        upper=True,
        unit=False,
    )


def _cholesky_solve_derivatives(grad: Tensor, lower: Tensor, out: Tensor) -> Tensors:
    """As in PyTorch, the triangle that is not read gets the gradient that it would have."""
    by_b = CHOLESKY_SOLVE(lower, grad)
    if 2 * out.shape[-1] < out.shape[-2]:  # With few columns, no two squares need be multiplied.
        left, right = precise_matmul(out.mH, lower), precise_matmul(by_b.mH, lower)
        return -(precise_matmul(by_b, left) + precise_matmul(out, right)), by_b
    by_product = precise_matmul(by_b, out.mH)
    return precise_matmul(-(by_product + by_product.mH), lower), by_b


CHOLESKY_SOLVE: Primitive = Primitive(
    "cholesky_solve",
    "lower, b",
    rule=solution_spec,
    kernel=_cholesky_solve_kernel,
    derivatives={"lower, b": _cholesky_solve_derivatives},
    batching="systems",
)


@operator()
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """Solve for the right-hand side `input`, given the Cholesky factor `input2`."""
    require_factorable("cholesky_solve", input2, square=True)
    require_same_dtype("cholesky_solve", input, input2)
    return CHOLESKY_SOLVE(input2.mH if upper else input2, input)


@operator()
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """The inverse of the matrix whose Cholesky factor this is."""
    require_factorable("cholesky_inverse", input, square=True)
    require_success(diagonal_of(input) == 0, "cholesky_inverse(): the factor is singular")
    return cholesky_solve(identity_like(input), input, upper)


def _qr_rule(a: Spec, *, mode: str) -> tuple[Spec, Spec]:
    *batch, rows, columns = a.shape
    inner = rows if mode == "complete" else min(rows, columns)
    return by_columns(a, (*batch, rows, inner)), by_columns(a, (*batch, inner, columns))


def _qr_kernel(xp: Any, a: Any, *, mode: str) -> tuple[Any, ...]:
    if not (is_large(a) and is_large(a.mT)):
        return tuple(xp.linalg.qr(a, mode))
    qr, mode = scipy_module("linalg").qr, "full" if mode == "complete" else "economic"
    return each_matrix(lambda each: qr(each, mode=mode, check_finite=False), a)


def _qr_derivative(grad: Tensors, out: Tensors) -> Tensor:
    (by_q, by_r), (q, r) = grad, out
    size = min(r.shape[-2:])
    if r.shape[-2] > size:
        raise RuntimeError("the complete QR factors of a tall matrix are not differentiable")
    # Columns beyond a square are only `q.mH @ a`, which adds to the gradient of `q`.
    square, beyond, by_beyond = r[..., :size], r[..., size:], by_r[..., size:]
    by_q = by_q + precise_matmul(q, beyond, by_beyond.mH)
    lower = precise_matmul(square, by_r[..., :size].mH) - precise_matmul(by_q.mH, q)
    middle = (_hermitian_from_lower(lower) + _hermitian_from_lower(lower).mH) / 2
    by_q = by_q + precise_matmul(q, middle)
    by_square = solve_triangular(square.mH, by_q, upper=False, left=False)
    return cat([by_square, precise_matmul(q, by_beyond)], -1)


QR = Samplewise(
    "qr",
    rule=_qr_rule,
    kernel=_qr_kernel,
    derivative=_qr_derivative,
)


@namespaced
def qr(A: Tensor, mode: str = "reduced") -> QRFactors:
    """Orthonormal columns and an upper triangle. `mode` is "reduced", "complete" or "r"."""
    require_factorable("qr", A)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(f"qr(): mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    q, r = QR.several(A, mode="reduced" if mode == "r" else mode)
    return QRFactors(q.new_empty(0) if mode == "r" else q, r)


@operator(name="qr")
def _legacy_qr(input: Tensor, some: bool = True) -> QRFactors:
    return qr(input, "reduced" if some else "complete")


def _lu_rule(a: Spec) -> tuple[Spec, ...]:
    pivots = a.new((*a.shape[:-2], min(a.shape[-2:])), dtypes.int32)
    return by_columns(a, a.shape), pivots, status_spec(a)


def _lu_kernel(xp: Any, a: Any) -> tuple[Any, ...]:
    if not a.size:
        return a, xp.zeros((*a.shape[:-2], min(a.shape[-2:]))), xp.zeros(a.shape[:-2])
    packed, pivots, info = each_matrix(routine("getrf", a), a)
    return packed, pivots + 1, info


def _lu_derivative(grad: Tensors, out: Tensors) -> Tensor:
    permutation, lower, upper = lu_unpack(out[0], out[1])
    size, by_packed = upper.shape[-2], grad[0]
    square_lower, square_upper = lower[..., :size, :], upper[..., :size]

    def over_lower(x: Tensor) -> Tensor:
        return solve_triangular(square_lower.mH, x, upper=True, unitriangular=True)

    def over_upper(x: Tensor) -> Tensor:
        return solve_triangular(square_upper.mH, x, upper=False, left=False)

    # What lies beyond the square, on one side or the other, is a triangular solve with it.
    right = over_lower(by_packed[..., :size, size:])
    below = over_upper(by_packed[..., size:, :size])
    by_square = by_packed[..., :size, :size]
    by_lower = (by_square - precise_matmul(right, upper[..., size:].mH)).tril(-1)
    by_upper = (by_square - precise_matmul(lower[..., size:, :].mH, below)).triu()
    middle = precise_matmul(square_lower.mH, by_lower).tril(-1)
    middle = middle + precise_matmul(by_upper, square_upper.mH).triu()
    square = over_lower(over_upper(middle))
    whole = cat([square, right], -1) if right.shape[-1] else cat([square, below], -2)
    return precise_matmul(permutation, whole)


def _row_order_kernel(xp: Any, pivots: Any, *, rows: int) -> Any:
    """Apply LAPACK's exchanges of rows, one after another, to 0, 1, 2, ..."""
    order = xp.broadcast_to(xp.arange(rows), (*pivots.shape[:-1], rows)).copy()
    for row in range(pivots.shape[-1]):
        other = pivots[..., row, None] - 1
        incoming = xp.take_along_axis(order, other, -1)
        xp.put_along_axis(order, other, order[..., row, None], -1)
        order[..., row, None] = incoming
    return order


LU_FACTOR = Samplewise("lu", rule=_lu_rule, kernel=_lu_kernel, derivative=_lu_derivative)
ROW_ORDER = Samplewise(
    "row_order",
    rule=lambda pivots, rows: pivots.new((*pivots.shape[:-1], rows), dtypes.int64),
    kernel=_row_order_kernel,
)


@namespaced
def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> CheckedLU:
    """As `lu_factor`, but a singular matrix is reported in `info`."""
    require_factorable("lu_factor", A)
    if not pivot:
        raise NotImplementedError("LU without pivoting is not implemented")
    factors = CheckedLU(*LU_FACTOR.several(A))
    if check_errors:
        require_success(factors.info, "lu_factor(): the matrix is singular")
    return factors


@namespaced
def lu_factor(A: Tensor, *, pivot: bool = True) -> PackedLU:
    """Both triangles in one matrix, and the rows that were exchanged."""
    return PackedLU(*lu_factor_ex(A, pivot=pivot, check_errors=True)[:2])


@function
def lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> LUFactors:
    """The three factors in the result of `lu_factor`. Those not asked for are empty."""
    rows, size = LU_data.shape[-2], min(LU_data.shape[-2:])
    permutation = lower = upper = LU_data.new_empty(0)
    if unpack_pivots:
        allowed = Range(1, rows, RuntimeError, f"pivots must lie between 1 and {rows}")
        order = ROW_ORDER(allowed.enforce(LU_pivots), rows=rows)
        permutation = (order.unsqueeze(-2) == order._new_arange(rows)[:, None]).to(LU_data.dtype)
    if unpack_data:
        lower, upper = LU_data[..., :size], LU_data[..., :size, :].triu()
        lower = lower.tril(-1) + identity_like(lower)
    return LUFactors(permutation, lower, upper)


@namespaced
def lu(A: Tensor, *, pivot: bool = True) -> LUFactors:
    """A permutation and two triangles, with `P @ L @ U = A`."""
    return lu_unpack(*lu_factor_ex(A, pivot=pivot)[:2])


@namespaced
def lu_solve(
    LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    """As `solve`, for the matrix that `lu_factor` was given, or for its adjoint."""
    if not left:
        return lu_solve(LU, pivots, B.mH, adjoint=not adjoint).mH
    permutation = lu_unpack(LU, pivots, unpack_data=False).P
    if adjoint:
        half_done = solve_triangular(LU.mH, B, upper=False)
        permuted = solve_triangular(LU.mH, half_done, upper=True, unitriangular=True)
        return precise_matmul(permutation, permuted)
    permuted = precise_matmul(permutation.mT, B)
    half_done = solve_triangular(LU, permuted, upper=False, unitriangular=True)
    return solve_triangular(LU, half_done, upper=True)


@operator(name="lu_solve")
def _legacy_lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    return lu_solve(LU_data, LU_pivots, input)


@operator(name="lu")
def _legacy_lu(A: Tensor, pivot: bool = True, get_infos: bool = False) -> tuple[Tensor, ...]:
    return tuple(lu_factor_ex(A, pivot=pivot))[: 3 if get_infos else 2]
