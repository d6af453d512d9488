"""Running the machinery's own Python at full speed while a call is watched.

The trace hook ignores that code, but merely having a hook makes CPython run it at half speed.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

from stridewise.eager.core.state import local

Result = TypeVar("Result")

_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_suspend, _resume = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"PyThreadState_{verb}Tracing", ctypes.pythonapi))
    for verb in ("Enter", "Leave")
)


def unwatched(work: Callable[..., Result], *args: Any) -> Result:
    """Only for code below an `internal` frame, that never comes to `call_user`."""
    if local.state.watcher is None:
        return work(*args)
    thread = _thread_state()
    try:  # Ctrl-C strikes only after a call of C, so these two always come as a pair.
        _suspend(thread)
        return work(*args)
    finally:
        _resume(thread)
