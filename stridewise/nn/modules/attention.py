"""Attention with several heads, and the projections around it."""

from __future__ import annotations

import math

import stridewise
from stridewise.eager.hints import DeviceLike, DType, Tensor
from stridewise.nn import functional as F
from stridewise.nn import init
from stridewise.nn.modules.layer import Layer, new_parameter
from stridewise.nn.modules.linear import NonDynamicallyQuantizableLinear

__all__ = ["MultiheadAttention"]


class MultiheadAttention(Layer):
    """A boolean mask is True where attention is *forbidden*; any other is added to the scores."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        if embed_dim <= 0 or num_heads <= 0:
            raise ValueError(f"embed_dim={embed_dim} and num_heads={num_heads} must be positive")
        if embed_dim % num_heads:
            raise AssertionError(f"embed_dim={embed_dim} is not divisible by num_heads={num_heads}")
        super().__init__()
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        self._qkv_same_embed_dim = joint = self.kdim == self.vdim == embed_dim
        for name, shape, wanted in (
            ("in_proj_weight", (3 * embed_dim, embed_dim), joint),
            ("q_proj_weight", (embed_dim, embed_dim), not joint),
            ("k_proj_weight", (embed_dim, self.kdim), not joint),
            ("v_proj_weight", (embed_dim, self.vdim), not joint),
            ("in_proj_bias", (3 * embed_dim,), bias),
            ("bias_k", (1, 1, embed_dim), add_bias_kv),
            ("bias_v", (1, 1, embed_dim), add_bias_kv),
        ):
            self.register_parameter(name, new_parameter(shape, device, dtype, wanted))
        self.out_proj = NonDynamicallyQuantizableLinear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        for weight in [self.in_proj_weight] if self._qkv_same_embed_dim else separate:
            init.xavier_uniform_(weight)
        if self.out_proj.bias is not None:
            init.zeros_(self.in_proj_bias)
            init.zeros_(self.out_proj.bias)
        if self.bias_k is not None:
            init.xavier_normal_(self.bias_k)
            init.xavier_normal_(self.bias_v)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and the weights. `is_causal` promises that `attn_mask` is the causal mask."""
        if query.ndim not in (2, 3) or not query.ndim == key.ndim == value.ndim:
            raise AssertionError("query, key and value must be all 2D or all 3D")
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint about attn_mask, which must be given too")
        q, k, v = map(self._to_heads, self._project(query, key, value))
        if q.shape[0] != k.shape[0] or k.shape != v.shape:
            raise RuntimeError("query, key and value differ in batch size or in source length")
        is_causal = is_causal and key_padding_mask is None and not need_weights
        mask = self._joint_mask(None if is_causal else attn_mask, key_padding_mask, q, k)
        if self.bias_k is not None:
            k, v, mask = self._append(k, v, mask, self.bias_k, self.bias_v)
        if self.add_zero_attn:
            k, v, mask = self._append(k, v, mask, *[k.new_zeros(self.embed_dim)] * 2)
        dropout = self.dropout if self.training else 0.0
        if not need_weights:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)
            return self._from_heads(mixed, query.ndim), None
        scores = (q * self.head_dim**-0.5) @ k.mT
        weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
        output = self._from_heads(weights @ v, query.ndim)
        weights = weights.mean(1) if average_attn_weights else weights
        return output, weights if query.ndim == 3 else weights[0]

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        if query.shape[-1] != self.embed_dim:
            raise AssertionError(f"expected {self.embed_dim} features, but got {query.shape[-1]}")
        weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        if self._qkv_same_embed_dim:
            if query is key and key is value:
                return F.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
            weights = self.in_proj_weight.chunk(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return tuple(map(F.linear, (query, key, value), weights, biases))

    def _to_heads(self, x: Tensor) -> Tensor:
        """To `(batch, heads, length, head_dim)`."""
        batch = x.unsqueeze(0) if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)
        return batch.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _from_heads(self, x: Tensor, ndim: int) -> Tensor:
        x = x.transpose(1, 2)
        x = x[0] if ndim == 2 else x if self.batch_first else x.transpose(0, 1)
        return F.linear(x.flatten(-2), self.out_proj.weight, self.out_proj.bias)

    def _joint_mask(
        self, mask: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor
    ) -> Tensor | None:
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

    def _append(
        self, k: Tensor, v: Tensor, mask: Tensor | None, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Add one source position, which every query may attend to."""
        shape = self.num_heads, 1, self.head_dim
        k = stridewise.cat([k, key.view(shape).expand(len(k), *shape)], 2)
        v = stridewise.cat([v, value.view(shape).expand(len(v), *shape)], 2)
        return k, v, None if mask is None else F.pad(mask, (0, 1))


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype.is_floating_point:
        return mask.to(like.dtype)
    if mask.dtype is not stridewise.bool:
        raise AssertionError(f"a mask must be boolean or floating-point, not {mask.dtype}")
    return like.new_zeros(mask.shape).masked_fill(mask, -math.inf)
