"""A compiled function."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from stridewise.capture.cache import TraceCache
from stridewise.capture.direct.script import MISS
from stridewise.capture.direct.tier import DirectTier
from stridewise.capture.recorder import Recorder
from stridewise.eager.interrupts import recovers
from stridewise.eager.state import local


class Settings(NamedTuple):
    """The options of `compile` that matter after it has returned."""

    fullgraph: bool = False
    dynamic: bool | None = None
    verify: bool = False

    def reduced(self, original: object) -> tuple[Any, ...]:
        """How to pickle or copy something compiled: compile it again."""
        from stridewise import compile

        return functools.partial(compile, **self._asdict()), (original,)


class CompiledFunction:
    """Behaves as the function that it wraps, also as a method."""

    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self.settings = function, settings
        self._is_generator = inspect.isgeneratorfunction(function)
        name = getattr(function, "__qualname__", type(function).__name__)
        self._cache = TraceCache(name, settings.dynamic, settings.verify)
        self._direct = DirectTier(self._cache)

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
        return self._cache.name if is_decorated else self.settings.reduced(self._function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._cache.calls += 1
        for entry in self._direct.entries:
            result = entry(args, kwargs)
            if result is not MISS:
                self._cache.direct_calls += 1
                return result
        if self._is_generator:
            return self._generate(self._function(*args, **kwargs))
        return self._replay(self._function, args, kwargs)

    def sibling(self, function: Callable[..., Any]) -> CompiledFunction:
        """Another function that shares what has been compiled for this one."""
        other = CompiledFunction(function, self.settings)
        other._cache = self._cache
        return other

    @recovers
    def _replay(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer = local.state.recorder
        if isinstance(outer, Recorder) and self.settings.fullgraph:
            with outer.forbidding_breaks():
                return function(*args, **kwargs)
        if outer is not None or self._cache.gave_up:
            return function(*args, **kwargs)
        recorder = Recorder(self._cache, self.settings.fullgraph)
        result = self._direct.replay(recorder, function, args, kwargs)
        if recorder.is_idle:
            self._cache.note_idle_call(args, kwargs, result)
        return result

    def _generate(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Each stretch between two yields is a call of its own."""
        resume: Callable[[Any], Any] = generator.send
        message = None
        while True:
            try:
                value = self._replay(resume, (message,), {})
            except StopIteration as stop:
                return stop.value
            try:
                resume, message = generator.send, (yield value)
            except BaseException as error:
                resume, message = generator.throw, error
