"""A compiled function."""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from collections.abc import Callable, Generator
from typing import Any

from stridewise.capture.cache import TraceCache
from stridewise.capture.graphs import CompilerWarning
from stridewise.capture.recorder import Recorder
from stridewise.eager.state import local

PATIENCE = 32  # After so many calls that had to compile, most calls must stop needing to.


class CompiledFunction:
    """Behaves as the function that it wraps, also as a method."""

    def __init__(self, function: Callable[..., Any], fullgraph: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._fullgraph = function, fullgraph
        self._is_generator = inspect.isgeneratorfunction(function)
        self._cache = TraceCache()
        self._calls = self._calls_that_compiled = 0
        self._gave_up = False

    def __repr__(self) -> str:
        return f"<compiled {self._function!r}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self._function, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_generator:
            return self._generate(self._function(*args, **kwargs))
        return self._replay(self._function, args, kwargs)

    def _replay(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer = local.state.recorder
        if outer is not None or self._gave_up:
            return function(*args, **kwargs)
        misses = self._cache.misses
        self._calls += 1
        with Recorder(self._cache, self._fullgraph):
            result = function(*args, **kwargs)
        if self._cache.misses > misses:
            self._note_miss()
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

    def _note_miss(self) -> None:
        self._calls_that_compiled += 1
        if self._calls_that_compiled >= max(PATIENCE, self._calls // 2):
            self._gave_up = True
            warnings.warn(
                f"{self._function!r} runs eagerly from now on: {self._calls_that_compiled} of its "
                f"{self._calls} calls had to compile, because their operations or shapes differed",
                CompilerWarning,
                stacklevel=4,
            )
