"""What every optimizer has: groups of parameters, and a state that can be saved."""

from __future__ import annotations

import collections
import copy
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from stridewise.eager import pytree
from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.core.tensor import Tensor
from stridewise.nn.modules.base.handles import Hook, HookTable, RemovableHandle, add_hook
from stridewise.nn.parameter import clear_gradients

__all__ = ["Optimizer", "register_optimizer_step_post_hook", "register_optimizer_step_pre_hook"]

Group = dict[str, Any]
State = dict[str, Any]
ParamsT = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]


class _Required:
    def __repr__(self) -> str:
        return "<required parameter>"


required = _Required()  # The default of an option that every group must give.

_before_every_step, _after_every_step = HookTable(), HookTable()
_living: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


def register_optimizer_step_pre_hook(hook: Hook) -> RemovableHandle:
    """`Optimizer.register_step_pre_hook`, for every optimizer. It runs before their own."""
    return _hook_every_step(_before_every_step, hook)


def register_optimizer_step_post_hook(hook: Hook) -> RemovableHandle:
    """`Optimizer.register_step_post_hook`, for every optimizer. It runs after their own."""
    return _hook_every_step(_after_every_step, hook)


def _hook_every_step(table: HookTable, hook: Hook) -> RemovableHandle:
    for optimizer in list(_living.values()):
        optimizer._hooked_step()
    return add_hook(table, hook)


class Optimizer:
    """Subclass this and define `step`. `defaults` are the options of groups that omit them."""

    _numbers: tuple[str, ...] = ("step",)  # State that loading leaves in its own dtype and place.

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("params must be an iterable of Tensors or dicts, but got a Tensor")
        self.defaults = defaults
        self.state: dict[Tensor, State] = collections.defaultdict(dict)
        self.param_groups: list[Group] = []
        given: list[Any] = list(params)
        if not given:
            raise ValueError("optimizer got an empty parameter list")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)
        self._enlist()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. `closure` computes the loss and the gradients."""
        raise NotImplementedError(f"{type(self).__name__} must implement step")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the parameters' gradients, or with `set_to_none=False` fill them with zeros."""
        for group in self.param_groups:
            clear_gradients(group["params"], set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        """Start to optimize more parameters, with options of their own."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group).__name__}")
        _list_parameters(param_group)
        for name, default in self.defaults.items():
            if param_group.setdefault(name, default) is required:
                raise ValueError(f"the parameter group has no value for the required option {name}")
        if any(
            ("param_names" in old) != ("param_names" in param_group) for old in self.param_groups
        ):
            raise ValueError("either all parameter groups have names, or none has")
        params = set(param_group["params"])
        if len(params) != len(param_group["params"]):
            warnings.warn("a parameter group contains duplicate parameters", stacklevel=3)
        if not params.isdisjoint(self._parameters()):
            raise ValueError("some parameters appear in more than one parameter group")
        self.param_groups.append(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The state and the options, with each parameter replaced by its position."""
        for hook in self._hooks("state_dict_pre").copy().values():
            hook(self)
        return self._through_hooks("state_dict_post", self._packed())

    def _packed(self) -> dict[str, Any]:
        positions: dict[Any, int] = {}
        for position, param in enumerate(self._parameters()):
            positions.setdefault(param, position)
        groups = [
            {name: value for name, value in group.items() if name != "params"}
            | {"params": [positions[param] for param in group["params"]]}
            for group in self.param_groups
        ]
        state = {positions.get(key, key): value for key, value in self.state.items()}
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy what `state_dict` returned, converted to each parameter's dtype and device."""
        state_dict = self._through_hooks("load_state_dict_pre", dict(state_dict))
        saved_groups = state_dict["param_groups"]
        saved_sizes = [len(group["params"]) for group in saved_groups]
        sizes = [len(group["params"]) for group in self.param_groups]
        if saved_sizes != sizes:
            raise ValueError(
                f"the loaded state dict has parameter groups of sizes {saved_sizes}, which "
                f"doesn't match the optimizer's {sizes}"
            )
        keys = [key for group in saved_groups for key in group["params"]]
        params = dict(zip(keys, self._parameters()))
        state: dict[Any, Any] = collections.defaultdict(dict)
        with no_grad():
            for key, value in state_dict["state"].items():
                moved = _moved(value, params[key], self._numbers) if key in params else value
                state[params.get(key, key)] = moved
        groups = []
        for own, saved in zip(self.param_groups, saved_groups):
            names = {"param_names": own["param_names"]} if "param_names" in own else {}
            groups.append(self.defaults | names | copy.deepcopy(saved) | {"params": own["params"]})
        self.__setstate__({"state": state, "param_groups": groups})
        for hook in self._hooks("load_state_dict_post").copy().values():
            hook(self)

    def register_step_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` before each step. It may return new arguments."""
        return add_hook(self._hooked_step().before, hook)

    def register_step_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` after each step."""
        return add_hook(self._hooked_step().after, hook)

    def register_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` before `state_dict`."""
        return add_hook(self._hooks("state_dict_pre"), hook, prepend)

    def register_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` after `state_dict`. It may return another."""
        return add_hook(self._hooks("state_dict_post"), hook, prepend)

    def register_load_state_dict_pre_hook(
        self, hook: Hook, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` before loading. It may return another."""
        return add_hook(self._hooks("load_state_dict_pre"), hook, prepend)

    def register_load_state_dict_post_hook(
        self, hook: Hook, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer)` after loading."""
        return add_hook(self._hooks("load_state_dict_post"), hook, prepend)

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "state": self.state, "param_groups": self.param_groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._enlist()

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for position, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {position}")
            lines += [f"    {name}: {group[name]}" for name in sorted(group) if name != "params"]
            lines.append("")
        return "\n".join([*lines[:-1], ")"])

    def _parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _hooks(self, kind: str) -> HookTable:
        """Made when first needed, since some subclasses never call `__init__`."""
        table: HookTable = vars(self).setdefault(f"_optimizer_{kind}_hooks", HookTable())
        return table

    def _through_hooks(self, kind: str, state_dict: dict[str, Any]) -> dict[str, Any]:
        for hook in self._hooks(kind).copy().values():
            if (replacement := hook(self, state_dict)) is not None:
                state_dict = replacement
        return state_dict

    def _enlist(self) -> None:
        """Be subject to the hooks for every optimizer, those to come too."""
        _living[id(self)] = self
        if _before_every_step or _after_every_step:
            self._hooked_step()

    def _hooked_step(self) -> _HookedStep:
        """Hooks shadow the `step` method, so an optimizer without any pays nothing."""
        step = vars(self).get("step")
        if not isinstance(step, _HookedStep):
            step = vars(self)["step"] = _HookedStep(self)
        return step


class _HookedStep:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.step = optimizer, optimizer.step
        self.before, self.after = HookTable(), HookTable()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = (self.optimizer, *args)
        for hook in [*_before_every_step.values(), *self.before.values()]:
            args, kwargs = hook(self.optimizer, args, kwargs) or (args, kwargs)
        loss = self.step(*args[1:], **kwargs)
        for hook in [*self.after.values(), *_after_every_step.values()]:
            hook(self.optimizer, args, kwargs)
        return loss


def _list_parameters(group: Group) -> None:
    """Make a group's parameters a list of leaves, and file their names separately."""
    given = group["params"]
    if isinstance(given, set):
        raise TypeError("optimizer parameters need a fixed order, which a set does not have")
    items: list[Any] = [given] if isinstance(given, Tensor) else list(given)
    group["params"] = [item[1] if isinstance(item, tuple) else item for item in items]
    if names := [item[0] for item in items if isinstance(item, tuple)]:
        if len(names) != len(items):
            raise ValueError("either all parameters have names, or none has")
        group["param_names"] = names
    for param in group["params"]:
        if not isinstance(param, Tensor):
            raise TypeError(f"an optimizer can only optimize Tensors, not {type(param).__name__}")
        if not (param.is_leaf or param.retains_grad):
            raise ValueError("can't optimize a non-leaf Tensor")


def _moved(state: Any, param: Tensor, kept: tuple[str, ...]) -> Any:
    """A copy of a parameter's saved state."""

    def move(path: pytree.Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if path and path[-1] in kept:
            return leaf.clone()
        dtype = param.dtype if param.dtype.is_floating_point else leaf.dtype
        return leaf.to(param.device, dtype, copy=True)

    return pytree.map_with_paths(
        move, state, lambda value: pytree.DICT if isinstance(value, dict) else pytree.exact(value)
    )
