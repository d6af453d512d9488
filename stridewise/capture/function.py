"""A compiled function."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import threading
import types
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from stridewise.capture.compile.cache import TraceCache
from stridewise.capture.direct.script import MISS
from stridewise.capture.direct.tier import DirectTier
from stridewise.capture.replay.recorder import Recorder
from stridewise.eager import upcalls
from stridewise.eager.capturing.effects import guarded
from stridewise.eager.capturing.interrupts import recovers
from stridewise.eager.capturing.trust import call_user, internal
from stridewise.eager.core.state import local

# What a nested call adds to the depth of recursion: `__call__`, `_call_plainly` and `call_user`.
# Python 3.11 counts one more, for calling an object that is not a function.
FRAMES_PER_CALL = 3 + (sys.version_info < (3, 12))
# The wrapper answers for these itself, or a copy would not be compiled.
NOT_SHARED = ("__copy__", "__deepcopy__", "__setstate__")

_changing_limit = threading.RLock()
os.register_at_fork(after_in_child=_changing_limit._at_fork_reinit)  # type: ignore[attr-defined]


class Settings(NamedTuple):
    """The options of `compile` that matter after it has returned."""

    fullgraph: bool = False
    dynamic: bool | None = None
    verify: bool = False

    def reduced(self, original: object) -> tuple[Any, ...]:
        """How to pickle or copy something compiled: compile it again."""
        return functools.partial(upcalls.compile, **self._asdict()), (original,)


class CompiledFunction:
    """Behaves as the callable that it wraps, also as a method, and shares its attributes."""

    __slots__ = (
        "_function", "_settings", "_is_generator", "_cache", "_direct", "__dict__", "__weakref__",
    )  # fmt: skip

    def __init__(
        self, function: Callable[..., Any], settings: Settings, cache: TraceCache | None = None
    ) -> None:
        self._function, self._settings = function, settings
        self._is_generator = inspect.isgeneratorfunction(function)
        name = getattr(function, "__qualname__", type(function).__name__)
        self._cache = cache or TraceCache(name, settings.dynamic, settings.verify)
        self._direct = DirectTier(self._cache)
        functools.update_wrapper(self, function, updated=())

    def __getattr__(self, name: str) -> Any:
        if name in NOT_SHARED or name in CompiledFunction.__slots__:
            raise AttributeError(f"a compiled function has no attribute {name!r}")
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not _is_own(name) and name not in vars(self):
            with contextlib.suppress(AttributeError):  # A method takes no attributes.
                return setattr(self._function, name, value)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name) if name in vars(self) else delattr(self._function, name)

    def __dir__(self) -> list[str]:
        return [*{*super().__dir__(), *dir(self._function)}]

    def __repr__(self) -> str:
        return f"<compiled {self._function!r}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self._function, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __reduce__(self) -> Any:
        found = inspect.getmodule(self._function)
        for part in getattr(self, "__qualname__", "?").split("."):
            found = getattr(found, part, None)
        is_decorated = found is self  # type: ignore[comparison-overlap]
        return self._cache.name if is_decorated else self._settings.reduced(self._function)

    @internal
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        cache = self._cache
        cache.calls += 1
        for entry in self._direct.entries.in_use:
            result = entry(args, kwargs)
            if result is not MISS:
                cache.direct_calls += 1
                return result
        if local.state.recorder is not None or cache.gave_up:
            return self._call_plainly(guarded(_wrapped_by, self), args, kwargs)
        if self._is_generator:
            return self._generate(self._function(*args, **kwargs))
        return self._replay(self._function, args, kwargs)

    def _call_plainly(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Inside another compiled call, or having given up. Our frames cost the user no depth."""
        outer = local.state.recorder
        is_strict = self._settings.fullgraph and isinstance(outer, Recorder)
        _raise_recursion_limit(FRAMES_PER_CALL)
        try:
            with outer.forbidding_breaks() if is_strict else contextlib.nullcontext():  # type: ignore[union-attr]
                return call_user(function, args, kwargs)
        finally:
            _raise_recursion_limit(-FRAMES_PER_CALL)

    @recovers
    def _replay(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        recorder = Recorder(self._cache, self._settings.fullgraph)
        result = self._direct.replay(recorder, function, args, kwargs)
        if recorder.is_idle:
            self._cache.note_idle_call(args, kwargs, result)
        return result

    def _generate(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Each stretch between two yields is a call of its own."""
        resume: Callable[[Any], Any] = generator.send
        message = None
        while True:
            is_plain = local.state.recorder is not None or self._cache.gave_up
            try:
                value = (self._call_plainly if is_plain else self._replay)(resume, (message,), {})
            except StopIteration as stop:
                return stop.value
            try:
                resume, message = generator.send, (yield value)
            except BaseException as error:
                resume, message = generator.throw, error


def _wrapped_by(compiled: CompiledFunction) -> Callable[..., Any]:
    return compiled._function


def _is_own(name: str) -> bool:
    return name in CompiledFunction.__slots__ or (name.startswith("__") and name.endswith("__"))


def _raise_recursion_limit(frames: int) -> None:
    with _changing_limit:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit)  # This fails now if putting it back would fail later.
        sys.setrecursionlimit(limit + frames)
