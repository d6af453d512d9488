"""Switching gradient recording on and off."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core.state import AUTOGRAD, local

__all__ = [
    "enable_grad", "inference_mode", "is_grad_enabled", "is_inference_mode_enabled", "no_grad",
    "set_grad_enabled",
]  # fmt: skip

F = TypeVar("F", bound=Callable[..., Any])


@trusted
def is_grad_enabled() -> bool:
    """Whether operations on this thread are recorded for `backward`."""
    return bool(local.state.allowed & AUTOGRAD)


@trusted
def is_inference_mode_enabled() -> bool:
    """Whether this thread is inside `inference_mode`."""
    return local.state.inference


@trusted
def _switch(enabled: bool, inference: bool) -> tuple[bool, bool]:
    state = local.state
    before = bool(state.allowed & AUTOGRAD), state.inference
    records = enabled and not inference
    state.allowed = state.allowed | AUTOGRAD if records else state.allowed & ~AUTOGRAD
    state.inference = inference
    return before


def resumed_by(run: Callable[..., Any], generator: Any) -> Generator[Any, Any, Any]:
    """The generator, with each stretch between two yields made by `run(resume, message)`."""
    resume, message = generator.send, None
    while True:
        try:
            value = run(resume, message)
        except StopIteration as stop:
            return stop.value
        try:
            resume, message = generator.send, (yield value)
        except BaseException as error:
            resume, message = generator.throw, error


class GradMode:
    """A context, and a decorator of functions and generators."""

    def __init__(self, enabled: bool, inference: bool | None = None) -> None:
        self._enabled, self._inference = enabled, inference
        self._outer: list[tuple[bool, bool]] = []

    def __enter__(self) -> None:
        inference = is_inference_mode_enabled() if self._inference is None else self._inference
        self._outer.append(_switch(self._enabled, inference))

    def __exit__(self, *exception: object) -> None:
        _switch(*self._outer.pop())

    def __call__(self, function: F) -> F:
        enabled, inference = self._enabled, self._inference

        def in_mode(*args: Any, **kwargs: Any) -> Any:
            with GradMode(enabled, inference):
                return function(*args, **kwargs)

        def resume_in_mode(resume: Callable[[Any], Any], message: Any) -> Any:
            with GradMode(enabled, inference):
                return resume(message)

        def generate_in_mode(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            # The mode holds while the generator runs, and not while its consumer does.
            return (yield from resumed_by(resume_in_mode, function(*args, **kwargs)))

        wrapper = generate_in_mode if inspect.isgeneratorfunction(function) else in_mode
        return cast(F, functools.wraps(function)(wrapper))


class _BareOrCalled(GradMode):
    """Allows `@no_grad` as well as `@no_grad()`."""

    def __new__(cls, function: Any = None, **options: Any) -> Any:
        return cls()(function) if callable(function) else super().__new__(cls)


class no_grad(_BareOrCalled):
    """Record nothing for `backward`."""

    def __init__(self) -> None:
        super().__init__(False)


class enable_grad(_BareOrCalled):
    """Record for `backward`, even inside `no_grad`."""

    def __init__(self) -> None:
        super().__init__(True)


class inference_mode(_BareOrCalled):
    """Record nothing for `backward`. Results are ordinary tensors, as under `no_grad`."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__(not mode, inference=bool(mode))


class set_grad_enabled(GradMode):
    """Takes effect at once; used as a context or a decorator, it is undone afterwards."""

    def __init__(self, mode: bool) -> None:
        super().__init__(mode)
        super().__enter__()

    def __enter__(self) -> None:
        if not self._outer:
            super().__enter__()

    def __call__(self, function: F) -> F:
        self.__exit__()
        return super().__call__(function)
