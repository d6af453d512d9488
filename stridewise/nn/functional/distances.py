"""Lengths of vectors, and the distances and angles between them."""

from __future__ import annotations

from stridewise.eager.core import layout
from stridewise.eager.core.declare import namespaced
from stridewise.eager.hints import Dims, Tensor
from stridewise.eager.ops.copying.joins import cat
from stridewise.eager.ops.reduction.norms import vector_norm
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.nn.functional.arguments import floored, promoted, rounded

__all__ = ["cosine_similarity", "normalize", "pairwise_distance", "pdist"]


@namespaced
def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """Scale the vectors along `dim` to a p-norm of 1."""
    x = upcast(input)
    return (x / vector_norm(x, p, dim, keepdim=True).clamp(min=eps)).to(input.dtype)


def _direction(x: Tensor, dim: int, eps: float) -> Tensor:
    return x / floored(vector_norm(x, 2, dim, keepdim=True), eps)


@namespaced
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along `dim`."""
    dtype, shape = promoted(x1, x2), layout.broadcast_shapes(x1.shape, x2.shape)
    if not dtype.is_floating_point:
        raise RuntimeError(f"cosine_similarity needs floating-point inputs, but got {dtype.name}")
    first, second = (_direction(upcast(x.to(dtype)).expand(shape), dim, eps) for x in (x1, x2))
    return (first * second).sum(dim).to(dtype)


@namespaced
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The p-norm of `x1 - x2 + eps` along the last dimension."""
    return rounded(vector_norm(upcast(x1) - upcast(x2) + eps, p, -1, keepdim), promoted(x1, x2))


@namespaced
def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """The distance between each row of a matrix and each later one."""
    if input.ndim != 2 or p < 0:
        raise RuntimeError(f"pdist needs a matrix and p >= 0, but got {list(input.shape)} and {p}")
    if len(input) < 2 or not input.numel():
        return input.sum().expand(len(input) * (len(input) - 1) // 2).clone()
    x = upcast(input)
    # A row at a time: all differences at once would take the cube of the size in memory.
    distances = [vector_norm(x[row + 1 :] - x[row], p, 1) for row in range(len(x) - 1)]
    return cat(distances).to(input.dtype)
