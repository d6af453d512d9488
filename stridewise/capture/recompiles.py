"""Why a graph could not use the code of an earlier one."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stridewise.capture.events import Recompile
from stridewise.capture.steps import Step
from stridewise.eager.source import user_line
from stridewise.ir.graph import Graph, Node

# These come and go with sizes and dtypes, so they are never the cause themselves.
INCIDENTAL = ("input", "constant", "convert", "as_strided", "result")


def changed_scalar(steps: Iterable[Step], position: int, old: Any, new: Any) -> Recompile:
    """The number at a position in a trace is no longer what was built in."""
    user = next(s for s in steps if 0 <= position - s.numbers_before < s.count_numbers())
    return Recompile(f"a scalar changed from {old!r} to {new!r}", user.source)


def changed_graph(graph: Graph, earlier: Sequence[Graph], is_static: bool) -> Recompile:
    """The most telling difference from the most similar graph; of equals, from the latest."""
    nearest = max(reversed(earlier), key=lambda other: _likeness(graph, other))
    reason, node = next(_differences(nearest, graph, is_static))
    return Recompile(reason, node.source or user_line())


def _operations(graph: Graph) -> Iterator[Node]:
    return (node for node in graph.nodes if node.op not in INCIDENTAL)


def _name(node: Node | None) -> str:
    return "nothing" if node is None else node.callee or node.op


def _likeness(graph: Graph, other: Graph) -> tuple[int, int]:
    """For how many operations the two agree, and in how many inputs."""
    pairs = zip(_operations(graph), _operations(other))
    agreed = itertools.takewhile(bool, ((a.op, a.source) == (b.op, b.source) for a, b in pairs))
    inputs = zip(graph.inputs, other.inputs)
    return sum(agreed), sum((a.dtype is b.dtype) + (a.order == b.order) for a, b in inputs)


def _differences(old: Graph, new: Graph, is_static: bool) -> Iterator[tuple[str, Node]]:
    inputs = list(zip(old.inputs, new.inputs)) if len(old.inputs) == len(new.inputs) else []
    for before, after in inputs:
        if before.dtype is not after.dtype and before.source == after.source:
            yield f"a dtype changed from {before.dtype.name} to {after.dtype.name}", after
    for was, now in itertools.zip_longest(_operations(old), _operations(new)):
        if _name(was) != _name(now):
            yield f"an operation changed from {_name(was)} to {_name(now)}", now or was
    for before, after in (*inputs, *zip(_operations(old), _operations(new))):
        if before.shape != after.shape:
            option = ", with dynamic=False" if is_static else ""
            yield f"a size changed from {before.shape} to {after.shape}{option}", after
        elif before.dtype is not after.dtype:
            yield f"a dtype changed from {before.dtype.name} to {after.dtype.name}", after
        elif before.order != after.order:
            yield f"a layout changed from dimension order {before.order} to {after.order}", after
    for before, after in zip(old.nodes, new.nodes):
        if before.op != after.op or after.op == "call" or repr(before.attrs) == repr(after.attrs):
            continue
        if after.op == "constant":
            yield f"a scalar changed from {before.number} to {after.number}", after
        elif "strides" in after.attrs:
            yield "a view changed its strides or its offset", after
        else:
            yield f"an operation changed its arguments from {before.attrs} to {after.attrs}", after
    yield "the same operations have other results or operands", new.nodes[-1]
