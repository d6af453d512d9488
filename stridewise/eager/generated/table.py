"""The kernels that have been generated, and the switch that keeps them from use."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from stridewise.eager import upcalls
from stridewise.eager.capturing.trust import never_trusted
from stridewise.eager.core.spec import OperandSpec
from stridewise.eager.runtime.memory import Array

VARIABLE = "STRIDEWISE_GENERATED_KERNELS"
MOST_KERNELS = 4096


@dataclasses.dataclass(frozen=True)
class Slot:
    """Where an operand goes: a tensor with this spec, or a number or generator of this type."""

    spec: OperandSpec


@dataclasses.dataclass(frozen=True)
class Operation:
    """A call with slots among its arguments, at any depth. The operands are in their order."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    is_primitive: bool = False


def map_arguments(function: Callable[[Any], Any], value: Any) -> Any:
    """Only plain containers are opened: a `Size` is a leaf."""
    kind = type(value)
    if kind is dict:
        return {name: map_arguments(function, each) for name, each in value.items()}
    if kind in (tuple, list):
        return kind([map_arguments(function, each) for each in value])
    return function(value)


class Kernel(Protocol):
    """A function of tensors, numbers and generators, as one launch."""

    writes: dict[int, int]  # For each operand that the function writes to, how often it does.

    def suits(self, values: Sequence[Any]) -> bool:
        """Whether it does with these values what the function would."""

    def __call__(self, values: Sequence[Any]) -> list[Array]:
        """The memory that the function returns. A tensor is given as its array."""

    def returned(self, arrays: Sequence[Array], operands: Sequence[Any]) -> Any:
        """What the function returns, given that memory."""


def _requested() -> bool:
    text = os.environ.get(VARIABLE) or "1"
    if text not in ("0", "1"):
        raise ValueError(f"{VARIABLE} must be 0 or 1, not {text!r}")
    return text == "1"


is_enabled = _requested()
_kernels: dict[tuple[Any, ...], Kernel | None] = {}


class use_generated_kernels:
    """Choose whether eager mode runs large operations as generated code, or all of them in NumPy.

    It holds for the whole process, from this call on or, in a `with`, until the block ends.
    """

    @never_trusted
    def __init__(self, mode: bool) -> None:
        global is_enabled
        if not isinstance(mode, bool):
            raise TypeError(f"use_generated_kernels expects a bool, not {type(mode).__name__}")
        self._before, is_enabled = is_enabled, mode

    def __enter__(self) -> None:
        pass

    @never_trusted
    def __exit__(self, *exception: object) -> None:
        global is_enabled
        is_enabled = self._before


def kernel_for(key: tuple[Any, ...], describe: Callable[[], Operation]) -> Kernel | None:
    """The kernel with a key, or None if there can be none. `describe` says what a new one does."""
    try:
        return _kernels[key]
    except KeyError:
        pass
    kernel = upcalls.generate(describe())
    if len(_kernels) >= MOST_KERNELS:
        _kernels.clear()  # Their code is kept elsewhere, so those in use are soon back.
    return _kernels.setdefault(key, kernel)
