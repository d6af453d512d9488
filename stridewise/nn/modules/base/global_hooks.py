"""Hooks that apply to every module. They run before a module's own."""

from __future__ import annotations

from stridewise.nn.modules.base.handles import Hook, HookTable, RemovableHandle, add_hook

forward_pre_hooks = HookTable()
forward_hooks = HookTable()
backward_pre_hooks = HookTable()
backward_hooks = HookTable()
# The numbers of the hooks in those four, so that a call asks one table, and so does its guard.
around_calls: dict[int, None] = {}

on_registration = {kind: HookTable() for kind in ("parameter", "buffer", "module")}


def _around_calls(table: HookTable, hook: Hook, **flags: bool) -> RemovableHandle:
    handle = add_hook(table, hook, False, **flags)
    around_calls[handle.id] = None
    handle._extras.append(around_calls)
    return handle


def register_module_forward_pre_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_forward_pre_hook`, for every module."""
    return _around_calls(forward_pre_hooks, hook)


def register_module_forward_hook(
    hook: Hook, *, with_kwargs: bool = False, always_call: bool = False
) -> RemovableHandle:
    """`Module.register_forward_hook`, for every module."""
    return _around_calls(forward_hooks, hook, with_kwargs=with_kwargs, always_call=always_call)


def register_module_full_backward_pre_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_full_backward_pre_hook`, for every module."""
    return _around_calls(backward_pre_hooks, hook)


def register_module_full_backward_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_full_backward_hook`, for every module."""
    return _around_calls(backward_hooks, hook)


def register_module_parameter_registration_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(module, name, parameter)` as one is registered. It may return another."""
    return add_hook(on_registration["parameter"], hook)


def register_module_buffer_registration_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(module, name, buffer)` as one is registered. It may return another."""
    return add_hook(on_registration["buffer"], hook)


def register_module_module_registration_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(module, name, child)` as one is registered. It may return another."""
    return add_hook(on_registration["module"], hook)
