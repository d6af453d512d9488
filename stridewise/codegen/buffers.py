"""Where each of a program's buffers lives during a call, on any device."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from stridewise.ir.interpreter import Sizes
from stridewise.ir.loops import Buffer, Call, Kernel
from stridewise.ir.symbolic import Index, evaluate, hint
from stridewise.passes.loops.memory_plan import plan_memory

Place = tuple[int, int]  # One of a call's arrays, and a byte in it.

MOST_PLANS = 32
LEAST_ROOM = 1 << 14  # In bytes, for a temporary whose size keeps changing.


def results_of(calls: Iterable[Call]) -> list[Buffer]:
    return [buffer for call in calls for buffer in call.results.values()]


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """The place of each buffer, at all sizes at which no temporary outgrows its room."""

    rooms: dict[Index, int]  # The bytes that are set aside, for each count that has symbols.
    places: dict[Buffer, Place]
    arena_bytes: int

    def suits(self, needs: Mapping[Index, int]) -> bool:
        """Whether there is enough room for each, and not far too much."""
        pairs = zip(needs.values(), self.rooms.values())
        return all(need <= room <= max(need + need // 2, LEAST_ROOM) for need, room in pairs)


class Placement:
    """A call works on a list of arrays, in this order:

    inputs      from the caller, and then the constants that go with the sizes
    outputs     allocated for each call
    the arena   for all the temporaries, if there are any
    results     allocated by eager kernels; some are returned too
    """

    def __init__(
        self,
        inputs: list[Buffer],
        returned: list[Buffer],
        uses: Mapping[Kernel | Call, Sequence[Buffer]],
        calls: list[Call],
    ) -> None:
        """`uses` has the steps that run, and what each needs in memory. `calls` run eagerly."""
        self.inputs, self.returned = inputs, returned
        self.uses, self.calls, self.results = uses, dict.fromkeys(calls), results_of(calls)
        foreign = {*inputs, *self.results}
        self.outputs = [buffer for buffer in returned if buffer not in foreign]
        self._last_use = {buffer: step for step, buffers in uses.items() for buffer in buffers}
        self.temporaries = self._last_use.keys() - foreign - {*self.outputs}
        self._arena = len(inputs) + len(self.outputs)
        self._own_arrays = {buffer: (at, 0) for at, buffer in enumerate(inputs + self.outputs)}
        first_result = self._arena + bool(self.temporaries)
        self._own_arrays |= {b: (at, 0) for at, b in enumerate(self.results, first_result)}
        self.returned_arrays = [self._own_arrays[buffer][0] for buffer in returned]
        # A model's layers return tensors of a few kinds, and one of each is worked out at a size.
        kinds: dict[object, Buffer] = {}
        self.models = [kinds.setdefault((b.shape, b.dtype, b.strides), b) for b in self.outputs]
        self.arrays_like: dict[Buffer, list[int]] = {model: [] for model in kinds.values()}
        for at, model in enumerate(self.models, len(inputs)):
            self.arrays_like[model].append(at)
        counts = {buffer.nbytes for buffer in self.temporaries}
        self._counts: list[Index] = [count for count in counts if not isinstance(count, int)]
        self._plans: tuple[Plan, ...] = ()  # The latest first.
        self.parts = list(self.split(one_by_one=False))

    def plan(self, sizes: Sizes) -> Plan:
        """Planning visits every step, so sizes that are near each other share a plan."""
        needs = {count: evaluate(count, sizes) for count in self._counts}
        if plan := next((each for each in self._plans if each.suits(needs)), None):
            return plan
        if self._plans:  # Sizes do change, so leave them room to grow.
            needs = {count: max(need + need // 4, LEAST_ROOM) for count, need in needs.items()}
        nbytes = {
            b: b.nbytes if type(b.nbytes) is int else needs[b.nbytes] for b in self.temporaries
        }
        offsets, arena_bytes = plan_memory(list(self.uses.values()), nbytes)
        in_arena = {buffer: (self._arena, offset) for buffer, offset in offsets.items()}
        plan = Plan(needs, self._own_arrays | in_arena, arena_bytes)
        self._plans = (plan, *self._plans[: MOST_PLANS - 1])
        return plan

    def split(self, one_by_one: bool) -> Iterator[tuple[list[Kernel | Call], list[Buffer]]]:
        """One eager kernel, or all the steps between two; and the results that are dead after."""
        dying: dict[Kernel | Call, list[Buffer]] = {}
        for buffer in [each for each in self.results if each not in self.returned]:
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
