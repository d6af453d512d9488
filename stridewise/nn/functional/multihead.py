"""Attention with several heads, and the projections around it."""

from __future__ import annotations

import math

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced
from stridewise.eager.hints import Sequence, Tensor
from stridewise.eager.ops.copying.joins import cat
from stridewise.eager.ops.copying.rearranging import constant_pad_nd
from stridewise.nn.functional.attention import scaled_dot_product_attention
from stridewise.nn.functional.dropouts import dropout
from stridewise.nn.functional.products import linear

__all__ = ["multi_head_attention_forward"]


@namespaced
def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    *,
    _batch_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `nn.MultiheadAttention` computes, for inputs of `(length, batch, features)`."""
    _check_inputs(query, key, value, embed_dim_to_check, num_heads)
    if is_causal and attn_mask is None:
        raise RuntimeError("is_causal is a hint about attn_mask, which must be given too")
    separate = q_proj_weight, k_proj_weight, v_proj_weight
    projections = separate if use_separate_proj_weight else [in_proj_weight]
    projected = _project(query, key, value, projections, in_proj_bias)
    q, k, v = (_to_heads(each, num_heads, _batch_first) for each in projected)
    k = k if static_k is None else static_k.unflatten(0, q.shape[:2])
    v = v if static_v is None else static_v.unflatten(0, q.shape[:2])
    if q.shape[0] != k.shape[0] or k.shape != v.shape:
        raise RuntimeError("query, key and value differ in batch size or in source length")

    is_causal = is_causal and key_padding_mask is None and not need_weights
    mask = _joint_mask(None if is_causal else attn_mask, key_padding_mask, q, k)
    if bias_k is not None or bias_v is not None:
        if bias_k is None or bias_v is None or static_k is not None or static_v is not None:
            raise AssertionError("bias_k and bias_v go together, and not with static_k or static_v")
        k, v, mask = _append(k, v, mask, bias_k, bias_v)
    if add_zero_attn:
        k, v, mask = _append(k, v, mask, *[k.new_zeros(embed_dim_to_check)] * 2)

    dropout_p, weights = dropout_p if training else 0.0, None
    if need_weights:
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        weights = dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p)
        mixed = weights @ v
        weights = weights.mean(1) if average_attn_weights else weights
        weights = weights if query.ndim == 3 else weights[0]
    else:
        mixed = scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal)
    joined = _from_heads(mixed, query.ndim, _batch_first)
    return linear(joined, out_proj_weight, out_proj_bias), weights


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, features: int, heads: int) -> None:
    if query.ndim not in (2, 3) or not query.ndim == key.ndim == value.ndim:
        raise AssertionError("query, key and value must be all 2D or all 3D")
    if query.shape[-1] != features:
        raise AssertionError(f"expected {features} features, but got {query.shape[-1]}")
    if features % heads:
        raise AssertionError(f"{features} features cannot be divided among {heads} heads")


def _project(
    query: Tensor, key: Tensor, value: Tensor, weights: Sequence[Tensor | None], bias: Tensor | None
) -> Sequence[Tensor]:
    """There is a weight for each input, or one that holds all three."""
    given: Sequence[Tensor] = [weight for weight in weights if weight is not None]
    if len(given) != len(weights):
        raise AssertionError("a weight to project the query, the key or the value is missing")
    if len(given) == 1:
        if query is key and key is value:
            return linear(query, given[0], bias).chunk(3, -1)
        given = given[0].chunk(3)
    biases = [None] * 3 if bias is None else bias.chunk(3)
    return list(map(linear, (query, key, value), given, biases))


def _to_heads(x: Tensor, heads: int, batch_first: bool) -> Tensor:
    """To `(batch, heads, length, features of a head)`."""
    batch = x.unsqueeze(0) if x.ndim == 2 else x if batch_first else x.transpose(0, 1)
    return batch.unflatten(2, (heads, x.shape[-1] // heads)).transpose(1, 2)


def _from_heads(x: Tensor, ndim: int, batch_first: bool) -> Tensor:
    x = x.transpose(1, 2)
    return (x[0] if ndim == 2 else x if batch_first else x.transpose(0, 1)).flatten(-2)


def _joint_mask(mask: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """Both masks as one that can be added to scores of `(batch, heads, queries, keys)`."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if mask is not None:
        shapes = [(queries, keys), (batch * heads, queries, keys)]
        if mask.shape not in shapes:
            raise RuntimeError(f"attn_mask has shape {list(mask.shape)}, not one of {shapes}")
        mask = _additive(mask if mask.ndim == 2 else mask.unflatten(0, (batch, heads)), q)
    if padding is None:
        return mask
    if (shape := padding.shape if padding.ndim != 1 else (1, *padding.shape)) != (batch, keys):
        raise AssertionError(f"key_padding_mask has shape {list(shape)}, not {[batch, keys]}")
    padding = _additive(padding.reshape(batch, 1, 1, keys), q)
    return padding if mask is None else mask + padding


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype.is_floating_point:
        return mask.to(like.dtype)
    if mask.dtype is not dtypes.bool_:
        raise AssertionError(f"a mask must be boolean or floating-point, not {mask.dtype}")
    return like.new_zeros(mask.shape).masked_fill(mask, -math.inf)


def _append(
    k: Tensor, v: Tensor, mask: Tensor | None, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Add one source position, which every query may attend to."""
    shape = k.shape[1], 1, k.shape[3]
    k = cat([k, key.view(shape).expand(len(k), *shape)], 2)
    v = cat([v, value.view(shape).expand(len(v), *shape)], 2)
    return k, v, None if mask is None else constant_pad_nd(mask, (0, 1))
