"""A direct call's place on the tape: a node that can unfold into the nodes that it stands for.

There is one for each result that requires grad, so that gradients between results stay right.
An ordinary backward pass runs a precompiled graph. Anything else (`create_graph`, a changed saved
tensor, an outer capture) rebuilds the nodes that the body would have made, and runs those.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from stridewise.capture.compile.cache import TraceCache
from stridewise.capture.direct import natives
from stridewise.capture.direct.guards import Guards
from stridewise.capture.direct.script import MISS, Entries, NotProved, Script, listed
from stridewise.capture.direct.writing.entry import EntryWriter
from stridewise.capture.direct.writing.functions import NO_EDGE, FunctionWriter, is_function
from stridewise.capture.dynamic.backward import SymbolicBackward
from stridewise.capture.dynamic.resizing import Resize, resized
from stridewise.capture.dynamic.shadow import Symbols
from stridewise.capture.replay.journal import Journal
from stridewise.capture.replay.reals import from_reals, real_offset
from stridewise.capture.replay.recorder import Recorder
from stridewise.capture.replay.rematerialization import Recipe
from stridewise.eager.autograd import anomaly, history, segments
from stridewise.eager.autograd.formulas import PrimitiveBackward
from stridewise.eager.autograd.modes import is_grad_enabled
from stridewise.eager.autograd.nodes import Edge, Gradients, Leaf, Node
from stridewise.eager.autograd.regions import Region
from stridewise.eager.autograd.saved import Original, Rebindings, SavedTensor, freed_error
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import local
from stridewise.eager.core.tensor import Tensor

MOST_LESSONS = 32  # For each template: they differ in the gradient's layout and in who needs one.
MOST_PIECES = 256


class Saved(NamedTuple):
    """A saved tensor, as a view of one of the tensors that a call holds."""

    holder: int
    spec: Spec
    offset: int  # From the holder, in reals.
    age: int  # How often the memory was written between saving and the end of the call.
    original: int | None  # Which of the call's originals it follows through `.data =`.


class TapeTemplate:
    """Some nodes, with nothing in them of any one call.

    Its results are those of its last node, and then the `inner` ones that other templates use.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        inner: Sequence[Edge],
        cache: TraceCache,
        name_of: Callable[[Tensor], str | None],
    ) -> None:
        self.cache, self.name = cache, nodes[-1].name()
        self.result_specs = [*nodes[-1].result_specs, *[x.result_specs[at] for x, at in inner]]
        self.held: list[Tensor] = []  # One for each storage and counter; emptied once learned.
        self.outer: list[Edge] = []
        self.originals: list[str] = []  # The saved tensors that the program can still reach.
        self.backwards: dict[tuple[bool, ...], Entries] = {}
        self.lessons = 0
        self.symbolic: SymbolicBackward | None = None  # Shared by its copies at all sizes.
        self._holders: dict[tuple[Any, int], int] = {}
        places = {node: at for at, node in enumerate(nodes)}
        self.inner = [(places[node], result) for node, result in inner]
        self._edges = [[self._link(edge, places) for edge in node.edges] for node in nodes]
        prototypes = [_with_saved(x, lambda saved: self._describe(saved, name_of)) for x in nodes]
        for node in prototypes:
            node.edges = ()
        self.prototypes: Callable[[], list[Node]] = lambda: prototypes
        self._holders.clear()
        formulas = [each for each in nodes if isinstance(each, PrimitiveBackward)]
        self.is_freed_by_a_pass = any(each.is_freed_by_a_pass() for each in formulas)
        self.is_freed_already = any(each.operands is None for each in formulas)

    def key(self) -> Hashable:
        """Equal for the templates of calls that are alike."""
        return tuple(map(_node_key, self.prototypes())), tuple(map(tuple, self._edges)), *self.inner

    def _link(self, edge: Edge | None, places: dict[Node, int]) -> tuple[int, int] | int | None:
        if edge is None or edge[0] in places:
            return edge and (places[edge[0]], edge[1])
        if edge not in self.outer:
            self.outer.append(edge)
        return self.outer.index(edge)

    def _describe(self, saved: SavedTensor, name_of: Callable[[Tensor], str | None]) -> Saved:
        alias, original = saved.current(), saved.original and saved.original()
        name = None if original is None else name_of(original)
        if name is not None and name not in self.originals:
            self.originals.append(name)
        holder = self._holders.setdefault((alias._storage, id(alias._writes)), len(self.held))
        if holder == len(self.held):
            self.held.append(alias)
        offset = real_offset(alias) - real_offset(self.held[holder])
        followed = None if name is None else self.originals.index(name)
        return Saved(holder, alias._spec, offset, alias._version - saved.version, followed)

    def unfold(self, call: DirectBackward) -> list[Node]:
        def restore(place: Saved) -> SavedTensor | None:
            if call.held is None:
                return None
            holder = call.held[place.holder]
            offset = from_reals(real_offset(holder) + place.offset, place.spec)
            saved = SavedTensor(holder._alias(place.spec, offset))
            saved.version = call.versions[place.holder] - place.age
            saved.original = None if place.original is None else call.originals[place.original]
            return saved

        nodes: list[Node] = []
        for prototype, links in zip(self.prototypes(), self._edges):
            node = _with_saved(prototype, restore)
            edges = [
                x if x is None else call.edges[x] if isinstance(x, int) else (nodes[x[0]], x[1])
                for x in links
            ]
            Node.__init__(node, edges, prototype.result_specs)
            if call.held is None:
                node.release()
            nodes.append(node)
        if isinstance(last := nodes[-1], PrimitiveBackward):
            last.stand_in = call  # A second derivative may be taken by a result, or hooked there.
        return nodes


@resized.register
def _resized_template(template: TapeTemplate, resize: Resize) -> TapeTemplate:
    twin: TapeTemplate = resize.fields(template, ["result_specs"])
    twin.prototypes, twin.backwards = resize.later(template.prototypes()), {}
    return twin


@resized.register
def _resized_node(node: Node, resize: Resize) -> Any:
    fields = ("result_specs", "specs", "attrs", "operands", "results", "region")
    return resize.fields(node, [name for name in fields if hasattr(node, name)])


@resized.register
def _resized_region(region: Region, resize: Resize) -> Any:
    return resize.fields(region, Region.__slots__)


def _node_key(node: Node) -> tuple[Any, ...]:
    if isinstance(node, PrimitiveBackward):
        operands = (node.operands or {}).values()
        saved = [x if isinstance(x, Saved) else natives.key_of(x) for x in operands]
        parts = node.primitive, *node.attrs.items(), *node.specs, *saved, *node.results
        return *node.result_specs, node.operands is None, *parts
    region = getattr(node, "region", None)
    place = region and (region.base, region.view, region.view_offset - region.base_offset)
    return *node.result_specs, type(node), place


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

    __slots__ = (
        "template", "held", "versions", "originals", "recipes", "_symbols", "_needed",
        "_rebindings",
    )  # fmt: skip

    stands_for_others = True

    def __init__(
        self,
        template: TapeTemplate,
        edges: Sequence[Edge | None],
        held: list[Tensor],
        originals: Sequence[Original],
        recipes: Sequence[Recipe],
        symbols: tuple[Any, ...] = (),
    ) -> None:
        super().__init__(edges, template.result_specs)
        self.template, self.recipes, self._symbols = template, recipes, symbols
        self.held: list[Tensor] | None = held
        self.versions = [tensor._version for tensor in held]
        self.originals, self._rebindings = originals, Rebindings.count
        self._needed: Sequence[bool] = ()

    def name(self) -> str:
        return self.template.name

    def release(self) -> None:
        # A pass that needed only some gradients would have freed only the nodes on their way.
        is_whole = all(is_needed or not edge for is_needed, edge in zip(self._needed, self.edges))
        if self.template.is_freed_by_a_pass and is_whole:
            self.held, self.recipes = None, ()

    def unfolded(self) -> Sequence[Node]:
        """Hooks must see the last operation, and a failing pass must reach the same leaves."""
        is_sound = self.held is not None and not self.template.is_freed_already
        is_watched = self.notes is not None or anomaly.Settings.enabled
        if is_sound and self._has_its_versions() and not is_watched:
            return ()
        nodes, self._needed = self.template.unfold(self), ()
        nodes[-1].notes = self.notes
        # They come just before this node, which later passes meet again. So do the leaves that the
        # call itself put on the tape, and each moves up to just before its first use.
        leaves = {edge[0].tick: edge[0] for edge in self.edges if edge and type(edge[0]) is Leaf}
        ticks = itertools.takewhile(leaves.__contains__, itertools.count(self.tick - 1, -1))
        moved = [tick for tick in leaves if tick > self.tick - 1]  # By an earlier pass.
        new, order = {leaves[tick] for tick in [*ticks, *moved]}, dict[Node, None]()
        for node in nodes:
            order |= dict.fromkeys([*[x[0] for x in node.edges if x and x[0] in new], node])
        for at, node in enumerate(order, 1):
            node.tick = self.tick - 1 + at / (len(order) + 1)
        return nodes

    def inner_results(self, unfolded: Sequence[Node]) -> Sequence[Edge]:
        return [(unfolded[at], result) for at, result in self.template.inner]

    def _has_its_versions(self) -> bool:
        return self.versions == [tensor._version for tensor in self.held or ()]

    def apply(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        held, self._needed = self.held, needed
        if held is None:
            raise freed_error(self)
        if local.state.recorder is not None:
            return self.differentiate(gradients, needed)
        is_intact = self._rebindings == Rebindings.count and self._has_its_versions()
        if not is_intact or is_grad_enabled() or not all(each.kept for each in self.recipes):
            with Recorder(self.template.cache):
                return self.differentiate(gradients, needed)
        arguments, key, symbolic = self.arguments(gradients), tuple(needed), self.template.symbolic
        backwards = self.template.backwards
        entries = backwards.get(key) or backwards.setdefault(key, Entries())
        general = symbolic.entries.get(key) if symbolic else None
        for candidates, symbols in ((general, self._symbols), (entries, None)):
            for entry in candidates.in_use if candidates else ():
                answers: Gradients = entry(arguments, symbols)
                if answers is not MISS:
                    return answers
        return self._learn(arguments, needed, entries)

    def arguments(self, gradients: Gradients) -> tuple[Tensor | None, ...]:
        """All that a backward pass reads."""
        stored = [tensor for tensor in self.held or () if tensor._storage.recorder is None]
        return *gradients, *stored, *[each for recipe in self.recipes for each in recipe.kept]

    def _learn(
        self, arguments: tuple[Tensor | None, ...], needed: Sequence[bool], entries: Entries
    ) -> Gradients:
        guards, journal = None, Journal()
        self.template.lessons += 1
        with contextlib.suppress(NotProved):
            guards = Guards(arguments, {}) if self.template.lessons <= MOST_LESSONS else None
        gradients = arguments[: len(self.result_specs)]
        with Recorder(self.template.cache, journal=journal) as recorder:
            answers = self.differentiate(gradients, needed)
        if self.template.symbolic is not None:
            self.template.symbolic.learn(gradients, needed, self._symbols, recorder, write_entry)
        with contextlib.suppress(NotProved):
            if guards is not None:
                entries.offer(write_entry(guards, recorder, answers))
        return answers

    def differentiate(self, gradients: Gradients, needed: Sequence[bool]) -> list[Tensor | None]:
        nodes = self.template.unfold(self)
        wanted = {edge for edge, is_needed in zip(self.edges, needed) if is_needed}
        results = [(nodes[-1], at) for at in range(len(nodes[-1].result_specs))]
        pairs = zip([*results, *self.inner_results(nodes)], gradients)
        seeds = [(edge, each) for edge, each in pairs if each is not None]
        found = segments.differentiate(nodes[::-1], seeds, wanted.__contains__)
        return [found.pop(edge, None) if edge else None for edge in self.edges]


def write_entry(guards: Guards, recorder: Recorder, result: Any) -> Script:
    """Raises `NotProved` if the call cannot be repeated without its body."""
    writer = EntryWriter(guards, recorder)
    writer.write_body()
    name, assignments = writer.rebuilder.build(result), writer.assignments()
    if any(map(history.requires_grad, writer.rebuilder.tensors)):
        _write_tape(writer)
    guards.script.statements += [*assignments, f"return {name}"]
    if writer.symbols is not None:
        writer.symbols.finish()
    return guards.script


class _Tape(NamedTuple):
    outputs: dict[int, tuple[Tensor, Edge]]  # By the identity of the tensor.
    functions: dict[Node, FunctionWriter]
    nodes: list[Node]  # Newest first.

    @property
    def ends(self) -> set[Node]:
        """Each ends a piece. So a custom Function, with all that leads to it, is one by itself."""
        edges = [edge for each in self.functions.values() for edge in each.edges]
        edges += [edge for _, edge in self.outputs.values()]
        return {*self.functions, *[node for node, _ in edges]}


def _find_tape(writer: EntryWriter) -> _Tape:
    """All the nodes that outlast the call. A context may hold tensors that lead to more."""
    tape, rebuilder = _Tape({}, {}, []), writer.rebuilder
    while True:
        tracked = filter(history.requires_grad, rebuilder.tensors)
        tape.outputs.update({id(each): (each, _end_of(each, writer)) for each in tracked})
        edges = [(node, 0) for node in tape.ends]
        tape.nodes[:] = segments.nodes_in_scope(edges, writer.recorder.backward_scope)
        if any(node.notes or node.result_hooks for node in tape.nodes):
            raise NotProved("its tape holds hooks")
        new = [x for x in tape.nodes if not (segments.is_formula(x) or x in tape.functions)]
        if not new:
            return tape
        if writer.symbols is not None or not all(map(is_function, new)):
            raise NotProved("its tape holds hooks, a checkpoint, or a node that has been freed")
        tape.functions.update({x: FunctionWriter(x, rebuilder) for x in new})  # type: ignore[arg-type]


def _write_tape(writer: EntryWriter) -> None:
    script, rebuilder, tape = writer.script, writer.rebuilder, _find_tape(writer)
    nodes, pieces = tape.nodes, segments.pieces(tape.nodes, tape.ends)
    if len(pieces) > MOST_PIECES:
        raise NotProved("too many of its results require grad")
    names = {
        history.gradient_edge(known.tensor): script.call(history.gradient_edge, known.name)
        for known in writer.guards.tensors.known.values()
    }

    def name_of(edge: Edge) -> str:
        if edge in names:
            return names[edge]
        if not _is_unobserved_leaf(edge[0]):
            raise NotProved("its result depends on a tape that no guard leads to")
        return NO_EDGE  # The call made it and has dropped it, so no one can see its gradient.

    homes = {node: at for at, piece in enumerate(pieces) for node in piece}
    crossing = [x for node in nodes for x in node.edges if x and homes.get(x[0]) != homes[node]]

    for at, piece in enumerate(pieces):
        inner = [
            *dict.fromkeys(x for x in crossing if homes.get(x[0]) == at and x[0] is not piece[-1])
        ]
        if function := tape.functions.get(piece[-1]):
            assert len(piece) == 1
            scope = writer.recorder.backward_scope
            node = function.write(name_of, script.constant(scope, ("scope", writer.recorder.cache)))
        else:
            node = _write_piece(writer, piece, inner, name_of, at)
        results = [(piece[-1], result) for result in range(len(piece[-1].result_specs))] + inner
        names |= {edge: f"({node}, {result})" for result, edge in enumerate(results)}
    for output, end in tape.outputs.values():
        script.statements.append(
            script.call(history.set_producer, rebuilder.build_own(output), name_of(end))
        )


def _write_piece(
    writer: EntryWriter,
    piece: Sequence[Node],
    inner: Sequence[Edge],
    name_of: Callable[[Edge], str],
    number: int,
) -> str:
    script, rebuilder = writer.script, writer.rebuilder
    template = TapeTemplate(piece, inner, writer.recorder.cache.backward, rebuilder.name_of)
    edges = listed(map(name_of, template.outer))
    held = listed(map(rebuilder.held, template.held))
    originals = listed(script.call(weakref.ref, name) for name in template.originals)
    parts = [
        f"[{edges}]",
        f"[{held}]",
        f"({originals})",
        f"({listed(writer.launches.recipes)})",
    ]
    if writer.symbols is not None:
        template.symbolic = _symbolic_backward(template, writer.symbols)
        parts.append(f"({writer.symbols.assumptions.input_names})")
    template.held, template.outer = [], []
    constant = script.sized(template, (number, template.key()))
    return script.compute(script.call(DirectBackward, constant, *parts))


def _symbolic_backward(template: TapeTemplate, symbols: Symbols) -> SymbolicBackward:
    own, originals = copy.copy(template), [lambda: None] * len(template.originals)
    twin = DirectBackward(own, template.outer, template.held, originals, symbols.recorder.recipes)
    return SymbolicBackward(twin, symbols.assumptions)


def _is_unobserved_leaf(node: Node) -> bool:
    if type(node) is not Leaf or node.notes:
        return False
    record = history.history_of(node.variable)
    return not (record.hooks or record.after_accumulation)


def _end_of(output: Tensor, writer: EntryWriter) -> Edge:
    edge, rebuilder = history.producer(output), writer.rebuilder
    is_alone = sum(each._storage is output._storage for each in rebuilder.tensors) == 1
    if edge is None or output._storage not in rebuilder.fresh or not is_alone:
        raise NotProved("it returns a new leaf, or views of one tensor, that require grad")
    return edge
