"""Memory for many results of one size that keeps changing, as a key-value cache's tensors are.

Taken one by one, each would search all the blocks that the others hold, and outgrow what it found.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stridewise.eager.core.spec import Spec
from stridewise.eager.runtime.memory import ALIGNED_FROM, SLACK, Array, new_block
from stridewise.eager.runtime.ownership import claim

LEAST_COUNT = 8
MOST_BATCHES = 32
KEPT_BYTES = 1 << 28


class Batch(NamedTuple):
    """Blocks that were handed out together."""

    room: int  # The bytes that each has behind its aligned offset.
    blocks: list[tuple[Array, int]]


_batches: tuple[Batch, ...] = ()  # The latest first. Threads that race lose only a batch.


def is_worth_batching(spec: Spec, count: int) -> bool:
    nbytes = spec.span * spec.dtype.itemsize
    return count >= LEAST_COUNT and ALIGNED_FROM <= nbytes <= KEPT_BYTES // (3 * count)


def allocate_batch(spec: Spec, count: int) -> list[Array]:
    """So many aligned arrays. A block is used again only once nothing else refers to it."""
    shape, dtype, strides = spec.shape, spec.dtype.numpy, spec.byte_strides
    room, blocks = _free_batch(spec.span * spec.dtype.itemsize, count)
    arrays = []
    for at, entry in enumerate(blocks):
        if (block := claim(entry)) is None:
            block, _ = blocks[at] = entry = new_block(room)
        arrays.append(np.ndarray(shape, dtype, block, entry[1], strides))
    return arrays


def _free_batch(nbytes: int, count: int) -> Batch:
    """One whose first block is free. The others then are too, unless the program has kept some."""
    global _batches
    unused = [x for x in _batches if len(x.blocks) == count and claim(x.blocks[0]) is not None]
    if found := next((each for each in unused if nbytes <= each.room <= nbytes * SLACK), None):
        return found
    outgrown = {id(each) for each in unused if nbytes / SLACK <= each.room < nbytes}
    room = nbytes + nbytes // 4
    kept = [Batch(room, [new_block(room) for _ in range(count)])]
    kept += [each for each in _batches if id(each) not in outgrown]
    while sum(each.room * len(each.blocks) for each in kept) > KEPT_BYTES:
        kept.pop()
    _batches = tuple(kept[:MOST_BATCHES])
    return kept[0]
