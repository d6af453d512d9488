"""Linear algebra on matrices and batches of them."""

from stridewise.eager.ops.algebra.factorizations import (
    cholesky,
    cholesky_ex,
    lu,
    lu_factor,
    lu_factor_ex,
    lu_solve,
    qr,
)
from stridewise.eager.ops.algebra.indefinite import ldl_factor, ldl_factor_ex, ldl_solve
from stridewise.eager.ops.algebra.matrices import LinAlgError
from stridewise.eager.ops.algebra.matrix_functions import (
    cond,
    cross,
    diagonal,
    lstsq,
    matrix_exp,
    matrix_power,
    matrix_rank,
    multi_dot,
    norm,
    pinv,
    vander,
    vecdot,
)
from stridewise.eager.ops.algebra.products import matmul
from stridewise.eager.ops.algebra.reflections import householder_product
from stridewise.eager.ops.algebra.solving import (
    det,
    inv,
    inv_ex,
    slogdet,
    solve,
    solve_ex,
    solve_triangular,
    tensorinv,
    tensorsolve,
)
from stridewise.eager.ops.algebra.spectra import eig, eigh, eigvals, eigvalsh, svd, svdvals
from stridewise.eager.ops.reduction.norms import matrix_norm, vector_norm

__all__ = [
    "LinAlgError",
    "norm", "vector_norm", "matrix_norm", "diagonal", "det", "slogdet", "cond", "matrix_rank",
    "cholesky", "cholesky_ex", "qr", "lu", "lu_factor", "lu_factor_ex",
    "ldl_factor", "ldl_factor_ex", "ldl_solve", "householder_product",
    "eig", "eigvals", "eigh", "eigvalsh", "svd", "svdvals",
    "solve", "solve_ex", "solve_triangular", "lu_solve", "lstsq", "tensorsolve",
    "inv", "inv_ex", "pinv", "tensorinv", "matrix_exp", "matrix_power",
    "cross", "matmul", "vecdot", "multi_dot", "vander",
]  # fmt: skip
