"""Attention."""

from __future__ import annotations

import math

from stridewise.eager import dtypes, layout
from stridewise.eager.declare import namespaced
from stridewise.eager.hints import MemoryFormat, Tensor
from stridewise.eager.ops.comparison import where
from stridewise.eager.ops.copies import COPY
from stridewise.eager.ops.promotion import upcast
from stridewise.eager.ops.validation import require_floating, require_same_dtype
from stridewise.nn.functional.dropouts import dropout


def _product(rows: Tensor, shared: Tensor, grouped: bool) -> Tensor:
    """A batched product. If `grouped`, each head of `shared` serves several heads of `rows`."""
    if not grouped or rows.size(-3) == shared.size(-3):
        return rows.matmul(shared)
    *batch, heads, length, width = rows.shape
    groups = shared.shape[-3]
    if heads % groups:
        raise RuntimeError(f"{groups} heads of keys or values do not divide {heads} query heads")
    # A group's heads become more rows of one matrix, so that keys and values are never copied.
    product = rows.reshape(*batch, groups, heads // groups * length, width).matmul(shared)
    return product.view(*product.shape[:-3], heads, length, shared.shape[-1])


def _future(scores: Tensor) -> Tensor:
    """Where a key comes after the query."""
    return scores._new_arange(scores.shape[-1]) > scores._new_arange(scores.shape[-2]).unsqueeze(1)


def _bias(mask: Tensor, scores: Tensor, dtype: dtypes.DType) -> Tensor:
    """A mask as what it adds to the scores."""
    if layout.broadcast_shapes(mask.shape, scores.shape) != scores.shape:
        raise RuntimeError(f"attn_mask {list(mask.shape)} does not fit {list(scores.shape)} scores")
    if mask.dtype is dtypes.bool_:
        return where(mask, scores.new_zeros(()), -math.inf)
    if mask.dtype not in (dtype, dtypes.float32):
        raise RuntimeError(
            f"attn_mask must be bool, float32 or {dtype.name}, not {mask.dtype.name}"
        )
    return mask.to(scores.dtype)


def _is_fused_in_pytorch(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float
) -> bool:
    """Whether PyTorch would use its fused kernel, which programs can tell by its side effects."""
    if dropout_p or (mask is not None and mask.requires_grad):
        return False
    width = query.shape[-1]
    return all(
        x.ndim == 4 and (x.shape[-1], x.stride(-1)) == (width, 1) for x in (query, key, value)
    )


def _laid_out_as(result: Tensor, query: Tensor) -> Tensor:
    """The fused kernel keeps the query's layout, and programs `view` its result so."""
    if result.shape != query.shape:
        return result
    like = query._spec.restrided(query.shape, query._spec.strides_in(MemoryFormat.preserve_format))
    return result if like.is_contiguous else COPY(result, like=like)


@namespaced
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + mask) @ value`. A query that sees no key gives zeros."""
    name = "scaled_dot_product_attention"
    require_floating(name, query)
    require_same_dtype(name, query, key, value)
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise RuntimeError(f"{name}: query, key and value need at least 2 dimensions")
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale
    is_fused = _is_fused_in_pytorch(query, key, value, attn_mask, dropout_p)
    if is_fused:
        scores = _product(upcast(query), upcast(key).mT, enable_gqa) * scale
    else:  # Neither is saved as it is, so that a program may go on to overwrite them.
        root = math.sqrt(abs(scale))
        rows, columns = upcast(query) * math.copysign(root, scale), upcast(key) * root
        scores = _product(rows, columns.mT, enable_gqa)
    blind = None
    if attn_mask is not None:
        bias = _bias(attn_mask, scores, query.dtype)
        bias = where(_future(scores), -math.inf, bias) if is_causal else bias
        # The softmax of a row without any key would be NaN, and so would its gradient.
        blind = (bias == -math.inf).all(-1, keepdim=True)
        scores = scores + where(blind, 0, bias)
    elif is_causal:
        scores = where(_future(scores), -math.inf, scores)
    result = _product(dropout(scores.softmax(-1), dropout_p), upcast(value), enable_gqa)
    result = (result if blind is None else where(blind, 0, result)).to(query.dtype)
    return _laid_out_as(result, query) if is_fused else result
