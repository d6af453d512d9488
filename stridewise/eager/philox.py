"""Philox4x32-10 (Salmon et al., 2011): random bits as a pure function of a seed and a counter.

With no state to carry from one number to the next, eager and compiled code agree on every draw
however the work is fused, split or dropped.
"""

from __future__ import annotations

from typing import Any

from stridewise.eager.memory import Array

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10
LOW = 0xFFFFFFFF
CHUNK = 8192  # Blocks at a time, so that the rounds run in the cache.


def blocks(xp: Any, seed: int, counters: Array) -> Array:
    """Four 32-bit words for each uint64 counter, along a new last dimension."""
    zero = xp.zeros_like(counters)
    a, b, c, d = counters & LOW, counters >> 32, zero, zero
    for round in range(ROUNDS):
        first, second = a * MULTIPLIERS[0], c * MULTIPLIERS[1]
        a = (second >> 32) ^ b ^ ((seed + round * KEY_STEPS[0]) & LOW)
        c = (first >> 32) ^ d ^ (((seed >> 32) + round * KEY_STEPS[1]) & LOW)
        b, d = second & LOW, first & LOW
    return xp.stack([a, b, c, d], axis=-1)


def words_at(xp: Any, seed: int, positions: Array) -> Array:
    """The words at any positions of a seed's stream."""
    positions = xp.asarray(positions).astype("uint64")[..., None]
    word = (positions & 3).astype("int64")
    return xp.take_along_axis(blocks(xp, seed, positions[..., 0] >> 2), word, -1)[..., 0]


def words(xp: Any, seed: int, start: int, count: int) -> Array:
    """`count` consecutive words of a seed's stream, as int64."""
    first, end = start // 4, -(-(start + count) // 4)
    result = xp.empty((end - first, 4), "int64")
    for at in range(first, end, CHUNK):
        counters = xp.arange(at, min(at + CHUNK, end), dtype="uint64")
        result[at - first : at - first + CHUNK] = blocks(xp, seed, counters)
    return result.reshape(-1)[start % 4 :][:count]
