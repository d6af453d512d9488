"""Looking up rows of a table."""

from __future__ import annotations

import math
import warnings

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced
from stridewise.eager.hints import Tensor
from stridewise.eager.ops.index import gathers
from stridewise.eager.ops.index.gathers import Bounds, pick, put
from stridewise.eager.ops.index.searching import searchsorted
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.reduction.norms import vector_norm
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import Range, require, within

__all__ = ["embedding", "embedding_bag", "one_hot"]


@namespaced
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A new last dimension that is 1 at each value's class. By default, the largest is the last."""
    if tensor.dtype is not dtypes.int64:
        raise RuntimeError(f"one_hot needs an int64 tensor, but got {tensor.dtype.name}")
    if num_classes == -1:
        if not tensor.numel():
            raise RuntimeError("Can not infer total number of classes from empty tensor")
        num_classes = int(tensor.amax()) + 1
    message = "Class values must be non-negative and smaller than num_classes, but got {}"
    tensor = Range(0, num_classes - 1, RuntimeError, message).enforce(tensor)
    return (tensor.unsqueeze(-1) == tensor._new_arange(num_classes)).long().contiguous()


def with_limited_norms(rows: Tensor, max_norm: float, norm_type: float) -> Tensor:
    exact = upcast(rows)
    norms = vector_norm(exact, norm_type, -1, keepdim=True)
    return where(norms > max_norm, exact * (max_norm / (norms + 1e-7)), exact).to(rows.dtype)


def _limit_norms(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> None:
    """Shorten, in the table itself, the rows that are looked up and are too long."""
    limited = with_limited_norms(gathers.embedding(weight, indices), max_norm, norm_type)
    put(weight, [indices], limited, False, Bounds.INDEX_ERROR, in_place=True)


def _occurrences(indices: Tensor, size: int) -> Tensor:
    return put(indices.new_zeros(size), [indices], indices.new_ones(()), accumulate=True)


def _share_gradients(rows: Tensor, indices: Tensor, size: int) -> Tensor:
    """The same rows, whose gradients are divided by how often their index occurs."""
    fixed = rows.detach()
    shared = fixed + (rows - fixed) / pick(_occurrences(indices, size), [indices]).unsqueeze(-1)
    return where(fixed.abs() < math.inf, shared, fixed)


def _padding_row(padding_idx: int, weight: Tensor) -> int:
    if not -len(weight) <= padding_idx < len(weight):
        raise AssertionError("padding_idx must be within num_embeddings")
    return padding_idx % len(weight)


@namespaced
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that `input` names. The row `padding_idx` gets no gradient.

    With `sparse`, the gradient of a leaf is a COO tensor of just those rows.
    """
    padding = None if padding_idx is None else _padding_row(padding_idx, weight)
    if max_norm is not None:
        _limit_norms(weight.detach(), input, max_norm, norm_type)
    rows = gathers.embedding(weight, input)
    if sparse:
        rows = rows._picked_from(weight, [input], padding)
    if scale_grad_by_freq and is_tracked(rows):
        rows = _share_gradients(rows, input, len(weight))
    if padding is not None and is_tracked(rows):
        rows = where((input == padding).unsqueeze(-1), rows.detach(), rows)
    return rows.contiguous()


def _bags(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> tuple[Tensor, int]:
    """Which bag each index is in, and how many bags there are."""
    places = input._new_arange(input.numel())
    if input.ndim == 2 and offsets is None:
        return places // max(input.shape[1], 1), len(input)
    if input.ndim != 1 or offsets is None or offsets.ndim != 1:
        raise ValueError("embedding_bag needs a matrix of indices, or a vector and its offsets")
    require(offsets[:1] == 0, "offsets[0] has to be 0")
    starts = within(offsets.long(), 0, len(input), "offsets")
    return searchsorted(starts, places, right=True) - 1, len(offsets) - include_last_offset


@namespaced
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of each bag of embeddings. An empty bag gives zeros."""
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"mode has to be one of sum, mean or max, not {mode!r}")
    if input.dtype.is_floating_point and weight.dtype is dtypes.int64:
        warnings.warn("embedding_bag now takes the indices first, then the weight", stacklevel=3)
        input, weight = weight, input
    bags, count = _bags(input, offsets, include_last_offset)
    indices = input.flatten()
    options = padding_idx if sparse else None, max_norm, norm_type, scale_grad_by_freq, sparse
    rows = upcast(embedding(indices, weight, *options))
    if per_sample_weights is not None:
        if mode != "sum":
            raise NotImplementedError(f"per_sample_weights is only for mode 'sum', not {mode!r}")
        if per_sample_weights.shape != input.shape:
            raise ValueError("per_sample_weights must have the same shape as the input")
        rows = rows * per_sample_weights.reshape(-1, 1)
    # What belongs to no bag goes in an extra one.
    bags = where(bags < 0, count, bags)
    if padding_idx is not None:
        bags = where(indices == _padding_row(padding_idx, weight), count, bags)
    result = rows.new_zeros(count + 1, weight.shape[1])
    if mode == "max":
        places = bags.unsqueeze(1).expand(rows.shape)
        result = result.scatter_reduce(0, places, rows, "amax", include_self=False)
    else:
        result = result.index_add(0, bags, rows)
    if mode == "mean":
        result = result / _occurrences(bags, count + 1).clamp(min=1).unsqueeze(1)
    return result[:count].to(weight.dtype, copy=True)
