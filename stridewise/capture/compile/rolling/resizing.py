"""One body for trips whose sizes differ: each integer becomes a polynomial of the trip's number.

Every trip is translated, and the polynomials must give the integers of them all.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from stridewise.capture.compile import sizes
from stridewise.capture.compile.rolling.bodies import CannotRoll
from stridewise.ir import symbolic
from stridewise.ir.fitting import add_resized
from stridewise.ir.graph import Graph, Node
from stridewise.ir.repeats import Trip
from stridewise.ir.symbolic import Index

MOST_DEGREE = 3


def longest_alike(bodies: Sequence[Graph]) -> range:
    """The most trips in a row that differ in nothing but sizes, strides and offsets."""

    def key(at: int) -> object:
        return sizes.structure(bodies[at]), [repr(x.number) for x in sizes.literals(bodies[at])]

    runs = [list(run) for _, run in itertools.groupby(range(len(bodies)), key)]
    longest = max(runs, key=len)
    return range(longest[0], longest[-1] + 1)


def fitted(bodies: Sequence[Graph], trip: Trip) -> Graph:
    model, graph, copies = bodies[0], Graph(), dict[Node, Node]()

    def fit(*samples: Index) -> Index:
        return _polynomial(samples, trip)

    for node, *others in zip(*[body.nodes for body in bodies]):
        twins, attrs, graph.source = (node, *others), node.attrs, node.source
        if node.callee not in (None, "matmul"):
            raise CannotRoll  # Its attributes may follow the sizes too.
        shape = tuple(map(fit, *[each.shape for each in twins]))
        if "strides" in attrs:
            strides = tuple(map(fit, *[each.attrs["strides"] for each in twins]))
            attrs = {"strides": strides, "offset": fit(*[each.attrs["offset"] for each in twins])}
        inputs = [copies[each] for each in node.inputs]
        copies[node] = add_resized(graph, node.op, inputs, shape, node.dtype, node.order, attrs)
    graph.inputs = [copies[node] for node in model.inputs]
    graph.end_like(model, copies)
    return graph


def _polynomial(samples: Sequence[Index], trip: Trip) -> Index:
    """Newton's form: the first of each row of divided differences, times a falling factorial."""
    total: Index = 0
    factorial: Index = 1
    for degree in range(MOST_DEGREE + 1):
        total += samples[0] * factorial
        if len(set(samples)) == 1:
            return total
        steps = [symbolic.divide(b - a, degree + 1) for a, b in itertools.pairwise(samples)]
        if any(rest != 0 for _, rest in steps):
            break
        samples, factorial = [step for step, _ in steps], factorial * (trip.index - degree)
    raise CannotRoll
