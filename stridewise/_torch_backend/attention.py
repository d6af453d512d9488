"""PyTorch's fused attention for the CPU, forward and backward, as our two primitives.

Both operators keep PyTorch's meaning of the statistic that passes between them, the log-sum-exp of
each query's scores, so that either may be run by PyTorch while the other is ours.
"""

from __future__ import annotations

import math
from typing import Any

import stridewise.nn.functional as F
from stridewise._torch_backend.fallbacks import Unsupported
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.ops.neural.attention import ATTENTION, ATTENTION_GRADIENTS, LEAST_QUERIES
from stridewise.eager.ops.shared.promotion import upcast


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    operands = _grouped(query, key, value, attn_mask)
    attrs = _attrs(query, dropout_p, is_causal, scale)
    result, peaks, totals = (x.flatten(1, 2) for x in ATTENTION.several(*operands, **attrs))
    if query.size(2) < LEAST_QUERIES:  # In inference, the primitive is then dead code.
        result = F.scaled_dot_product_attention(
            query, key, value, attn_mask, 0, is_causal, scale, True
        )
    return result.to(query.dtype), (peaks + totals.clamp(min=1).log()).squeeze(-1)


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> list[Tensor]:
    q, k, v, *masks = _grouped(query, key, value, attn_mask)
    means = (upcast(grad) * upcast(result)).sum(-1, keepdim=True)
    grad, peaks, means = (
        x.unflatten(1, q.shape[1:3]) for x in (upcast(grad), logsumexp[..., None], means)
    )
    # Once the log-sum-exp is subtracted, the weights add up to 1.
    operands = q, k, v, grad, peaks, peaks.new_ones(peaks.shape), means, *masks
    attrs = _attrs(query, dropout_p, is_causal, scale)
    by_query, *by_shared = ATTENTION_GRADIENTS.several(*operands, **attrs)
    summed = [x.sum(2) if x.size(2) > 1 else x.squeeze(2) for x in by_shared]
    return [x.to(query.dtype) for x in (by_query.flatten(1, 2), *summed)]


def _grouped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> list[Tensor]:
    """With a dimension for the heads of queries that share one head of keys."""
    if not (query.numel() and key.numel()) or query.size(0) != key.size(0):
        raise Unsupported("its operands are empty, or differ in their batches")
    masks = [] if mask is None else [upcast(mask).expand(*query.shape[:3], key.size(2))]
    q, *masks = (x.unflatten(1, (key.size(1), -1)) for x in (upcast(query), *masks))
    k, v = (upcast(x).unsqueeze(2).expand(*q.shape[:3], -1, -1) for x in (key, value))
    return [q, k, v, *(each.to(q.dtype) for each in masks)]


def _attrs(query: Tensor, dropout_p: float, causal: bool, scale: float | None) -> dict[str, Any]:
    if dropout_p:
        raise Unsupported("it has dropout")
    scale = query.size(-1) ** -0.5 if scale is None else scale
    return {"scale": float(scale), "causal": causal, "fill": -math.inf}
