"""`__torch_function__`: arguments that take an operator call over."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stridewise.eager.dtypes import DType
from stridewise.eager.spec import Size
from stridewise.eager.tensor import Tensor

# Arguments of these exact types need no second look.
PLAIN_TYPES: set[type] = {Tensor, bool, int, float, complex, str, type(None), slice, DType, Size}


class _Suspension(threading.local):
    active = False


_suspension = _Suspension()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Treat subclasses as plain tensors, so that the parts of an operator are not overridden."""
    before, _suspension.active = _suspension.active, True
    try:
        yield
    finally:
        _suspension.active = before


def find_overriders(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """One argument of each type that overrides operators; subclasses before their bases."""
    found: list[Any] = []
    for argument in _flattened((*args, *kwargs.values())):
        kind = type(argument)
        if kind in PLAIN_TYPES or getattr(kind, "__torch_function__", None) is None:
            continue
        if kind not in map(type, found) and not _suspension.active:
            bases = (at for at, other in enumerate(found) if isinstance(argument, type(other)))
            found.insert(next(bases, len(found)), argument)
    return found


def call_overriders(
    overriders: list[Any], func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    types = tuple(map(type, overriders))
    for overrider in overriders:
        result = overrider.__torch_function__(func, types, args, kwargs)
        if result is not NotImplemented:
            return result
    raise TypeError(f"no implementation found for '{func.__name__}' on types {list(types)}")


def call(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a function that does not look for overrides itself."""
    if overriders := find_overriders(args, kwargs):
        return call_overriders(overriders, func, args, kwargs)
    return func(*args, **kwargs)


def _flattened(arguments: Sequence[Any]) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, (list, tuple)):
            yield from argument
        else:
            yield argument
