"""A direct call's place on the tape: a node that can unfold into the nodes that it stands for.

There is one for each result that requires grad, so that gradients between results stay right.
An ordinary backward pass runs a precompiled graph. Anything else (`create_graph`, a changed saved
tensor, an outer capture) rebuilds the nodes that the body would have made, and runs those.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from stridewise.capture.cache import TraceCache
from stridewise.capture.direct.entry import Entry, EntryWriter
from stridewise.capture.direct.script import MISS, NotProved, listed
from stridewise.capture.direct.world import World
from stridewise.capture.journal import Journal
from stridewise.capture.recipes import Recipe
from stridewise.capture.recorder import Recorder
from stridewise.eager.autograd import history, segments
from stridewise.eager.autograd.formulas import PrimitiveBackward
from stridewise.eager.autograd.modes import is_grad_enabled
from stridewise.eager.autograd.nodes import Edge, Gradients, Node
from stridewise.eager.autograd.saved import SavedTensor, freed_error
from stridewise.eager.spec import Spec
from stridewise.eager.state import local
from stridewise.eager.tensor import Tensor

MOST_BACKWARDS = 8  # For each template: they differ in the gradient's layout and in who needs one.
MOST_PIECES = 16


class Saved(NamedTuple):
    """A saved tensor, as a view of one of the tensors that a call holds."""

    holder: int
    spec: Spec
    offset: int
    age: int  # How often the memory was written between saving and the end of the call.


class TapeTemplate:
    """Nodes that are reached only through their last, with nothing in them of any one call."""

    def __init__(self, nodes: Sequence[Node], cache: TraceCache) -> None:
        self.cache, self.name, self.result_specs = cache, nodes[-1].name(), nodes[-1].result_specs
        self.held: list[Tensor] = []  # One for each storage and counter; emptied once learned.
        self.outer: list[Edge] = []
        self.backwards: dict[tuple[bool, ...], list[Entry]] = {}
        self._holders: dict[tuple[Any, int], int] = {}
        places = {node: at for at, node in enumerate(nodes)}
        self._edges = [[self._link(edge, places) for edge in node.edges] for node in nodes]
        self._nodes = [_with_saved(node, self._describe) for node in nodes]
        for node in self._nodes:
            node.edges = ()
        self._holders.clear()

    def _link(self, edge: Edge | None, places: dict[Node, int]) -> tuple[int, int] | int | None:
        if edge is None or edge[0] in places:
            return edge and (places[edge[0]], edge[1])
        if edge not in self.outer:
            self.outer.append(edge)
        return self.outer.index(edge)

    def _describe(self, saved: SavedTensor) -> Saved:
        alias = saved.alias
        holder = self._holders.setdefault((alias._storage, id(alias._writes)), len(self.held))
        if holder == len(self.held):
            self.held.append(alias)
        offset = alias._offset - self.held[holder]._offset
        return Saved(holder, alias._spec, offset, alias._version - saved.version)

    def unfold(
        self, outer: Sequence[Edge | None], held: Sequence[Tensor], versions: Sequence[int]
    ) -> list[Node]:
        def restore(place: Saved) -> SavedTensor:
            holder = held[place.holder]
            saved = SavedTensor(holder._alias(place.spec, holder._offset + place.offset))
            saved.version = versions[place.holder] - place.age
            return saved

        nodes: list[Node] = []
        for prototype, links in zip(self._nodes, self._edges):
            node = _with_saved(prototype, restore)
            edges = [
                x if x is None else outer[x] if isinstance(x, int) else (nodes[x[0]], x[1])
                for x in links
            ]
            Node.__init__(node, edges, prototype.result_specs)
            nodes.append(node)
        return nodes


def _with_saved(node: Node, replace: Any) -> Node:
    """A copy of a node, with each saved tensor, or each description of one, replaced."""

    def replaced(value: Any) -> Any:
        return replace(value) if isinstance(value, (SavedTensor, Saved)) else value

    twin = copy.copy(node)
    if isinstance(twin, PrimitiveBackward) and twin.operands is not None:
        twin.operands = {at: replaced(value) for at, value in twin.operands.items()}
        twin.results = list(map(replaced, twin.results))
    return twin


class DirectBackward(Node):
    """The operations of one template, in one call."""

    __slots__ = ("template", "held", "versions", "recipe", "_needed")

    def __init__(
        self,
        template: TapeTemplate,
        edges: Sequence[Edge],
        held: list[Tensor],
        recipe: Recipe | None,
    ) -> None:
        super().__init__(edges, template.result_specs)
        self.template, self.recipe = template, recipe
        self.held: list[Tensor] | None = held
        self.versions = [tensor._version for tensor in held]
        self._needed: Sequence[bool] = ()

    def name(self) -> str:
        return self.template.name

    def release(self) -> None:
        # A pass that needed only some gradients would have freed only the nodes on their way.
        if self.held and all(self._needed):
            self.held = self.recipe = None

    def apply(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        held, self._needed = self.held, needed
        if held is None:
            raise freed_error(self)
        if local.state.recorder is not None:
            return self._differentiate(gradients, needed)
        is_intact = self.versions == [tensor._version for tensor in held]
        if not is_intact or is_grad_enabled() or (self.recipe is not None and not self.recipe.kept):
            with Recorder(self.template.cache):
                return self._differentiate(gradients, needed)
        stored = [tensor for tensor in held if tensor._storage.recorder is None]
        arguments = (*gradients, *stored, *(self.recipe.kept if self.recipe else ()))
        entries = self.template.backwards.setdefault(tuple(needed), [])
        for entry in entries:
            answers: Gradients = entry(arguments, None)
            if answers is not MISS:
                return answers
        return self._learn(arguments, needed, entries)

    def _learn(
        self, arguments: tuple[Tensor | None, ...], needed: Sequence[bool], entries: list[Entry]
    ) -> Gradients:
        world, journal = World(None, arguments, {}, {}), Journal()
        with Recorder(self.template.cache, journal=journal) as recorder:
            answers = self._differentiate(arguments[: len(self.result_specs)], needed)
        if len(entries) < MOST_BACKWARDS:
            try:
                entries.append(write_entry(world, journal, recorder, answers))
            except NotProved:
                return answers
        return answers

    def _differentiate(self, gradients: Gradients, needed: Sequence[bool]) -> list[Tensor | None]:
        assert self.held is not None
        nodes = self.template.unfold(self.edges, self.held, self.versions)
        wanted = {edge for edge, is_needed in zip(self.edges, needed) if is_needed}
        seeds = [((nodes[-1], at), each) for at, each in enumerate(gradients) if each is not None]
        found = segments.differentiate(nodes[::-1], seeds, wanted.__contains__)
        return [found.pop(edge, None) if edge else None for edge in self.edges]


def write_entry(world: World, journal: Journal, recorder: Recorder, result: Any) -> Entry:
    """Raises `NotProved` if the call cannot be repeated without its body."""
    writer = EntryWriter(world, journal, recorder)
    writer.write_body()
    name = writer.rebuilder.build(result)
    tracked = [tensor for tensor in writer.rebuilder.tensors if history.requires_grad(tensor)]
    if tracked:
        _write_tape(writer, tracked)
    world.script.statements.append(f"return {name}")
    return world.script.function()


def _write_tape(writer: EntryWriter, outputs: Sequence[Tensor]) -> None:
    script, rebuilder = writer.script, writer.rebuilder
    ends = [_end_of(output, writer) for output in outputs]
    nodes = segments.nodes_in_scope(ends, writer.recorder.backward_scope)
    if not all(
        segments.is_formula(each) and not (each.notes or each.result_hooks) for each in nodes
    ):
        raise NotProved("its tape holds hooks or a custom Function")
    pieces = segments.pieces(nodes, {node for node, _ in ends})
    if len(pieces) > MOST_PIECES:
        raise NotProved("too many of its results require grad")
    names = {
        history.gradient_edge(known.tensor): script.call(history.gradient_edge, known.name)
        for known in writer.world.tensors.known
    }

    def name_of(edge: Edge) -> str:
        if edge not in names:
            raise NotProved("its result depends on a leaf that it made itself")
        return names[edge]

    for piece in pieces:
        template = TapeTemplate(piece, writer.recorder.cache.backward)
        edges = listed(map(name_of, template.outer))
        held = listed(map(rebuilder.held, template.held))
        template.held, template.outer = [], []
        parts = script.constant(template), f"[{edges}]", f"[{held}]", writer.recipe
        node = script.compute(script.call(DirectBackward, *parts))
        names.update(
            {(piece[-1], at): f"({node}, {at})" for at in range(len(template.result_specs))}
        )
    for output, end in zip(outputs, ends):
        script.statements.append(
            script.call(history.set_producer, rebuilder.build(output), name_of(end))
        )


def _end_of(output: Tensor, writer: EntryWriter) -> Edge:
    edge, rebuilder = history.producer(output), writer.rebuilder
    is_alone = sum(each._storage is output._storage for each in rebuilder.tensors) == 1
    if edge is None or output._storage not in rebuilder.fresh or not is_alone:
        raise NotProved("it returns a new leaf, or views of one tensor, that require grad")
    return edge
