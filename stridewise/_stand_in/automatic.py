"""Compiling a program that does not ask for it: its outermost module calls and optimizer steps.

Only methods of classes are replaced. What is known of an object is kept here, by its identity, and
it is an argument of its compiled call, so it is neither changed nor kept alive.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from stridewise._stand_in.candidates import CANDIDATES, Candidate
from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core.state import local
from stridewise.nn.modules.module import Module
from stridewise.optim import optimizer

Method = Callable[..., Any]


class _Thread(threading.local):
    is_in_call = False


_thread = _Thread()
_replacements: weakref.WeakSet[Method] = weakref.WeakSet()


@functools.cache
def install() -> None:
    Module.__call__ = _compiled_if_outermost(Module.__call__)  # type: ignore[method-assign]
    enlist = optimizer.Optimizer._enlist

    def enlist_compiled(self: optimizer.Optimizer) -> None:
        _replace_step(type(self))
        enlist(self)

    optimizer.Optimizer._enlist = enlist_compiled  # type: ignore[method-assign]
    for each in list(optimizer._living.values()):
        _replace_step(type(each))


def _replace_step(cls: type[Any]) -> None:
    owner: Any = next(base for base in cls.__mro__ if "step" in vars(base))
    step = vars(owner)["step"]
    if isinstance(step, FunctionType) and step not in _replacements:
        owner.step = _compiled_if_outermost(step)


def _compiled_if_outermost(method: Method) -> Method:
    @functools.wraps(method)
    def replacement(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_nested():
            return method(self, *args, **kwargs)
        return _call_outermost(method, self, args, kwargs)

    _replacements.add(replacement)
    return replacement


@trusted
def _is_nested() -> bool:
    """It is always so in a call that is being watched."""
    return local.state.recorder is not None or _thread.is_in_call


def _call_outermost(method: Method, owner: Any, args: Any, kwargs: Any) -> Any:
    key = id(owner), method
    candidate = CANDIDATES.get(key) or Candidate(key, owner, method)
    if candidate.is_step and any(map(callable, (*args, *kwargs.values()))):
        candidate.note_eager_call("it is given a closure")
        return method(owner, *args, **kwargs)  # So the closure's modules are the outermost.
    try:
        _thread.is_in_call = True
        return candidate.choose(owner, args, kwargs)(owner, *args, **kwargs)
    finally:
        _thread.is_in_call = False
