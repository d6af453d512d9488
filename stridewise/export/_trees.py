"""Arguments and results: tensors and plain values, in tuples, lists and dicts.

A tree describes such a value in JSON's terms, with each tensor replaced by its number.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stridewise.eager.core.layout import Layout
from stridewise.eager.core.tensor import Tensor
from stridewise.export._errors import ExportError

Tree = dict[str, Any]
PLAIN = (type(None), bool, int, float, str)


def describe(value: Any, path: str, tensors: list[tuple[str, Tensor]]) -> Tree:
    """The tree of a value. Its tensors are added to `tensors`, each with the path to it."""
    if isinstance(value, Tensor) and value.layout is not Layout.strided:
        raise ExportError(f"{path} is a sparse tensor, but a program has only dense ones")
    if isinstance(value, Tensor):
        tensors.append((path, value))
        return {"kind": "tensor", "number": len(tensors) - 1}
    if type(value) in PLAIN:
        return {"kind": "value", "value": value}
    tree: Tree
    if isinstance(value, Mapping) and all(type(key) in PLAIN for key in value):
        tree, value = {"kind": "dict", "keys": list(value)}, value.values()
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        tree = {"kind": "namedtuple", "name": type(value).__name__, "keys": list(value._fields)}
    elif isinstance(value, (tuple, list)):
        tree = {"kind": "tuple" if isinstance(value, tuple) else "list"}
    else:
        raise ExportError(
            f"{path} is a {type(value).__name__}, but a program takes and returns only tensors, "
            "numbers, strings and None, in tuples, lists and dicts"
        )
    keys = tree.get("keys", range(len(value)))
    items = [describe(item, f"{path}[{key!r}]", tensors) for key, item in zip(keys, value)]
    return tree | {"items": items}


def rebuild(tree: Tree, tensors: Sequence[Any] | Mapping[int, Any]) -> Any:
    if tree["kind"] == "tensor":
        return tensors[tree["number"]]
    if tree["kind"] == "value":
        return tree["value"]
    items = [rebuild(item, tensors) for item in tree["items"]]
    if tree["kind"] == "dict":
        return dict(zip(tree["keys"], items, strict=True))
    if tree["kind"] == "namedtuple":
        return _named_tuple(tree["name"], *tree["keys"])(*items)
    return {"tuple": tuple, "list": list}[tree["kind"]](items)


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, *fields: str) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def tensor_numbers(tree: Tree) -> Iterator[int]:
    if tree["kind"] == "tensor":
        yield tree["number"]
    for item in tree.get("items", ()):
        yield from tensor_numbers(item)


def children(tree: Tree, value: Any, path: str) -> Iterator[tuple[Tree, Any, str]]:
    """Pair the items of a container's tree with those of a value that must have its form."""
    keys = range(len(tree["items"]))
    if tree["kind"] == "dict":
        keys = tree["keys"]
        if not isinstance(value, Mapping) or set(value) != set(keys):
            raise TypeError(f"{path} must be a dict with the keys {keys}")
    elif not isinstance(value, (tuple, list)) or len(value) != len(keys):
        raise TypeError(f"{path} must be a {tree['kind']} of {len(keys)} items")
    return ((item, value[key], f"{path}[{key!r}]") for key, item in zip(keys, tree["items"]))


def tensors_of(tree: Tree, value: Any, path: str) -> Iterator[Tensor]:
    """The tensors of a value, which in all else must be what the tree describes."""
    if tree["kind"] == "tensor":
        if not isinstance(value, Tensor):
            raise TypeError(f"{path} must be a Tensor, not {type(value).__name__}")
        yield value
    elif tree["kind"] == "value":
        # As text, 1 differs from 1.0 and True, and NaN equals itself.
        if type(value) not in PLAIN or repr(value) != repr(tree["value"]):
            given = repr(value) if type(value) in PLAIN else f"a {type(value).__name__}"
            raise RuntimeError(f"{path} was {tree['value']!r} when exported, and cannot be {given}")
    else:
        for child in children(tree, value, path):
            yield from tensors_of(*child)
