"""`values[mask]`, without ever gathering the values: work on them all, and keep the mask."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import elements, numbers
from stridewise.capture.arrays.library.table import METHODS
from stridewise.capture.arrays.tracing import context, integers
from stridewise.capture.arrays.tracing.context import Unsupported
from stridewise.capture.arrays.tracing.scalars import types_of
from stridewise.capture.arrays.tracing.values import Array, Selected

NEEDS_THE_SIZE = "the size of an array depends on values"


def select(values: Array, mask: Array) -> Selected:
    _require_fit(mask, values)
    return Selected(
        *[elements.copy_of(each, each.dtype) for each in elements.broadcast(values, mask)]
    )


def under(mask: Array, value: Any) -> Any:
    """A number, or what a selection by the same mask was taken from."""
    if not isinstance(value, Selected):
        if types_of(value) is None:
            raise Unsupported(NEEDS_THE_SIZE)
        return value
    if mask.ndim != value.mask.ndim:
        raise Unsupported(NEEDS_THE_SIZE)
    first, second = (elements.node_of(each) for each in (mask, value.mask))
    if not any(
        x is y
        for x in (first, *first.inputs[: first.is_copy])
        for y in (second, *second.inputs[: second.is_copy])
    ):
        elements.check(mask == elements.stretched(value.mask, mask.shape))
    return value.values


def count(selection: Selected) -> Any:
    return context.call(int, selection.mask.sum())


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if function is operator.setitem and isinstance(args[0], Array) and isinstance(args[1], Array):
        return _assign(*args)
    is_ufunc = (
        isinstance(function, np.ufunc) and len(args) == function.nin and not function.signature
    )
    if not kwargs and (is_ufunc or function in (*numbers.OPERATORS.values(), abs)):
        mask = next(each.mask for each in args if isinstance(each, Selected))
        return Selected(context.call(function, *[under(mask, each) for each in args]), mask)
    names = [
        x
        for x in ("sum", "mean", "max", "min", "any", "all")
        if function in (getattr(np, x), METHODS[x])
    ]
    if kwargs or len(args) > 1 or not names:
        raise Unsupported(NEEDS_THE_SIZE)
    return _reduced(names[0], args[0])


def _assign(target: Array, mask: Array, value: Selected) -> None:
    if mask.dtype != bool or mask.ndim != target.ndim:
        raise Unsupported(NEEDS_THE_SIZE)
    assign_where(target, mask, under(mask, value))


def assign_where(target: Array, mask: Array, value: Any) -> None:
    """The mask has the target's leading dimensions."""
    _require_fit(mask, target)
    mask = elements.reshaped(mask, (*mask.shape, *[1] * (target.ndim - mask.ndim)))
    chosen = elements.select(mask, elements.value_for(target, value, target.shape), target)
    elements.assign(target, chosen)


def _require_fit(mask: Array, array: Array) -> None:
    for size, wanted in zip(mask.shape, array.shape[: mask.ndim], strict=True):
        integers.require_equal(size, wanted, "a mask has another shape than its array")


def _reduced(name: str, selection: Selected) -> Any:
    values, mask = selection.values, selection.mask
    if name == "mean":
        model = np.mean(np.ones(1, values.dtype))
        total = np.sum(
            elements.select(mask, values, elements.as_array(0, values.dtype)),
            dtype=elements.computed_in(model.dtype),
        )
        return elements.cast(total / elements.cast(mask.sum(), total.dtype), model.dtype)
    if name in ("max", "min"):
        elements.check(mask.any())
        if values.dtype.kind not in "fiu":
            raise Unsupported(NEEDS_THE_SIZE)
        limits = (
            (-np.inf, np.inf)
            if values.dtype.kind == "f"
            else (np.iinfo(values.dtype).min, np.iinfo(values.dtype).max)
        )
        neutral = limits[name == "min"]
    else:
        neutral = name == "all"
    return getattr(np, name)(
        elements.select(mask, values, elements.as_array(neutral, values.dtype))
    )
