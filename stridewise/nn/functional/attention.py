"""Attention."""

from __future__ import annotations

import math

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.capturing.effects import Setting
from stridewise.eager.capturing.symbols import computed
from stridewise.eager.core import dtypes, layout
from stridewise.eager.core.declare import namespaced
from stridewise.eager.generated.composites import fused
from stridewise.eager.hints import MemoryFormat, Sequence, Tensor
from stridewise.eager.ops.copying.copies import COPY
from stridewise.eager.ops.neural.attention import ATTENTION, LEAST_QUERIES, WIDEST_HEAD, future
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_floating, require_same_dtype
from stridewise.nn.functional.dropouts import dropout

__all__ = ["scaled_dot_product_attention"]

may_use_blocks = Setting(True)  # `nn.attention.sdpa_kernel` changes it.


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


def _checked(mask: Tensor, scores: Sequence[int], dtype: dtypes.DType) -> Tensor:
    """A mask for scores of this shape: bool, or of the dtype that they are computed in."""
    if layout.broadcast_shapes(mask.shape, scores) != scores:
        raise RuntimeError(f"attn_mask {list(mask.shape)} does not fit {list(scores)} scores")
    if mask.dtype not in (dtypes.bool_, dtype, dtypes.float32):
        raise RuntimeError(
            f"attn_mask must be bool, float32 or {dtype.name}, not {mask.dtype.name}"
        )
    return mask if mask.dtype is dtypes.bool_ else mask.to(dtypes.computed_in(dtype))


def _is_fused_in_pytorch(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, grouped: bool
) -> bool:
    """Whether PyTorch would use its fused kernel, which programs can tell by its side effects."""
    if dropout_p or (mask is not None and mask.requires_grad):
        return False
    width, shared = query.shape[-1], 1 if grouped else 2  # Dimensions that may not broadcast.
    return all(
        (x.ndim, x.shape[:shared], x.shape[-1], x.stride(-1)) == (4, query.shape[:shared], width, 1)
        for x in (query, key, value)
    )


def _laid_out_as(result: Tensor, query: Tensor) -> Tensor:
    """The fused kernel keeps the query's layout, and programs `view` its result so."""
    if result.shape != query.shape:
        return result.contiguous()
    like = query._spec.restrided(query.shape, query._spec.strides_in(MemoryFormat.preserve_format))
    return result if result._spec is like else COPY(result, like=like)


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
    scale = 1 / computed(math.sqrt, query.shape[-1] or 1) if scale is None else scale
    may_fuse = may_use_blocks.get()
    is_fused = may_fuse and _is_fused_in_pytorch(
        query, key, value, attn_mask, dropout_p, enable_gqa
    )
    needs_scores = dropout_p or (attn_mask is not None and is_tracked(attn_mask))
    arguments = query, key, value, attn_mask, is_causal, scale, enable_gqa, is_fused
    if needs_scores or not (may_fuse and _suits_blocks(query, key, value, enable_gqa)):
        result = _with_whole_scores(*arguments, dropout_p)
    else:
        result = _in_blocks(*arguments)
    result = result.to(query.dtype)
    return _laid_out_as(result, query) if is_fused else result.contiguous()


def _suits_blocks(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    """One query has few scores anyway. The long way also names what is wrong with a shape."""
    if query.shape[-2] < LEAST_QUERIES or not (query.numel() and key.numel() and value.numel()):
        return False
    if key.shape[:-1] != value.shape[:-1] or query.shape[-1] != key.shape[-1]:
        return False
    if grouped and (min(query.ndim, key.ndim) < 3 or query.shape[-3] % key.shape[-3]):
        return False
    return max(key.shape[-1], value.shape[-1]) <= WIDEST_HEAD


@fused
def _in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    grouped: bool,
    may_save: bool,
) -> Tensor:
    heads = (*key.shape[:-3], query.shape[-3]) if grouped else key.shape[:-2]
    batch, rows = layout.broadcast_shapes(query.shape[:-2], heads), query.shape[-2]
    scores = (*batch, rows, key.shape[-2])
    operands = [upcast(each) for each in (query, key, value)]
    if mask is not None:
        operands.append(_checked(mask, scores, query.dtype))
    # Where PyTorch saves none of these as it is, a program may go on to overwrite them.
    protects = not may_save and any(map(is_tracked, operands))
    q, k, v, *masks = [each.clone() if protects else each for each in operands]
    q, masks = q.expand(*batch, -1, -1), [each.expand(scores) for each in masks]
    if grouped:  # Each head of keys serves a group of heads of queries, without a copy.
        q, *masks = (each.unflatten(-3, (key.shape[-3], -1)) for each in (q, *masks))
        k, v = k.unsqueeze(-3), v.unsqueeze(-3)
    k, v = (each.expand(*q.shape[:-2], -1, -1) for each in (k, v))
    attrs = {"scale": float(scale), "causal": bool(causal), "fill": -math.inf}
    result = ATTENTION.several(q, k, v, *masks, **attrs)[0]
    result = result.flatten(-4, -3) if grouped else result
    return result.clone() if protects else result


@fused
def _with_whole_scores(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    grouped: bool,
    may_save: bool,
    dropout_p: float,
) -> Tensor:
    if may_save:
        scores = _product(upcast(query), upcast(key).mT, grouped) * scale
    else:
        root = math.sqrt(abs(scale))
        rows, columns = upcast(query) * math.copysign(root, scale), upcast(key) * root
        scores = _product(rows, columns.mT, grouped)
    blind = None
    if mask is not None:
        bias = _checked(mask, scores.shape, query.dtype)
        bias = where(bias, scores.new_zeros(()), -math.inf) if bias.dtype is dtypes.bool_ else bias
        bias = where(future(scores), -math.inf, bias) if causal else bias
        # The softmax of a row without any key would be NaN, and so would its gradient.
        blind = (bias == -math.inf).all(-1, keepdim=True)
        scores = scores + where(blind, 0, bias)
    elif causal:
        scores = where(future(scores), -math.inf, scores)
    result = _product(dropout(scores.softmax(-1), dropout_p), upcast(value), grouped)
    return result if blind is None else where(blind, 0, result)
