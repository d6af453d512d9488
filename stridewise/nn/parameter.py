"""Tensors that a module registers when they are assigned to it."""

from __future__ import annotations

from typing import Any, Self

from stridewise.eager import functions
from stridewise.eager.core.tensor import Tensor, wrap
from stridewise.eager.core.transforms import variable_data

__all__ = ["Buffer", "Parameter"]


class _Registered(Tensor):
    """A leaf that shares another tensor's memory. Operations on it return plain tensors."""

    __torch_function__ = None

    def __new__(cls, data: Tensor | None = None, *args: Any, **kwargs: Any) -> Self:
        data = functions.empty(0) if data is None else data
        if not isinstance(data, Tensor):
            raise TypeError(f"a {cls.__name__} is made from a Tensor, not {type(data).__name__}")
        data = variable_data(data)
        alias = wrap(data._storage, data._spec, data._offset, data._array, cls)
        alias._writes = data._write_counter()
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
