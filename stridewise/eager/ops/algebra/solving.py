"""Linear systems, inverses and determinants."""

from __future__ import annotations

import math
from typing import NamedTuple

from stridewise.eager.core import layout
from stridewise.eager.core.declare import namespaced, operator
from stridewise.eager.core.primitive import Primitive, Samplewise
from stridewise.eager.core.spec import Spec, common_device
from stridewise.eager.hints import Any, Sequence, Tensor
from stridewise.eager.ops.algebra.matrices import (
    Tensors,
    by_columns,
    copy_by_columns,
    each_matrix,
    in_each_matrix,
    is_large,
    require_factorable,
    require_success,
    routine,
    status_spec,
)
from stridewise.eager.ops.algebra.products import precise_matmul
from stridewise.eager.ops.copying.copies import unshared
from stridewise.eager.ops.copying.diagonals import identity_like
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.validation import require_same_dtype
from stridewise.eager.runtime.late_imports import scipy_module


class Solution(NamedTuple):
    result: Tensor
    info: Tensor


class Inverse(NamedTuple):
    inverse: Tensor
    info: Tensor


class TriangularSolution(NamedTuple):
    solution: Tensor
    cloned_coefficient: Tensor


class SignedLogarithm(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def solution_spec(a: Spec, b: Spec, **how: bool) -> Spec:
    common_device([a, b])
    if b.ndim < 2 or a.shape[-1] != b.shape[-2]:
        raise RuntimeError(f"cannot solve with shapes {list(a.shape)} and {list(b.shape)}")
    return by_columns(a, layout.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])


def _broadcast_batches(xp: Any, a: Any, b: Any) -> list[Any]:
    batch = xp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return [xp.broadcast_to(each, batch + each.shape[-2:]) for each in (a, b)]


def _solve_kernel(xp: Any, a: Any, b: Any) -> tuple[Any, Any]:
    if is_large(a) and b.size:
        return _solve_large(xp, a, b)
    try:
        return xp.linalg.solve(a, b), xp.zeros(a.shape[:-2], "int32")
    except xp.linalg.LinAlgError:
        # NumPy refuses a whole batch for one singular matrix, and does not say which.
        a, b = (each.astype(xp.promote_types(each.dtype, "float64")) for each in (a, b))
        factor, finish = routine("getrf", a), routine("getrs", a)
        pairs = _broadcast_batches(xp, a, b)
        solutions = each_matrix(lambda a, b: finish(*factor(a)[:2], b), *pairs)[0]
        return solutions, each_matrix(factor, a)[2]


def _solve_large(xp: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """A matrix is factored once, however many right-hand sides it is broadcast to."""
    factor, finish, factors = routine("getrf", a), routine("getrs", a), copy_by_columns(a)
    pivots = xp.empty((*a.shape[:-1], 1), "int32")

    def factor_in_place(matrix: Any, own_pivots: Any) -> int:
        _, own_pivots[:, 0], info = factor(matrix, overwrite_a=True)
        return int(info)

    info, x = in_each_matrix(factor_in_place, factors, pivots), _broadcast_batches(xp, a, b)[1]
    given = [_broadcast_batches(xp, each, x)[0] for each in (factors, pivots)]
    x = copy_by_columns(x)
    in_each_matrix(lambda lu, at, b: finish(lu, at[:, 0].copy(), b, overwrite_b=True)[1], *given, x)
    return x, info


def _solve_derivatives(grad: Tensors, a: Tensor, out: Tensors) -> tuple[Tensor, Tensor]:
    by_b = SOLVE.several(a.mH, grad[0])[0]
    return precise_matmul(-by_b, out[0].mH), by_b


SOLVE: Primitive = Primitive(
    "solve",
    "a, b",
    rule=lambda a, b: (solution_spec(a, b), status_spec(a)),
    kernel=_solve_kernel,
    derivatives={"a, b": _solve_derivatives},
    batching="systems",
)


def substitute(xp: Any, a: Any, b: Any, *, upper: bool, unit: bool) -> Any:
    """Solve triangular systems, as arrays."""
    (a, b), size = _broadcast_batches(xp, a, b), a.shape[-1]
    if b.size and math.prod(b.shape[:-2]) <= size:
        trsm, x = scipy_module("linalg.blas").get_blas_funcs("trsm", (a,)), copy_by_columns(b)
        by_rows = a.strides[-1] < a.strides[-2]  # Then BLAS can read its transpose as it lies.
        how = {"lower": upper == by_rows, "trans_a": by_rows, "diag": unit, "overwrite_b": True}

        def solve(matrix: Any, columns: Any) -> None:
            trsm(1, matrix.T if by_rows else matrix, columns, **how)

        in_each_matrix(solve, a, x)
        return x
    # With many small systems, it is quicker to go through the rows of all of them together.
    x = b.copy()
    for row in reversed(range(size)) if upper else range(size):
        known = slice(row + 1, None) if upper else slice(row)
        x[..., row, :] -= (a[..., row, None, known] @ x[..., known, :])[..., 0, :]
        x[..., row, :] /= 1 if unit else a[..., row, row, None]
    return x


def _substitute_derivatives(
    grad: Tensor, a: Tensor, out: Tensor, upper: bool, unit: bool
) -> tuple[Tensor, Tensor]:
    by_b = SUBSTITUTE(a.mH, grad, upper=not upper, unit=unit)
    by_a = precise_matmul(-by_b, out.mH)
    return by_a.triu(int(unit)) if upper else by_a.tril(-int(unit)), by_b


SUBSTITUTE: Primitive = Primitive(
    "solve_triangular",
    "a, b",
    rule=solution_spec,
    kernel=substitute,
    derivatives={"a, b": _substitute_derivatives},
    batching="systems",
)


@namespaced
def solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """As `solve`, reading only one triangle of the matrix."""
    require_factorable("solve_triangular", input, square=True)
    require_same_dtype("solve_triangular", input, B)
    if left:
        return SUBSTITUTE(input, B, upper=bool(upper), unit=bool(unitriangular))
    return SUBSTITUTE(input.mT, B.mT, upper=not upper, unit=bool(unitriangular)).mT


@operator()
def triangular_solve(
    input: Tensor,
    A: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> TriangularSolution:
    system = A.mT if transpose else A
    x = solve_triangular(system, input, upper=upper != transpose, unitriangular=unitriangular)
    return TriangularSolution(x, A.expand(x.shape[:-2] + A.shape[-2:]).clone())


def holds_vectors(A: Tensor, B: Tensor) -> bool:
    """Whether a right-hand side is a vector for each matrix, as opposed to matrices."""
    return B.ndim == 1 or B.shape == A.shape[:-1]


@namespaced
def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Solution:
    """As `solve`, but a singular matrix is reported in `info`."""
    require_factorable("solve", A, square=True)
    require_same_dtype("solve", A, B)
    vectors = holds_vectors(A, B)
    if vectors and not left:
        raise RuntimeError("solve(): with left=False, the right-hand side must be matrices")
    x, info = (
        SOLVE.several(A, B.unsqueeze(-1) if vectors else B) if left else SOLVE.several(A.mT, B.mT)
    )
    if check_errors:
        require_success(info, "the matrix is singular, so it has no inverse")
    return Solution(x.squeeze(-1) if vectors else x if left else x.mT, info)


@namespaced
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """`X` with `A @ X = B`, or unless `left`, with `X @ A = B`."""
    return solve_ex(A, B, left=left, check_errors=True).result


@namespaced
def inv_ex(A: Tensor, *, check_errors: bool = False) -> Inverse:
    """As `inv`, but a singular matrix is reported in `info`."""
    require_factorable("inv", A, square=True)
    identities = identity_like(A).expand(A.shape)
    return Inverse(*solve_ex(unshared(A), identities, check_errors=check_errors))


@namespaced
def inv(A: Tensor) -> Tensor:
    return inv_ex(A, check_errors=True).inverse


@operator()
def inverse(input: Tensor) -> Tensor:
    return inv(input)


@namespaced
def tensorinv(input: Tensor, ind: int = 2) -> Tensor:
    """The inverse of a tensor whose first `ind` dimensions together are its rows."""
    rows, columns = input.shape[:ind], input.shape[ind:]
    if ind <= 0 or rows.numel() != columns.numel():
        raise RuntimeError(f"tensorinv(): {list(input.shape)} is not square when cut at {ind}")
    return inv(input.reshape(rows.numel(), rows.numel())).reshape(columns + rows)


@namespaced
def tensorsolve(input: Tensor, other: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """`X` with `tensordot(input, X, X.ndim) = other`, once `dims` are moved to the end."""
    moved = input.movedim(dims, range(-len(dims), 0)) if dims else input
    shape = moved.shape[other.ndim :]
    if shape.numel() != other.numel():
        raise RuntimeError(
            f"tensorsolve(): {list(input.shape)} is not square for {list(other.shape)}"
        )
    return solve(moved.reshape(other.numel(), other.numel()), other.reshape(-1)).view(shape)


def _slogdet_kernel(xp: Any, x: Any) -> tuple[Any, Any]:
    if not is_large(x):
        return tuple(xp.linalg.slogdet(x))
    packed, pivots, info = each_matrix(routine("getrf", x), x)
    diagonal = xp.diagonal(packed, 0, -2, -1).astype(xp.promote_types(x.dtype, "float64"))
    signs = xp.where(pivots == xp.arange(x.shape[-1]), 1, -1) * xp.sign(diagonal)
    logarithm = xp.log(abs(diagonal)).sum(-1)
    return xp.where(info, 0, signs.prod(-1)), xp.where(info, -xp.inf, logarithm)


def _det_kernel(xp: Any, x: Any) -> Any:
    if not is_large(x):
        return xp.linalg.det(x)
    sign, logarithm = _slogdet_kernel(xp, x)
    return sign * xp.exp(logarithm)


def _adjugate_kernel(xp: Any, x: Any) -> Any:
    """`det(x) * inv(x)`. The errors of the two cancel, so only their range is in doubt."""
    wide = x.astype(xp.promote_types(x.dtype, "float64"))
    det = _det_kernel(xp, wide)
    is_sound = xp.isfinite(det) & (abs(det) > xp.finfo(wide.dtype).tiny)
    identity = xp.eye(x.shape[-1], dtype=wide.dtype)
    regular = xp.where(is_sound[..., None, None], wide, identity)
    result = det[..., None, None] * _solve_kernel(xp, regular, identity)[0]
    is_doubtful = ~(is_sound & xp.isfinite(result).all((-2, -1)))
    if is_doubtful.any():
        result[is_doubtful] = _adjugate_of_any(xp, wide[is_doubtful])
    return result


def _adjugate_of_any(xp: Any, x: Any) -> Any:
    """By way of singular values, so that it exists for singular matrices too."""
    finite = xp.isfinite(x).all((-2, -1), keepdims=True)
    u, s, vh = xp.linalg.svd(xp.where(finite, x, 0))
    others = xp.where(xp.eye(x.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    scales = xp.linalg.det(u @ vh)[..., None] * others
    return xp.where(finite, ((u * scales.conj()[..., None, :]) @ vh).conj().mT, xp.nan)


def _adjugate_derivative(grad: Tensor, x: Tensor, out: Tensor) -> Tensor:
    inverse = inv_ex(x).inverse.mH
    overlap = (grad * out.conj()).sum((-2, -1), keepdim=True)
    return overlap * inverse - precise_matmul(out.mH, grad, inverse)


def _slogdet_derivative(grad: Tensors, x: Tensor, out: Tensors) -> Tensor:
    by_sign, scale = grad
    if x.dtype.is_complex:
        scale = scale - 1j * (by_sign.conj() * out[0]).imag
    return scale[..., None, None] * inv_ex(x).inverse.mH


ADJUGATE = Samplewise(
    "adjugate", rule=Spec.new, kernel=_adjugate_kernel, derivative=_adjugate_derivative
)
DET = Samplewise(
    "det",
    rule=lambda x: x.new(x.shape[:-2]),
    kernel=_det_kernel,
    derivative=lambda grad, x: grad[..., None, None] * ADJUGATE(x).mH,
)
SLOGDET = Samplewise(
    "slogdet",
    rule=lambda x: (x.new(x.shape[:-2]), x.new(x.shape[:-2], x.dtype.to_real())),
    kernel=_slogdet_kernel,
    derivative=_slogdet_derivative,
)


@operator()
def det(input: Tensor) -> Tensor:
    require_factorable("det", input, square=True)
    return DET(input)


@operator()
def slogdet(input: Tensor) -> SignedLogarithm:
    """The determinant's sign, and the logarithm of its magnitude."""
    require_factorable("slogdet", input, square=True)
    return SignedLogarithm(*SLOGDET.several(input))


@operator(out=False)
def logdet(input: Tensor) -> Tensor:
    sign, logarithm = slogdet(input)
    return sign.log() + logarithm if sign.dtype.is_complex else where(sign < 0, math.nan, logarithm)
