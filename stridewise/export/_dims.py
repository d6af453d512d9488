"""How a user says which sizes may change."""

from __future__ import annotations

import copy
import enum
import operator
from typing import Self


class Hint(enum.Enum):
    """What may stand in place of a `Dim`, whose name and range `export` then chooses."""

    STATIC = "The size is fixed."
    AUTO = "It changes as far as the model allows."
    DYNAMIC = "The same, but it is an error if the model allows only one size."


class Dim:
    """A size that may be anything from `min` to `max`, both included.

    Dimensions that share a `Dim` are always equal. `2 * dim + 1` is a size that follows from it.
    Without a `max`, `export` chooses a large one.
    """

    STATIC, AUTO, DYNAMIC = Hint.STATIC, Hint.AUTO, Hint.DYNAMIC

    def __init__(self, name: str, *, min: int | None = None, max: int | None = None) -> None:
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"a Dim's name must be an identifier, not {name!r}")
        self.__name__ = name
        self.min = 1 if min is None else operator.index(min)
        self.max = None if max is None else operator.index(max)
        if self.min < 0 or (self.max is not None and self.max < self.min):
            raise ValueError(f"Dim {name!r} needs 0 <= min <= max, but got {self.min} and {max}")
        self._root: Dim | None = None
        self._scale, self._shift = 1, 0

    def __repr__(self) -> str:
        return f"Dim({self.__name__!r}, min={self.min}, max={self.max})"

    def __add__(self, other: int) -> Self:
        return self._derived(1, operator.index(other), f"{self.__name__} + {other}")

    def __sub__(self, other: int) -> Self:
        return self._derived(1, -operator.index(other), f"{self.__name__} - {other}")

    def __mul__(self, other: int) -> Self:
        if operator.index(other) < 1:
            raise ValueError(f"a Dim can be multiplied only by a positive integer, not by {other}")
        name = self.__name__ if self._root is None else f"({self.__name__})"
        return self._derived(operator.index(other), 0, f"{other}*{name}")

    __radd__, __rmul__ = __add__, __mul__

    def _derived(self, scale: int, shift: int, name: str) -> Self:
        derived = copy.copy(self)
        derived.__name__, derived._root = name, self._root or self
        derived._scale, derived._shift = self._scale * scale, self._shift * scale + shift
        derived.min = self.min * scale + shift
        derived.max = None if self.max is None else self.max * scale + shift
        if derived.min < 0:
            raise ValueError(f"{name} can be negative; give {self.__name__} a greater min")
        return derived


def dims(*names: str, min: int | None = None, max: int | None = None) -> tuple[Dim, ...]:
    """A `Dim` for each name."""
    return tuple([Dim(name, min=min, max=max) for name in names])
