"""Modules that learn the shapes of their tensors from their first input."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from stridewise.eager.autograd.modes import no_grad
from stridewise.eager.core.tensor import Tensor
from stridewise.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

if TYPE_CHECKING:
    from stridewise.nn.modules.module import Module as _Base
else:
    _Base = object  # It goes before a subclass of `Module` among the bases.

__all__ = ["LazyModuleMixin"]


class LazyModuleMixin(_Base):
    """Calls `initialize_parameters` with the first inputs, then turns into `cls_to_become`."""

    cls_to_become: ClassVar[type | None] = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._initialize_hook = self.register_forward_pre_hook(_initialize, with_kwargs=True)

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Override this to `materialize` and fill each uninitialised tensor."""
        raise NotImplementedError(f"{type(self).__name__} must implement initialize_parameters")

    def has_uninitialized_params(self) -> bool:
        return any(map(is_lazy, (*self._parameters.values(), *self._buffers.values())))


def _initialize(module: LazyModuleMixin, args: Any, kwargs: Any) -> None:
    module.initialize_parameters(*args, **kwargs)
    if module.has_uninitialized_params():
        raise RuntimeError(f"{type(module).__name__} has left some tensors uninitialised")
    module._initialize_hook.remove()
    del module._initialize_hook
    if module.cls_to_become is not None:
        module.__class__ = module.cls_to_become


class LazyLayer(LazyModuleMixin):
    """A built-in layer whose first setting, `_inferred`, is 0 until the first input gives it."""

    _inferred: ClassVar[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(0, *args, **kwargs)
        for name in self._shapes_for(0):
            if (tensor := getattr(self, name)) is not None:
                kind = UninitializedParameter if name in self._parameters else UninitializedBuffer
                setattr(self, name, kind(device=tensor.device, dtype=tensor.dtype))

    def _size_in(self, input: Tensor) -> int:
        raise NotImplementedError

    def _shapes_for(self, size: int) -> dict[str, tuple[int, ...]]:
        """Of the tensors that wait for it, by name."""
        raise NotImplementedError

    def reset_parameters(self) -> None:
        if getattr(self, self._inferred) and not self.has_uninitialized_params():
            super().reset_parameters()  # type: ignore[misc]

    @no_grad()
    def initialize_parameters(self, input: Tensor, *args: Any, **kwargs: Any) -> None:
        size, waiting, loaded = self._size_in(input), [], []
        for name, shape in self._shapes_for(size).items():
            if is_lazy(tensor := getattr(self, name)):
                waiting.append((tensor, shape))
            elif tensor is not None:
                loaded.append(tensor)
                if tensor.shape != shape:
                    raise RuntimeError(
                        f"an input of shape {list(input.shape)} needs a {name} of shape "
                        f"{list(shape)}, but {type(self).__name__} has {list(tensor.shape)}"
                    )
        setattr(self, self._inferred, size)
        for tensor, shape in waiting:
            tensor.materialize(shape)
        if waiting:
            values = [tensor.clone() for tensor in loaded]  # From a state dict that lacked some.
            self.reset_parameters()
            for tensor, value in zip(loaded, values):
                tensor.copy_(value)
