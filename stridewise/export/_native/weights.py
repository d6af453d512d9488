"""The file of weights, which C reads whole and uses where it lies.

It starts with two 64-bit words: a fingerprint of its layout, and a checksum of all that follows
the first cache line. Each weight starts on a cache line, in the order in which kernels read it.
Weights that share memory lie in it as they did.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import numpy as np

from stridewise.eager.core.tensor import Tensor
from stridewise.eager.runtime.memory import ALIGNMENT, Array
from stridewise.export import _sharing

FINGERPRINT, CHECKSUM = 0, 1
FIRST_SUMMED = ALIGNMENT // 8


class WeightFile:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._memories: dict[int, Tensor] = {}  # By their offsets.
        self.offsets: dict[str, int] = {}
        self.nbytes = ALIGNMENT
        for group in _sharing.groups_of(tensors):
            memory, starts = _sharing.memory_of(group)
            self._memories[self.nbytes] = memory
            self.offsets |= {name: self.nbytes + start for name, start in starts.items()}
            self.nbytes += -(-memory.nbytes // ALIGNMENT) * ALIGNMENT
        layout = repr([(name, x._spec, self.offsets[name]) for name, x in tensors.items()])
        self.fingerprint = int.from_bytes(hashlib.sha256(layout.encode()).digest()[:8])

    def contents(self) -> Array:
        data = np.zeros(self.nbytes, np.uint8)
        for start, memory in self._memories.items():
            data[start : start + len(memory)] = memory._read("build() needs the values of a weight")
        words = data.view("<u8")
        # Each word counts by an odd factor of its own, so that neither damage nor a swap cancels.
        factors = np.arange(2 * FIRST_SUMMED + 1, 2 * len(words), 2, dtype=np.uint64)
        words[FINGERPRINT], words[CHECKSUM] = self.fingerprint, words[FIRST_SUMMED:] @ factors
        return data
