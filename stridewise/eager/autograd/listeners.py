"""Objects that act when a backward pass has left its gradients in certain variables.

Unlike hooks, they cost nothing for each variable, and do not keep a call out of the direct tier.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, cast

from stridewise.eager.autograd.history import history_of
from stridewise.eager.capturing.effects import guarded
from stridewise.eager.capturing.trust import call_user, trusted
from stridewise.eager.core.state import local
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.wrappers import Wrapper

_listeners: weakref.WeakValueDictionary[int, Listener] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Listener:
    """While it lives, it is called after each backward pass that reaches any of its variables."""

    def __init__(self, variables: Sequence[Tensor]) -> None:
        self.variables, self.is_expecting = list(variables), False
        self._register()

    def __call__(self, unchanged: tuple[bool, ...]) -> None:
        """For each batch that it has heard of, whether its gradients are surely as they were."""
        raise NotImplementedError

    def batches(self) -> Sequence[Sequence[Tensor]]:
        """Those of its variables that it wants to hear of during the pass that now starts."""
        return ()

    def note_batch(self, place: int, batch: Sequence[Tensor]) -> None:
        """The variables of this batch, and of all before it, have got gradients."""

    def note_failure(self) -> None:
        """A backward pass has raised."""

    def end_pass(self, reached: Sequence[Tensor], unchanged: tuple[bool, ...]) -> None:
        if _overlap(self.variables, reached):
            self(unchanged)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._register()

    def _register(self) -> None:
        self.number = next(_numbers)
        _listeners[self.number] = self


def is_living(number: int) -> bool:
    return number in _listeners


@trusted
def _overlap(variables: Sequence[Tensor], reached: Sequence[Tensor]) -> bool:
    return not set(map(id, reached)).isdisjoint(map(id, variables))


def _living() -> tuple[Listener, ...]:
    """Oldest first, and so alike on all ranks."""
    return tuple(_listeners.values()) if _listeners else ()


class GradientWatch:
    """Tells whether a hook, or a pass inside this one, may have changed a variable's gradient."""

    def __init__(self, variable: Tensor) -> None:
        self._history = history_of(variable)
        assert self._history.grad is not None
        self._gradient, self._has_expired = self._history.grad, False
        self._state, storage = self._present_state(), self._gradient._storage
        if local.state.recorder is None:
            storage.add_dependent(self)
        else:  # A deferred write makes a new version, and running the trace leaves none.
            self._has_expired = storage.version is None

    def expire(self) -> None:
        self._has_expired = True

    @property
    def is_unchanged(self) -> bool:
        is_same = self._history.grad is self._gradient and self._present_state() == self._state
        return is_same and self._gradient._storage.is_watched and not self._has_expired

    def _present_state(self) -> tuple[object, ...]:
        gradient = self._gradient
        return gradient._storage, gradient._storage.version, gradient._spec, gradient._offset


class Follower:
    """How far one listener's batches have got, in one pass."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self.batches = listener, call_user(listener.batches, (), {})
        self._lacking = [set(map(id, batch)) for batch in self.batches]
        self._places = {each: at for at, batch in enumerate(self._lacking) for each in batch}
        self._watches: list[list[GradientWatch]] = []

    def note(self, variable: Tensor) -> None:
        gradient = history_of(variable).grad
        if id(variable) not in self._places or gradient is None or isinstance(gradient, Wrapper):
            return
        self._lacking[self._places[id(variable)]].discard(id(variable))
        while (place := len(self._watches)) < len(self.batches) and self._is_whole(place):
            call_user(self._listener.note_batch, (place, self.batches[place]), {})
            self._watches.append(list(map(GradientWatch, self.batches[place])))

    def unchanged(self) -> tuple[bool, ...]:
        return tuple([all(each.is_unchanged for each in batch) for batch in self._watches])

    def _is_whole(self, place: int) -> bool:
        """A hook may have taken a gradient away again."""
        gradients = (history_of(each).grad for each in self.batches[place])
        return not self._lacking[place] and all(each is not None for each in gradients)


class BackwardPass:
    """Gathers the variables that are reached. A pass inside another is a part of that one."""

    def __enter__(self) -> BackwardPass:
        if (outer := local.state.backward_pass) is not None:
            return cast(BackwardPass, outer)
        self._reached: list[Tensor] = []
        self._recorder = local.state.recorder
        self._followers = {id(each): Follower(each) for each in guarded(_living)}
        batches = [batch for each in self._followers.values() for batch in each.batches]
        self.awaited = {id(variable) for batch in batches for variable in batch}
        local.state.backward_pass = self
        return self

    def note(self, variable: Tensor) -> None:
        self._reached.append(variable)
        # The graph of a compiled call's own backward pass would have run before this pass ends.
        if id(variable) in self.awaited and local.state.recorder is self._recorder:
            for follower in self._followers.values():
                follower.note(variable)

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if local.state.backward_pass is not self:
            return
        local.state.backward_pass = None
        for listener in guarded(_living):
            if kind is not None:
                call_user(listener.note_failure, (), {})
                continue
            follower = self._followers.get(id(listener))
            unchanged = () if follower is None else follower.unchanged()
            call_user(listener.end_pass, (self._reached, unchanged), {})
