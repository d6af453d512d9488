"""The state of a random stream: a seed, and how much of its stream has been handed out."""

from __future__ import annotations

import os
import threading

from stridewise.eager import devices
from stridewise.eager.devices import DeviceLike


class Generator:
    """A stream of random numbers."""

    def __init__(self, device: DeviceLike = "cpu") -> None:
        self.device = devices.resolve(device)
        self._lock = threading.Lock()
        self.manual_seed(67280421310721)

    def manual_seed(self, seed: int) -> Generator:
        if not -(2**63) <= int(seed) < 2**64:
            raise ValueError(f"a seed must fit in 64 bits, but got {seed}")
        with self._lock:
            self._seed, self._position = int(seed) % 2**64, 0
        return self

    def seed(self) -> int:
        """Start again from an unpredictable seed, and return it."""
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def _reserve(self, count: int) -> tuple[int, int]:
        """The seed as a signed integer, and the first of `count` positions that no one else gets."""
        with self._lock:
            start, self._position = self._position, self._position + count
            return (self._seed + 2**63) % 2**64 - 2**63, start


default_generator = Generator()
default_generator.seed()


def manual_seed(seed: int) -> Generator:
    """Restart the default stream."""
    return default_generator.manual_seed(seed)
