"""Find the stretches of a trace that repeat themselves.

Like operations at equal distances suggest a period. A stretch is a loop for as long as each trip
takes its operands from the same places in itself, in the trip before or before the loop, at
offsets that move by equal steps.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.capture.replay.steps import Step, Use
from stridewise.eager.core.spec import Spec
from stridewise.eager.runtime.memory import Array

LEAST_TRIPS = 8
MOST_PERIODS = 32  # So many are tried.
WINDOW = 8  # Where every operation comes twice in a trip, a run of so many may come just once.
MOST_UNROLLED = 4  # Buffers that take turns, or values from older trips, need so many in one.


class Repeat(NamedTuple):
    """So many trips of `period` steps."""

    start: int
    period: int
    trips: int
    is_resized: bool = False  # Sizes change from trip to trip.

    @property
    def length(self) -> int:
        return self.period * self.trips

    @property
    def stop(self) -> int:
        return self.start + self.length


def find_repeats(steps: Sequence[Step]) -> list[Repeat]:
    """In order, and apart from one another. Longer ones win, so an outer loop is found first."""
    if len(steps) <= LEAST_TRIPS:
        return []
    found, is_taken = list[Repeat](), np.zeros(len(steps), bool)
    for stretch in sorted(_stretches(_numbered(map(_token, steps))), key=_promise):
        if not is_taken[stretch.start : stretch.stop].any():
            for repeat in _Stretch(steps, stretch).best_repeats():
                is_taken[repeat.start : repeat.stop] = True
                found.append(repeat)
    return sorted(found)


def _promise(stretch: Repeat) -> tuple[int, int]:
    return -stretch.length, stretch.period


def _token(step: Step) -> Hashable:
    spec = step.results[0].spec
    return step.primitive, step.source, spec.dtype, spec.ndim, len(step.operands), len(step.results)


def _numbered(keys: Iterable[Hashable]) -> Array:
    """Equal keys get equal numbers."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def _stretches(tokens: Array) -> Iterator[Repeat]:
    for period in _periods(tokens):
        edges = np.diff(tokens[period:] == tokens[:-period], prepend=False, append=False)
        for start, stop in np.flatnonzero(edges).reshape(-1, 2).tolist():
            if stop - start >= (LEAST_TRIPS - 1) * period:
                yield Repeat(start, period, (stop - start) // period + 1)


def _periods(tokens: Array) -> list[int]:
    """The usual distances from an operation, or a run of them, to the next one like it."""
    windows = np.lib.stride_tricks.sliding_window_view(tokens, WINDOW)
    gaps: collections.Counter[int] = collections.Counter()
    for keys in (tokens, windows @ 1_000_003 ** np.arange(WINDOW)):
        order = np.argsort(keys, kind="stable")
        gaps.update(np.diff(order)[np.diff(keys[order]) == 0].tolist())
    usual = [gap for gap, count in gaps.items() if count >= LEAST_TRIPS - 1]
    return sorted(usual, key=lambda gap: -gap * gaps[gap])[:MOST_PERIODS]


class _Stretch:
    """Steps with like tokens, and what each of their operands is."""

    def __init__(self, steps: Sequence[Step], stretch: Repeat) -> None:
        self._stretch = stretch
        self._steps = own = steps[stretch.start : stretch.stop + stretch.period]
        versions = {x: at for at, x in enumerate(x for step in own for x in step.results)}
        operands = [each for step in own for each in step.operands]
        uses = [x if isinstance(x, Use) and x.version else None for x in operands]
        sources = [versions.get(use.version, -1) if use and use.version else -1 for use in uses]
        offsets = [use.offset if use else 0 for use in uses]
        self._sources, self._offsets = np.array(sources, np.int64), np.fromiter(offsets, object)
        # How many of each there are before a step.
        self._operands = np.cumsum([0, *[len(step.operands) for step in own]])
        self._versions = np.cumsum([0, *[len(step.results) for step in own]])
        self._first = self._narrowest_cut()

    def best_repeats(self) -> list[Repeat]:
        best: list[Repeat] = []
        for describe in (_form, _outline):
            forms, multiples = _numbered(map(describe, self._steps)), [*range(1, MOST_UNROLLED + 1)]
            for multiple in multiples:
                repeats = list(self._repeats(forms, multiple, describe is _outline))
                if multiple == 1 and len(repeats) > 2:  # They may be the trips of an outer loop.
                    multiples.append((repeats[2].start - repeats[1].start) // repeats[1].period)
                repeats = [each for each in repeats if each.trips >= LEAST_TRIPS]
                best = max(best, repeats, key=_longest)
                if _longest(best) > self._stretch.length // 2:
                    return best
        return best

    def _narrowest_cut(self) -> int:
        """Where a trip should begin, so that the least is carried from one to the next."""
        period = self._stretch.period
        steps = self._steps[period : 3 * period]
        last_read = {x: at for at, step in enumerate(steps) for x in step.reads}
        crossing = np.zeros(period, np.int64)
        for at, step in enumerate(steps[:period]):
            for version in step.results:
                crossing[np.arange(at + 1, last_read.get(version, at) + 1) % period] += 1
        return int(crossing.argmin())

    def _repeats(self, forms: Array, multiple: int, is_resized: bool) -> Iterator[Repeat]:
        period, first = self._stretch.period * multiple, self._first
        count = (self._regular_length() - first) // period
        if count <= 2:
            return
        operands = slice(self._operands[first], self._operands[first + count * period])
        sources, offsets = (x[operands].reshape(count, -1) for x in (self._sources, self._offsets))
        starts = self._versions[first : first + (count + 1) * period : period]
        is_near = (sources >= 0) & (sources >= np.roll(starts, 1)[:count, None])
        distances = sources - starts[:count, None]
        wiring = np.where(is_near, distances, starts[-1])
        rows = np.hstack([wiring, forms[first : first + count * period].reshape(count, -1)])
        is_alike = (rows[1:] == rows[:-1]).all(1).tolist()
        moves = offsets[1:] - offsets[:-1]
        is_steady = (moves[1:] == moves[:-1]).all(1).tolist()
        latest = np.where(is_near, -1, sources).max(1, initial=-1).tolist()
        # A first trip has to take from before the loop what the others take from one another.
        own = np.hstack([np.maximum(distances, -1), rows[:, -period:]])
        may_lead = (own[1:] == own[:-1]).all(1).tolist()

        def continues(trip: int, begin: int) -> bool:
            is_regular = is_alike[trip - 1] and (trip < begin + 2 or is_steady[trip - 2])
            return bool(is_regular and latest[trip] < starts[begin])

        begin, taken = 1, 0
        while begin < count:
            end = next((x for x in range(begin + 1, count) if not continues(x, begin)), count)
            # The step from an odd first trip to the second should not decide all the others.
            end = begin + 1 if end == begin + 2 < count else end
            if end > begin + 1:
                is_led = begin > taken and may_lead[begin - 1] and is_steady[begin - 1]
                if is_led and max(latest[begin:end]) < starts[begin - 1]:
                    begin -= 1
                start = self._stretch.start + first + begin * period
                yield Repeat(start, period, end - begin, is_resized)
                taken = end
            begin = end

    def _regular_length(self) -> int:
        """The stretch may go on for a part of one more trip."""
        length, period = self._stretch.length, self._stretch.period
        pairs = zip(self._steps[length:], self._steps[length - period :])
        alike = itertools.takewhile(lambda pair: _token(pair[0]) == _token(pair[1]), pairs)
        return length + len(list(alike))


def _longest(repeats: list[Repeat]) -> int:
    return max([each.length for each in repeats], default=0)


def _specs(step: Step) -> Iterator[Spec | type]:
    yield from step.specs
    yield from (version.spec for version in step.results)


def _form(step: Step) -> Hashable:
    """Steps of one form become the same nodes, but for their offsets."""
    return step.primitive, step.promoted, *step.attrs.items(), *_specs(step)


def _outline(step: Step) -> Hashable:
    """The same for steps that differ in their sizes, unless those are 0 or 1."""
    shapes = [[min(n, 2) for n in x.shape] if isinstance(x, Spec) else x for x in _specs(step)]
    return step.primitive, step.promoted, repr(shapes)
