"""The types of numbers, and one number that stands for several where paths meet."""

from __future__ import annotations

from typing import Any

import numpy as np

from stridewise.capture.arrays.tracing.context import Retry, tracer
from stridewise.capture.arrays.tracing.values import (
    PYTHON_NUMBERS,
    Abstract,
    Array,
    Either,
    Integer,
    Number,
)

LARGEST = 2**62  # Of a Python int that is computed, so that a sum of two still fits.
Types = tuple[type, ...]  # One, or two of which the second's dtype holds the first's values.


def types_of(value: Any) -> Types | None:
    """None for what is no number."""
    if isinstance(value, Either):
        return value.types
    if isinstance(value, (Number, Integer)):
        return (value.type if isinstance(value, Number) else int,)
    if isinstance(value, Array):
        return (value.dtype.type,) if value.is_scalar else None
    is_number = type(value) in PYTHON_NUMBERS or isinstance(value, (np.number, np.bool_))
    return (type(value),) if is_number else None


def dtype_for(kind: type) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(PYTHON_NUMBERS.get(kind, kind))
    return dtype


def joined(first: Types | None, second: Types | None) -> Types | None:
    """The types of a number that may be either; None if no one number can be."""
    if first is None or second is None:
        return None

    def width(kind: type) -> tuple[int, bool, int]:
        dtype = dtype_for(kind)
        return (
            "buifc".index(dtype.kind.replace("u", "i")),
            kind not in PYTHON_NUMBERS,
            dtype.itemsize,
        )

    both = tuple(sorted(dict.fromkeys(first + second), key=width))
    return both if len(both) <= 2 else None


def note_magnitude(value: Any) -> None:
    """Counting needs no check, unless it may start from a huge constant, such as `sys.maxsize`."""
    if type(value) is int and abs(value) >= LARGEST and not tracer().lessons.has_huge_integers:
        tracer().lessons.has_huge_integers = True
        raise Retry


def fits(value: Any, types: Types) -> bool:
    """Whether a constant can be held exactly. Any other number is checked when the routine runs."""
    if isinstance(value, Abstract):
        return True
    try:
        held = np.array(value).astype(dtype_for(types[-1])).item()
    except OverflowError:
        return False
    note_magnitude(value)
    return bool(held == value or held != held) and value != -(2**63)


def typed(scalar: Array, kind: type) -> Any:
    """A scalar that holds a number of some type exactly, as that number."""
    if kind in PYTHON_NUMBERS:
        return Number(kind, scalar)
    return scalar if scalar.dtype.type is kind else scalar.astype(kind)


def number_of(types: Types, scalar: Array, is_second: Array | None) -> Any:
    if len(types) == 1:
        return typed(scalar, types[0])
    assert is_second is not None
    return Either((types[0], types[1]), scalar, is_second)
