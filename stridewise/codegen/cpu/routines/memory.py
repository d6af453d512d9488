"""Where a routine keeps its own buffers: in registers, or in slots of one workspace."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from stridewise.eager.runtime.memory import ALIGNMENT
from stridewise.ir import symbolic
from stridewise.ir.loops import Buffer
from stridewise.ir.routines import Jump, Label, Pick, Point, Routine, Step, upper_bound
from stridewise.ir.symbolic import Index


@dataclasses.dataclass
class Slot:
    offset: Index
    nbytes: Index
    busy_until: int


class Workspace:
    """`uses` has the buffers that each of the `steps` touches."""

    def __init__(
        self, routine: Routine, steps: Sequence[Step], uses: Sequence[Sequence[Buffer]]
    ) -> None:
        pointing = [(step, used) for step, used in zip(steps, uses) if type(step) in (Point, Pick)]
        # Their memory changes hands, so there is no telling when it is free.
        self.moving = {buffer for _, used in pointing for buffer in used}
        self.aliases = dict.fromkeys(used[0] for _, used in pointing)
        self.scalars: list[Buffer] = []
        self.offsets: dict[Buffer, Index] = {}
        self.nbytes: Index = 0
        self._slots: list[Slot] = []
        given = set(routine.given)
        for buffer, (first, last) in _lifetimes(steps, uses).items():
            is_only_a_name = type(steps[first]) in (Point, Pick) and uses[first][0] is buffer
            if buffer in given or is_only_a_name:
                continue
            if buffer.numel == 1 and buffer not in self.moving:
                self.scalars.append(buffer)
            else:
                lifetime = (0, len(steps)) if buffer in self.moving else (first, last)
                self._place(buffer, upper_bound(buffer.nbytes, routine.limits), *lifetime)

    def _place(self, buffer: Buffer, nbytes: Index, first: int, last: int) -> None:
        free = [each for each in self._slots if each.busy_until < first]
        fitting = [each for each in free if symbolic.is_nonnegative(each.nbytes - nbytes)]
        slot = min(fitting, key=lambda each: symbolic.hint(each.nbytes), default=None)
        if slot is None:
            self._slots.append(slot := Slot(self.nbytes, nbytes, last))
            # With a line between them, buffers of one size do not compete for the cache's sets.
            self.nbytes += (symbolic.ceiling(nbytes, ALIGNMENT) + 1) * ALIGNMENT
        self.offsets[buffer], slot.busy_until = slot.offset, last


def _lifetimes(
    steps: Sequence[Step], uses: Sequence[Sequence[Buffer]]
) -> Mapping[Buffer, tuple[int, int]]:
    """From the first use to the last. What a loop finds in a buffer must last for all its trips."""
    labels = {step: at for at, step in enumerate(steps) if isinstance(step, Label)}
    loops = [(labels[x.target], at) for at, x in enumerate(steps) if isinstance(x, Jump)]
    loops = [(top, bottom) for top, bottom in loops if top < bottom]
    spans: dict[Buffer, tuple[int, int]] = {}
    for at, used in enumerate(uses):
        spans |= {buffer: (spans.get(buffer, (at,))[0], at) for buffer in used}
    return {
        buffer: (first, max([last, *[end for top, end in loops if first < top <= last]]))
        for buffer, (first, last) in spans.items()
    }
