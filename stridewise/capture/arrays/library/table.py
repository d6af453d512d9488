"""The table from a function to its translation.

A translation says only what the values are. For the dtype, the layout and the errors, NumPy itself
is asked: it runs the very call on miniatures of the operands.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from stridewise.capture.arrays.library import elements
from stridewise.capture.arrays.tracing.context import Unsupported
from stridewise.capture.arrays.tracing.scalars import types_of
from stridewise.capture.arrays.tracing.values import Array, Either, Integer, Number, Recipe, mapped
from stridewise.ir import index_maps, symbolic

F = TypeVar("F", bound=Callable[..., Any])


class Entry(NamedTuple):
    function: Any
    rule: Callable[..., Any]
    is_lazy: bool = False  # It only moves its operands, or sees for itself what they are.
    is_pure: bool = False  # With constant operands, the function can be called at once.


TABLE: dict[int, Entry] = {}  # By the function's identity.
METHODS: dict[str, Callable[..., Any]] = {}  # Of arrays, as functions.


def _function_for(target: Any) -> Any:
    if not isinstance(target, str):
        return target

    def method(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, target)(*args, **kwargs)

    method.__name__ = target
    return METHODS.setdefault(target, method)


def _register(targets: Sequence[Any], wrapper: Any, **properties: bool) -> Callable[[F], F]:
    def register(rule: F) -> F:
        for function in map(_function_for, targets):
            wrapped = functools.partial(wrapper, function, rule) if wrapper else rule
            TABLE[id(function)] = Entry(function, wrapped, **properties)
        return rule

    return register


def translates(*targets: Any, **properties: bool) -> Callable[[F], F]:
    """A target is a function, or the name of a method of arrays."""
    return _register(targets, None, **properties)


def computes(*targets: Any) -> Callable[[F], F]:
    """For a function with a new result. The rule gets that of the miniatures first, as `model`."""
    return _register(targets, _computed, is_pure=True)


def views(*targets: Any) -> Callable[[F], F]:
    """For a function that may return a view of its first operand."""
    return _register(targets, _viewed)


def _computed(function: Any, rule: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    model = modelled(function, *args, **kwargs)
    result = like(model, rule(model, *args, **kwargs))
    if out is None:
        return result
    modelled(function, *args, out=out, **kwargs)
    if out.dtype != model.dtype:
        raise Unsupported("`out` has another dtype than the result")
    if function.__name__ == "dot" and out.strides != result.strides:
        raise Unsupported("`out` of `dot` is not contiguous")  # A miniature has no gaps.
    elements.assign(out, result, may_broadcast=False)
    return out


def _viewed(function: Any, rule: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(args[0], Array) or args[0].is_scalar:
        raise Unsupported("it is given something else than an array")
    return remembered(rule(*args, **kwargs), Recipe(function, args, kwargs))


def remembered(result: Array, recipe: Recipe) -> Array:
    if result is recipe.args[0] or not result.is_view:
        return result
    rest, kwargs = mapped(_as_it_is_now, (recipe.args[1:], recipe.kwargs))
    recipe = Recipe(recipe.function, (recipe.args[0], *rest), kwargs)
    return dataclasses.replace(result, recipe=recipe)


def _as_it_is_now(value: Any) -> Any:
    """A bound or a size may be a 0-d array, which could be written before the view is made."""
    if isinstance(value, Array) and not value.shape and not value.is_scalar:
        return elements.copy_of(value, value.dtype, is_scalar=True)
    return value


def miniature(value: Any) -> Any:
    """With the same type, dtype and order of strides, and sizes of 1 or 2."""
    if isinstance(value, (Integer, Number, Either)):
        return (types_of(value) or ())[-1](3)
    if not isinstance(value, Array):
        return value
    if value.is_scalar:
        return value.dtype.type(1)
    shape = [1 if size == 1 else 2 for size in value.shape]
    steps = [symbolic.hint(stride) for stride in value.strides]
    rank = {
        step: at
        for at, step in enumerate(sorted({abs(x) for x, n in zip(steps, shape) if n > 1 and x}))
    }
    strides = [value.dtype.itemsize << rank[abs(x)] if abs(x) in rank else 0 for x in steps]
    array: Any = np.ndarray(shape, value.dtype, np.ones(1 << len(shape), value.dtype), 0, strides)
    array.flags.writeable = value.is_writeable
    return array[(*[slice(None, None, -1 if step < 0 else 1) for step in steps], ...)]


def modelled(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = mapped(miniature, (args, kwargs))
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise Unsupported(f"NumPy raises {type(error).__name__}") from None


def like(model: Any, value: Any) -> Any:
    """A new value with the type, dtype and layout of a model."""
    if isinstance(model, (tuple, list)):
        return type(model)(map(like, model, value))
    if not isinstance(model, (np.ndarray, np.generic)):
        return Number(type(model), elements.copy_of(value, np.array(model).dtype, is_scalar=True))
    array = elements.as_array(value)
    if array.ndim != model.ndim:
        raise Unsupported("a result has an unexpected number of dimensions")
    order = index_maps.order_of(array.shape, model.strides)
    return elements.copy_of(array, model.dtype, order, isinstance(model, np.generic))
