"""What code that is written for PyTorch's symbolic sizes uses. Here a size is a plain number."""

from __future__ import annotations

import math

from stridewise.eager.core.declare import operator
from stridewise.eager.hints import Any, Sequence

on_numbers = operator(method=False, out=False)


class _Symbolic:
    def __init__(self, node: object) -> None:
        raise TypeError(f"a {type(self).__name__} cannot be made: sizes are plain numbers")


class SymInt(_Symbolic):
    """For annotations and `isinstance`. Nothing is one, under `compile` either."""


class SymFloat(_Symbolic):
    """As `SymInt`."""


class SymBool(_Symbolic):
    """As `SymInt`."""


@on_numbers
def sym_int(a: Any) -> int:
    return int(a)


@on_numbers
def sym_float(a: Any) -> float:
    return float(a)


@on_numbers
def sym_not(a: Any) -> bool:
    return not a


@on_numbers
def sym_sqrt(a: float) -> float:
    return math.sqrt(a)


@on_numbers
def sym_sum(*args: Any) -> Any:
    """The sum of several numbers, or of one sequence of them."""
    return sum(args[0] if len(args) == 1 and isinstance(args[0], Sequence) else args)


@on_numbers
def sym_ite(b: bool, t: Any, f: Any) -> Any:
    """`t if b else f`."""
    if not isinstance(b, bool) or type(t) is not type(f):
        raise AssertionError("sym_ite() needs a bool, and two values of one type")
    return t if b else f


def _promoted(chosen: Any, a: Any, b: Any) -> Any:
    return float(chosen) if isinstance(a, float) or isinstance(b, float) else chosen


@on_numbers
def sym_max(a: Any, b: Any) -> Any:
    """The greater of two numbers, as a float if either is one."""
    return _promoted(max(a, b), a, b)


@on_numbers
def sym_min(a: Any, b: Any) -> Any:
    """The lesser of two numbers, as a float if either is one."""
    return _promoted(min(a, b), a, b)


@on_numbers
def sym_constrain_range(size: int, *, min: int | None = None, max: int | None = None) -> None:
    """Raise unless `min <= size <= max`."""
    if (min is not None and size < min) or (max is not None and size > max):
        raise RuntimeError(f"Invalid value range: {size} is not between {min} and {max}")


@on_numbers
def sym_constrain_range_for_size(
    size: int, *, min: int | None = None, max: int | None = None
) -> None:
    """`sym_constrain_range`, from zero unless `min` is given."""
    sym_constrain_range(size, min=min or 0, max=max)
