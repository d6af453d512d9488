"""Letting a function of your own be taken over by `__torch_function__`, as operators are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from stridewise.eager.core.overrides import call_overriders, find_overriders

__all__ = [
    "handle_torch_function", "has_torch_function", "has_torch_function_unary",
    "has_torch_function_variadic", "is_tensor_like", "wrap_torch_function",
]  # fmt: skip

_F = TypeVar("_F", bound=Callable[..., Any])


def has_torch_function(relevant_args: Iterable[Any]) -> bool:
    """Whether any of the arguments overrides operators."""
    return bool(find_overriders(tuple(relevant_args), {}))


def has_torch_function_variadic(*args: Any) -> bool:
    return has_torch_function(args)


def has_torch_function_unary(arg: Any) -> bool:
    return has_torch_function((arg,))


def handle_torch_function(
    public_api: Callable[..., Any], relevant_args: Iterable[Any], *args: Any, **kwargs: Any
) -> Any:
    """Give the call `public_api(*args, **kwargs)` to those of `relevant_args` that override."""
    return call_overriders(find_overriders(tuple(relevant_args), {}), public_api, args, kwargs)


def is_tensor_like(inp: Any) -> bool:
    """Whether this is a tensor, or anything else with a `__torch_function__`."""
    return hasattr(type(inp), "__torch_function__")


def wrap_torch_function(dispatcher: Callable[..., Iterable[Any]]) -> Callable[[_F], _F]:
    """Make a function overridable. `dispatcher` picks the arguments that may override it."""

    def decorate(function: _F) -> _F:
        @functools.wraps(function)
        def overridable(*args: Any, **kwargs: Any) -> Any:
            if overriders := find_overriders(tuple(dispatcher(*args, **kwargs)), {}):
                return call_overriders(overriders, overridable, args, kwargs)
            return function(*args, **kwargs)

        return cast(_F, overridable)

    return decorate
