"""Objects that act when a backward pass has left its gradients in certain variables.

Unlike hooks, they cost nothing for each variable, and do not keep a call out of the direct tier.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from stridewise.eager.effects import perform
from stridewise.eager.tensor import Tensor

_listeners: weakref.WeakValueDictionary[int, Listener] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Listener:
    """While it lives, it is called after each backward pass that reaches any of its variables."""

    def __init__(self, variables: Sequence[Tensor]) -> None:
        self.variables, self.is_expecting = list(variables), False
        self._register()

    def __call__(self) -> None:
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._register()

    def _register(self) -> None:
        self.listener_number = next(_numbers)
        _listeners[self.listener_number] = self


def set_expecting(listener_number: int, value: bool) -> None:
    """Set a listener's `is_expecting`, in a way that the direct tier repeats.

    It goes by number because guards tell numbers apart, but not objects that are alike.
    """
    perform(functools.partial(_set_expecting, listener_number, value))


def _set_expecting(listener_number: int, value: bool) -> tuple[()]:
    _listeners[listener_number].is_expecting = value
    return ()


class _Local(threading.local):
    reached: list[Tensor] | None = None


_local = _Local()


class BackwardPass:
    """Gathers the variables that are reached. A pass inside another is a part of that one."""

    def __enter__(self) -> list[Tensor]:
        self._outer = _local.reached
        self._reached = _local.reached = [] if self._outer is None else self._outer
        return self._reached

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        _local.reached = self._outer
        if _listeners and kind is None and self._outer is None:
            reached = set(map(id, self._reached))
            for listener in list(_listeners.values()):  # Oldest first, and so alike on all ranks.
                if not reached.isdisjoint(map(id, listener.variables)):
                    listener()
