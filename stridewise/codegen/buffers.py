"""Where each of a program's buffers lives during a call, on any device."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from stridewise.ir.interpreter import Sizes
from stridewise.ir.loops import Buffer, Call, Kernel, Program
from stridewise.ir.symbolic import evaluate, hint
from stridewise.passes.loops.memory_plan import plan_memory

Place = tuple[int, int]  # One of a call's arrays, and a byte in it.


def results_of(calls: Iterable[Call]) -> list[Buffer]:
    return [buffer for call in calls for buffer in call.results.values()]


class Placement:
    """A call works on a list of arrays, in this order:

    inputs      from the caller, and then the constants that go with the sizes
    outputs     allocated for each call
    the arena   for all the temporaries, if there are any
    results     allocated by eager kernels; some are returned too
    """

    def __init__(
        self, program: Program, uses: Mapping[Kernel | Call, Sequence[Buffer]], calls: list[Call]
    ) -> None:
        """`uses` has the steps that run, and what each needs in memory. `calls` run eagerly."""
        self.program, self.uses, self.calls = program, uses, dict.fromkeys(calls)
        self.results = results_of(calls)
        foreign = {*program.inputs, *self.results}
        self.outputs = [buffer for buffer in program.outputs if buffer not in foreign]
        self._last_use = {buffer: step for step, buffers in uses.items() for buffer in buffers}
        self.temporaries = self._last_use.keys() - foreign - {*self.outputs}

    def places(self, sizes: Sizes) -> tuple[dict[Buffer, Place], int]:
        """The place of each buffer at some sizes, and the bytes of the arena."""
        places = {buffer: (at, 0) for at, buffer in enumerate(self.program.inputs + self.outputs)}
        arena, nbytes = len(places), {b: evaluate(b.nbytes, sizes) for b in self.temporaries}
        offsets, arena_bytes = plan_memory(list(self.uses.values()), nbytes)
        places |= {buffer: (arena, offset) for buffer, offset in offsets.items()}
        places |= {buffer: (at, 0) for at, buffer in enumerate(self.results, arena + bool(offsets))}
        return places, arena_bytes

    def parts(self, one_by_one: bool) -> Iterator[tuple[list[Kernel | Call], list[Buffer]]]:
        """One eager kernel, or all the steps between two; and the results that are dead after."""
        freed = [buffer for buffer in self.results if buffer not in self.program.outputs]
        dying: dict[Kernel | Call, list[Buffer]] = {}
        for buffer in freed:
            dying.setdefault(self._last_use[buffer], []).append(buffer)
        for _, run in itertools.groupby(self.uses, lambda s: (one_by_one or s in self.calls) and s):
            steps = list(run)
            yield steps, [buffer for step in steps for buffer in dying.get(step, ())]

    def slots(self, kept: Collection[Buffer]) -> list[list[Buffer]]:
        """Groups of temporaries that are never live together. Those `kept` join them, to the end.

        With unknown sizes no offset can be planned, but a slot can be as large as its largest.
        """
        uses, unplaced = [*self.uses.values(), kept], {*self.temporaries, *kept}
        last_use = {buffer: at for at, buffers in enumerate(uses) for buffer in buffers}
        slots: list[list[Buffer]] = []
        for at, buffers in enumerate(uses):
            for buffer in filter(unplaced.__contains__, buffers):
                free = [slot for slot in slots if last_use[slot[-1]] < at]
                if not free:
                    slots.append([])
                wanted = hint(buffer.nbytes)
                min(free or slots[-1:], key=lambda x: abs(_typical(x) - wanted)).append(buffer)
                unplaced.remove(buffer)
        return slots


def _typical(slot: Sequence[Buffer]) -> int:
    return max([hint(buffer.nbytes) for buffer in slot], default=0)
