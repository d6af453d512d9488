"""Loops are traced once, with symbols for whatever changes from trip to trip.

What changes shows only at the end of the body. So a loop is first assumed to change nothing, and
each time that proves wrong, the trace starts again with a lesson.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
from typing import TYPE_CHECKING, Any

from stridewise.capture.arrays.library import iteration
from stridewise.capture.arrays.python.listing import Listing
from stridewise.capture.arrays.tracing import integers, paths, scalars
from stridewise.capture.arrays.tracing.context import Retry, Unsupported
from stridewise.capture.arrays.tracing.paths import Differences, Key, Mismatch, Path, State
from stridewise.capture.arrays.tracing.scalars import Types
from stridewise.capture.arrays.tracing.values import Memory
from stridewise.ir import routines, symbolic
from stridewise.ir.routines import Label, Let
from stridewise.ir.symbolic import Index, Symbol

if TYPE_CHECKING:
    from stridewise.capture.arrays.tracing.tracer import Tracer

MOST_PEELED, MOST_UNROLLED = 2, 40  # Trips.
# Short loops are unrolled so that their trips fuse, as the taps of a filter should.
FEW_TRIPS, FEW_INSTRUCTIONS, SHORT_NEST = 5, 1200, 80
FEW_OPERATIONS = 40  # On abstract values in one trip, those of its calls included.


class Way(enum.IntEnum):
    """How a loop runs. Each is tried when the one before has failed."""

    ROLLED = enum.auto()
    UNROLLED = enum.auto()
    IN_PYTHON = enum.auto()  # Each trip is a region.


@dataclasses.dataclass
class Lesson:
    way: Way = Way.ROLLED
    peeled: int = 0  # Trips that are traced by themselves, after which types and shapes settle.
    is_heavy: bool = False  # Its body is too much work to be unrolled, however short it looks.
    operations: int = 0  # How many had been traced when its latest trip began.
    # The types that a number comes to have, by its place, and by the types that it starts with.
    numbers: dict[Key, dict[Types | None, Types]] = dataclasses.field(default_factory=dict)

    def give_up(self) -> Retry:
        self.way = Way(self.way + 1)
        return Retry()

    def may_unroll(self, trips: int) -> bool:
        return self.way is Way.ROLLED and trips <= MOST_UNROLLED

    def peel(self) -> Retry:
        self.peeled += 1
        return self.give_up() if self.peeled > MOST_PEELED else Retry()


@dataclasses.dataclass(eq=False)
class Rolled:
    """The top of a loop that a path is in."""

    lesson: Lesson
    label: Label
    state: State
    references: collections.Counter[Memory]
    first_types: dict[Key, Types | None]  # Of the numbers that it carries.
    counter: Symbol | None
    trips: int  # Typically.


def arrive(tracer: Tracer, path: Path) -> list[Path] | None:
    """At the top of a loop. Returns the paths that go on; None if Python is to take over."""
    frame, has_jumped_back = path.frame, path.has_jumped_back
    key = len(path.frames), frame.position
    lesson = tracer.lesson_for(frame.listing, frame.position)
    path.has_jumped_back, found = False, path.loops.get(key, 0)
    if isinstance(found, Rolled):
        return _close(tracer, path, found)
    if lesson.way is Way.IN_PYTHON:
        return None if has_jumped_back else tracer.advance(path)
    if not (most := _most_unrolled(tracer, path, lesson, found)):
        return _open(tracer, path, key, lesson)
    if found > most:
        lesson.way = Way.UNROLLED
        raise lesson.give_up()
    path.loops[key] = found + 1
    if frame.instruction.op == "next" and lesson.way is Way.UNROLLED:
        _fix_length(frame.stack[-1], lesson)
    return tracer.advance(path)


def _most_unrolled(tracer: Tracer, path: Path, lesson: Lesson, done: int) -> int:
    """How many trips may be traced one by one; 0 if those that are left are to be rolled."""
    is_counted = path.frame.instruction.op == "next"
    if is_counted and not iteration.is_rollable(tracer.resolve_top()):
        return iteration.MOST_ITEMS
    is_short = is_counted and not lesson.is_heavy and _is_short(path, path.frame.listing, done)
    if is_short and done and tracer.operations - lesson.operations > FEW_OPERATIONS:
        lesson.is_heavy = True
        raise Retry
    lesson.operations = tracer.operations
    return MOST_UNROLLED if lesson.way is Way.UNROLLED or done < lesson.peeled or is_short else 0


def _fix_length(iterator: Any, lesson: Lesson) -> None:
    try:
        if integers.constant(iteration.remaining(iterator)) > MOST_UNROLLED:
            raise lesson.give_up()
    except Unsupported:
        raise lesson.give_up() from None


def _is_short(path: Path, listing: Listing, done: int) -> bool:
    top, left = path.frame.position, iteration.remaining(path.frame.stack[-1])
    if not isinstance(left, int) or left + done > FEW_TRIPS:
        return False
    length = listing.loops[top] - top
    if any(top < other <= listing.loops[top] for other in listing.loops):
        return length <= SHORT_NEST
    around = sum(isinstance(each, int) for key, each in path.loops.items() if key[1] != top)
    return bool((left + done) * length * FEW_TRIPS**around <= FEW_INSTRUCTIONS)


def _open(tracer: Tracer, path: Path, key: tuple[int, int], lesson: Lesson) -> list[Path]:
    frame, counter, others, trips = path.frame, None, [], 1
    if is_counted := frame.instruction.op == "next":
        iterator = frame.stack[-1]
        inside, outside = tracer.split(path, iteration.remaining(iterator) - 1)
        others = [tracer.end_iteration(outside)] if outside else []
        if inside is None:
            return others
        tracer.path = path = inside
        frame, first = path.frame, iteration.position_of(iterator)
        left = iteration.remaining(iterator)
        trips = max(symbolic.hint(left), 1)
        counter = integers.variable("i", first, first + left - 1)
        frame.stack[-1] = iteration.moved(iterator, counter.index + 1)
        frame.position += 1
    first_types = _carry(tracer, path, lesson)
    path.block.flush()
    if counter:
        path.block.emit(Let(counter, routines.integer(first)))
    path.block.emit(label := Label())
    tracer.writer.has_loops = True
    state, references = path.state(), path.references()
    path.loops[key] = Rolled(lesson, label, state, references, first_types, counter, trips)
    if not is_counted:
        return others + tracer.advance(path)
    assert counter is not None
    tracer.enter(path)
    frame.stack.append(iteration.item_at(iterator, counter.index))
    return [*others, path]


def _carry(tracer: Tracer, path: Path, lesson: Lesson) -> dict[Key, Types | None]:
    """Put the numbers that are known to change where each trip can write them."""
    state, numbers, first_types = path.state(), {}, {}
    for key in [key for key in state if key in lesson.numbers]:
        value = tracer.sources.resolve(state[key])
        if types := lesson.numbers[key].get(scalars.types_of(value)):
            if not scalars.fits(value, types):
                raise lesson.peel()
            numbers[key], first_types[key] = paths.new_number(types), scalars.types_of(value)
    paths.assign_numbers(numbers, state)
    path.transform(numbers.get)
    return first_types


def _close(tracer: Tracer, path: Path, loop: Rolled) -> list[Path]:
    others: list[Path] = []
    if loop.counter:
        inside, outside = tracer.split(path, iteration.remaining(path.frame.stack[-1]) - 1)
        others = [tracer.end_iteration(outside)] if outside else []
        if inside is None:
            return others
        tracer.path = path = inside
        path.frame.position += 1
    state = path.state()
    try:
        differences = Differences(loop.state, state)
        differences.check_arrays(loop.references, path)
    except Mismatch:
        raise loop.lesson.peel() from None
    _learn(tracer, loop, differences.numbers, state)
    paths.assign_numbers({key: loop.state[key] for key in differences.numbers}, state)
    differences.exchange_arrays(path.block)
    if loop.counter:
        following: Index = loop.counter.index + 1
        path.block.emit(Let(loop.counter, routines.integer(following)))
    path.block.leave(loop.label)
    return others


def _learn(tracer: Tracer, loop: Rolled, numbers: dict[Key, Types], state: State) -> None:
    resolve, is_news = tracer.sources.resolve, False
    for key, types in numbers.items():
        known = scalars.types_of(resolve(loop.state[key]))
        if key not in loop.first_types or types != known:
            loop.lesson.numbers.setdefault(key, {})[loop.first_types.get(key, known)] = types
            is_news = True
        elif not scalars.fits(resolve(state[key]), types):
            raise loop.lesson.peel()
    if is_news:
        raise Retry
