"""Pytrees: containers, nested to any depth, and the leaves inside them.

A tree serves as its own description of a structure; only `utils._pytree` has a treedef. Which
values are containers is up to the `nodes` argument: `registered`, `exact`, `derived` or a
caller's own.

This code runs inside compiled calls, where the direct tier reads it. Keep it plain Python.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from stridewise.eager.core.tensor import Tensor

Path = tuple[Any, ...]  # The keys that lead from the root to a value.


class Mismatch(Exception):
    """Two trees have different structures."""


class Node(NamedTuple):
    """How to take one type of container apart, and how to make one like it of other children."""

    children: Callable[[Any], Iterable[Any]]
    context: Callable[[Any], Any]  # All that it has beside its children.
    unflatten: Callable[[list[Any], Any], Any]  # From children and a context.
    keys: Callable[[Any], Iterable[Any]] | None = None  # Without it, children have positions.

    def rebuild(self, like: Any, children: list[Any]) -> Any:
        return self.unflatten(children, self.context(like))


def _values(mapping: Any) -> Any:
    return mapping.values()


LIST = Node(iter, lambda tree: None, lambda new, _: new)
TUPLE = Node(iter, lambda tree: None, lambda new, _: tuple(new))
NAMED_TUPLE = Node(iter, type, lambda new, kind: tuple.__new__(kind, new))
DICT = Node(_values, list, lambda new, keys: dict(zip(keys, new)), iter)

_BUILT_IN: dict[type, Node] = {list: LIST, tuple: TUPLE, dict: DICT}
# By exact type: a subclass is a leaf until it is added.
REGISTRY: dict[type, Node] = {
    **_BUILT_IN,
    deque: Node(iter, lambda tree: tree.maxlen, deque),
    OrderedDict: DICT._replace(unflatten=lambda new, keys: OrderedDict(zip(keys, new))),
    defaultdict: DICT._replace(
        context=lambda tree: [tree.default_factory, list(tree)],
        unflatten=lambda new, context: defaultdict(context[0], zip(context[1], new)),
    ),
}

Nodes = Callable[[Any], Node | None]  # It answers None for a leaf.


def registered(value: Any) -> Node | None:
    """The types in the registry, and named tuples."""
    node = REGISTRY.get(type(value))
    if node is None and isinstance(value, tuple) and hasattr(value, "_fields"):
        return NAMED_TUPLE
    return node


def exact(value: Any) -> Node | None:
    """Only `list`, `tuple` and `dict` themselves."""
    return _BUILT_IN.get(type(value))


def derived(value: Any) -> Node | None:
    """Those three and their subclasses, which are rebuilt as the built-in type."""
    if not isinstance(value, (list, tuple, dict)):
        return None
    return DICT if isinstance(value, dict) else LIST if isinstance(value, list) else TUPLE


def flatten(tree: Any, nodes: Nodes = registered) -> list[Any]:
    """The leaves, depth first."""
    node = nodes(tree)
    if node is None:
        return [tree]
    return [leaf for child in node.children(tree) for leaf in flatten(child, nodes)]


def unflatten(like: Any, leaves: Iterable[Any]) -> Any:
    """A tree with the structure of `like`."""
    remaining = iter(leaves)
    return map_leaves(lambda leaf: next(remaining), like)


def map_leaves(function: Callable[[Any], Any], tree: Any, nodes: Nodes = registered) -> Any:
    node = nodes(tree)
    if node is None:
        return function(tree)
    return node.rebuild(tree, [map_leaves(function, each, nodes) for each in node.children(tree)])


def map_tensors(function: Callable[[Tensor], Any], tree: Any, nodes: Nodes = registered) -> Any:
    """Other leaves stay as they are."""
    if isinstance(tree, Tensor):
        return function(tree)
    node = nodes(tree)
    if node is None:
        return tree
    return node.rebuild(tree, [map_tensors(function, each, nodes) for each in node.children(tree)])


def map_with_paths(
    function: Callable[[Path, Any], Any], tree: Any, nodes: Nodes = registered, path: Path = ()
) -> Any:
    node = nodes(tree)
    if node is None:
        return function(path, tree)
    children = _by_key(node, tree).items()
    mapped = [map_with_paths(function, child, nodes, (*path, key)) for key, child in children]
    return node.rebuild(tree, mapped)


def aligned(tree: Any, other: Any, is_prefix: bool = False) -> list[Any]:
    """The leaf of `other` that goes with each leaf of `tree`.

    A leaf of a prefix stands for all that is below that place in `tree`.
    """
    node, other_node = registered(tree), registered(other)
    if other_node is None and (node is None or is_prefix):
        return [other] * len(flatten(tree))
    if node is None or other_node is None or (node.keys is None) != (other_node.keys is None):
        raise Mismatch
    children, others = _by_key(node, tree), _by_key(other_node, other)
    if children.keys() != others.keys():
        raise Mismatch
    return [leaf for key in children for leaf in aligned(children[key], others[key], is_prefix)]


def outline(tree: Any) -> str:
    """The structure alone, for an error message."""
    return repr(map_leaves(lambda leaf: ..., tree)).replace("Ellipsis", "*")


def _by_key(node: Node, tree: Any) -> dict[Any, Any]:
    children = node.children(tree)
    return dict(enumerate(children) if node.keys is None else zip(node.keys(tree), children))
