"""A compiled function."""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from collections.abc import Callable, Generator
from typing import Any

from stridewise.capture.cache import TraceCache
from stridewise.capture.recorder import Recorder
from stridewise.eager.state import local


class CompiledFunction:
    """Behaves as the function that it wraps, also as a method."""

    def __init__(self, function: Callable[..., Any], fullgraph: bool, dynamic: bool | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._fullgraph = function, fullgraph
        self._is_generator = inspect.isgeneratorfunction(function)
        self._cache = TraceCache(getattr(function, "__qualname__", type(function).__name__), dynamic)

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
        if outer is not None or self._cache.gave_up:
            return function(*args, **kwargs)
        with Recorder(self._cache, self._fullgraph):
            return function(*args, **kwargs)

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

