"""Translate steps, with a call of `repeat` for each loop among them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

from stridewise.capture.compile.rolling import policy, resizing
from stridewise.capture.compile.rolling.bodies import CannotRoll, Trips, Wiring
from stridewise.capture.compile.rolling.finding import LEAST_TRIPS, find_repeats
from stridewise.capture.compile.strided import written
from stridewise.capture.compile.translate import Translator, add_each, order_of
from stridewise.capture.replay.steps import Step, Use, Version
from stridewise.ir.graph import EagerKernel, Graph, Node
from stridewise.ir.repeats import REPEAT, Loop, Trip
from stridewise.ir.symbolic import evaluate

LEAST_PARTS = 24  # A concatenation of so many is a loop too.


def add_rolled(translator: Translator, steps: Sequence[Step], wanted: Collection[Version]) -> None:
    """Afterwards the translator has the `wanted` values, but not all the others."""
    done = 0
    for repeat in find_repeats(steps):
        _add_straight(translator, steps[done : repeat.start])
        starts, done = range(repeat.start, repeat.stop, repeat.period), repeat.stop
        later = {*wanted, *[version for step in steps[done:] for version in step.reads]}
        trips = [steps[start : start + repeat.period] for start in starts]
        _Roller(translator, repeat.is_resized).add(trips, later)
    _add_straight(translator, steps[done:])


def _add_straight(translator: Translator, steps: Sequence[Step]) -> None:
    for step in steps:
        translator.graph.source = step.source
        if not (len(step.operands) >= LEAST_PARTS and _add_concatenation(translator, step)):
            translator.add(step)


class _Roller:
    def __init__(self, outer: Translator, is_resized: bool) -> None:
        self._outer, self._is_resized = outer, is_resized

    def add(self, trips: Trips, wanted: set[Version], may_widen: bool = True) -> None:
        """Roll the trips if that can be done and pays, and else add them one by one."""
        outer = self._outer
        for _ in range(2):  # The first trip may start from values that lie otherwise.
            inputs, variables = list(outer.graph.inputs), dict(outer.variables)
            try:
                if self._roll(trips, wanted, may_widen):
                    return
                unrolled, trips = trips, []
            except CannotRoll:
                unrolled, trips = (trips[:1], trips[1:]) if len(trips) > 2 else (trips, [])
            unused = set(outer.graph.inputs[len(inputs) :])
            outer.graph.nodes = [node for node in outer.graph.nodes if node not in unused]
            outer.graph.inputs, outer.variables = inputs, variables
            _add_straight(outer, _joined(unrolled))
            if not trips:
                return
        _add_straight(outer, _joined(trips))

    def _roll(self, trips: Trips, wanted: set[Version], may_widen: bool) -> bool:
        """Returns whether it pays. If not, or if it cannot be done, no step has been added."""
        wiring, trip = Wiring(self._outer, trips, wanted), Trip.of(len(trips), self._outer.depth)
        if isinstance(body := self._body(wiring, trip), range):
            return self._add_around(trips, body, 1, wanted)
        kept = tuple(wiring.kept.values())
        loop = Loop(body, trip, wiring.carried, len(wiring.fed), kept, self._is_resized)
        width = policy.trips_per_body(loop)
        if width > 1 and may_widen and not self._is_resized:
            return self._add_around(trips, range(len(trips) // width * width), width, wanted)
        if width:
            _add_loop(wiring, loop)
        return bool(width)

    def _add_around(self, trips: Trips, part: range, width: int, wanted: set[Version]) -> bool:
        """Roll a part of the trips, so many to a body."""
        if len(part) < max(LEAST_TRIPS, 2 * width):
            return False
        after = _joined(trips[part.stop :])
        _add_straight(self._outer, _joined(trips[: part.start]))
        wider = [_joined(trips[start : start + width]) for start in part[::width]]
        self.add(wider, wanted | {x for step in after for x in step.reads}, may_widen=False)
        _add_straight(self._outer, after)
        return True

    def _body(self, wiring: Wiring, trip: Trip) -> Graph | range:
        """If no one graph serves all the trips, the most that one may."""
        count, carried = len(wiring.trips), wiring.operands[: len(wiring.first)]
        if not self._is_resized:
            return wiring.body(0, trip.index, carried, add_rolled)
        bodies = []
        for number in range(count):
            bodies.append(wiring.body(number, 0, carried, add_each))
            outputs = [node for node, _ in bodies[-1].outputs]
            carried = [x if at is None else outputs[at] for x, at in zip(carried, wiring.carried)]
        alike = resizing.longest_alike(bodies)
        return resizing.fitted(bodies, trip) if len(alike) == count else alike


def _joined(trips: Trips) -> list[Step]:
    return [step for trip in trips for step in trip]


def _add_loop(wiring: Wiring, loop: Loop) -> None:
    outer, trips = wiring.outer, wiring.trips
    outer.graph.source = trips[0][0].source
    finals, outputs = _call(outer.graph, loop, wiring.operands)
    for slot, result in zip(wiring.written, finals):
        old, version = outer.values[wiring.first[slot]], slot.of(trips[-1])
        is_input = version.origin is not None  # Then its last value must be a write to it.
        outer.values[version] = outer.graph.overwrite(old, result) if is_input else result
    for slot, results in zip(wiring.kept, outputs):
        outer.values.update({slot.of(trips[trip]): node for trip, node in results.items()})


def _call(
    graph: Graph, loop: Loop, operands: list[Node]
) -> tuple[list[Node], list[dict[int, Node]]]:
    """The last values of what the body writes, and each of its outputs by the trip."""
    _require_layouts(loop, operands)
    kernel = EagerKernel(REPEAT, (), {"loop": loop}, (), True)
    call = graph.add("call", operands, (), loop.body.results()[0].dtype, kernel=kernel)

    def result(model: Node, trip: int, position: int) -> Node:
        shape = tuple([evaluate(size, {loop.trip: trip}) for size in model.shape])
        return graph.add("result", [call], shape, model.dtype, model.order, position=position)

    finals, outputs = loop.results()
    return [result(loop.body.inputs[at], 0, position) for at, position in finals.items()], [
        {trip: result(node, trip, position) for trip, position in positions.items()}
        for (node, _), positions in zip(loop.body.outputs, outputs)
    ]


def _require_layouts(loop: Loop, operands: list[Node]) -> None:
    """In every trip, each input must be given just what the body was translated for."""
    body, (carried, fed, _) = loop.body, loop.operands(operands)

    def layout(node: Node, trip: int) -> object:
        return [evaluate(size, {loop.trip: trip}) for size in node.shape], node.dtype, node.order

    for node, at in zip(body.inputs, loop.carried):
        last = node if at is None else body.outputs[at][0]
        if any(
            layout(last, trip) != layout(node, trip + 1)
            for trip in range(loop.count - 1 if loop.is_resized else 1)
        ):
            raise CannotRoll
    for node, column in zip(body.inputs[len(carried) :], fed):
        if any(layout(given, 0) != layout(node, trip) for trip, given in enumerate(column)):
            raise CannotRoll


def _add_concatenation(outer: Translator, step: Step) -> bool:
    """Returns whether the step is one of like parts, which a loop now copies."""
    spec, first = step.results[0].spec, step.operands[0]
    if not (step.primitive and step.primitive.lowers_to == "update" and isinstance(first, Use)):
        return False
    uses = [use for use in step.operands if isinstance(use, Use) and use.version]
    places = {(x.spec, x.offset, outer.starts[x.version.origin]) for x in uses if x.version}
    is_plain = first.spec.dtype is spec.dtype and not spec.dtype.is_complex and spec.numel
    if not (is_plain and first.version and len(uses) == len(step.operands) and len(places) == 1):
        return False
    parts, body = [outer.values[use.version] for use in uses if use.version], Graph()
    trip, dim, body.source = Trip.of(len(parts), outer.depth), step.attrs["dim"], step.source
    whole, inner = body.input(spec.shape, spec.dtype, order_of(spec)), Translator(body, ())
    inner.starts = outer.starts
    inner.values[first.version] = body.input(parts[0].shape, spec.dtype, parts[0].order)
    offset: Any = trip.index * (first.spec.shape[dim] * spec.strides[dim])
    body.writes[whole] = written(body, whole, inner.read(first), spec.strides, offset)
    empty = outer.graph.constant(None, spec.shape, spec.dtype, whole.order)
    with contextlib.suppress(CannotRoll):
        finals, _ = _call(outer.graph, Loop(body, trip, (None,), 1, ()), [empty, *parts])
        outer.values[step.results[0]] = finals[0]
    return step.results[0] in outer.values
