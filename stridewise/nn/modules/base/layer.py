"""What the built-in layers share: declaring settings, and making parameters."""

from __future__ import annotations

import inspect
import math
from typing import Any, ClassVar, TypeVar, dataclass_transform

from stridewise.eager import functions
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
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    fields = [
        inspect.Parameter(name, kind, default=vars(cls).get(name, empty), annotation=annotation)
        for name, annotation in inspect.get_annotations(cls).items()
    ]
    signature = inspect.Signature([inspect.Parameter("self", kind), *fields])
    for name in vars(cls).keys() & signature.parameters:
        delattr(cls, name)  # A class attribute would keep a parameter from taking the name.

    def __init__(self: L, *args: Any, **kwargs: Any) -> None:
        try:
            given = signature.bind(self, *args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}(): {error}") from None
        super(cls, self).__init__()
        for field in fields:
            setattr(self, field.name, given.get(field.name, field.default))
        self._set_up()

    vars(__init__)["__signature__"] = signature
    cls.__init__ = __init__  # type: ignore[method-assign, assignment]
    if not any("_shown" in vars(base) for base in cls.__mro__ if base is not Layer):
        cls._shown = ", ".join(f"{field.name}={{{field.name}}}" for field in fields)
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
