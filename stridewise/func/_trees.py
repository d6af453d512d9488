"""Trees: tuples, named tuples, lists and dicts, nested to any depth. Anything else is a leaf."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any

from stridewise.eager.tensor import Tensor

SEQUENCES = (tuple, list, collections.deque)
MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)


class Mismatch(Exception):
    """Two trees have different structures."""


def _children(tree: Any) -> list[Any] | None:
    if type(tree) in MAPPINGS:
        return list(tree.values())
    is_named_tuple = isinstance(tree, tuple) and hasattr(tree, "_fields")
    return list(tree) if type(tree) in SEQUENCES or is_named_tuple else None


def _with_children(tree: Any, children: list[Any]) -> Any:
    kind: Any = type(tree)
    if isinstance(tree, collections.defaultdict):
        return kind(tree.default_factory, zip(tree, children))
    if kind in MAPPINGS:
        return kind(zip(tree, children))
    return kind(children) if kind in SEQUENCES else tuple.__new__(kind, children)


def leaves(tree: Any) -> list[Any]:
    children = _children(tree)
    return [tree] if children is None else [leaf for child in children for leaf in leaves(child)]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    children = _children(tree)
    if children is None:
        return function(tree)
    return _with_children(tree, [map_leaves(function, child) for child in children])


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def with_leaves(tree: Any, replacements: Iterable[Any]) -> Any:
    """A tree of the same structure."""
    remaining = iter(replacements)
    return map_leaves(lambda leaf: next(remaining), tree)


def aligned(tree: Any, other: Any, broadcast: bool = False) -> list[Any]:
    """The leaf of `other` that goes with each leaf of `tree`.

    With `broadcast`, a leaf of `other` stands for all below that place in `tree`.
    """
    children, others = _children(tree), _children(other)
    if others is None and (children is None or broadcast):
        return [other] * len(leaves(tree))
    if children is None or others is None or len(children) != len(others):
        raise Mismatch
    if isinstance(tree, dict) != isinstance(other, dict):
        raise Mismatch
    if isinstance(tree, dict):
        if tree.keys() != other.keys():
            raise Mismatch
        others = [other[key] for key in tree]
    return [leaf for pair in zip(children, others) for leaf in aligned(*pair, broadcast)]


def outline(tree: Any) -> str:
    """The structure alone, for an error message."""
    return repr(map_leaves(lambda leaf: ..., tree)).replace("Ellipsis", "*")
