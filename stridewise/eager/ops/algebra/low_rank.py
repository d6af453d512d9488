"""A few singular values or eigenvalues of a large matrix."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.eager.core.declare import operator
from stridewise.eager.hints import Any, Layout, Tensor
from stridewise.eager.ops.algebra.factorizations import cholesky, qr
from stridewise.eager.ops.algebra.matrices import require_factorable
from stridewise.eager.ops.algebra.solving import solve_triangular
from stridewise.eager.ops.algebra.spectra import eigh, svd

DEFAULT_RANK = 6


class _Difference(NamedTuple):
    """`matrix - shift`, which is only multiplied, since it would be dense. The shift broadcasts."""

    matrix: Tensor
    shift: Tensor | None

    def adjoint(self) -> _Difference:
        return _Difference(self.matrix.mH, None if self.shift is None else self.shift.mH)

    def __matmul__(self, x: Tensor) -> Tensor:
        if self.shift is None:
            return self.matrix @ x
        rows = x.sum(-2, keepdim=True) if self.shift.shape[-1] == 1 else x
        return self.matrix @ x - self.shift @ rows


def _range_of(tall: _Difference, rank: int, rounds: int) -> Tensor:
    """Orthonormal columns that span most of the matrix's range, after Halko et al. (2009)."""
    probes = tall.matrix.new_empty(tall.matrix.shape[-1], rank, layout=Layout.strided).normal_()
    basis = qr(tall @ probes).Q
    for _ in range(rounds):
        basis = qr(tall @ qr(tall.adjoint() @ basis).Q).Q
    return basis


@operator(method=False, out=False)
def svd_lowrank(
    A: Tensor, q: int | None = DEFAULT_RANK, niter: int | None = 2, M: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`U, S, V` of rank `q`, with `U @ diag(S) @ V.mH` close to `A - M`."""
    require_factorable("svd_lowrank", A)
    if M is None or A.layout is Layout.strided:
        matrix = _Difference(A if M is None else A - M.expand(A.shape), None)
    else:
        matrix = _Difference(A, M[(None,) * (2 - M.ndim)])
    is_wide = A.shape[-2] < A.shape[-1]
    tall = matrix.adjoint() if is_wide else matrix
    basis = _range_of(tall, DEFAULT_RANK if q is None else q, 2 if niter is None else niter)
    u, s, vh = svd((tall.adjoint() @ basis).mH, full_matrices=False)
    return (vh.mH, s, basis @ u) if is_wide else (basis @ u, s, vh.mH)


@operator(method=False, out=False)
def pca_lowrank(
    A: Tensor, q: int | None = None, center: bool = True, niter: int = 2
) -> tuple[Tensor, Tensor, Tensor]:
    """`svd_lowrank` of samples in rows. The columns of `V` are the principal directions."""
    require_factorable("pca_lowrank", A)
    most = min(A.shape[-2:])
    q = min(DEFAULT_RANK, most) if q is None else q
    if not 0 <= q <= most or niter < 0:
        raise ValueError(f"pca_lowrank() needs 0 <= q <= {most} and niter >= 0: got {q}, {niter}")
    if not center:
        return svd_lowrank(A, q, niter)
    return svd_lowrank(A, q, niter, A.sum(-2, keepdim=True).to_dense() / A.shape[-2])


@operator(method=False, out=False)
def lobpcg(
    A: Tensor,
    k: int | None = None,
    B: Tensor | None = None,
    X: Tensor | None = None,
    n: int | None = None,
    iK: Tensor | None = None,
    niter: int | None = None,
    tol: float | None = None,
    largest: bool | None = None,
    method: str | None = None,
    tracker: None = None,
    ortho_iparams: Any = None,
    ortho_fparams: Any = None,
    ortho_bparams: Any = None,
) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest eigenvalues of `A @ x = value * B @ x`, and their vectors.

    They are picked from a full decomposition, so what would steer an iteration changes nothing.
    """
    require_factorable("lobpcg", A, square=True)
    if tracker is not None:
        raise NotImplementedError("lobpcg() does not iterate, so it has no steps for a tracker")
    count = (1 if X is None else X.size(-1)) if k is None else k
    if not 0 < count <= A.size(-1):
        raise ValueError(f"lobpcg(): a matrix of size {A.size(-1)} has no {count} eigenvalues")
    if B is None:
        values, vectors = eigh(A)
    else:
        lower = cholesky(B)
        half_done = solve_triangular(lower, A, upper=False)
        values, vectors = eigh(solve_triangular(lower, half_done.mH, upper=False))
        vectors = solve_triangular(lower.mH, vectors, upper=True)
    if largest is None or largest:
        values, vectors = values.flip(-1), vectors.flip(-1)
    return values[..., :count], vectors[..., :count]
