"""Subclasses of `Tensor`, which operators hand on to their results unless they opt out."""

from __future__ import annotations

import builtins
import inspect

from stridewise.eager.core import overrides, transforms
from stridewise.eager.core.declare import PROPERTIES, operator
from stridewise.eager.core.primitive import View
from stridewise.eager.core.tensor import wrap
from stridewise.eager.core.wrappers import Wrapper
from stridewise.eager.hints import Any, Callable, Iterator, Sequence, Tensor

ALIAS = View("alias", rule=lambda x: (x, 0), derivative=lambda grad: grad)


def recast(fresh: Tensor, cls: type[Tensor]) -> Tensor:
    """An instance of `cls` that takes the place of a tensor that nothing else refers to."""
    if type(fresh) is cls:
        return fresh
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"expected a subclass of Tensor, but got {cls!r}")
    tensor = wrap(fresh._storage, fresh._spec, fresh._offset, fresh._array, cls)
    tensor._base, tensor._history, tensor._writes = fresh._base, fresh._history, fresh._writes
    return tensor


@operator(function=False, out=False, verbatim=True)
def as_subclass(input: Tensor, cls: builtins.type[Any]) -> Any:
    """A view of the whole tensor, with its history, that is an instance of `cls`."""
    return recast(ALIAS(input), cls)


def _make_subclass(cls: type[Tensor], data: Tensor, require_grad: bool = False) -> Tensor:
    tensor = recast(transforms.variable_data(data), cls)
    with overrides.suspended():
        return tensor.requires_grad_(require_grad)


def _keep_subclass(
    cls: type[Tensor],
    func: Callable[..., Any],
    types: Sequence[type],
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    """The default `__torch_function__`: the plain operator, with results of this class."""
    if overrides.is_suspended():  # Only PyTorch, whose function `func` then is, asks again.
        raise overrides.mixed_with_pytorch()
    if not all(issubclass(cls, kind) for kind in types):
        return NotImplemented
    with overrides.suspended():
        return _converted(func(*args, **(kwargs or {})), cls)


def _converted(result: Any, cls: type[Tensor]) -> Any:
    if isinstance(result, Tensor):
        is_done = isinstance(result, (cls, Wrapper))
        return result if is_done else as_subclass(result, cls)
    if isinstance(result, Iterator):
        return (_converted(each, cls) for each in result)
    if isinstance(result, (tuple, list)) and any(isinstance(each, Tensor) for each in result):
        rebuild = getattr(type(result), "_make", type(result))
        return rebuild([_converted(each, cls) for each in result])
    return result


def _overridable(plain: property) -> property:
    def get(tensor: Tensor) -> Any:
        return overrides.call(plain.__get__, (tensor,), {})

    return property(get, plain.fset)


def _prepare_subclass(cls: type[Tensor], /, **options: Any) -> None:
    """Properties such as `.T` learn of overrides only here, so plain tensors pay nothing."""
    super(Tensor, cls).__init_subclass__(**options)
    if cls.__torch_function__ is None:
        overrides.PLAIN_TYPES.add(cls)
        return
    for name, plain in PROPERTIES.items():
        gives_tensor = plain.fget.__annotations__["return"] == "Tensor"
        if gives_tensor and inspect.getattr_static(cls, name) is plain:
            setattr(cls, name, _overridable(plain))


for _name, _member in {
    "__init_subclass__": classmethod(_prepare_subclass),
    "__torch_function__": classmethod(_keep_subclass),
    "_make_subclass": staticmethod(_make_subclass),
}.items():
    setattr(Tensor, _name, _member)
