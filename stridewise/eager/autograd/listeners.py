"""Objects that act when a backward pass has left its gradients in certain variables.

Unlike hooks, they cost nothing for each variable, and do not keep a call out of the direct tier.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from stridewise.eager.capturing.effects import guarded
from stridewise.eager.capturing.trust import call_user, trusted
from stridewise.eager.core.state import local
from stridewise.eager.core.tensor import Tensor

_listeners: weakref.WeakValueDictionary[int, Listener] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Listener:
    """While it lives, it is called after each backward pass that reaches any of its variables."""

    def __init__(self, variables: Sequence[Tensor]) -> None:
        self.variables, self.is_expecting = list(variables), False
        self._register()

    def __call__(self) -> None:
        raise NotImplementedError

    def end_pass(self, reached: Sequence[Tensor]) -> None:
        if _overlap(self.variables, reached):
            self()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._register()

    def _register(self) -> None:
        _listeners[next(_numbers)] = self


@trusted
def _overlap(variables: Sequence[Tensor], reached: Sequence[Tensor]) -> bool:
    return not set(map(id, reached)).isdisjoint(map(id, variables))


def _living() -> tuple[Listener, ...]:
    """Oldest first, and so alike on all ranks."""
    return tuple(_listeners.values()) if _listeners else ()


class BackwardPass:
    """Gathers the variables that are reached. A pass inside another is a part of that one."""

    def __enter__(self) -> list[Tensor]:
        self._outer = local.state.reached
        self._reached = local.state.reached = [] if self._outer is None else self._outer
        return self._reached

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        local.state.reached = self._outer
        if kind is None and self._outer is None:
            for listener in guarded(_living):
                call_user(listener.end_pass, (self._reached,), {})
