"""Taking the tensors out of nested arguments or results, and putting others in their place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from stridewise.eager.tensor import Tensor

HOLE = ...  # Stands where a tensor stood.


class Template:
    """A nested value without its tensors. It can be a primitive's attribute."""

    def __init__(self, value: Any) -> None:
        self._skeleton = map_leaves(lambda leaf: HOLE if isinstance(leaf, Tensor) else leaf, value)

    def __repr__(self) -> str:
        return repr(self._skeleton)

    # Compare text, in which 1, 1.0 and True differ, and so do 0.0 and -0.0.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Template) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def filled(self, tensors: Iterable[Any]) -> Any:
        remaining = iter(tensors)
        return map_leaves(lambda leaf: next(remaining) if leaf is HOLE else leaf, self._skeleton)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [map_leaves(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def leaves_of(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return leaves


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]
