"""What the built-in layers share: declaring settings, and making parameters."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, ClassVar, TypeVar, dataclass_transform

from stridewise.eager import functions
from stridewise.eager.constructors import extract_parameters
from stridewise.eager.hints import DeviceLike, DType, Sequence, Tensor
from stridewise.nn import init
from stridewise.nn.modules.module import Module
from stridewise.nn.parameter import Parameter

Sizes = int | Sequence[int]  # One number for every spatial dimension, or one for each.


class Layer(Module):
    """A built-in layer. Its `repr` is `_shown`, filled in from its attributes."""

    _shown: ClassVar[str] = ""

    def _set_up(self) -> None:
        """Check and normalise the attributes that `settings` has just assigned."""

    def extra_repr(self) -> str:
        return self._shown.format_map(self.__dict__)

    def _show_changed(self, **defaults: object) -> str:
        """For the end of a `repr`: the settings that differ from these defaults."""
        changed = [name for name, default in defaults.items() if self.__dict__[name] != default]
        return "".join(f", {name}={self.__dict__[name]}" for name in changed)


L = TypeVar("L", bound=Layer)


@dataclass_transform(eq_default=False)
def settings(cls: type[L]) -> type[L]:
    """Give a layer an `__init__` that takes its annotated attributes, as a dataclass has.

    Unless the class says otherwise, its `repr` shows them all.
    """
    Settings = extract_parameters(cls)

    @functools.wraps(Settings.__init__)
    def __init__(self: L, *args: Any, **kwargs: Any) -> None:
        super(cls, self).__init__()
        for name, value in vars(Settings(*args, **kwargs)).items():
            setattr(self, name, value)
        self._set_up()

    cls.__init__ = __init__  # type: ignore[method-assign, assignment]
    if not any("_shown" in vars(base) for base in cls.__mro__ if base is not Layer):
        cls._shown = ", ".join(f"{x.name}={{{x.name}}}" for x in dataclasses.fields(Settings))
    return cls


def new_parameter(
    shape: Sequence[int], device: DeviceLike, dtype: DType | None, wanted: bool = True
) -> Any:
    """An uninitialised parameter, or None unless it is `wanted`."""
    return Parameter(functions.empty(shape, device=device, dtype=dtype)) if wanted else None


def fill_by_fan(fan: int, *tensors: Tensor | None) -> None:
    """The default initialisation of most layers: uniform within `1 / sqrt(fan)` of zero."""
    bound = 1 / math.sqrt(fan) if fan else 0
    for tensor in tensors:
        if tensor is not None:
            init.uniform_(tensor, -bound, bound)
