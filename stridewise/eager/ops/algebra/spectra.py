"""Singular values and eigenvalues, with their vectors."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced, operator
from stridewise.eager.core.primitive import Formula, Primitive, Samplewise
from stridewise.eager.core.spec import Spec, make_spec
from stridewise.eager.hints import Any, Callable, Tensor
from stridewise.eager.ops.algebra.matrices import (
    Tensors,
    by_columns,
    diagonal_of,
    each_matrix,
    is_large,
    require_factorable,
    require_success,
    status_spec,
)
from stridewise.eager.ops.algebra.products import precise_matmul
from stridewise.eager.ops.algebra.solving import solve
from stridewise.eager.ops.copying.copies import unshared
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.runtime.late_imports import scipy_module

Specs = tuple[Spec, ...]


class SingularFactors(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class LegacySingularFactors(NamedTuple):
    U: Tensor
    S: Tensor
    V: Tensor


class Eigensystem(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


_DIVIDING = {"driver": "evd", "check_finite": False}
# SciPy's functions for one large matrix. Unlike NumPy's, they keep single precision.
_OF_LARGE: dict[str, Callable[..., Any]] = {
    "svd": lambda linalg, a, full_matrices: linalg.svd(a, full_matrices, check_finite=False),
    "svdvals": lambda linalg, a: [linalg.svdvals(a, check_finite=False)],
    "eigh": lambda linalg, a, UPLO: linalg.eigh(a, lower=UPLO == "L", **_DIVIDING),
    "eigvalsh": lambda linalg, a, UPLO: [linalg.eigvalsh(a, lower=UPLO == "L", **_DIVIDING)],
}


def _iterative(name: str, rule: Callable[..., Specs], derivative: Formula) -> Primitive:
    """The primitive for a function of NumPy's `linalg` that can fail to converge.

    One more result says whether it has, so that the kernel can wait in a graph.
    """

    def compute(xp: Any, a: Any, options: dict[str, Any]) -> Any:
        if name in _OF_LARGE and is_large(a) and is_large(a.mT):
            linalg = scipy_module("linalg")
            return each_matrix(lambda each: _OF_LARGE[name](linalg, each, **options), a)
        results = getattr(xp.linalg, name)(a, **options)
        return results if isinstance(results, tuple) else (results,)

    def kernel(xp: Any, a: Any, **options: Any) -> Any:
        try:
            return *compute(xp, a, options), xp.zeros(a.shape[:-2], "int32")
        except ValueError:  # NumPy's `LinAlgError` is one.
            specs = rule(make_spec(a.shape, dtypes.from_numpy(a.dtype)), **options)
            return *[xp.zeros(spec.shape) for spec in specs], xp.ones(a.shape[:-2], "int32")

    def with_status(a: Spec, **options: Any) -> Specs:
        return *rule(a, **options), status_spec(a)

    return Samplewise(name, rule=with_status, kernel=kernel, derivative=derivative)


def _converged(primitive: Primitive, a: Tensor, **options: Any) -> Tensors:
    *results, info = primitive.several(a, **options)
    require_success(info, f"{primitive.name}(): it did not converge; is the input finite?")
    return tuple(results)


def _values_spec(a: Spec) -> Spec:
    return a.new((*a.shape[:-2], min(a.shape[-2:])), a.dtype.to_real())


def _svd_rule(a: Spec, *, full_matrices: bool) -> tuple[Spec, ...]:
    *batch, rows, columns = a.shape
    left, right = (rows, columns) if full_matrices else (min(rows, columns),) * 2
    u, vh = by_columns(a, (*batch, rows, left)), by_columns(a, (*batch, right, columns))
    return u, _values_spec(a), vh


def _eig_rule(a: Spec) -> tuple[Spec, Spec]:
    dtype = a.dtype.to_complex()
    return a.new(a.shape[:-1], dtype), by_columns(a, a.shape, dtype)


def _over(x: Tensor, divisor: Tensor) -> Tensor:
    """`x / divisor`, where 0 / 0 is 0: equal values do no harm unless their vectors are used."""
    return x / where((x == 0) & (divisor == 0), 1, divisor)


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """`x[i, j] / (values[j] - values[i])`, with zeros on the diagonal."""
    return _over(x.tril(-1) + x.triu(1), values.unsqueeze(-2) - values.unsqueeze(-1))


def _skew(x: Tensor) -> Tensor:
    return x - x.mH


def _svd_derivative(grad: Tensors, out: Tensors) -> Tensor:
    s, size = out[1], out[1].shape[-1]
    u, by_u = out[0][..., :size], grad[0][..., :size]
    vh, by_vh = out[2][..., :size, :], grad[2][..., :size, :]
    row, column = s.unsqueeze(-2), s.unsqueeze(-1)
    left, right = _skew(precise_matmul(u.mH, by_u)), _skew(precise_matmul(vh, by_vh.mH))
    diagonal = grad[1] + _over(diagonal_of(left), 2 * s) if u.dtype.is_complex else grad[1]
    middle = _over_gaps(left * row + column * right, s * s) + diagonal.diag_embed()
    result = precise_matmul(u, middle, vh)
    # The vectors on the longer side can also leave the space that they span.
    if u.shape[-2] > size:
        outside = by_u - precise_matmul(u, precise_matmul(u.mH, by_u))
        return result + precise_matmul(_over(outside, row), vh)
    if vh.shape[-1] > size:
        return result + precise_matmul(u, _over(by_vh - precise_matmul(by_vh, vh.mH, vh), column))
    return result


def _svdvals_derivative(grad: Tensors, x: Tensor) -> Tensor:
    u, _, vh = _converged(SVD, x, full_matrices=False)
    return precise_matmul(u * grad[0].unsqueeze(-2), vh)


def _eigh_derivative(grad: Tensors, out: Tensors) -> Tensor:
    values, vectors = out[:2]
    turns = _over_gaps(_skew(precise_matmul(vectors.mH, grad[1])) / 2, values)
    return precise_matmul(vectors, turns + grad[0].diag_embed(), vectors.mH)


def _eigvalsh_derivative(grad: Tensors, x: Tensor, UPLO: str) -> Tensor:
    vectors = _converged(EIGH, x, UPLO=UPLO)[1]
    return precise_matmul(vectors * grad[0].unsqueeze(-2), vectors.mH)


def _eig_derivative(grad: Tensors, out: Tensors) -> Tensor:
    values, vectors = out[:2]
    moves = precise_matmul(vectors.mH, grad[1])
    # The vectors keep a length of 1, so no gradient acts along them.
    moves = moves - precise_matmul(vectors.mH, vectors * diagonal_of(moves).real.unsqueeze(-2))
    middle = _over_gaps(moves, values.conj()) + grad[0].diag_embed()
    return solve(vectors.mH, precise_matmul(middle, vectors.mH))


SVD = _iterative("svd", _svd_rule, _svd_derivative)
SVDVALS = _iterative("svdvals", lambda a: (_values_spec(a),), _svdvals_derivative)
EIGH = _iterative(
    "eigh", lambda a, UPLO: (_values_spec(a), by_columns(a, a.shape)), _eigh_derivative
)
EIGVALSH = _iterative("eigvalsh", lambda a, UPLO: (_values_spec(a),), _eigvalsh_derivative)
EIG = _iterative("eig", _eig_rule, _eig_derivative)


def _refuse_driver(driver: str | None) -> None:
    if driver is not None:
        raise NotImplementedError("the choice of a driver for singular values is not supported")


@namespaced
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> SingularFactors:
    """`U @ diag(S) @ Vh = A`, with the singular values in descending order."""
    require_factorable("svd", A)
    _refuse_driver(driver)
    return SingularFactors(*_converged(SVD, A, full_matrices=bool(full_matrices)))


@namespaced
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    require_factorable("svdvals", A)
    _refuse_driver(driver)
    return _converged(SVDVALS, unshared(A))[0]


@operator(name="svd")
def _legacy_svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> LegacySingularFactors:
    if compute_uv:
        u, s, vh = svd(input, full_matrices=not some)
        return LegacySingularFactors(u, s, vh.mH)
    u, v = (input.new_zeros(*input.shape[:-2], size, size) for size in input.shape[-2:])
    return LegacySingularFactors(u, svdvals(input), v)


def _triangle(name: str, A: Tensor, UPLO: str) -> str:
    require_factorable(name, A, square=True)
    if UPLO.upper() not in ("L", "U"):
        raise RuntimeError(f"{name}(): UPLO must be 'L' or 'U', not {UPLO!r}")
    return UPLO.upper()


@namespaced
def eigh(input: Tensor, UPLO: str = "L") -> Eigensystem:
    """Of a Hermitian matrix, read from one triangle. The eigenvalues ascend."""
    return Eigensystem(*_converged(EIGH, input, UPLO=_triangle("eigh", input, UPLO)))


@namespaced
def eigvalsh(input: Tensor, UPLO: str = "L") -> Tensor:
    return _converged(EIGVALSH, unshared(input), UPLO=_triangle("eigvalsh", input, UPLO))[0]


@namespaced
def eig(input: Tensor) -> Eigensystem:
    """Of any square matrix. The results are complex, and in no particular order."""
    require_factorable("eig", input, square=True)
    return Eigensystem(*_converged(EIG, input))


@namespaced
def eigvals(input: Tensor) -> Tensor:
    return eig(input).eigenvalues
