"""Whether compiled code is any faster than NumPy, found by timing calls that are made anyway."""

from __future__ import annotations

import math

ROUNDS = 2  # The quickest of so many calls counts, on each side.
MARGIN = 0.95
CLEARLY = 1.5


class Race:
    """For the calls that one set of guards lets through, with sizes of about the same."""

    def __init__(self, numpy_at_least: float) -> None:
        self._numpy_at_least = numpy_at_least  # If we beat that, NumPy need never run.
        self._times: tuple[list[float], list[float]] = [], []
        self.is_numpy_next = self.is_over = False

    def note(self, seconds: float) -> None:
        """How long the side took that was next."""
        self._times[self.is_numpy_next].append(seconds)
        (ours, theirs), best = self._times, [min(x, default=math.inf) for x in self._times]
        if best[0] < self._numpy_at_least or (theirs and best[0] * CLEARLY < best[1]):
            self.is_numpy_next, self.is_over = False, True
        elif len(theirs) == ROUNDS and len(ours) > ROUNDS:
            self.is_numpy_next, self.is_over = best[1] < best[0] * MARGIN, True
        else:
            self.is_numpy_next = len(ours) >= ROUNDS and len(theirs) < len(ours) - 1

    def concede(self) -> None:
        self.is_numpy_next = self.is_over = True
