"""How much of a GPU's memory is in use. CuPy's pool hands it out."""

from __future__ import annotations

from typing import Any

POOL_UNIT = 512  # The pool rounds every size up to a multiple of this.


class OutOfMemoryError(RuntimeError):
    """A GPU has no room for a tensor."""


class Usage:
    """The peak of the pool's use, as seen whenever a tensor is made. Its GPU must be current.

    The pool takes long to count, so it is asked only when a new peak is possible.
    """

    def __init__(self, pool: Any) -> None:
        self.pool = pool
        self.peak = 0
        self._at_most = 0

    def note(self, nbytes: int) -> None:
        """So many bytes have just been allocated."""
        self._at_most += nbytes + POOL_UNIT
        if self._at_most > self.peak:
            self.current()

    def current(self) -> int:
        self._at_most = int(self.pool.used_bytes())
        self.peak = max(self.peak, self._at_most)
        return self._at_most

    def reset_peak(self) -> None:
        self.peak = self.current()
