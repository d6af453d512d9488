"""Leaving a thread in order after Ctrl-C.

An interrupt can strike inside `__enter__` or on the way into `__exit__`, so `with` alone does not
guarantee that a mode is left again.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core.state import ThreadState, local
from stridewise.eager.core.storage import ACTIVE_RECORDERS
from stridewise.eager.runtime import platform

P = ParamSpec("P")
R = TypeVar("R")

INTERRUPTS = (KeyboardInterrupt, SystemExit)  # What signal handlers raise.
# From Python 3.14 on, `with` enters a lock by an ordinary call, and an interrupt can follow that.
LOCKS_AT_RISK = platform.LASTING_LOCKS if sys.version_info >= (3, 14) else []

modes_of = operator.attrgetter(*ThreadState.__slots__)


def restore_modes(state: ThreadState, modes: tuple[Any, ...]) -> None:
    """Put back what `modes_of` returned."""
    for name, value in zip(ThreadState.__slots__, modes):
        setattr(state, name, value)


def _held_locks() -> list[Any]:
    return [lock for lock in LOCKS_AT_RISK if lock._is_owned()]


def _release_all_but(held: list[Any]) -> None:
    for lock in _held_locks():
        while lock not in held and lock._is_owned():
            lock.release()


def recovers(function: Callable[P, R]) -> Callable[P, R]:
    """If the function is interrupted, finish what it has recorded and undo its modes."""

    @trusted
    @functools.wraps(function)
    def recovering(*args: P.args, **kwargs: P.kwargs) -> R:
        state = local.state
        modes, outer_recorders, hook = modes_of(state), ACTIVE_RECORDERS.copy(), sys.gettrace()
        held = _held_locks() if LOCKS_AT_RISK else []
        try:
            return function(*args, **kwargs)
        except INTERRUPTS:
            if hook is None:  # Capture watches some calls through this hook.
                sys.settrace(None)
            try:
                for recorder in ACTIVE_RECORDERS - outer_recorders:
                    if recorder.thread is state:
                        recorder.close()
            finally:
                restore_modes(state, modes)
                _release_all_but(held)
            raise

    return recovering
