"""Checks on the trees of tensors that pass through branches and loops."""

from __future__ import annotations

from typing import Any

from stridewise.eager import pytree
from stridewise.eager.core.layout import wrap_dim
from stridewise.eager.core.tensor import Tensor


def matching(name: str, what: str, tree: Any, model: Any) -> list[Any]:
    """The leaves of a tree that must have the structure, dtypes and shapes of `model`."""
    try:
        leaves = pytree.aligned(model, tree)
    except pytree.Mismatch:
        raise RuntimeError(
            f"{name}: {what} must have one structure, but got {pytree.outline(model)} and "
            f"{pytree.outline(tree)}"
        ) from None
    for leaf, other in zip(leaves, pytree.flatten(model)):
        if _kind(leaf) != _kind(other):
            raise RuntimeError(
                f"{name}: {what} must be alike, but got {_kind(other)} and {_kind(leaf)}"
            )
    return leaves


def _kind(leaf: object) -> str:
    if isinstance(leaf, Tensor):
        return f"{leaf.dtype.name}{list(leaf.shape)}"
    return type(leaf).__name__


def sequences(name: str, xs: Any, dim: int) -> tuple[list[Tensor], int]:
    """The leaves with `dim` in front, and that dimension as the first leaf counts it."""
    leaves = pytree.flatten(xs)
    if not leaves or not all(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves):
        raise RuntimeError(f"{name}: xs must hold tensors that have a dimension to scan along")
    dim = wrap_dim(dim, leaves[0].ndim)
    lengths = [leaf.size(dim) for leaf in leaves]
    if len(set(lengths)) > 1:
        raise RuntimeError(f"{name}: xs must have one length along {dim}, but got {lengths}")
    return [leaf.movedim(dim, 0) for leaf in leaves], dim
