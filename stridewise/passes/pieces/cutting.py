"""Cut a graph into pieces, if enough of them are equal for that to save time."""

from __future__ import annotations

import collections
from typing import NamedTuple

from stridewise.ir.graph import Graph, Node
from stridewise.passes.graph.dead_nodes import remove_dead_nodes
from stridewise.passes.graph.products import CONVOLUTIONS
from stridewise.passes.pieces.places import stretches
from stridewise.passes.pieces.structure import Excerpt, Structures

LONG = 400  # Nodes. A shorter graph goes through the passes in less time than LLVM takes.
MOST_DISTINCT = 0.7  # A graph stays whole if its distinct pieces have more of its nodes.


class Piece(NamedTuple):
    """A graph's *values* are its inputs, and then the outputs of each piece in turn."""

    excerpt: Excerpt
    kind: int  # Pieces of one kind have one structure.
    takes: list[int]  # The value that each of its inputs is.


class Cut(NamedTuple):
    pieces: list[Piece]
    returns: list[int]  # The value that each of the graph's outputs is.


def cut(graph: Graph) -> Cut | None:
    """None for a graph that is better compiled whole."""
    # Convolutions choose the layouts of what follows them, and a cut would put those back.
    if len(graph.nodes) < LONG or any(node.callee in CONVOLUTIONS for node in graph.nodes):
        return None
    found = _cut_everywhere(remove_dead_nodes(graph))
    sizes = {piece.kind: len(piece.excerpt.nodes) for piece in found.pieces}
    return found if sizes and sum(sizes.values()) <= MOST_DISTINCT * len(graph.nodes) else None


def _cut_everywhere(graph: Graph) -> Cut:
    runs, places = stretches(graph), {node: at for at, node in enumerate(graph.nodes)}
    home = {anchor.node: number for number, run in enumerate(runs) for anchor in run}
    wanted = {x for at, run in enumerate(runs) for a in run for x in a.reads if home.get(x) != at}
    returned = collections.defaultdict(list)  # An input is copied before anything can write to it.
    for position, (node, _) in enumerate(graph.outputs):
        returned[home.get(node, 0)].append(position)
    targets = {final: target for target, final in graph.writes.items()}
    values = {node: at for at, node in enumerate(graph.inputs)}
    values |= {final: values[target] for final, target in targets.items()}
    result, count = Cut([], [0] * len(graph.outputs)), len(graph.inputs)
    structures, kinds = Structures(), dict[object, int]()
    for number, run in enumerate(runs):
        anchors, positions = [anchor.node for anchor in run], returned[number]
        outputs = [graph.outputs[position] for position in positions]
        passed = [x for x in anchors if x in wanted and x not in targets]
        outputs += [(x, x.order) for x in passed if (x, x.order) not in outputs]
        for at, (node, order) in enumerate(outputs, count):
            if order == node.order:
                values.setdefault(node, at)
        for at, position in enumerate(positions, count):
            result.returns[position] = at
        count += len(outputs)
        nodes = sorted({node for anchor in run for node in anchor.inlined}, key=places.__getitem__)
        writes = {targets[node]: node for node in anchors if node in targets}
        excerpt = Excerpt(_inputs(nodes, [node for node, _ in outputs]), nodes, outputs, writes)
        kind = kinds.setdefault(structures.of(excerpt), len(kinds))
        result.pieces.append(Piece(excerpt, kind, [values[node] for node in excerpt.inputs]))
    return result


def _inputs(nodes: list[Node], outputs: list[Node]) -> list[Node]:
    inside = set(nodes)
    used = dict.fromkeys([*[each for node in nodes for each in node.inputs], *outputs])
    return [node for node in used if node not in inside]
