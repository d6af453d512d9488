"""State dicts: a module's tensors under their dotted names."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.core.tensor import Tensor
from stridewise.nn.modules.base.handles import Hook, HookTable, RemovableHandle, add_hook, hooks_in
from stridewise.nn.modules.base.members import Members
from stridewise.nn.parameter import Parameter, UninitializedTensorMixin, is_lazy

EXTRA_STATE = "_extra_state"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"_IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


class Stateful(Members):
    """The part of `Module` that saves and restores its tensors."""

    _version = 1  # Recorded in a state dict, so that a class can convert its older layouts.

    def __init__(self) -> None:
        super().__init__()
        self._state_dict_pre_hooks = HookTable()
        self._state_dict_hooks = HookTable()
        self._load_state_dict_pre_hooks = HookTable()
        self._load_state_dict_post_hooks = HookTable()

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The parameters and persistent buffers. They share the module's memory."""
        if destination is None:
            destination = OrderedDict()
            vars(destination)["_metadata"] = OrderedDict()
        metadata = {"version": self._version}
        getattr(destination, "_metadata", {})[prefix[:-1]] = metadata
        for hook in hooks_in(self._state_dict_pre_hooks):
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(
                    destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars
                )
        for hook in hooks_in(self._state_dict_hooks):
            replacement: dict[str, Any] | None = hook(self, destination, prefix, metadata)
            destination = destination if replacement is None else replacement
        return destination

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy values into the module's tensors, or with `assign`, adopt the given tensors."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"Expected state_dict to be dict-like, got {type(state_dict)}.")
        keys, errors = IncompatibleKeys([], []), list[str]()
        versions = getattr(state_dict, "_metadata", {})

        def load(module: Stateful, entries: dict[str, Any], prefix: str) -> None:
            metadata = {**versions.get(prefix[:-1], {}), "assign_to_params_buffers": assign}
            module._load_from_state_dict(entries, prefix, metadata, True, *keys, errors)
            for name, child in module._modules.items():
                if child is not None:
                    path = f"{prefix}{name}."
                    load(child, {k: v for k, v in entries.items() if k.startswith(path)}, path)
            for hook in hooks_in(module._load_state_dict_post_hooks):
                hook(module, keys)

        load(self, OrderedDict(state_dict), "")
        if strict:
            errors[:0] = [
                f"{kind} key(s) in state_dict: " + ", ".join(f'"{key}"' for key in found) + "."
                for kind, found in zip(("Missing", "Unexpected"), keys)
                if found
            ]
        if errors:
            heading = f"Error(s) in loading state_dict for {type(self).__name__}:"
            raise RuntimeError("\n\t".join([heading, *errors]))
        return keys

    def get_extra_state(self) -> Any:
        """Override this and `set_extra_state` to keep any other value in the state dict."""
        raise RuntimeError(f"{type(self).__name__} does not define get_extra_state")

    def set_extra_state(self, state: Any) -> None:
        raise RuntimeError(f"{type(self).__name__} does not define set_extra_state")

    def register_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, prefix, keep_vars)` before the module is saved."""
        return add_hook(self._state_dict_pre_hooks, hook)

    def register_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, metadata)` after the module is saved."""
        return add_hook(self._state_dict_hooks, hook)

    _register_state_dict_hook = register_state_dict_post_hook

    def register_load_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Before loading, call `hook` with the module and `_load_from_state_dict`'s arguments."""
        return self._register_load_state_dict_pre_hook(hook, with_module=True)

    def _register_load_state_dict_pre_hook(
        self, hook: Hook, with_module: bool = False
    ) -> RemovableHandle:
        return add_hook(self._load_state_dict_pre_hooks, hook, with_module=with_module)

    def register_load_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, incompatible_keys)` after loading. It may edit the keys."""
        return add_hook(self._load_state_dict_post_hooks, hook)

    def _own_state(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for name, tensor in (*self._parameters.items(), *self._buffers.items())
            if tensor is not None and name not in self._non_persistent_buffers_set
        }

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        """Save this module without its children."""
        for name, tensor in self._own_state().items():
            destination[prefix + name] = tensor if keep_vars or is_lazy(tensor) else tensor.detach()
        if type(self).get_extra_state is not Stateful.get_extra_state:
            destination[prefix + EXTRA_STATE] = self.get_extra_state()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load this module without its children."""
        reports = missing_keys, unexpected_keys, error_msgs
        for hook in hooks_in(self._load_state_dict_pre_hooks):
            module = (self,) if hook.with_module else ()
            hook(*module, state_dict, prefix, local_metadata, strict, *reports)
        names = list(self._own_state())
        if type(self).set_extra_state is not Stateful.set_extra_state:
            names.append(EXTRA_STATE)
        assign = local_metadata.get("assign_to_params_buffers", False)
        for name in names:
            key = prefix + name
            if key not in state_dict:
                missing_keys += [key] if strict else []
            elif name == EXTRA_STATE:
                self.set_extra_state(state_dict[key])
            elif problem := self._load_tensor(name, key, state_dict[key], assign):
                error_msgs.append(problem)
        for key in state_dict if strict else ():
            name, dot, _ = key.removeprefix(prefix).partition(".")
            if key.startswith(prefix) and name not in (self._modules if dot else names):
                unexpected_keys.append(key)

    @no_grad()
    def _load_tensor(self, name: str, key: str, value: object, assign: bool) -> str | None:
        """Returns what is wrong with the value, if anything is."""
        current = self._own_state()[name]
        if not isinstance(value, Tensor):
            return f'expected a Tensor for "{key}", but the checkpoint has a {type(value).__name__}'
        if is_lazy(value):
            return None if is_lazy(current) else f'"{key}" is uninitialised in the checkpoint'
        if isinstance(current, UninitializedTensorMixin):
            current.materialize(value.shape)
        if value.shape == (1,) and not current.ndim:
            value = value[0]
        if value.shape != current.shape:
            return (
                f"size mismatch for {key}: the checkpoint has shape {list(value.shape)}, "
                f"and the model has {list(current.shape)}"
            )
        if not assign:
            current.copy_(value)
        elif isinstance(current, Parameter):
            adopted = value if isinstance(value, Parameter) else Parameter(value, False)
            setattr(self, name, adopted.requires_grad_(current.requires_grad))
        else:
            setattr(self, name, value)
        return None
