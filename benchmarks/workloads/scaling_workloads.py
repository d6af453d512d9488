"""Workloads whose cost matters as it grows: attention's memory, and a write to a KV cache."""

import math

import numpy as np

from benchmarks.workloads.training_workloads import Backward
from stridewise.bench.workloads import Workload

HEADS, WIDTH = 2, 64
LENGTHS = (512, 1024, 2048, 4096, 8192)
CACHE_LENGTHS = (128, 1024, 8192, 65_536)


def sdpa(torch):
    def attend(query, key, value):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)

    return attend


def by_hand(torch):
    def attend(query, key, value):
        scores = query @ key.transpose(-2, -1) / math.sqrt(query.size(-1))
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
        return scores.masked_fill(~visible, -math.inf).softmax(-1) @ value

    return attend


def sdpa_backward(torch):
    return _with_gradients(torch, sdpa(torch))


def by_hand_backward(torch):
    return _with_gradients(torch, by_hand(torch))


def _with_gradients(torch, attend):
    def output_and_gradients(query, key, value, upstream):
        out = attend(query, key, value)
        return out.detach(), *torch.autograd.grad(out, (query, key, value), upstream)

    return output_and_gradients


def write_by_index(torch):
    def write(cache, row, position):
        cache[:, :, position] = row * 2
        return cache

    return write


def write_by_index_copy(torch):
    return lambda cache, row, position: cache.index_copy_(2, position, row * 2)


def write_by_slice(torch):
    def write(cache, row, position):
        cache[:, :, 5:6] = row * 2
        return cache

    return write


def _heads(random, count, length):
    return [random.normal(1, HEADS, length, WIDTH) for _ in range(count)]


def _cache_and_row(random, length):
    return [*_heads(random, 1, length), *_heads(random, 1, 1), np.array([5])]


def _by_length(lengths, *before):
    return {"tiny": (*before, 19)} | {str(length): (*before, length) for length in lengths}


ATTENTION = (
    Workload(sdpa, _heads, _by_length(LENGTHS, 3)),
    Workload(by_hand, _heads, _by_length(LENGTHS, 3)),
    Backward(sdpa_backward, _heads, _by_length(LENGTHS, 4)),
    Backward(by_hand_backward, _heads, _by_length(LENGTHS, 4)),
)
CACHE_WRITES = tuple(
    Workload(write, _cache_and_row, _by_length(CACHE_LENGTHS))
    for write in (write_by_index, write_by_index_copy, write_by_slice)
)
