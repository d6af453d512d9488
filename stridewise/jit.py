"""PyTorch's older ways to compile. Here both are `compile`, which needs none of the hints."""

from __future__ import annotations

import builtins
import typing
from collections.abc import Callable
from typing import Any, Final, TypeVar

from stridewise._compile import compile

__all__ = [
    "Final", "annotate", "export", "ignore", "interface", "is_scripting", "is_tracing",
    "isinstance", "script", "script_if_tracing", "trace", "unused",
]  # fmt: skip

F = TypeVar("F", bound=Callable[..., Any])


def script(obj: F, optimize: None = None, *, example_inputs: Any = None) -> F:
    return obj if builtins.isinstance(obj, type) else compile(obj)


def trace(
    func: F,
    example_inputs: Any = None,
    check_trace: bool = True,
    strict: bool = True,
    *,
    check_inputs: Any = None,
    check_tolerance: float = 1e-5,
    example_kwarg_inputs: Any = None,
) -> F:
    """The examples are not needed: nothing is frozen, and each call follows its own branches."""
    return compile(func)


def is_scripting() -> bool:
    return False


def is_tracing() -> bool:
    return False


def _hint(fn: F) -> F:
    return fn


export = interface = script_if_tracing = unused = _hint
_overload = _overload_method = _script_if_tracing = _hint


def ignore(drop: Any = False, **kwargs: Any) -> Any:
    """A decorator, with arguments or without."""
    return drop if callable(drop) or builtins.isinstance(drop, property) else _hint


def annotate(the_type: Any, the_value: Any) -> Any:
    return the_value


def isinstance(obj: Any, target_type: Any) -> bool:
    """It also looks inside containers, for a type such as `list[Tensor]`."""
    origin, parts = typing.get_origin(target_type), typing.get_args(target_type)
    if type(target_type) is tuple:
        return any(isinstance(obj, each) for each in target_type)
    if origin not in (list, tuple, dict):
        return isinstance(obj, parts) if parts else builtins.isinstance(obj, target_type)
    if not builtins.isinstance(obj, origin):
        return False
    if origin is tuple and ... not in parts:
        return len(obj) == len(parts) and all(map(isinstance, obj, parts))
    if origin is dict:
        return all(all(map(isinstance, item, parts)) for item in obj.items())
    return all(isinstance(each, parts[0]) for each in obj)
