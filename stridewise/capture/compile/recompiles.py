"""Why a graph could not use the code of an earlier one."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stridewise.capture.events import Recompile
from stridewise.capture.replay.steps import Step
from stridewise.eager.capturing.reasons import Reason
from stridewise.eager.capturing.source import user_line
from stridewise.ir.graph import Graph, Node

# These come and go with sizes and dtypes, so they are never the cause themselves.
INCIDENTAL = ("input", "constant", "convert", "as_strided", "result")
REMEDIES = {
    "a scalar": "it is a parameter from now on; a 0-d tensor would be one from the start",
    "a size": "dynamic=True shares code at once, though 0, 1 and far larger sizes get theirs",
    "a dtype": "convert the arguments to one dtype before the call",
    "a layout": "pass tensors with the same strides, for example with .contiguous()",
    "an operation": "each path through the Python compiles once; torch.where would join them",
}


def changed_scalar(steps: Iterable[Step], position: int, old: Any, new: Any) -> Recompile:
    """The number at a position in a trace is no longer what was built in."""
    user = next(s for s in steps if 0 <= position - s.numbers_before < s.count_numbers())
    return Recompile(_changed("a scalar", old, new), user.source)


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


def _differences(old: Graph, new: Graph, is_static: bool) -> Iterator[tuple[Reason, Node]]:
    inputs = list(zip(old.inputs, new.inputs)) if len(old.inputs) == len(new.inputs) else []
    for before, after in inputs:
        if before.dtype is not after.dtype and before.source == after.source:
            yield _changed("a dtype", before.dtype.name, after.dtype.name), after
    for was, now in itertools.zip_longest(_operations(old), _operations(new)):
        if _name(was) != _name(now):
            yield _changed("an operation", _name(was), _name(now)), now or was
    for before, after in (*inputs, *zip(_operations(old), _operations(new))):
        if before.shape != after.shape and is_static:
            reason = _changed("a size", before.shape, f"{after.shape}, with dynamic=False")
            yield Reason(reason, "leave that option out, or pad the inputs to a few sizes"), after
        elif before.shape != after.shape:
            yield _changed("a size", before.shape, after.shape), after
        elif before.dtype is not after.dtype:
            yield _changed("a dtype", before.dtype.name, after.dtype.name), after
        elif before.order != after.order:
            yield _changed("a layout", f"dimension order {before.order}", after.order), after
    for before, after in zip(old.nodes, new.nodes):
        if before.op != after.op or after.callee or repr(before.attrs) == repr(after.attrs):
            continue
        if "value" in after.attrs:
            yield _changed("a scalar", before.number, after.number), after
        elif "strides" in after.attrs:
            remedy = "where it lies is a parameter from now on"
            yield Reason("a view changed its strides or its offset", remedy), after
        else:
            text = f"an operation changed its arguments from {before.attrs} to {after.attrs}"
            yield Reason(text, REMEDIES["an operation"]), after
    remedy = "each set of tensors that outlive the graph compiles once"
    yield Reason("the same operations have other results or operands", remedy), new.nodes[-1]


def _changed(what: str, old: object, new: object) -> Reason:
    return Reason(f"{what} changed from {old} to {new}", REMEDIES[what])
