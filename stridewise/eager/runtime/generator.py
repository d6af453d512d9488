"""The state of a random stream: a seed, and how much of its stream has been handed out."""

from __future__ import annotations

import os
import struct
import threading

import numpy as np

from stridewise.eager.capturing.trust import never_trusted
from stridewise.eager.core import devices, dtypes
from stridewise.eager.core.devices import DeviceLike
from stridewise.eager.core.spec import make_spec
from stridewise.eager.core.tensor import Tensor, own

STATE = struct.Struct("<QQ")  # The seed and the position.


class Generator:
    """A stream of random numbers."""

    def __init__(self, device: DeviceLike = "cpu") -> None:
        self.device = devices.resolve(device)
        self._lock = threading.Lock()
        self.manual_seed(67280421310721)

    @never_trusted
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

    @never_trusted
    def get_state(self) -> Tensor:
        """The seed and the position in its stream, as bytes."""
        state = np.frombuffer(self.__getstate__()[1], np.uint8).copy()
        return own(state, make_spec(state.shape, dtypes.uint8))

    @never_trusted
    def set_state(self, new_state: Tensor) -> Generator:
        if not isinstance(new_state, Tensor) or new_state.dtype is not dtypes.uint8:
            raise TypeError("a generator's state must be a uint8 tensor, as get_state() returns")
        if new_state.numel() != STATE.size:
            raise RuntimeError(
                f"a generator's state has {STATE.size} bytes, not {new_state.numel()}; "
                "PyTorch's states are those of another algorithm"
            )
        state = new_state._read("set_state() needs the values of a tensor").tobytes()
        with self._lock:
            self._seed, self._position = STATE.unpack(state)
        return self

    def clone_state(self) -> Generator:
        return Generator(self.device).set_state(self.get_state())

    def __getstate__(self) -> tuple[str, bytes]:
        with self._lock:
            return str(self.device), STATE.pack(self._seed, self._position)

    def __setstate__(self, state: tuple[str, bytes]) -> None:
        self.device, self._lock = devices.resolve(state[0]), threading.Lock()
        self._seed, self._position = STATE.unpack(state[1])

    def _reserve(self, count: int) -> tuple[int, int]:
        """The seed as a signed integer, and the first of `count` positions that are now taken."""
        with self._lock:
            start, self._position = self._position, self._position + count
            return (self._seed + 2**63) % 2**64 - 2**63, start


default_generator = Generator()
default_generator.seed()
