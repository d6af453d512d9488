"""`__torch_function__`: arguments that take an operator call over."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stridewise.eager.capturing.effects import Varying
from stridewise.eager.core.devices import Device
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.layout import MemoryFormat
from stridewise.eager.core.spec import Size
from stridewise.eager.core.tensor import Tensor

# Arguments of these exact types need no second look.
PLAIN_TYPES: set[type] = {Tensor, bool, int, float, complex, str, type(None), slice, type(...)}
PLAIN_TYPES |= {Device, DType, MemoryFormat, Size, Varying}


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


def is_suspended() -> bool:
    return _suspension.active


def mixed_with_pytorch() -> TypeError:
    return TypeError(
        "a Stridewise tensor and PyTorch cannot be mixed; convert the tensor with from_dlpack()"
    )


def find_overriders(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """One argument of each type that overrides operators; subclasses before their bases."""
    found: list[Any] = []
    for argument in (*args, *kwargs.values()):
        if type(argument) in PLAIN_TYPES:
            continue
        for item in argument if isinstance(argument, (list, tuple)) else (argument,):
            if type(item) not in PLAIN_TYPES:
                _consider(item, found)
    return found


def _consider(argument: Any, found: list[Any]) -> None:
    kind = type(argument)
    if getattr(kind, "__torch_function__", None) is None or _suspension.active:
        return
    if kind not in map(type, found):
        # PyTorch's tensors speak the same protocol, and would hand the call back for ever.
        if any(base.__module__ == "torch._C" for base in kind.__mro__):
            raise mixed_with_pytorch()
        bases = (at for at, other in enumerate(found) if isinstance(argument, type(other)))
        found.insert(next(bases, len(found)), argument)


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
