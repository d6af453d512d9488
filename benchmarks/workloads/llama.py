"""A Llama with tied embeddings and a preallocated cache. Layers are named as they are published."""

from typing import NamedTuple

import stridewise as torch
from stridewise import nn
from stridewise.nn import functional


class Shape(NamedTuple):
    width: int
    hidden: int
    heads: int
    key_heads: int
    depth: int
    words: int
    epsilon: float = 1e-5
    rope_base: float = 100_000.0

    @property
    def head_width(self):
        return self.width // self.heads


def _rotated(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Attention(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.head_width = shape.head_width
        self.q_proj = nn.Linear(shape.width, shape.width, bias=False)
        self.k_proj = nn.Linear(shape.width, shape.key_heads * shape.head_width, bias=False)
        self.v_proj = nn.Linear(shape.width, shape.key_heads * shape.head_width, bias=False)
        self.o_proj = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, x, cache, places, turns, visible):
        batch, length, _ = x.shape
        query, key, value = (
            projection(x).view(batch, length, -1, self.head_width).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = _rotated(query, *turns), _rotated(key, *turns)
        keys, values = cache
        keys[:, :, places] = key
        values[:, :, places] = value
        attend = functional.scaled_dot_product_attention
        if visible is None:
            mixed = attend(query, key, value, is_causal=True, enable_gqa=True)
        else:
            mixed = attend(query, keys, values, visible, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).reshape(x.shape))


class FeedForward(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.gate_proj = nn.Linear(shape.width, shape.hidden, bias=False)
        self.up_proj = nn.Linear(shape.width, shape.hidden, bias=False)
        self.down_proj = nn.Linear(shape.hidden, shape.width, bias=False)

    def forward(self, x):
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.width, shape.epsilon)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = nn.RMSNorm(shape.width, shape.epsilon)
        self.mlp = FeedForward(shape)

    def forward(self, x, *context):
        x = x + self.self_attn(self.input_layernorm(x), *context)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape
        self.embed_tokens = nn.Embedding(shape.words, shape.width)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.depth))
        self.norm = nn.RMSNorm(shape.width, shape.epsilon)
        self.lm_head = nn.Linear(shape.width, shape.words, bias=False)
        self.lm_head.weight = self.embed_tokens.weight

    def empty_caches(self, capacity):
        size, dtype = (
            (1, self.shape.key_heads, capacity, self.shape.head_width),
            self.norm.weight.dtype,
        )
        return [[torch.zeros(size, dtype=dtype) for _ in range(2)] for _ in self.layers]

    def forward(self, tokens, caches, position=None):
        """The next token's logits, after a whole prompt or after one token at a position."""
        x = self.embed_tokens(tokens)
        if position is None:
            places, visible = torch.arange(tokens.size(1)), None
        else:
            # A mask, instead of a slice, gives every step the same shapes.
            places, visible = position, torch.arange(caches[0][0].size(2)) <= position[:, None]
        exponents = torch.arange(0, self.shape.head_width, 2) / self.shape.head_width
        angles = places[:, None] / self.shape.rope_base**exponents
        turns = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer, cache in zip(self.layers, caches):
            x = layer(x, cache, places, turns, visible)
        return self.lm_head(self.norm(x[:, -1]))
