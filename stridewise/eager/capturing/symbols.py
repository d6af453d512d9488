"""How an operator lets a symbolic number through.

To learn what a call would record at other sizes, its operators are run on numbers that note
what is asked of them (`capture/dynamic/symints.py`). Arithmetic and comparisons need no care.
Whatever wants a plain number, as `len`, `range` and `math` do, still works, but ties the result
to that one value. These functions do not.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

R = TypeVar("R")


class Symbolic:
    """Its `__class__` is int or float."""

    __slots__ = ()

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        raise NotImplementedError


def as_index(value: Any) -> int:
    """`operator.index`."""
    if type(value) is int or (isinstance(value, Symbolic) and isinstance(value, int)):
        return value
    return operator.index(value)


def computed(function: Callable[..., R], *args: Any) -> R:
    """Call a pure function that gives a number. It is called again for other values."""
    for each in args:
        if isinstance(each, Symbolic):
            result: R = each.apply(function, args)
            return result
    return function(*args)


def is_evidently(a: Hashable, b: Hashable) -> bool:
    """`a == b`, where it only allows a short cut. Equal symbolic numbers are one object."""
    return hash(a) == hash(b) and a == b
