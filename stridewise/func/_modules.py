"""Modules as pure functions of their parameters and buffers."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from stridewise.eager.core.tensor import Tensor
from stridewise.eager.ops.copying.joins import stack
from stridewise.nn.modules.batchnorm import _BatchNorm
from stridewise.nn.modules.module import Module
from stridewise.nn.utils.stateless import call_with

State = dict[str, Tensor]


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
    given = _merged(parameter_and_buffer_dicts)
    return call_with(module, given, args, kwargs, tie_weights, strict)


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
