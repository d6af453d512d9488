"""QR in LAPACK's packed form, where Q is a product of Householder reflections."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.eager.core.declare import namespaced, operator
from stridewise.eager.core.primitive import Samplewise
from stridewise.eager.hints import Any, Tensor
from stridewise.eager.ops.algebra.matrices import by_columns, require_factorable
from stridewise.eager.ops.algebra.products import precise_matmul
from stridewise.eager.ops.algebra.solving import solve_triangular
from stridewise.eager.ops.copying.diagonals import identity_like
from stridewise.eager.ops.shared.validation import no_derivative, require_same_dtype


class PackedQR(NamedTuple):
    a: Tensor
    tau: Tensor


def _geqrf_kernel(xp: Any, a: Any) -> tuple[Any, Any]:
    transposed, tau = xp.linalg.qr(a, "raw")
    return transposed.mT, tau


GEQRF = Samplewise(
    "geqrf",
    rule=lambda a: (by_columns(a, a.shape), a.new((*a.shape[:-2], min(a.shape[-2:])))),
    kernel=_geqrf_kernel,
    derivative=no_derivative("geqrf"),
)


@operator()
def geqrf(input: Tensor) -> PackedQR:
    """R with the reflections' normals below it, and the reflections' factors."""
    require_factorable("geqrf", input)
    return PackedQR(*GEQRF.several(input))


def _reflected(name: str, packed: Tensor, tau: Tensor, x: Tensor, adjoint: bool) -> Tensor:
    """`Q @ x` or `Q.mH @ x`, where all reflections at once are `Q = I - V @ T @ V.mH`."""
    require_same_dtype(name, packed, tau, x)
    if not tau.ndim or tau.shape[:-1] != packed.shape[:-2] or tau.size(-1) > min(packed.shape[-2:]):
        raise RuntimeError(
            f"{name}(): tau of shape {list(tau.shape)} does not suit {list(packed.shape)}"
        )
    below = packed[..., : tau.size(-1)].tril(-1)
    normals = below + identity_like(below)
    overlaps = tau.unsqueeze(-1) * precise_matmul(normals.mH, normals)
    t = solve_triangular(overlaps, tau.diag_embed(), upper=True, unitriangular=True)
    amounts = precise_matmul(t.mH if adjoint else t, precise_matmul(normals.mH, x))
    return x - precise_matmul(normals, amounts)


@namespaced
def householder_product(input: Tensor, tau: Tensor) -> Tensor:
    """The first columns of Q, from the results of `geqrf`."""
    require_factorable("householder_product", input)
    if input.size(-2) < input.size(-1):
        raise RuntimeError(f"householder_product() needs tall matrices, not {list(input.shape)}")
    q = _reflected("householder_product", input, tau, identity_like(input), adjoint=False)
    return q.mT.contiguous().mT


@operator()
def orgqr(input: Tensor, input2: Tensor) -> Tensor:
    """See `linalg.householder_product`."""
    return householder_product(input, input2)


@operator()
def ormqr(
    input: Tensor, input2: Tensor, input3: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    """Multiply `input3` by the Q of `geqrf`, or by its adjoint, without forming that."""
    require_factorable("ormqr", input)
    require_factorable("ormqr", input3)
    x = input3 if left else input3.mH
    if x.shape[:-1] != input.shape[:-1]:
        raise RuntimeError(f"ormqr(): Q of {list(input.shape)} does not suit {list(input3.shape)}")
    product = _reflected("ormqr", input, input2, x, adjoint=transpose == left)
    return (product.mT if left else product.conj()).contiguous().mT
