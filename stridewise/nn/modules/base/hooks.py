"""Calling a module, and the hooks that run around its forward and backward passes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.eager.autograd.history import gradient_edge, is_tracked, restrict, set_producer
from stridewise.eager.autograd.nodes import Gradients, Node
from stridewise.eager.capturing.effects import guarded
from stridewise.eager.core.tensor import Tensor
from stridewise.nn.modules.base import global_hooks
from stridewise.nn.modules.base.global_hooks import around_calls
from stridewise.nn.modules.base.handles import (
    FlaggedHook,
    Hook,
    HookTable,
    RemovableHandle,
    add_hook,
    hooks_in,
)

# By the number of its handle, the module that each hook was registered on.
_registered_on: weakref.WeakValueDictionary[int, Hooked] = weakref.WeakValueDictionary()


def _module_for(runner: Hooked, number: int) -> Hooked:
    """A compiled module shares its hooks with the original, and each hook gets its own."""
    owner = _registered_on.get(number, runner)
    return owner if vars(owner) is vars(runner) else runner


class Hooked:
    """The part of `Module` that makes it callable."""

    forward: Callable[..., Any]

    def __init__(self) -> None:
        self._forward_pre_hooks = HookTable()
        self._forward_hooks = HookTable()
        self._backward_pre_hooks = HookTable()
        self._backward_hooks = HookTable()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (
            self._forward_pre_hooks
            or self._forward_hooks
            or self._backward_pre_hooks
            or self._backward_hooks
            or around_calls
        ):
            return self._call_with_hooks(args, kwargs)
        return self.forward(*args, **kwargs)

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`. It may return other arguments."""
        return self._add_hook(self._forward_pre_hooks, hook, prepend, with_kwargs=with_kwargs)

    def register_forward_hook(
        self,
        hook: Hook,
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`. It may return another output."""
        return self._add_hook(
            self._forward_hooks, hook, prepend, with_kwargs=with_kwargs, always_call=always_call
        )

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_output)`. It may return another `grad_output`."""
        return self._add_hook(self._backward_pre_hooks, hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)`. It may return another `grad_input`."""
        return self._add_hook(self._backward_hooks, hook, prepend)

    def _add_hook(
        self, table: HookTable, hook: Hook, prepend: bool, **flags: bool
    ) -> RemovableHandle:
        handle = add_hook(table, hook, prepend, **flags)
        _registered_on[handle.id] = self
        return handle

    def _bound(self, shared: HookTable, own: HookTable) -> list[tuple[FlaggedHook, Hooked]]:
        """Each hook, with the module to give it."""
        owners = [guarded(_module_for, self, key) for key in own]
        return [(hook, self) for hook in hooks_in(shared)] + list(zip(hooks_in(own), owners))

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output, backward, called = None, None, 0

        def notify(hook: FlaggedHook, module: Hooked) -> Any:
            given = (args, kwargs) if hook.with_kwargs else (args,)
            return hook(module, *given, output)

        try:
            for hook, module in self._bound(
                global_hooks.forward_pre_hooks, self._forward_pre_hooks
            ):
                args, kwargs = module._call_pre_hook(hook, args, kwargs)
            if (
                self._backward_pre_hooks
                or self._backward_hooks
                or global_hooks.backward_pre_hooks
                or global_hooks.backward_hooks
            ):
                backward = BackwardHooks(self)
                args = backward.watch_inputs(args)
            output = self.forward(*args, **kwargs)
            for hook, module in self._bound(global_hooks.forward_hooks, self._forward_hooks):
                called += 1
                output = _unless_none(notify(hook, module), output)
        except Exception:
            later = self._bound(global_hooks.forward_hooks, self._forward_hooks)[called:]
            for hook, module in later:
                if hook.always_call:
                    notify(hook, module)
            raise
        return output if backward is None else backward.watch_output(output)

    def _call_pre_hook(
        self, hook: FlaggedHook, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if not hook.with_kwargs:
            changed = _unless_none(hook(self, args), args)
            return changed if isinstance(changed, tuple) else (changed,), kwargs
        changed = _unless_none(hook(self, args, kwargs), (args, kwargs))
        if not (isinstance(changed, tuple) and len(changed) == 2):
            raise RuntimeError("a forward pre-hook with kwargs must return None or (args, kwargs)")
        return changed


class BackwardHooks:
    """The backward hooks of one call. A node on each side of the module sees the gradients."""

    def __init__(self, module: Hooked) -> None:
        self.pre_hooks = module._bound(global_hooks.backward_pre_hooks, module._backward_pre_hooks)
        self.hooks = module._bound(global_hooks.backward_hooks, module._backward_hooks)
        self.input_count, self.inputs_are_tracked = 0, False
        self.grad_output: Gradients | None = None

    def watch_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self.input_count, self.inputs_are_tracked = len(args), any(map(is_tracked, args))
        return tuple(_watched(args, self._leave))

    def watch_output(self, output: Any) -> Any:
        if not isinstance(output, tuple):
            return _watched([output], self._enter)[0]
        return getattr(type(output), "_make", tuple)(_watched(output, self._enter))

    def _enter(self, grad_output: Gradients) -> Gradients:
        for hook, module in self.pre_hooks:
            grad_output = _replaced(grad_output, hook(module, grad_output))
        self.grad_output = grad_output
        if not self.inputs_are_tracked:
            self._leave((None,) * self.input_count)
        return grad_output

    def _leave(self, grad_input: Gradients) -> Gradients:
        grad_output, self.grad_output = self.grad_output, None
        for hook, module in self.hooks if grad_output is not None else ():
            grad_input = _replaced(grad_input, hook(module, grad_input, grad_output))
        return grad_input


class ModuleBoundary(Node):
    """Shows the gradients of some values to `watcher`, and passes on what it returns."""

    def __init__(self, values: Sequence[Any], watcher: Callable[[Gradients], Gradients]) -> None:
        self.places = [place for place, value in enumerate(values) if is_tracked(value)]
        self.count, self.watcher = len(values), watcher
        tensors = [values[place] for place in self.places]
        super().__init__(list(map(gradient_edge, tensors)), [tensor._spec for tensor in tensors])

    def apply(self, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        by_place = dict(zip(self.places, gradients))
        answer = self.watcher(tuple(map(by_place.get, range(self.count))))
        return [answer[place] for place in self.places]


def _watched(values: Sequence[Any], watcher: Callable[[Gradients], Gradients]) -> list[Any]:
    node, watched = ModuleBoundary(values, watcher), list(values)
    for result, place in enumerate(node.places):
        tensor: Tensor = values[place]
        watched[place] = tensor.view(tensor.shape)
        set_producer(watched[place], (node, result))
        restrict(watched[place], "for a module's backward hook")  # A write would bypass the hook.
    return watched


def _unless_none(answer: Any, original: Any) -> Any:
    return original if answer is None else answer


def _replaced(gradients: Gradients, answer: Gradients | None) -> Gradients:
    if answer is not None and len(answer) != len(gradients):
        raise RuntimeError(
            f"a backward hook returned {len(answer)} gradients, but {len(gradients)} are expected"
        )
    return gradients if answer is None else answer
