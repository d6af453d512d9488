"""Taking the tensors out of nested arguments or results, and putting others in their place."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from stridewise.eager.core.tensor import Tensor
from stridewise.eager.pytree import derived, flatten, map_leaves, map_tensors

HOLE = ...  # Stands where a tensor stood.


class Template:
    """A nested value without its tensors. It can be a primitive's attribute."""

    def __init__(self, value: Any) -> None:
        self._skeleton = map_tensors(lambda tensor: HOLE, value, derived)

    def __repr__(self) -> str:
        return repr(self._skeleton)

    # Compare text, in which 1, 1.0 and True differ, and so do 0.0 and -0.0.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Template) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def filled(self, tensors: Iterable[Any]) -> Any:
        remaining = iter(tensors)
        return map_leaves(lambda x: next(remaining) if x is HOLE else x, self._skeleton, derived)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(value, derived) if isinstance(leaf, Tensor)]
