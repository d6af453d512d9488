"""Decide which writes happen in place, and give every result memory of its own.

An `update` that stays one is fused: its readers choose between the old and the new value, which
is how `cat`, padding and slice assignment cost nothing. One that becomes a `store` touches only
its own elements, which is how writing a row of a cache costs a row.
"""

from __future__ import annotations

import collections

from stridewise.ir import index_maps
from stridewise.ir.graph import Graph, Node, rewrite
from stridewise.ir.index_maps import Order
from stridewise.ir.ops import Kind
from stridewise.passes.graph.dead_nodes import remove_dead_nodes
from stridewise.passes.graph.simplify import simplify_view
from stridewise.passes.loops.bufferization import read_by

MOST_FUSED_WRITES = 8  # Each one adds a test to every element.
MOST_FIELDS = 16  # A last dimension up to this size is a record, such as a complex number.


def drop_overwritten(graph: Graph) -> Graph:
    """Skip an update whose every element the next one overwrites."""
    uses = graph.uses()

    def rule(new: Graph, node: Node, inputs: list[Node]) -> Node | None:
        if inputs[0].op != "update" or uses[node.inputs[0]] > 1:
            return None
        earlier, value = inputs
        if (earlier.attrs["map"], earlier.viewed) != (node.attrs["map"], value.shape):
            return None
        return new.rebuilt(node, [earlier.inputs[0], value])

    return remove_dead_nodes(rewrite(graph, {"update": rule}))


def write_in_place(graph: Graph) -> Graph:
    """Afterwards, no node uses a value whose memory a `store` or `scatter` has taken over."""
    versions = graph.versions_of_inputs()
    outputs = {node for node, _ in graph.outputs}
    last_user = {used: node for node in graph.nodes for used in node.inputs}
    first_target: dict[Node, Node] = {}
    first_write: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.operation.kind is Kind.WRITE:
            first_target[node] = first_target.get(node.inputs[0], node.inputs[0])
            first_write[node] = first_write.get(node.inputs[0], node)
    # Chains are told apart by their first writes, since all that start empty may share a target.
    chain_lengths = collections.Counter(first_write.values())
    # What a product reads or writes is in memory anyway, so it may as well go to its place there.
    products = [node for node in graph.nodes if node.operation.kind is Kind.PRODUCT]
    factors = {factor for product in products for factor in read_by(product)}
    factors |= {
        x for node in graph.nodes if node.operation.kind is Kind.DECODE for x in node.inputs
    }
    padding = {first_target[node] for node in factors if node in first_target}
    records = {first_write[node] for node in _in_memory(graph) if _fills_a_record(node)}
    rescued: dict[Node, Node] = {}  # Overwritten values, and the copies that stand in for them.

    def rule(new: Graph, node: Node, inputs: list[Node]) -> Node | None:
        inputs = [rescued.get(each, each) for each in inputs]
        if node.operation.kind is Kind.DECODE:
            inputs = [_row_major(new, each) for each in inputs]
        if node.operation.kind is not Kind.WRITE:
            return new.rebuilt(node, inputs)
        old, target = node.inputs[0], inputs[0]
        is_needed_later = last_user[old] is not node or old in outputs
        if node in versions:
            if is_needed_later:
                rescued[target] = _copy(new, target, node.order)
        else:
            is_ours = old not in versions and not old.operation.is_borrowed
            is_free = is_ours and not is_needed_later and old.order == node.order
            is_in_memory = is_free and (target.call is not None or target.operation.is_in_place)
            is_long = chain_lengths[first_write[node]] > MOST_FUSED_WRITES
            is_by_product = old in padding or node.inputs[1].origin.operation.kind is Kind.PRODUCT
            is_in_memory |= is_by_product and old.is_constant
            is_in_memory |= first_write[node] in records
            if _is_box(node) and not is_in_memory and not is_long:
                return new.rebuilt(node, inputs)
            if not is_free:
                target = _copy(new, target, node.order)
        op = node.op if node.operation.is_in_place else "store"
        return new.like(node, op, [target, *inputs[1:]], unique=True, **node.attrs)

    result = rewrite(graph, rule)
    result.outputs = [(rescued.get(node, node), order) for node, order in result.outputs]
    _separate_outputs(result)
    return remove_dead_nodes(result)


def stored_twice(graph: Graph) -> dict[Node, Node]:
    """The values that go into a part of some memory, and are used again while they are there."""
    stores = [node for node in graph.nodes if node.op == "store"]
    if not stores:
        return {}
    users, results = collections.defaultdict(list), set(graph.results())
    deadlines: dict[Node, int] = {}
    for at, node in enumerate(graph.nodes):
        for used in node.inputs:
            users[used].append((at, node))
        if node.operation.is_in_place:
            deadlines[node.inputs[0]] = at
    found = {}
    for store in stores:
        value = store.inputs[1]
        (_, first), *later = users[value]
        is_computed = value.operation.kind is Kind.ELEMENTWISE and value not in results
        is_part = len(store.inputs) == 2 and value.numel != store.numel and _is_box(store)
        if is_computed and is_part and first is store and later:
            deadline = deadlines.get(store, len(graph.nodes))
            if all(at < deadline and _reads_in_a_loop(user) for at, user in later):
                found[value] = store
    return found


def read_back(graph: Graph) -> Graph:
    """Read such values where they were written, so that they need no memory of their own."""
    stores, views = stored_twice(graph), dict[Node, Node]()

    def rule(new: Graph, node: Node, inputs: list[Node]) -> Node | None:
        inputs = [views.get(old, each) for old, each in zip(node.inputs, inputs)]
        if node.operation.is_view and node.inputs[0] in views:
            return simplify_view(new, node, inputs)
        if node.operation.kind is Kind.DECODE:  # A view now has the layout of that memory.
            inputs = [_row_major(new, each) for each in inputs]
        rebuilt = new.like(node, node.op, inputs, unique=True, **node.attrs)  # Copies stay apart.
        if node.operation.is_in_place and stores.get(value := node.inputs[1]) is node:
            views[value] = new.view(rebuilt, value.shape, node.attrs["map"])
        return rebuilt

    return remove_dead_nodes(rewrite(graph, rule))


def _reads_in_a_loop(node: Node) -> bool:
    return node.operation.is_view or node.operation.kind is Kind.ELEMENTWISE


def _in_memory(graph: Graph) -> set[Node]:
    """What results and the operands of calls are views or copies of."""
    found = {node for node, _ in graph.outputs}
    for node in reversed(graph.nodes):
        if node.is_call or (node in found and (node.operation.is_view or node.is_copy)):
            found.update(node.inputs)
    return found


def _fills_a_record(node: Node) -> bool:
    """Whether it is made a field at a time. As stores, those share a loop with their values."""
    fields = node.shape[node.order[-1]] if _is_update(node) and node.order else None
    if not isinstance(fields, int) or fields > MOST_FIELDS:
        return False
    while _is_update(node) and isinstance(node.attrs["map"][node.order[-1]], int):
        node = node.inputs[0]
    return node.is_undefined


def _is_update(node: Node) -> bool:
    return node.operation.kind is Kind.WRITE and not node.operation.is_in_place


def _is_box(write: Node) -> bool:
    if write.operation.indices_from is not None:
        return False
    everywhere = index_maps.coordinates(write.shape)
    return index_maps.invert(write.attrs["map"], write.viewed, everywhere) is not None


def _copy(graph: Graph, value: Node, order: Order) -> Node:
    if value.is_constant:
        return graph.add(
            "constant", (), value.shape, value.dtype, order, unique=True, **value.attrs
        )
    return graph.add("convert", [value], value.shape, value.dtype, order, unique=True)


def _row_major(graph: Graph, node: Node) -> Node:
    order = index_maps.natural_order(node.shape)
    if node.order == order:
        return node
    return graph.add("convert", [node], node.shape, node.dtype, order)


def _separate_outputs(graph: Graph) -> None:
    """Results that are equal to an input, or to each other, are still separate tensors."""
    taken = {*graph.inputs, *graph.writes.values()}
    unavailable = {node for node, _ in graph.outputs} | graph.versions_of_inputs()
    unavailable |= {node.inputs[0] for node in graph.nodes if node.operation.is_in_place}
    for position, (node, order) in enumerate(graph.outputs):
        original = _same_bytes_as(node, order)
        if original is not None and original not in taken and original not in unavailable:
            node = original
            graph.outputs[position] = (node, node.order)
        elif node in taken or node.operation.is_view or node.order != order:
            graph.source = node.source
            node = _copy(graph, node, order)
            graph.outputs[position] = (node, order)
        taken.add(node)


def _same_bytes_as(node: Node, order: Order) -> Node | None:
    """For a copy of something that is in memory anyway and has the very same layout, that thing."""
    position = index_maps.coordinates(node.shape)
    address = index_maps.address(position, index_maps.dense_strides(node.shape, order))
    source = node
    while source.operation.is_view or source.is_copy:
        if source.operation.is_view:
            position = index_maps.apply(source.attrs["map"], source.shape, position)
        source = source.inputs[0]
    if source is node or not source.operation.is_in_memory or source.numel != node.numel:
        return None
    return source if index_maps.address(position, source.strides) == address else None
