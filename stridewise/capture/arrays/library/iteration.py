"""Iteration. Whatever a loop can go through has a length, and an item for each position."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from stridewise.capture.arrays.library.table import translates
from stridewise.capture.arrays.python import operations
from stridewise.capture.arrays.python.operations import advanced
from stridewise.capture.arrays.tracing import integers
from stridewise.capture.arrays.tracing.context import NeedsConstant, Unsupported, call, tracer
from stridewise.capture.arrays.tracing.integers import index_of
from stridewise.capture.arrays.tracing.values import (
    Array,
    Given,
    Made,
    Selected,
    children,
    integer,
    is_made_by,
)
from stridewise.ir.symbolic import Index

MOST_ITEMS = 256  # That are taken one by one.
_ITERATORS = (advanced, enumerate, zip, reversed, operations.start_generator)


def _sequence(value: Any) -> Any:
    sources = tracer().sources
    value = sources.resolve(value)
    if (
        isinstance(value, Given)
        and isinstance(value.value, tuple)
        and hasattr(value.value, "_fields")
    ):
        return sources.items(value)
    if is_made_by(value, operations.view_of):
        return list(operations.view_of(*map(sources.resolve, value.args)))
    return list(value) if isinstance(value, dict) else value


def length(value: Any) -> Index:
    """That of a range may be negative."""
    match value := _sequence(value):
        case tuple() | list() | str():
            return len(value)
        case Array() if value.shape:
            return value.shape[0]
        case Made() if value.maker is range:
            start, stop, step = _bounds(value)
            return integers.divided(
                (stop - start) * (step // abs(step)) + abs(step) - 1, abs(step)
            )[0]
        case Made() if value.maker is zip:
            first, *others = map(length, value.args)
            for other in others:
                first = integers.smaller(first, other)
            return first
        case Made() if value.maker in (enumerate, reversed):
            return length(value.args[0])
    raise Unsupported(
        "a loop goes through something that is neither a range, an array nor a sequence"
    )


def _bounds(numbers: Made) -> tuple[Index, Index, int]:
    start, stop, step = map(index_of, numbers.args)
    return start, stop, integers.constant(step)


def item(value: Any, at: Index) -> Any:
    match value := _sequence(value):
        case Array():
            return call(operator.getitem, value, integer(at))
        case Made() if value.maker is range:
            start, _, step = _bounds(value)
            return integer(start + at * step)
        case Made() if value.maker is zip:
            return tuple([item(each, at) for each in value.args])
        case Made() if value.maker is enumerate:
            return integer(at + index_of(value.args[1])), item(value.args[0], at)
        case Made():
            return item(value.args[0], length(value) - 1 - at)
    return value[integers.constant(at)]


def _parts(iterator: Any) -> tuple[Any, Index]:
    if not is_made_by(iterator, advanced):
        raise Unsupported("a loop goes through an older iterator")
    return iterator.args[0], index_of(iterator.args[1])


def position_of(iterator: Any) -> Index:
    return _parts(iterator)[1]


def remaining(iterator: Any) -> Index:
    sequence, position = _parts(iterator)
    return length(sequence) - position


def item_at(iterator: Any, at: Index) -> Any:
    return item(_parts(iterator)[0], at)


def moved(iterator: Any, position: Index) -> Made:
    return Made(advanced, (_parts(iterator)[0], integer(position)))


def is_rollable(iterator: Any) -> bool:
    """Whether its items are alike, and can be found by a position that is not known yet."""

    def is_regular(value: Any) -> bool:
        if is_made_by(value := _sequence(value), zip, enumerate, reversed):
            return all(map(is_regular, value.args if value.maker is zip else value.args[:1]))
        return isinstance(value, Array) or is_made_by(value, range)

    return is_regular(_parts(iterator)[0])


def is_used_up_by_a_loop(value: Any) -> bool:
    """Then only one name may have it, since abstract values never change."""
    return is_made_by(value, *_ITERATORS)


def forbid_iterators(values: Iterable[Any]) -> None:
    """They are about to be given names."""
    for value in values:
        if is_used_up_by_a_loop(value):
            raise Unsupported("an iterator is kept in a variable")
        if isinstance(value, (tuple, list, dict)):
            forbid_iterators(children(value) or ())


@translates(operations.iterate, is_lazy=True)
def _iter(value: Any) -> Made:
    if is_made_by(value, advanced):
        made: Made = value
        return made
    length(value)
    is_range = is_made_by(_sequence(value), range)
    return Made(advanced, (_sequence(value) if is_range else value, 0))


@translates(range)
def _range(*numbers: Any) -> Made:
    start, stop, step = (
        (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[: max(len(numbers), 3)]
    )
    if not (step := integers.constant(index_of(step))):
        raise Unsupported("a range has a step of 0")
    return Made(range, (*[integer(integers.moderate(index_of(x))) for x in (start, stop)], step))


@translates(enumerate, is_lazy=True)
def _enumerate(iterable: Any, start: Any = 0) -> Made:
    length(iterable)
    return Made(enumerate, (iterable, integer(index_of(tracer().sources.resolve(start)))))


@translates(zip, is_lazy=True)
def _zip(*iterables: Any) -> Made:
    length(zipped := Made(zip, iterables))
    return zipped


@translates(reversed, is_lazy=True)
def _reversed(sequence: Any) -> Made:
    if is_used_up_by_a_loop(sequence):
        raise Unsupported("an iterator is reversed")
    length(sequence)
    return Made(reversed, (sequence,))


@translates(len, is_lazy=True)
def _len(value: Any) -> Any:
    if is_used_up_by_a_loop(value):
        raise Unsupported("an iterator has no length")
    if isinstance(value, Selected):
        return call(getattr, value, "size")
    return integer(integers.larger(length(value), 0))


def generated(generator: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(generator)


@translates(tuple, is_lazy=True)
def items_of(value: Any = ()) -> tuple[Any, ...]:
    if is_made_by(value, operations.start_generator):
        return tuple(call(generated, value))
    if (count := integers.constant(length(value))) > MOST_ITEMS:
        raise NeedsConstant("too many items are taken one by one")
    return tuple([item(value, at) for at in range(count)])


@translates(list, is_lazy=True)
def _list(value: Any = ()) -> list[Any]:
    return list(items_of(value))


@translates(operations.unpack, operations.unpack_with_rest, is_lazy=True)
def _unpack(value: Any, *counts: Any) -> list[Any]:
    counts = tracer().sources.resolve_all(counts)
    unpack: Any = operations.unpack if len(counts) == 1 else operations.unpack_with_rest
    return list(unpack(items_of(value), *counts))
