"""Where a graph can be cut at no cost in fusion.

What crosses a cut goes through memory, so only *anchors* may: the nodes that would get a buffer
anyway. Every other node is computed by each piece that needs it, as it would be by each loop.

Nothing fuses into the front of a product. So each anchor joins the latest product that it depends
on, whose epilogue it may become, and a cut can come before the next product. Between products, one
can come where the loops on either side have nothing in common, as between an optimizer's updates.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from stridewise.eager.ops.neural.attention import LEAST_QUERIES
from stridewise.ir.graph import Graph, Node
from stridewise.ir.ops import Kind
from stridewise.ir.symbolic import hint
from stridewise.passes.graph.reductions import TINY
from stridewise.passes.loops.bufferization import (
    also_stored,
    is_packed_lookup,
    looked_up_by,
    typical_numel,
)
from stridewise.passes.loops.fusion import MOST_STAGES
from stridewise.passes.loops.recompute import LARGE_BYTES, Recipe, recipe_for

Bond = tuple[Node, Node]  # No cut may come between these two anchors.


class Anchor(NamedTuple):
    """A node that is stored, and how it is computed."""

    node: Node
    inlined: list[Node]  # Itself too.
    reads: list[Node]  # Anchors, and the graph's inputs.


def stretches(graph: Graph) -> list[list[Anchor]]:
    """The anchors of a graph with no dead nodes, in a valid order, cut wherever they may be."""
    scores = {_scores_kind(node.inputs[0]) for node in graph.nodes if _may_be_attention(node)}
    masks = [
        x for node in graph.nodes if scores and _scores_kind(node) in scores for x in node.inputs
    ]
    roots, needed, shared = _stored(graph, masks)
    anchors, finals = _anchors(graph, roots, shared), _final_versions(graph)
    segments = _segments(anchors, finals)
    if recomputed := _worth_recomputing(anchors, segments, needed):
        anchors = _anchors(graph, roots, shared - recomputed)
        segments = _segments(anchors, finals)
    anchors.sort(key=lambda each: segments[each.node])
    places = {each.node: at for at, each in enumerate(anchors)}
    reach = list(range(len(anchors)))
    for first, second in itertools.chain(
        _by_fusion(anchors, segments),
        _by_writes(anchors, finals),
        _by_scores(anchors, scores),
    ):
        if first in places:  # An input is everywhere.
            reach[places[first]] = max(reach[places[first]], places[second])
    ends = [at + 1 for at, last in enumerate(itertools.accumulate(reach, max)) if last == at]
    return [anchors[start:end] for start, end in itertools.pairwise([0, *ends])]


def _stored(graph: Graph, masks: list[Node]) -> tuple[set[Node], set[Node], set[Node]]:
    """The results, all that must be in memory, and all that pieces may read from there."""
    roots = {*graph.results(), *graph.versions_of_inputs()}
    stored, constant, known = set(roots), set[Node](), set[Node]()
    for node in graph.nodes:
        if node.operation.is_in_memory or is_packed_lookup(node):
            stored.add(node)
        elif known.issuperset(node.inputs):
            known.add(node)
            if node.op != "iota" and constant.issuperset(node.inputs):
                constant.add(node)
        for operand in node.inputs if node.is_call else ():
            while operand.operation.is_view or _repeats(operand):
                operand = operand.inputs[0]
            if not operand.is_packed:  # A product must have its decoder in its own piece.
                stored.add(operand)
        stored.update(looked_up_by(node))
        if node.operation.kind is Kind.DECODE:
            stored.update(node.inputs)
    # Each piece must see these for itself: to fold them, and to prove that a mask is causal.
    copied = constant.union(graph.behind(known.intersection(masks)) if masks else ())
    return roots, stored, also_stored(graph, stored) - copied


def _repeats(node: Node) -> bool:
    """Whether it is a copy of a broadcast, which a product may be able to do without."""
    return node.is_copy and typical_numel(node.shape) > typical_numel(node.origin.shape)


def _anchors(graph: Graph, roots: set[Node], shared: set[Node]) -> list[Anchor]:
    chosen = (shared | roots).difference(graph.inputs)
    return [_anchor(node, shared) for node in graph.nodes if node in chosen]


def _anchor(node: Node, shared: set[Node]) -> Anchor:
    anchor, seen = Anchor(node, [node], []), set[Node]()
    for each in anchor.inlined:  # It grows on the way.
        for operand in each.inputs:
            if operand not in seen:
                seen.add(operand)
                (anchor.reads if operand in shared else anchor.inlined).append(operand)
    return anchor


def _final_versions(graph: Graph) -> dict[Node, Node]:
    """For a written input and each value on the way, the value that it ends up with."""
    finals = {}
    for final in graph.writes.values():
        version = final
        while version.inputs:
            finals[version := version.inputs[0]] = final
    return finals


def _segments(anchors: list[Anchor], finals: dict[Node, Node]) -> dict[Node, int]:
    """Which product each anchor goes with. One that depends on none waits for its first reader."""
    segments: dict[Node, int] = {}
    written_after: dict[Node, int] = {}
    not_before: dict[Node, int] = {}  # A write waits for the loops that read what it replaces.
    count = 0
    for node, _, reads in anchors:
        if _starts_a_kernel(node):
            segments[node] = count = count + 1
        elif earlier := [segments[each] for each in reads if each in segments]:
            segments[node] = segment = max(*earlier, not_before.get(node, 0))
            for final in filter(None, map(finals.get, reads)):
                not_before[final] = max(segment, not_before.get(final, 0))
        written_after[node] = count
    waiting = [each for each in anchors if each.node not in segments]
    first_read: dict[Node, int] = {}
    for node, _, reads in reversed(anchors):
        segment = segments.setdefault(node, first_read.get(node, written_after[node]))
        first_read.update({each: min(segment, first_read.get(each, segment)) for each in reads})
    for node, _, reads in waiting:  # Unless it can share a loop with what it is computed from.
        numel, computed = typical_numel(node.shape), [each for each in reads if each in segments]
        if any(typical_numel(each.shape) == numel > 1 for each in computed):
            segments[node] = max(segments[each] for each in computed)
    return segments


def _worth_recomputing(
    anchors: list[Anchor], segments: dict[Node, int], needed: set[Node]
) -> set[Node]:
    """What `recompute` would choose, if it could see the readers in other pieces."""
    elsewhere = collections.Counter(
        x for node, _, reads in anchors for x in reads if segments.get(x) != segments[node]
    )
    recipes, chosen = dict[Node, Recipe[Node]](), set[Node]()
    for node, inlined, reads in anchors:
        if node not in needed and _is_large(node):
            cost = 1 + len(reads) + sum(each.operation.cost for each in inlined)
            recipe = recipe_for(node, cost, set(filter(_is_large, reads)), recipes)
            if recipe.pays(elsewhere[node]):
                recipes[node] = recipe
                chosen |= recipe.nodes if elsewhere[node] else set()
    return chosen


def _is_large(node: Node) -> bool:
    return typical_numel(node.shape) * node.dtype.itemsize >= LARGE_BYTES


def _starts_a_kernel(node: Node) -> bool:
    """A product with a tiny sum, or of two vectors, becomes an ordinary loop instead."""
    if not node.is_call or node.callee != "matmul":
        return node.is_call or node.operation.kind is Kind.SEGMENTED
    a, b = node.inputs
    return hint(a.shape[-1]) > TINY and (a.shape[-2], b.shape[-1]) != (1, 1)


def _by_fusion(anchors: list[Anchor], segments: dict[Node, int]) -> Iterator[Bond]:
    """Loops may fuse if one reads what the other wrote or read. A number is not worth sharing."""
    touched: dict[Node, int] = {}
    for at, (node, _, reads) in enumerate(anchors):
        for read in reads:
            if (last := touched.pop(read, None)) is not None:
                other = anchors[last].node
                if segments[other] == segments[node] and (other is read or at - last < MOST_STAGES):
                    yield other, node
            if read.is_call or typical_numel(read.shape) > 1:
                touched[read] = at
        touched[node] = at


def _by_writes(anchors: list[Anchor], finals: dict[Node, Node]) -> Iterator[Bond]:
    """A call stays with its results, and a write with its target, which would have to be copied.

    Once a piece has written an input, no later one can read what that held before.
    """
    for node, inlined, reads in anchors:
        yield from ((finals[read], node) for read in reads if read in finals)
        for each in inlined:
            if each.op == "result" or each.operation.kind is Kind.WRITE:
                yield each.inputs[0], node


def _by_scores(anchors: list[Anchor], kinds: set[object]) -> Iterator[Bond]:
    """Attention that is written by hand is recognised only in one piece with its gradients."""
    for node, _, reads in anchors if kinds else ():
        yield from ((read, node) for read in reads if _scores_kind(read) in kinds)


def _may_be_attention(node: Node) -> bool:
    """Patterns match only simplified graphs, but every spelling takes the greatest of each row."""
    if node.op != "amax" or len(node.shape) < 2 or node.attrs["dims"] != (len(node.shape) - 1,):
        return False
    return min(map(hint, node.inputs[0].shape[-2:])) >= LEAST_QUERIES


def _scores_kind(node: Node) -> object:
    """The same for scores that are transposed, or have their heads and samples merged."""
    return frozenset(node.shape[-2:]), typical_numel(node.shape)
