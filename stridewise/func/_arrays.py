"""Differentiating by NumPy's arrays. The function is NumPy code, and the answers are arrays too."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.eager import functions, pytree, upcalls
from stridewise.eager.core.tensor import Tensor
from stridewise.func._calls import Function, Selection


def selects_arrays(selection: Selection, args: Any) -> bool:
    """Python's floats count, beside an array."""
    selected = pytree.flatten(selection.values)
    has_arrays = any(isinstance(each, (np.ndarray, np.generic)) for each in (*selected, *args))
    return has_arrays and all(isinstance(x, (np.ndarray, np.generic, float)) for x in selected)


def by_arrays(
    transform: Callable[..., Any], func: Function, selection: Selection, kwargs: Any
) -> Any:
    """`transform(function, *args)` is the same differentiation, by tensors."""
    given = pytree.flatten(selection.values)
    # Dense copies, each with an identity of its own by which its tensor is found.
    arrays = [np.array(each, order="C") for each in given]

    def substituted(leaves: list[Any]) -> list[Any]:
        return selection.replaced(pytree.unflatten(selection.values, leaves), lambda same: same)

    def function(*args: Any) -> Any:
        tensors = pytree.flatten(selection.among(args))
        own, plain = _unwrapped(func)
        stand_ins = {id(array): tensor for array, tensor in zip(arrays, tensors)}
        return upcalls.on_tensors(plain, [*own, *substituted(arrays)], kwargs, stand_ins)

    gradients, *others = transform(function, *substituted(list(map(functions.from_numpy, arrays))))
    answers = [
        _as_numpy(x, isinstance(y, np.ndarray)) for x, y in zip(pytree.flatten(gradients), given)
    ]
    return pytree.unflatten(gradients, answers), *pytree.map_tensors(_as_numpy, others)


def _unwrapped(func: Any) -> tuple[tuple[Any, ...], types.FunctionType]:
    own = (func.__self__,) if isinstance(func, types.MethodType) else ()
    func = func.__func__ if own else func
    func = getattr(func, "_uncompiled", func)
    if not isinstance(func, types.FunctionType):
        raise TypeError(f"only a Python function can be differentiated by arrays, not {func!r}")
    return own, func


def _as_numpy(tensor: Tensor, is_array: bool = False) -> Any:
    array = np.array(tensor.detach().numpy())
    return array if is_array or array.ndim else array[()]
