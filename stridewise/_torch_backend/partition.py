"""Dividing a graph between regions, which we compile, and nodes that PyTorch runs.

Views and arithmetic on sizes cost nothing, so they are *shared*: each side works out those that it
needs. Only whole, dense tensors leave a region, and what aliases them is PyTorch's own view.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable

import torch
from torch import fx

from stridewise._torch_backend import support
from stridewise._torch_backend.fallbacks import Report, Unsupported, left_to_pytorch
from stridewise._torch_backend.regions import Region
from stridewise._torch_backend.tracing import is_call, is_view

aten = torch.ops.aten


def with_regions(module: fx.GraphModule, report: Report) -> fx.GraphModule:
    """The same computation, in which each region is one call."""
    for node in list(module.graph.nodes):
        if node.target is aten.copy_.default:
            node.replace_all_uses_with(node.args[0])
        elif node.target is aten._assert_tensor_metadata.default:  # It held when it was traced.
            module.graph.erase_node(node)
    partition = Partition(module.graph, report)
    outer, copies = fx.Graph(), dict[fx.Node, fx.Node]()

    def in_outer(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = outer.node_copy(node, in_outer)
        return copies[node]

    for step in partition.steps:
        if isinstance(step, fx.Node):
            in_outer(step)
            continue
        results = [node for node in step if node in partition.escaping]
        graph, arguments = _extracted(step, results, partition.shared)
        call = outer.call_function(_callable(Region(graph, report)), (*map(in_outer, arguments),))
        for position, node in enumerate(results):
            copies[node] = outer.call_function(operator.getitem, (call, position))
    return fx.GraphModule(module, outer)


class Partition:
    """`steps` are in order: each is a node for PyTorch, or the list of a region's nodes."""

    def __init__(self, graph: fx.Graph, report: Report) -> None:
        self.steps: list[fx.Node | list[fx.Node]] = []
        self.shared: dict[fx.Node, set[fx.Node]] = {}  # With the nodes that they are taken from.
        self.escaping: set[fx.Node] = set()  # Those that are used outside their own step.
        self._report = report
        self._open: dict[fx.Node, bool] = {}  # The last region, and what is costly to compute.
        self._writes = False
        self._aliased: set[fx.Node] = set()  # By views that only PyTorch can take.
        for node in graph.nodes:
            if not _is_item(node):
                self._place(node)

    def _place(self, node: fx.Node) -> None:
        family = [node, *filter(_is_item, node.users)]
        sources = self._sources(node.all_input_nodes)
        try:
            checked = self._checked_operands(node)
        except Unsupported as refusal:
            self._leave_to_pytorch(family, sources, str(refusal))
            return
        if is_view(node) or support.is_number(node) or node.target is aten.empty.memory_format:
            self.shared.update(dict.fromkeys(family, sources))
            return
        # An index is checked before its region runs. If it is cheap, it is computed twice for that.
        if any(self._open.get(each) for each in self._sources(checked)):
            self._close()
        is_write = node.target is aten.copy_.default
        if is_write and node.args[0] in self._aliased:
            self._close()  # The region could read the old values by another name.
        self.escaping |= sources - self._open.keys()
        is_costly = _has_floats(node) or any(self._open.get(each) for each in sources)
        self._open.update(dict.fromkeys(family, is_costly))
        self._writes |= is_write

    def _checked_operands(self, node: fx.Node) -> list[fx.Node]:
        if not is_call(node):
            raise Unsupported("it is no operator")
        return [] if support.is_arithmetic(node) else support.probe(node)

    def _leave_to_pytorch(self, family: list[fx.Node], sources: set[fx.Node], reason: str) -> None:
        """It runs before the open region, unless the order between them matters."""
        node = family[0]
        is_pure = node.op in ("placeholder", "get_attr") or (
            isinstance(node.target, torch._ops.OpOverload) and not node.target._schema.is_mutable
        )
        if self._writes or not is_pure or not sources.isdisjoint(self._open):
            self._close()
        self.steps += family
        self.escaping |= sources
        if is_view(node):
            self._aliased |= sources
        if is_call(node) and not _is_about_numbers(node):
            self._report(left_to_pytorch(node, reason))

    def _sources(self, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        return {source for node in nodes for source in self.shared.get(node, (node,))}

    def _close(self) -> None:
        if self._open:
            self.steps.append(list(self._open))
        self._open, self._writes = {}, False


def _is_item(node: fx.Node) -> bool:
    """One of several results. It goes where its operator goes."""
    return node.target is operator.getitem


def _is_about_numbers(node: fx.Node) -> bool:
    """As an assertion on sizes is."""
    gives_nothing = node.meta.get("val") is None
    return gives_nothing and all(map(support.is_number, node.all_input_nodes))


def _has_floats(node: fx.Node) -> bool:
    values = [each.meta.get("val") for each in node.all_input_nodes]
    return any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in values)


def _extracted(
    members: list[fx.Node], results: list[fx.Node], shared: dict[fx.Node, set[fx.Node]]
) -> tuple[fx.Graph, list[fx.Node]]:
    """A region as a graph of its own, and the nodes that it takes: tensors, and then numbers."""
    sources = {
        source: None
        for member in members
        for node in member.all_input_nodes
        for source in sorted(shared.get(node, (node,)))
    }
    inside = set(members)
    arguments = sorted((node for node in sources if node not in inside), key=support.is_number)
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in arguments}
    for node, placeholder in copies.items():
        placeholder.meta = node.meta

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    for node in members:
        copy_of(node)
    graph.output([copies[node] for node in results])
    return graph, arguments


def _callable(region: Region) -> Callable[..., object]:
    """A graph can only call what has a name."""

    def stridewise_region(*arguments: object) -> object:
        return region(arguments)

    return stridewise_region
