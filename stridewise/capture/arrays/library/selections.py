"""`values[mask]`, without ever gathering the values: work on them all, and keep the mask."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import elements, numbers
from stridewise.capture.arrays.library.elements import stretched
from stridewise.capture.arrays.library.table import METHODS
from stridewise.capture.arrays.tracing import context, integers
from stridewise.capture.arrays.tracing.context import NEEDS_THE_SIZE, Unsupported
from stridewise.capture.arrays.tracing.scalars import types_of
from stridewise.capture.arrays.tracing.values import Array, Selected
from stridewise.ir.graph import Node

_REDUCTIONS = ("sum", "mean", "max", "min", "any", "all")


def can_select(values: Array, mask: Array, key: Any) -> bool:
    """Elements, or the rows of a matrix."""
    is_of_rows = (mask.ndim, values.ndim) == (1, 2)
    return is_of_rows or (mask.ndim == values.ndim and type(key) is not tuple)


def select(values: Array, mask: Array) -> Selected:
    _require_fit(mask, values)
    shape = mask.shape + values.shape[mask.ndim :]
    return Selected(*[elements.copy_of(x, x.dtype) for x in (stretched(values, shape), mask)])


def _under(mask: Array, rank: int, value: Any) -> Any:
    """What a selection by the same mask was taken from, or what is the same for all it selects."""
    if not isinstance(value, Selected):
        if types_of(value) is None and elements.as_array(value).ndim > rank - mask.ndim:
            raise Unsupported(NEEDS_THE_SIZE)
        return value
    if (mask.ndim, rank) != (value.mask.ndim, value.values.ndim):
        raise Unsupported(NEEDS_THE_SIZE)
    if _copied(mask).isdisjoint(_copied(value.mask)):
        _require_fit(mask, value.mask)
        elements.check(mask == value.mask)
    return value.values


def _copied(mask: Array) -> set[Node]:
    """Its node, and any that it is a copy of."""
    node = elements.node_of(mask)
    return {node, node.inputs[0]} if node.is_copy else {node}


def count(selection: Selected) -> Any:
    return context.call(int, _spread(selection.mask, selection.values).sum())


def _spread(mask: Array, array: Array) -> Array:
    """The mask has the array's leading dimensions."""
    ones = [1] * (array.ndim - mask.ndim)
    return stretched(elements.reshaped(mask, (*mask.shape, *ones)), array.shape)


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if function is operator.setitem:
        return _assign(*args)
    is_ufunc = (
        isinstance(function, np.ufunc) and len(args) == function.nin and not function.signature
    )
    if not kwargs and (is_ufunc or function in (*numbers.OPERATORS.values(), abs)):
        first = next(each for each in args if isinstance(each, Selected))
        operands = [_under(first.mask, first.values.ndim, each) for each in args]
        if not isinstance(values := context.call(function, *operands), Array):
            raise Unsupported(NEEDS_THE_SIZE)
        return Selected(values, first.mask)
    for name in ("var", "std"):
        if function in (getattr(np, name), METHODS[name]) and len(args) == 1 and not kwargs:
            return _dispersion(name, args[0])
    for name in _REDUCTIONS:
        if function in (getattr(np, name), METHODS[name]) and isinstance(args[0], Selected):
            return _reduced(name, *args, **kwargs)
    raise Unsupported(NEEDS_THE_SIZE)


def _assign(target: Any, mask: Any, value: Any) -> None:
    if not (isinstance(target, Array) and isinstance(mask, Array) and mask.dtype == bool):
        raise Unsupported(NEEDS_THE_SIZE)
    assign_where(target, mask, _under(mask, target.ndim, value))


def assign_where(target: Array, mask: Array, value: Any) -> None:
    _require_fit(mask, target)
    values = elements.value_for(target, value, target.shape)
    elements.assign(target, elements.select(_spread(mask, target), values, target))


def _require_fit(mask: Array, array: Array) -> None:
    for size, wanted in zip(mask.shape, array.shape[: mask.ndim], strict=True):
        integers.require_equal(size, wanted, "a mask has another shape than its array")


def _reduced(name: str, selection: Selected, axis: Any = None, *more: Any, **options: Any) -> Any:
    if more or options:
        raise Unsupported(NEEDS_THE_SIZE)
    values, mask = selection.values, _spread(selection.mask, selection.values)
    rank = 1 + values.ndim - selection.mask.ndim
    if axis is not None and elements.axis_of(axis, rank) == 1:  # Within each row.
        return Selected(getattr(np, name)(values, 1), selection.mask)
    axis = 0 if axis is not None and rank == 2 else None
    kept = elements.select(mask, values, elements.as_array(_neutral(name, values), values.dtype))
    if name == "mean":
        dtype = np.mean(np.ones(1, values.dtype)).dtype
        total = np.sum(kept, axis, elements.computed_in(dtype))
        return elements.cast(total / elements.cast(mask.sum(axis), total.dtype), dtype)
    if name in ("max", "min"):
        elements.check(selection.mask.any())
    return getattr(np, name)(kept, axis)


def _dispersion(name: str, selection: Selected) -> Any:
    if selection.values.dtype not in (np.float32, np.float64):
        raise Unsupported(NEEDS_THE_SIZE)
    variance = np.mean((selection - np.mean(selection)) ** 2)
    return np.sqrt(variance) if name == "std" else variance


def _neutral(name: str, values: Array) -> Any:
    if name not in ("max", "min"):
        return name == "all"
    if values.dtype.kind == "f":
        return np.inf if name == "min" else -np.inf
    if values.dtype.kind not in "iu":
        raise Unsupported(NEEDS_THE_SIZE)
    return np.iinfo(values.dtype).max if name == "min" else np.iinfo(values.dtype).min
