"""Modules as pure functions of their parameters and buffers."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stridewise.eager.core.tensor import Tensor
from stridewise.eager.ops.copying.joins import stack
from stridewise.nn.modules.batchnorm import _BatchNorm
from stridewise.nn.modules.module import Module

State = dict[str, Tensor]
ABSENT = object()


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: State | Sequence[State],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call a module with the named tensors in the place of its own, which it then gets back.

    tie_weights: a tensor that has several names is replaced under them all.
    strict: the names must be exactly those of the module's parameters and buffers.
    """
    if not isinstance(module, Module):
        raise TypeError(f"functional_call expects an nn.Module, not {type(module).__name__}")
    given = _merged(parameter_and_buffer_dicts)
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


def _merged(dicts: State | Sequence[State]) -> State:
    if isinstance(dicts, dict):
        return dicts
    if not (isinstance(dicts, Sequence) and all(isinstance(each, dict) for each in dicts)):
        raise ValueError(
            f"functional_call: expected a dict, or a sequence of dicts, not {type(dicts).__name__}"
        )
    counts = collections.Counter(name for each in dicts for name in each)
    if repeated := sorted(name for name, count in counts.items() if count > 1):
        raise ValueError(f"functional_call: {repeated} appeared in multiple dictionaries")
    return {name: tensor for each in dicts for name, tensor in each.items()}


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


def stack_module_state(models: Sequence[Module]) -> tuple[State, State]:
    """The parameters and the buffers of like models, each stacked along a new first dimension."""
    if not models:
        raise RuntimeError("stack_module_state: expected at least one model")
    if len({model.training for model in models}) > 1:
        raise RuntimeError("stack_module_state: expected all models to be in the same mode")
    if len(set(map(type, models))) > 1:
        raise RuntimeError("stack_module_state: expected all models to be of the same class")
    parameters = _stacked([dict(model.named_parameters()) for model in models])
    return parameters, _stacked([dict(model.named_buffers()) for model in models])


def _stacked(states: Sequence[Mapping[str, Tensor]]) -> State:
    if any(state.keys() != states[0].keys() for state in states):
        raise RuntimeError("stack_module_state: expected all models to have the same members")
    stacked = {}
    for name, first in states[0].items():
        tensors = [state[name] for state in states]
        if any(each.requires_grad != first.requires_grad for each in tensors):
            raise RuntimeError(f"stack_module_state: `{name}` requires grad in only some models")
        stacked[name] = stack([x.detach() for x in tensors]).requires_grad_(first.requires_grad)
    return stacked


def replace_all_batch_norm_modules_(root: Module) -> Module:
    """Make every batch norm layer keep no running statistics, which `vmap` cannot update."""
    for module in root.modules():
        if isinstance(module, _BatchNorm) and module.track_running_stats:
            module.running_mean = module.running_var = module.num_batches_tracked = None
            module.track_running_stats = False
    return root
