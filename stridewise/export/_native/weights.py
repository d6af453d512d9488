"""The file of weights, which C reads whole and uses where it lies.

It starts with two 64-bit words: a fingerprint of its layout, and a checksum of all that follows
the first cache line. Each weight starts on a cache line, in the order in which kernels read it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import numpy as np

from stridewise.eager.memory import ALIGNMENT, Array, flat_bytes
from stridewise.eager.tensor import Tensor

FINGERPRINT, CHECKSUM = 0, 1
FIRST_SUMMED = ALIGNMENT // 8


class WeightFile:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.offsets: dict[str, int] = {}
        self.nbytes = ALIGNMENT
        for name, tensor in tensors.items():
            self.offsets[name] = self.nbytes
            self.nbytes += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
        layout = repr([(name, tensor._spec) for name, tensor in tensors.items()])
        self.fingerprint = int.from_bytes(hashlib.sha256(layout.encode()).digest()[:8])

    def contents(self) -> Array:
        data = np.zeros(self.nbytes, np.uint8)
        for name, start in self.offsets.items():
            stored = flat_bytes(self._tensors[name]._read("build() needs the values of a weight"))
            data[start : start + len(stored)] = stored
        words = data.view("<u8")
        # Each word counts by an odd factor of its own, so that neither damage nor a swap cancels.
        factors = np.arange(2 * FIRST_SUMMED + 1, 2 * len(words), 2, dtype=np.uint64)
        words[FINGERPRINT], words[CHECKSUM] = self.fingerprint, words[FIRST_SUMMED:] @ factors
        return data
