"""The trips of a loop as one graph, and what that graph is given in each."""

from __future__ import annotations

import copy
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from stridewise.capture.compile.strided import strided
from stridewise.capture.compile.translate import NUMBER_DTYPES, AddSteps, Translator
from stridewise.capture.replay.reals import real_spec
from stridewise.capture.replay.steps import Step, Use, Version
from stridewise.eager.core.writes import WRITE
from stridewise.ir.graph import Graph, Node, is_same_number
from stridewise.ir.symbolic import Index

Trips = Sequence[Sequence[Step]]


class CannotRoll(Exception):
    """The trips stay as they were recorded."""


class Slot(NamedTuple):
    """Which step of a trip makes a value, and which of its results that is."""

    step: int
    result: int

    def of(self, trip: Sequence[Step]) -> Version:
        return trip[self.step].results[self.result]


Source = Slot | tuple[Node, ...]  # Of an input: the trip before, or a node for each trip.


class Wiring:
    """Where the operands of a loop's steps come from, and which of their results are wanted."""

    def __init__(self, outer: Translator, trips: Trips, wanted: Container[Version]) -> None:
        self.outer, self.trips = outer, trips
        self._slots = {
            version: Slot(at, result)
            for at, step in enumerate(trips[0])
            for result, version in enumerate(step.results)
        }
        self.first: dict[Slot, Version] = {}  # What is carried into the first trip.
        self._sources = {
            (at, position): self._source(at, position)
            for at, step in enumerate(trips[0])
            for position, use in enumerate(step.operands)
            if isinstance(use, Use) and use.version and use.version not in self._slots
        }
        self.written = [slot for slot in self.first if self._target(slot) is self.first[slot]]
        kept = {slot: self._keeping(slot, wanted) for slot in self._slots.values()}
        carried = [slot for slot in self.first if slot not in self.written]
        self.kept = {x: each for x, each in kept.items() if each or x in carried}
        self.kept = {x: each for x, each in self.kept.items() if x not in self.written}
        if any(slot.of(trip).origin for slot in self.kept for trip in trips):
            raise CannotRoll  # Each trip writes another input, which it would have to copy.
        self._numbers = self._changing_numbers()
        columns = [*self._sources.values(), *self._numbers.values()]
        nodes = [each for each in dict.fromkeys(columns) if not isinstance(each, Slot)]
        self.fed = [each for each in nodes if len(set(each)) > 1]
        self.invariant = [each for each in nodes if len(set(each)) == 1]

    @property
    def operands(self) -> list[Node]:
        carried = list(map(self._first_value, self.first))
        return carried + [x for each in self.fed for x in each] + [x[0] for x in self.invariant]

    @property
    def carried(self) -> tuple[int | None, ...]:
        return tuple([None if x in self.written else [*self.kept].index(x) for x in self.first])

    def body(self, number: int, trip: Index, models: Sequence[Node], add: AddSteps) -> Graph:
        """The graph of one trip, with offsets as they are `trip` trips later.

        `models` are like the values that are carried into it.
        """
        graph, steps = Graph(), self.trips[number]
        graph.source = steps[0].source
        given: list[tuple[Source, Node]] = [*zip(self.first, models)]
        given += [(column, column[number]) for column in self.fed + self.invariant]
        inputs = {source: graph.input(x.shape, x.dtype, x.order) for source, x in given}
        inner = Translator(graph, self.outer.numbers)
        inner.starts, inner.depth = self.outer.starts, self.outer.depth + 1
        for (at, position), column in self._numbers.items():
            inner.variables[steps[at].numbers_before + position] = inputs[column]
        stand_ins: dict[Source, Version] = {}
        copies = [copy.copy(step) for step in steps]
        for at, step in enumerate(copies):
            step.operands = operands = list(step.operands)
            for position, use in enumerate(operands):
                if isinstance(use, Use) and (version := use.version):
                    if (source := self._sources.get((at, position))) is not None:
                        version = stand_ins.setdefault(source, copy.copy(version))
                        inner.values[version] = inputs[source]
                    offset: Any = trip * self._advance(at, position) + use.offset
                    operands[position] = Use(version, use.spec, offset)
        add(inner, copies, {slot.of(steps) for slot in (*self.kept, *self.written)})
        outputs = [inner.values[slot.of(steps)] for slot in self.kept]
        graph.outputs = [(node, node.order) for node in outputs]
        for slot in self.written:  # An inner loop leaves its last value in memory of its own.
            graph.writes[inputs[slot]] = graph.overwrite(inputs[slot], inner.values[slot.of(steps)])
        return graph

    def _first_value(self, slot: Slot) -> Node:
        """Steps see only its memory, so it can have the shape that the later values have."""
        node, spec = self.outer.values[self.first[slot]], real_spec(slot.of(self.trips[0]).spec)
        if slot in self.written or node.shape == spec.shape or node.numel != spec.numel:
            return node
        return strided(self.outer.graph, node, spec.shape, spec.strides, 0)

    def _use(self, trip: int, at: int, position: int) -> Use:
        use = self.trips[trip][at].operands[position]
        assert isinstance(use, Use)
        return use

    def _advance(self, at: int, position: int) -> int:
        return self._use(1, at, position).offset - self._use(0, at, position).offset

    def _source(self, at: int, position: int) -> Source:
        uses = [self._use(trip, at, position) for trip in range(len(self.trips))]
        versions = [use.version for use in uses if use.version]
        if len({self.outer.starts[version.origin] for version in versions}) > 1:
            raise CannotRoll
        if (slot := self._slots.get(versions[1])) is None:
            return tuple([self.outer.values[version] for version in versions])
        if self.first.setdefault(slot, versions[0]) is not versions[0]:
            raise CannotRoll
        return slot

    def _target(self, slot: Slot) -> Version:
        """The version that a trip's writes started from, to give this one."""
        version = slot.of(self.trips[0])
        while version in self._slots:
            step = self.trips[0][self._slots[version].step]
            if step.primitive is not WRITE:
                break
            version = step.reads[0]
        return version

    def _keeping(self, slot: Slot, wanted: Container[Version]) -> tuple[int, ...]:
        return tuple([at for at, trip in enumerate(self.trips) if slot.of(trip) in wanted])

    def _changing_numbers(self) -> dict[tuple[int, int], tuple[Node, ...]]:
        """A Python number that is not the same in every trip, and every call, is an input."""
        numbers, variables, changing = self.outer.numbers, self.outer.variables, {}
        for at, step in enumerate(self.trips[0]):
            for position in range(step.count_numbers()):
                places = [trip[at].numbers_before + position for trip in self.trips]
                first = numbers[places[0]]
                if any(x in variables or not is_same_number(numbers[x], first) for x in places):
                    changing[at, position] = tuple(map(self._variable, places))
        return changing

    def _variable(self, place: int) -> Node:
        outer = self.outer
        if place not in outer.variables:
            if outer.depth:
                raise CannotRoll  # A body has all its inputs before it is translated.
            dtype = NUMBER_DTYPES[outer.numbers[place].__class__]
            outer.variables[place] = outer.graph.input((), dtype)
        return outer.variables[place]
