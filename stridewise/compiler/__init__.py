"""What a program can ask of the compiler, and tell it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from stridewise._compile import compile
from stridewise.eager.capturing.reasons import Reason
from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core.state import CAPTURE, local
from stridewise.nn.modules.module import Module

__all__ = [
    "allow_in_graph", "assume_constant_result", "compile", "cudagraph_mark_step_begin", "disable",
    "is_compiling", "is_dynamo_compiling", "is_exporting", "list_backends", "reset",
]  # fmt: skip

F = TypeVar("F")


@trusted
def is_compiling() -> bool:
    """Whether this code runs inside a compiled call, or is being exported."""
    return local.state.recorder is not None


@trusted
def is_exporting() -> bool:
    return getattr(local.state.recorder, "is_exporting", False)


def is_dynamo_compiling() -> bool:
    return is_compiling() and not is_exporting()


def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """Make a function, or the calls of a class's instances, run eagerly, behind a graph break.

    What it calls runs eagerly too, whatever `recursive` says, unless that is compiled itself.
    """
    if fn is None:
        return functools.partial(disable, reason=reason)
    if not callable(fn):
        raise TypeError(f"disable expects a function or a module, not {type(fn).__name__}")
    if isinstance(fn, type):
        fn.__call__ = disable(fn.__call__, reason=reason)  # type: ignore[method-assign]
        return fn
    name = getattr(fn, "__qualname__", type(fn).__name__)
    why = Reason(
        f"compiling is disabled for {name}" + (f": {reason}" if reason else ""),
        "take `compiler.disable` off it",
    )
    if isinstance(fn, Module):
        return _Disabled(fn, why)

    @functools.wraps(fn)
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        return _call_eagerly(fn, args, kwargs, why)

    return eagerly


class _Disabled(Module):
    def __init__(self, module: Module, why: Reason) -> None:
        super().__init__()
        self._orig_mod, self._why = module, why

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _call_eagerly(self._orig_mod, args, kwargs, self._why)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_orig_mod"), name)


def _call_eagerly(function: Callable[..., Any], args: Any, kwargs: Any, why: Reason) -> Any:
    state = local.state
    if (recorder := state.recorder) is None or is_exporting():
        return function(*args, **kwargs)
    recorder.flush(why)
    try:
        state.recorder, state.included = None, state.included & ~CAPTURE
        return function(*args, **kwargs)
    finally:
        state.recorder, state.included = recorder, state.included | CAPTURE


def allow_in_graph(fn: F) -> F:
    """A hint that changes nothing, since any function can be captured."""
    return fn


def assume_constant_result(fn: F) -> F:
    """A hint that changes nothing: all that the result depends on is still guarded."""
    return fn


def reset() -> None:
    """It changes nothing, since compiled code is never stale, and goes when its function does."""


def cudagraph_mark_step_begin() -> None:
    """It changes nothing, since no call writes over the results of an earlier one."""


def list_backends(exclude_tags: Any = ()) -> list[str]:
    return ["inductor", "stridewise"]
