"""Looking up rows of a table."""

from __future__ import annotations

import math

from stridewise.eager import dtypes
from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.declare import namespaced
from stridewise.eager.hints import Tensor
from stridewise.eager.ops.comparison import where
from stridewise.eager.ops.gathers import Bounds, pick, put
from stridewise.eager.ops.norms import vector_norm
from stridewise.eager.ops.promotion import upcast
from stridewise.eager.ops.validation import Range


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


def _limit_norms(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> None:
    """Shorten, in the table itself, the rows that are looked up and are too long."""
    rows = upcast(pick(weight, [indices], Bounds.INDEX_ERROR))
    norms = vector_norm(rows, norm_type, -1, keepdim=True)
    limited = where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    put(weight, [indices], limited.to(weight.dtype), False, Bounds.INDEX_ERROR, in_place=True)


def _share_gradients(rows: Tensor, indices: Tensor, size: int) -> Tensor:
    """The same rows, whose gradients are divided by how often their index occurs."""
    counts = put(indices.new_zeros(size), [indices], indices.new_ones(()), accumulate=True)
    fixed = rows.detach()
    shared = fixed + (rows - fixed) / pick(counts, [indices]).unsqueeze(-1)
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
    """The rows of `weight` that `input` names. The row `padding_idx` gets no gradient."""
    if weight.ndim != 2:
        raise RuntimeError("'weight' must be 2-D")
    if input.dtype not in (dtypes.int64, dtypes.int32):
        raise RuntimeError(f"embedding needs int64 or int32 indices, but got {input.dtype.name}")
    if sparse and is_tracked(weight):
        raise NotImplementedError("embedding: sparse gradients are not supported")
    padding = None if padding_idx is None else _padding_row(padding_idx, weight)
    if max_norm is not None:
        _limit_norms(weight.detach(), input, max_norm, norm_type)
    rows = pick(weight, [input], Bounds.INDEX_ERROR)
    if scale_grad_by_freq and rows.requires_grad:
        rows = _share_gradients(rows, input, len(weight))
    if padding is not None and rows.requires_grad:
        rows = where((input == padding).unsqueeze(-1), rows.detach(), rows)
    return rows.contiguous()
