"""Calling a module with other tensors in the place of its own."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from stridewise.eager.core.tensor import Tensor
from stridewise.nn.modules.module import Module

__all__ = ["functional_call"]

State = dict[str, Tensor]
ABSENT = object()


def functional_call(
    module: Module,
    parameters_and_buffers: State,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """The older name of `func.functional_call`."""
    message = "nn.utils.stateless.functional_call is deprecated; use func.functional_call"
    warnings.warn(message, FutureWarning, stacklevel=2)
    return call_with(module, parameters_and_buffers, args, kwargs, tie_weights, strict)


def call_with(
    module: Module,
    given: State,
    args: Any,
    kwargs: dict[str, Any] | None,
    tie_weights: bool,
    strict: bool,
) -> Any:
    if not isinstance(module, Module):
        raise TypeError(f"functional_call expects an nn.Module, not {type(module).__name__}")
    own = dict(module.named_parameters(remove_duplicate=False))
    members = {**own, **dict(module.named_buffers(remove_duplicate=False))}
    state = _with_ties(given, members) if tie_weights else given
    if strict and state.keys() != members.keys():
        raise RuntimeError(
            f"functional_call: missing key(s) {sorted(members.keys() - state.keys())}, "
            f"unexpected key(s) {sorted(state.keys() - members.keys())}"
        )
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    with contextlib.ExitStack() as swaps:
        for name, tensor in state.items():
            swaps.enter_context(_swapped(module, name, tensor, given))
        return module(*args, **(kwargs or {}))


def _with_ties(given: State, members: Mapping[str, Tensor]) -> State:
    first_names: dict[int, str] = {}  # For each member that is replaced, by its identity.
    for name in filter(members.__contains__, given):
        first = first_names.setdefault(id(members[name]), name)
        if given[first] is not given[name]:
            raise ValueError(
                f"functional_call got multiple values for keys {sorted([first, name])}, which are "
                "tied; give one of them, or pass tie_weights=False"
            )
    tied = {name: first_names[id(x)] for name, x in members.items() if id(x) in first_names}
    return {**given, **{name: given[first] for name, first in tied.items()}}


@contextlib.contextmanager
def _swapped(module: Module, path: str, tensor: Tensor | None, given: State) -> Iterator[None]:
    if tensor is not None and not isinstance(tensor, Tensor):
        raise TypeError(f"functional_call: `{path}` must be a Tensor, not {type(tensor).__name__}")
    *parents, name = path.split(".")
    for parent in parents:
        if module._modules.get(parent) is None:
            raise AttributeError(f"{type(module).__name__} has no submodule `{parent}`")
        module = module._modules[parent]
    if isinstance(getattr(type(module), name, None), property):  # It would hide the tensor.
        raise TypeError(f"functional_call: `{path}` is computed, so it cannot be replaced")
    tables: list[dict[str, Any]] = [module._parameters, module._buffers]
    table = next((each for each in tables if name in each), vars(module))
    original = table.get(name, ABSENT)
    if not (original is ABSENT or original is None or isinstance(original, Tensor)):
        raise TypeError(f"functional_call: the attribute `{path}` is not a Tensor")
    try:
        table[name] = tensor
        yield
    finally:
        if path in given and table.get(name, tensor) is not tensor:  # `forward` assigned another.
            given[path] = table[name]
        if original is ABSENT:
            table.pop(name, None)
        else:
            table[name] = original
