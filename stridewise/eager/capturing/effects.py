"""How trusted code tells a compiled call of state that is neither an argument nor a mode."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from stridewise.eager.capturing.trust import internal
from stridewise.eager.core.state import local

if TYPE_CHECKING:
    from stridewise.eager.core.tensor import Tensor

T = TypeVar("T")


class Access(enum.Enum):
    """What is done with a tensor's `.grad`."""

    READ = enum.auto()
    WRITE = enum.auto()
    ACCUMULATE = enum.auto()


class Watcher(Protocol):
    """Learns, from one call of a compiled function, what a later call must check and repeat."""

    def note_query(self, query: Callable[..., Any], args: Sequence[Any], answer: Any) -> None:
        """See `guarded`."""

    def note_effect(self, args: Sequence[Any], is_done: bool) -> None:
        """One is about to be performed, or has been."""

    def note_gradient(self, tensor: Tensor, access: Access) -> None:
        """It is about to happen."""

    def note_backward_pass(self) -> None:
        """One is about to start."""

    def note_placement(self, tensor: Tensor) -> None:
        """Where the tensor lies in its storage, or the size of that, is about to matter."""

    def is_as_found(self, tensor: Tensor) -> bool:
        """Whether a later call could find the tensor, with its present values, before it starts."""

    def refuse(self, reason: str) -> None:
        """Something is done that only running the function's Python would repeat."""


class Varying:
    """A number that an effect gave, under the name by which a graph takes it as an input.

    It is only an operand. It has no arithmetic, since a result would no longer have the name.
    """

    __slots__ = ("value", "source")

    def __init__(self, value: int | float, source: tuple[int, int]) -> None:
        self.value = value
        self.source = source  # Which of the call's effects, and which of that one's numbers.


@internal
def perform(effect: Callable[..., Sequence[Any]], *args: Any) -> Sequence[Any]:
    """Call an effect, which moves state of our own on and returns numbers to use as operands.

    A direct call performs it again, with the objects that then stand where `args` were found. In
    a compiled call, the numbers come back as `Varying`.
    """
    recorder, watcher = local.state.recorder, local.state.watcher
    if watcher is not None:
        watcher.note_effect(args, is_done=False)
    values = effect(*args) if recorder is None else recorder.perform(effect, args)
    if (watcher := local.state.watcher) is not None:
        watcher.note_effect(args, is_done=True)
    return values


@internal
def guarded(query: Callable[..., T], *args: Any) -> T:
    """Call a function that changes nothing. A direct call is made only if it answers the same."""
    answer = query(*args)
    if (watcher := local.state.watcher) is not None:
        watcher.note_query(query, args, answer)
    return answer


def warn(message: str, stacklevel: int) -> None:
    """As `warnings.warn`, for an operator that eager mode may otherwise run as one kernel."""
    if (recorder := local.state.recorder) is not None:
        recorder.note_warning()
    warnings.warn(message, stacklevel=stacklevel + 1)


def note_gradient(tensor: Tensor, access: Access) -> None:
    if (watcher := local.state.watcher) is not None:
        watcher.note_gradient(tensor, access)


def note_placement(tensor: Tensor) -> None:
    if (watcher := local.state.watcher) is not None:
        watcher.note_placement(tensor)


class Setting(Generic[T]):
    """A choice that holds for the whole process."""

    def __init__(self, value: T) -> None:
        self._value = value
        self._query = lambda: self._value

    def get(self) -> T:
        return guarded(self._query)

    def set(self, value: T) -> None:
        if (watcher := local.state.watcher) is not None:
            watcher.refuse("it changes global state")
        self._value = value
