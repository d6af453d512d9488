"""Philox4x32-10 (Salmon et al., 2011): random bits as a pure function of a seed and a counter.

With no state to carry from one number to the next, eager and compiled code agree on every draw
however the work is fused, split or dropped.
"""

from __future__ import annotations

import functools
from typing import Any

from stridewise.eager.runtime.memory import Array

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10
LOW = 0xFFFFFFFF
CHUNK = 16384  # Blocks at a time, so that the rounds run in the cache.
PAGE = 2048  # Words that small draws compute together.


def blocks(xp: Any, seed: int, counters: Array, out: Array = None) -> Array:
    """Four 32-bit words for each uint64 counter, along a new last dimension.

    The even words are one array and the odd words another, so a round is five operations. An
    odd word is the low half of a product, and keeps the high half until the end.
    """
    even, odd, product = xp.zeros((3, 2, counters.size), "uint64")
    even[0], odd[0] = counters.ravel() & LOW, counters.ravel() >> 32
    multipliers = xp.asarray(MULTIPLIERS[::-1], "uint64")[:, None]
    for key in xp.asarray(_round_keys(seed), "uint64")[..., None]:
        xp.multiply(even[::-1], multipliers, out=product)
        xp.right_shift(product, 32, out=even)
        even ^= odd
        even ^= key
        even &= LOW
        odd, product = product, odd
    odd &= LOW
    out = xp.empty((counters.size, 4), "uint64") if out is None else out
    out[:, 0], out[:, 1], out[:, 2], out[:, 3] = even[0], odd[0], even[1], odd[1]
    return out.reshape(*counters.shape, 4)


def _round_keys(seed: int) -> list[list[int]]:
    halves = list(zip((seed, seed >> 32), KEY_STEPS))
    return [[(half + round * step) & LOW for half, step in halves] for round in range(ROUNDS)]


def words_at(xp: Any, seed: int, positions: Array) -> Array:
    """The words at any positions of a seed's stream."""
    positions = xp.asarray(positions).astype("uint64")[..., None]
    word = (positions & 3).astype("int64")
    return xp.take_along_axis(blocks(xp, seed, positions[..., 0] >> 2), word, -1)[..., 0]


def words(xp: Any, seed: int, start: int, count: int) -> Array:
    """`count` consecutive words of a seed's stream, as int64."""
    page, within = divmod(start, PAGE)
    if within + count <= PAGE:
        return _page(xp, seed, page)[within : within + count].copy()
    return _computed_words(xp, seed, start, count)


@functools.lru_cache(maxsize=8)
def _page(xp: Any, seed: int, page: int) -> Array:
    """A few words cost as much as a few thousand, and the next draw will want the next ones."""
    return _computed_words(xp, seed, page * PAGE, PAGE)


def _computed_words(xp: Any, seed: int, start: int, count: int) -> Array:
    first, end = start // 4, -(-(start + count) // 4)
    result = xp.empty((end - first, 4), "uint64")
    for at in range(first, end, CHUNK):
        counters = xp.arange(at, min(at + CHUNK, end), dtype="uint64")
        blocks(xp, seed, counters, out=result[at - first : at - first + CHUNK])
    return result.view("int64").reshape(-1)[start % 4 :][:count]
