"""Tensors that a module registers when they are assigned to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

from stridewise.eager import functions
from stridewise.eager.core import overrides
from stridewise.eager.core.spec import Size
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.eager.core.transforms import variable_data
from stridewise.eager.hints import DeviceLike, DType
from stridewise.eager.ops.sparse.tensor import SparseTensor

__all__ = [
    "Buffer", "Parameter", "UninitializedBuffer", "UninitializedParameter",
    "UninitializedTensorMixin", "is_lazy",
]  # fmt: skip


class _Registered(Tensor):
    """A leaf that shares another tensor's memory. Operations on it return plain tensors."""

    __torch_function__: ClassVar[Any] = None

    def __new__(cls, data: Tensor | None = None, *args: Any, **kwargs: Any) -> Self:
        data = functions.empty(0) if data is None else data
        if not isinstance(data, Tensor):
            raise TypeError(f"a {cls.__name__} is made from a Tensor, not {type(data).__name__}")
        if isinstance(data, SparseTensor):
            member: Self = _sparse_member(cls, data)
            return member
        data = variable_data(data)
        alias = wrap(data._storage, data._spec, data._offset, data._array, cls)
        alias._writes = data._write_counter()
        alias._storage.mark_as_weight()
        assert isinstance(alias, cls)
        return alias


class Parameter(_Registered):
    """A tensor that is trained: `Module.parameters()` yields it."""

    # The work is in `__new__`, since subclasses override it and call no `__init__`.
    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        parameter = super().__new__(cls, data)
        parameter.requires_grad_(requires_grad)
        return parameter

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(_Registered):
    """State that is not trained. A persistent buffer is part of the state dict."""

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        self.persistent = persistent
        self.requires_grad_(data is not None and data.requires_grad)


class _SparseParameter(SparseTensor, Parameter):
    def __repr__(self) -> str:
        return f"Parameter containing:\n{self.detach().requires_grad_(self.requires_grad)!r}"


class _SparseBuffer(SparseTensor, Buffer):
    pass


def _sparse_member(cls: type, data: SparseTensor) -> Any:
    kinds: dict[type, Any] = {Parameter: _SparseParameter, Buffer: _SparseBuffer}
    if cls not in kinds:
        raise TypeError(f"a {cls.__name__} cannot be sparse, though a Parameter or a Buffer can")
    values = variable_data(data._entries)
    values._storage.mark_as_weight()
    return SparseTensor.__new__(kinds[cls], data._pattern, values)


_CONVERSIONS = {"to", "type", "cpu", "cuda", "half", "bfloat16", "float", "double", "empty_like"}
_NEED_NO_VALUES = {
    "__get__", "__set__", "requires_grad_", "is_complex", "is_floating_point", "get_device",
    "new_empty",
}  # fmt: skip
_ADVICE = "call the module once, or load a state dict, to initialise it"


class UninitializedTensorMixin(_Registered):
    """A tensor that has a dtype and a device, but no shape yet. Operations on it raise."""

    cls_to_become: ClassVar[type[Tensor]]

    def materialize(
        self, shape: Sequence[int], device: DeviceLike = None, dtype: DType | None = None
    ) -> None:
        """Become an ordinary tensor of this shape, in place. Its values are arbitrary."""
        device = self.device if device is None else device
        self.data = functions.empty(shape, device=device, dtype=dtype or self.dtype)
        self.__class__ = self.cls_to_become  # type: ignore[assignment]

    @property
    def shape(self) -> Size:
        if overrides.is_suspended():  # One of the conversions is at work.
            return self._spec.size
        raise RuntimeError(f"an {type(self).__name__} has no shape; {_ADVICE}")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__
        if name not in _CONVERSIONS and name not in _NEED_NO_VALUES:
            raise ValueError(f"{name} cannot use an {cls.__name__}; {_ADVICE}")
        with overrides.suspended():
            result, source = func(*args, **(kwargs or {})), args[0]
        if name in _CONVERSIONS and type(result) is Tensor and is_lazy(source):
            return _Registered.__new__(cls, result)
        return result


class UninitializedParameter(UninitializedTensorMixin, Parameter):
    """A parameter that waits for its shape."""

    cls_to_become = Parameter

    def __new__(
        cls, requires_grad: bool = True, device: DeviceLike = None, dtype: DType | None = None
    ) -> Self:
        return super().__new__(cls, functions.empty(0, device=device, dtype=dtype), requires_grad)


class UninitializedBuffer(UninitializedTensorMixin, Buffer):
    """A buffer that waits for its shape."""

    cls_to_become = Tensor
    persistent = True

    def __new__(
        cls,
        requires_grad: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
        persistent: bool = True,
    ) -> Self:
        buffer = super().__new__(cls, functions.empty(0, device=device, dtype=dtype))
        buffer.requires_grad_(requires_grad)
        buffer.persistent = persistent
        return buffer

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def is_lazy(param: object) -> bool:
    """Whether it is a parameter or buffer that has no shape yet."""
    return isinstance(param, UninitializedTensorMixin)


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    """The `zero_grad` of modules and of optimizers."""
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif (gradient := parameter.grad) is not None:
            if gradient.requires_grad:
                parameter.grad = gradient = gradient.detach()
            gradient.zero_()
