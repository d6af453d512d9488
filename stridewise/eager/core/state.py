"""Dispatch keys, and the state that each thread keeps for itself."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from stridewise.eager.capturing.effects import Watcher
    from stridewise.eager.core.autocast import Precisions
    from stridewise.eager.core.devices import Device
    from stridewise.eager.core.storage import Recorder
    from stridewise.eager.core.transforms import Transform

# An operation visits the handler of each key that is set, highest first, and then a backend.
# Keys are plain integers because every operation pays for combining them.
CAPTURE = 1 << 0
AUTOGRAD = 1 << 1
PROFILE = 1 << 2
TRANSFORM = 1 << 3
EVERY_KEY = CAPTURE | AUTOGRAD | PROFILE | TRANSFORM


class ThreadState:
    """What the modes (`no_grad`, `compile`, `vmap`, the profiler) have set on one thread."""

    __slots__ = (
        "included", "allowed", "recorder", "default_device", "inference", "autocast",
        "saving_hooks", "level", "watcher", "backward_pass", "quietly",
    )  # fmt: skip

    def __init__(self) -> None:
        self.included = 0  # Keys that apply whatever the operands: a factory has none.
        self.allowed = EVERY_KEY
        self.recorder: Recorder | None = None
        self.default_device: Device | None = None
        self.inference = False
        self.autocast: Precisions | None = None  # While autocast is on for some device.
        self.saving_hooks: tuple[Callable[..., Any], Callable[..., Any]] | None = None
        self.level: Transform | None = None  # The innermost function transform.
        self.watcher: Watcher | None = None  # While a compiled call is watched.
        self.backward_pass: object = None  # The outermost one that is running.
        # NumPy warns about overflow and NaN, and PyTorch does not. Running a kernel in a
        # context where the warnings are off costs far less than `np.errstate` around each.
        context = contextvars.Context()
        context.run(np.seterr, all="ignore")
        self.quietly: Callable[..., Any] = context.run


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


local = _Local()


class recording:
    """Send this thread's operations to a recorder, or with None, run them at once.

    They are the runtime's own, so a running function transform does not lift their results.
    """

    KEYS = CAPTURE | TRANSFORM

    __slots__ = ("_state", "_outer")

    def __init__(self, state: ThreadState, recorder: Recorder | None) -> None:
        self._state, self._outer = state, (state.recorder, state.included & self.KEYS)
        state.recorder = recorder
        state.included = state.included & ~self.KEYS | (CAPTURE if recorder else 0)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        state = self._state
        state.recorder, keys = self._outer
        state.included = state.included & ~self.KEYS | keys
