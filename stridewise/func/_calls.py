"""The border between a transform and the user's function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.eager import pytree
from stridewise.eager.capturing.trust import trusted_transform
from stridewise.eager.core.tensor import Tensor

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]


def named_after(transform: str, function: Function) -> Callable[[Function], Function]:
    """A decorator for what a transform returns."""
    if not callable(function):
        raise TypeError(f"{transform} expects a function, not {type(function).__name__}")
    name = functools.wraps(function, updated=())
    return lambda transformed: trusted_transform(name(transformed))


def split_aux(transform: str, returned: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return returned, None
    if not (isinstance(returned, tuple) and len(returned) == 2):
        raise RuntimeError(
            f"{transform}: with has_aux=True, the function must return a tuple (output, aux)"
        )
    return returned[0], returned[1]


def tensors_of(transform: str, what: str, tree: Any) -> list[Tensor]:
    """The leaves of a tree that must hold some tensors, and nothing else."""
    found = pytree.flatten(tree)
    for leaf in found:
        if not isinstance(leaf, Tensor):
            raise RuntimeError(
                f"{transform}: expected {what} to hold only Tensors, but got {type(leaf).__name__}"
            )
    if not found:
        raise RuntimeError(f"{transform}: expected {what} to hold at least one Tensor")
    return found


def tensors_like(transform: str, what: str, tree: Any, models: Any) -> list[Tensor]:
    """The leaves of a tree that must have the structure and the shapes of `models`."""
    try:
        found = pytree.aligned(models, tree)
    except pytree.Mismatch:
        raise RuntimeError(
            f"{transform}: expected {what} to have the structure {pytree.outline(models)}, but got "
            f"{pytree.outline(tree)}"
        ) from None
    for given, model in zip(tensors_of(transform, what, found), pytree.flatten(models)):
        if given.shape != model.shape:
            raise RuntimeError(
                f"{transform}: expected one of the {what} to have the shape {list(model.shape)}, "
                f"but got {list(given.shape)}"
            )
    return found


class Selection:
    """The positional arguments that `argnums` names."""

    def __init__(self, args: Sequence[Any], argnums: Argnums) -> None:
        numbers = argnums if isinstance(argnums, tuple) else (argnums,)
        if not numbers or any(not isinstance(number, int) for number in numbers):
            raise RuntimeError(f"argnums must be an int or a non-empty tuple of them: {argnums!r}")
        for number in numbers:
            if not -len(args) <= number < len(args):
                raise RuntimeError(f"Got argnum={number}, but only {len(args)} positional inputs")
        self._args, self._places = args, [number % len(args) for number in numbers]
        if len(set(self._places)) < len(numbers):
            raise RuntimeError(f"argnums elements must be unique, but got {argnums}")
        self._is_single = not isinstance(argnums, tuple)
        self.values = self.among(args)

    def among(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([args[place] for place in self._places])

    def replaced(self, values: Sequence[Any], others: Callable[[Any], Any]) -> list[Any]:
        """All the arguments: `values` for the selected ones, and `others(arg)` for the rest."""
        given = dict(zip(self._places, values))
        return [given[at] if at in given else others(arg) for at, arg in enumerate(self._args)]

    def answer(self, tensors: Sequence[Tensor]) -> Any:
        """A tensor for each selected leaf, in the structure that `argnums` asks for."""
        answers = pytree.unflatten(self.values, tensors)
        return answers[0] if self._is_single else answers
