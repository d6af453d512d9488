"""PyTorch's older ways to compile. Here both are `compile`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from stridewise._compile import compile

__all__ = ["is_scripting", "is_tracing", "script", "trace"]

F = TypeVar("F", bound=Callable[..., Any])


def script(obj: F) -> F:
    return obj if isinstance(obj, type) else compile(obj)


def trace(func: F, example_inputs: Any = None, check_trace: bool = True, strict: bool = True) -> F:
    """The examples are not needed: nothing is frozen, and each call follows its own branches."""
    return compile(func)


def is_scripting() -> bool:
    return False


def is_tracing() -> bool:
    return False
