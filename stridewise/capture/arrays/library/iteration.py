"""Iteration. Whatever a loop can go through has a length, and an item for each position."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import elements
from stridewise.capture.arrays.library.table import translates
from stridewise.capture.arrays.python import operations
from stridewise.capture.arrays.python.operations import advanced
from stridewise.capture.arrays.tracing import integers
from stridewise.capture.arrays.tracing.context import NeedsConstant, Unsupported, call, tracer
from stridewise.capture.arrays.tracing.integers import index_of
from stridewise.capture.arrays.tracing.scalars import LARGEST
from stridewise.capture.arrays.tracing.values import (
    Array,
    Given,
    Made,
    Selected,
    children,
    integer,
    is_made_by,
)
from stridewise.ir import routines, symbolic
from stridewise.ir.symbolic import Index

MOST_ITEMS = 256  # That are taken one by one.
_ITERATORS = (
    *(advanced, enumerate, zip, reversed),
    *(itertools.product, np.ndindex, operations.start_generator),
)


def _sequence(value: Any) -> Any:
    sources = tracer().sources
    value = sources.resolve(value)
    if (
        isinstance(value, Given)
        and isinstance(value.value, tuple)
        and hasattr(value.value, "_fields")
    ):
        return sources.items(value)
    if is_made_by(value, np.ndindex):
        return Made(itertools.product, tuple([Made(range, (0, size, 1)) for size in value.args]))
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
            return integers.steps_between(*_bounds(value))
        case Made() if value.maker is itertools.product:
            return symbolic.product([integers.larger(length(each), 0) for each in value.args])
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


def _bounds(numbers: Made) -> tuple[Index, Index, Index]:
    start, stop, step = numbers.args
    return index_of(start), index_of(stop), integers.step_of(step)


def _of_a_range(numbers: Made, at: Index) -> Any:
    start, stop, step = _bounds(numbers)
    if isinstance(step, int):
        return integer(start + at * step)
    return integer(integers.let(routines.integer(start + at * step), start, stop - 1))


def _of_a_product(ranges: Sequence[Made], at: Index) -> tuple[Any, ...]:
    first, *others = ranges
    items = []
    for numbers in reversed(others):
        at, place = integers.divided(at, integers.larger(length(numbers), 1))
        items.append(_of_a_range(numbers, place))
    return _of_a_range(first, at), *reversed(items)


def item(value: Any, at: Index) -> Any:
    match value := _sequence(value):
        case Array():
            return call(operator.getitem, value, integer(at))
        case Made() if value.maker is range:
            return _of_a_range(value, at)
        case Made() if value.maker is itertools.product:
            return _of_a_product(value.args, at)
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
        return isinstance(value, Array) or is_made_by(value, range, itertools.product)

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
    ends = [integers.moderate(index_of(each)) for each in (start, stop)]
    return Made(range, tuple(map(integer, (*ends, integers.step_of(step)))))


def _require_few(product: Made) -> Made:
    """Its length has to fit 64 bits."""
    sizes = [integers.interval(length(each))[1] for each in _sequence(product).args]
    if not sizes or math.prod([max(size, 1) for size in sizes]) >= LARGEST:
        raise NeedsConstant("a product of ranges may be too long")
    return product


@translates(itertools.product)
def _product(*ranges: Any) -> Made:
    if not all(is_made_by(each, range) for each in ranges):
        raise Unsupported("`itertools.product` is given something else than ranges")
    return _require_few(Made(itertools.product, ranges))


@translates(np.ndindex)
def _indices(*sizes: Any) -> Made:
    shape = elements.shape_from(sizes[0] if len(sizes) == 1 else sizes)
    return _require_few(Made(np.ndindex, tuple(map(integer, shape))))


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
        return call(int, value.mask.sum())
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
