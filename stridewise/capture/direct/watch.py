"""Finding the Python code that a call runs.

This only says which code must be analysed. It proves nothing, since what C code does is not seen.
"""

from __future__ import annotations

import gc
import sys
from types import CodeType, FrameType
from typing import Any

from stridewise.capture.direct.bytecode import leaves_normally
from stridewise.capture.direct.script import NotProved
from stridewise.eager.source import user_line

# All that these do is record operations, or change state that the guards cover.
TRUSTED = tuple(
    f"stridewise.{name}"
    for name in (
        "eager.declare", "eager.ops", "eager.tensor", "eager.spec", "eager.dtypes", "eager.devices",
        "eager.layout", "eager.autograd.modes", "eager.autograd.surface", "eager.autograd.engine",
        "nn.functional", "nn.modules.members", "nn.utils.clip_grad", "linalg", "special", "fft",
        "amp.autocast_mode", "capture.function", "capture.module", "eager.interrupts",
        "eager.autograd.listeners", "distributed._exchange", "func.",
    )
)  # fmt: skip
TRUSTED_METHODS = ("UpdateRule.step", "Optimizer.zero_grad")
# Not even by way of trusted code: these change state that no guard covers.
FORBIDDEN = ("stridewise.eager.ops.settings", "stridewise.eager.generator")
# It calls a function that the user passed in, which no bytecode has to name.
BORDER = ("stridewise.func._calls", "call_user")
HARMLESS = ("Generator._reserve",)
# Ours, but analysed as the user's code is.
ORDINARY = ("stridewise.nn.modules", "stridewise.nn.parallel", "stridewise.bench")
# These may call CuPy, but nothing of the user's.
CALLS_CUPY = tuple(
    f"stridewise.{name}"
    for name in ("eager.cuda", "eager.memory", "codegen.cuda", "capture.snapshots")
)
LIBRARIES = {*sys.stdlib_module_names, "numpy", "scipy", "ml_dtypes"}
# The attributes that trusted code reads of what it is given.
READS = {
    "stridewise.eager.autograd.engine": ("grad", "backward"),
    "stridewise.nn.utils.clip_grad": ("grad",),
    "stridewise.optim.optimizer": ("grad",),
    "stridewise.optim._rules": ("grad",),
    "stridewise.nn.modules.members": ("_parameters", "_buffers", "_modules"),
    "stridewise.distributed._exchange": ("_channel_number", "_order"),
    "stridewise.func._modules": ("_parameters", "_buffers", "_modules", "training"),
}


def is_trusted(module: str, code: CodeType) -> bool:
    is_optimizer = module.startswith("stridewise.optim") and code.co_qualname in TRUSTED_METHODS
    return is_optimizer or module.startswith(TRUSTED)


def is_library(module: str) -> bool:
    return module.partition(".")[0] in LIBRARIES or module.startswith("namedtuple_")


def _is_housekeeping(module: str, code: CodeType) -> bool:
    """Whether the garbage collector runs it, as it may in the middle of any code."""
    if module.startswith("stridewise.") and code.co_name == "__del__":
        return True
    if module in ("weakref", "_weakrefset"):
        return code.co_qualname.endswith((">.remove", ">._remove", "finalize.__call__"))
    return any(getattr(each, "__code__", None) is code for each in gc.callbacks)


class Watcher:
    """Collects, while it is entered, the code that is not trusted."""

    def __init__(self) -> None:
        self.codes: dict[int, CodeType] = {}  # By identity: equal code may have other globals.
        self.names: set[str] = set()  # What trusted code reads.
        self.obstacle: NotProved | None = None
        self._is_analysed = [True]  # For each frame on the stack.
        self._ignored: FrameType | None = None  # Nothing below this frame is the user's.

    def __enter__(self) -> Watcher:
        sys.setprofile(self._notice)
        return self

    def __exit__(self, *exception: object) -> None:
        sys.setprofile(None)
        self.codes.pop(id(Watcher.__exit__.__code__), None)

    def _notice(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._ignored is not None:
            if frame is self._ignored and event == "return":
                self._ignored = None
            return
        if event == "return" and len(self._is_analysed) > 1:
            was_analysed = self._is_analysed.pop()
            if was_analysed and not leaves_normally(frame):
                self.obstacle = NotProved("an exception leaves a function", user_line())
        if event != "call":
            return
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        is_compiler = module == "stridewise.capture.cache" and code.co_name == "compiled"
        if is_compiler or module.startswith(CALLS_CUPY) or _is_housekeeping(module, code):
            self._ignored = frame
            return
        self.names.update(READS.get(module, ()))
        if module in FORBIDDEN and code.co_qualname not in HARMLESS:
            self.obstacle = NotProved(f"{code.co_name}() changes global state", user_line())
        if code.co_qualname == "Recorder.run":  # A graph break. Compiling is slow when watched.
            sys.setprofile(None)
        is_ours = module.startswith("stridewise.") and not module.startswith(ORDINARY)
        is_internal = not self._is_analysed[-1] and (is_ours or is_library(module))
        is_analysed = not (is_internal or is_trusted(module, code))
        self._is_analysed.append(is_analysed or (module, code.co_name) == BORDER)
        if is_analysed:
            self.codes[id(code)] = code
