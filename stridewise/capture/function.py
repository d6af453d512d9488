"""A compiled function."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from stridewise.capture.arrays.choosing import Chooser
from stridewise.capture.compile.cache import TraceCache
from stridewise.capture.direct.script import MISS
from stridewise.capture.direct.tier import DirectTier
from stridewise.capture.replay.recorder import Recorder
from stridewise.codegen.cpu.target import why_no_code
from stridewise.eager import upcalls
from stridewise.eager.autograd.modes import resumed_by
from stridewise.eager.capturing.effects import guarded
from stridewise.eager.capturing.interrupts import recovers
from stridewise.eager.capturing.trust import call_user, internal
from stridewise.eager.core.state import local
from stridewise.eager.runtime import platform

# What a nested call adds to the depth of recursion: `__call__`, `_call_plainly` and `call_user`.
# Python 3.11 counts one more, for calling an object that is not a function.
FRAMES_PER_CALL = 3 + (sys.version_info < (3, 12))
# The wrapper answers for these itself, or a copy would not be compiled.
NOT_SHARED = ("__copy__", "__deepcopy__", "__setstate__")


class Settings(NamedTuple):
    """The options of `compile` that matter after it has returned."""

    fullgraph: bool = False
    dynamic: bool | None = None
    verify: bool = False
    options: dict[str, Any] | None = None

    def new_cache(self, name: str) -> TraceCache:
        options = self.options or {}
        # Verification has bounds on the errors of sums, but not on those of Winograd's transforms.
        uses_winograd = bool(options.get("winograd", True)) and not self.verify
        freezes = bool(options.get("freezing", True))
        cache = TraceCache(name, self.dynamic, self.verify, None, freezes, uses_winograd)
        if reason := why_no_code():
            cache.gave_up, cache.replay_reason = True, f"it runs eagerly, since {reason}"
            cache.log.warn_once("giving up", f"{name} runs eagerly: {reason}")
        return cache

    def reduced(self, original: object) -> tuple[Any, ...]:
        """How to pickle or copy something compiled: compile it again."""
        return functools.partial(upcalls.compile, **self._asdict()), (original,)


class CompiledFunction:
    """Behaves as the callable that it wraps, also as a method, and shares its attributes."""

    __slots__ = (
        "_uncompiled", "_compile_options", "_is_generator", "_trace_cache", "_direct_tier",
        "_arrays",
        "__dict__", "__weakref__",
    )  # fmt: skip

    def __init__(
        self, function: Callable[..., Any], settings: Settings, cache: TraceCache | None = None
    ) -> None:
        self._uncompiled, self._compile_options = function, settings
        self._is_generator = inspect.isgeneratorfunction(function)
        name = getattr(function, "__qualname__", type(function).__name__)
        self._trace_cache = cache or settings.new_cache(name)
        self._direct_tier = DirectTier(self._trace_cache)
        self._arrays = Chooser(function, self._trace_cache, settings.fullgraph, settings.options)
        functools.update_wrapper(self, function, updated=())

    def __getattr__(self, name: str) -> Any:
        if name in NOT_SHARED or name in CompiledFunction.__slots__:
            raise AttributeError(f"a compiled function has no attribute {name!r}")
        return getattr(self._uncompiled, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not _is_own(name) and name not in vars(self):
            with contextlib.suppress(AttributeError):  # A method takes no attributes.
                return setattr(self._uncompiled, name, value)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name) if name in vars(self) else delattr(self._uncompiled, name)

    def __dir__(self) -> list[str]:
        return [*{*super().__dir__(), *dir(self._uncompiled)}]

    def __repr__(self) -> str:
        return f"<compiled {self._uncompiled!r}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        function = self._uncompiled
        if instance is None or not hasattr(type(function), "__get__"):
            return self
        if isinstance(function, types.FunctionType):
            return types.MethodType(self, instance)
        bound = function.__get__(instance, owner)
        if type(bound) is types.MethodType and bound.__func__ is function:
            return types.MethodType(self, bound.__self__)
        if bound is function:
            return self
        return CompiledFunction(bound, self._compile_options, self._trace_cache)

    def __reduce__(self) -> Any:
        found = inspect.getmodule(self._uncompiled)
        for part in getattr(self, "__qualname__", "?").split("."):
            found = getattr(found, part, None)
        is_decorated = found is self  # type: ignore[comparison-overlap]
        return (
            self._trace_cache.name
            if is_decorated
            else self._compile_options.reduced(self._uncompiled)
        )

    @internal
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        cache = self._trace_cache
        cache.calls += 1
        for entry in self._direct_tier.entries.in_use:
            result = entry(args, kwargs)
            if result is not MISS:
                cache.direct_calls += 1
                return result
        if local.state.recorder is not None or cache.gave_up:
            return self._call_plainly(guarded(_wrapped_by, self), args, kwargs)
        if self._is_generator:
            return resumed_by(self._resume, self._uncompiled(*args, **kwargs))
        if self._arrays.takes(args, kwargs):
            return self._arrays.call(args, kwargs)
        return self._replay(self._uncompiled, args, kwargs)

    def _call_plainly(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Inside another compiled call, or having given up. Our frames cost the user no depth."""
        outer = local.state.recorder
        is_strict = self._compile_options.fullgraph and isinstance(outer, Recorder)
        _headroom.change(FRAMES_PER_CALL)
        try:
            with outer.forbidding_breaks() if is_strict else contextlib.nullcontext():  # type: ignore[union-attr]
                return call_user(function, args, kwargs)
        finally:
            _headroom.change(-FRAMES_PER_CALL)

    @recovers
    def _replay(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        recorder = Recorder(self._trace_cache, self._compile_options.fullgraph)
        result = self._direct_tier.replay(recorder, function, args, kwargs)
        if recorder.is_idle:
            self._trace_cache.note_idle_call(args, kwargs, result)
        return result

    def _resume(self, resume: Callable[[Any], Any], message: Any) -> Any:
        """Each stretch of a generator between two yields is a call of its own."""
        is_plain = local.state.recorder is not None or self._trace_cache.gave_up
        return (self._call_plainly if is_plain else self._replay)(resume, (message,), {})


def _wrapped_by(compiled: CompiledFunction) -> Callable[..., Any]:
    return compiled._uncompiled


def _is_own(name: str) -> bool:
    """What describes the wrapper. All else, `__defaults__` too, may change what a call does."""
    describes = (*functools.WRAPPER_ASSIGNMENTS, "__wrapped__", "__signature__", "__class__")
    return name in CompiledFunction.__slots__ or name in describes


class _Headroom:
    """Raises the limit on recursion by what nested calls add, and lowers it again."""

    def __init__(self) -> None:
        self._lock, self._lent, self._limit = threading.RLock(), 0, 0
        platform.release_in_children(self._lock)

    def change(self, frames: int) -> None:
        with self._lock:
            limit = sys.getrecursionlimit()
            sys.setrecursionlimit(limit)  # This fails now if putting it back would fail later.
            lent = self._lent if limit == self._limit else 0  # The program may have set its own.
            self._lent = max(lent + frames, 0)
            self._limit = limit - lent + self._lent
            sys.setrecursionlimit(self._limit)


_headroom = _Headroom()
