"""A few singular values of a large matrix, by the randomised method of Halko et al. (2009)."""

from __future__ import annotations

from stridewise.eager.core.declare import operator
from stridewise.eager.hints import Tensor
from stridewise.eager.ops.algebra.factorizations import qr
from stridewise.eager.ops.algebra.matrices import require_factorable
from stridewise.eager.ops.algebra.spectra import svd

DEFAULT_RANK = 6


def _range_of(matrix: Tensor, rank: int, rounds: int) -> Tensor:
    """Orthonormal columns that span most of the matrix's range."""
    basis = qr(matrix @ matrix.new_empty(matrix.shape[-1], rank).normal_()).Q
    for _ in range(rounds):
        basis = qr(matrix @ qr(matrix.mH @ basis).Q).Q
    return basis


@operator(method=False, out=False)
def svd_lowrank(
    A: Tensor, q: int | None = DEFAULT_RANK, niter: int | None = 2, M: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`U, S, V` of rank `q`, with `U @ diag(S) @ V.mH` close to `A - M`."""
    require_factorable("svd_lowrank", A)
    matrix = A if M is None else A - M.expand(A.shape)
    is_wide = A.shape[-2] < A.shape[-1]
    tall = matrix.mH if is_wide else matrix
    basis = _range_of(tall, DEFAULT_RANK if q is None else q, 2 if niter is None else niter)
    u, s, vh = svd(basis.mH @ tall, full_matrices=False)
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
    return svd_lowrank(A, q, niter, A.mean(-2, keepdim=True) if center else None)
