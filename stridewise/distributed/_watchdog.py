"""Finding out that all ranks wait for each other, or that all have ended.

A rank that has been idle for a while joins a *wave*: a reduction that says whether anyone has done
anything since the wave before. A rank that is computing joins none, so it may take any time.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from stridewise.distributed._errors import DistBackendError
from stridewise.eager.capturing.source import UNKNOWN_LINE, user_line

# Counted in polls, not seconds: a process that was suspended has not been watching meanwhile.
IDLE_POLLS = 200
QUIET_WAVES = 2


class Watchdog:
    def __init__(self, comm: Any) -> None:
        self._comm = comm  # Its own, so that waves never meet the program's collectives.
        self._wave: Any = None
        # How many ranks were active, and how many still run: this one, and all of them.
        self._own, self._counts = np.zeros((2, 2), np.int64)
        self._was_active = True
        self._idle_polls = self._quiet_waves = 0
        self.all_have_ended = False

    def note_activity(self) -> None:
        self._was_active, self._idle_polls = True, 0

    def note_idleness(self, doing: str, has_ended: bool) -> None:
        """Raises, on every rank, if none of them can ever go on."""
        if self._wave is None:
            self._idle_polls += 1
            if has_ended or self._idle_polls >= IDLE_POLLS:
                self._own[:] = self._was_active, not has_ended
                self._wave, self._was_active = self._comm.Iallreduce(self._own, self._counts), False
        elif self._wave.Test():
            self._wave, self._idle_polls = None, 0
            active, running = self._counts
            self.all_have_ended = not (running or active)  # Data may still be on its way.
            self._quiet_waves = 0 if active else self._quiet_waves + 1
            if running and self._quiet_waves >= QUIET_WAVES:
                raise disagreement(self._comm, "the ranks wait for each other for ever", doing)


def disagreement(comm: Any, problem: str, doing: str, own_rank: int | None = None) -> Exception:
    """An error that says what each rank is doing. All ranks of the communicator must ask for it."""
    line = user_line()
    own = doing if line is UNKNOWN_LINE else f"{doing} at {line}"
    ranks: dict[str, list[str]] = {}
    for rank, text in comm.allgather((comm.rank if own_rank is None else own_rank, own)):
        ranks.setdefault(text, []).append(str(rank))
    lines = [f"rank {', '.join(those)} {text}" for text, those in ranks.items()]
    return DistBackendError("\n  ".join([f"{problem}:", *lines]))
