"""A program's arguments: their names, their form, and which of their sizes may change."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stridewise.eager.core.devices import CPU
from stridewise.eager.core.tensor import Tensor
from stridewise.export import _trees
from stridewise.export._contents import Input
from stridewise.export._dims import Dim, Hint
from stridewise.export._errors import ExportError
from stridewise.export._sizes import Point
from stridewise.ir.ops import STORED
from stridewise.ir.symbolic import Index, Symbol
from stridewise.nn.modules.module import Module


def refuse_unstorable(name: str, tensor: Tensor) -> None:
    if tensor.device is not CPU:
        raise ExportError(f"{name} is on {tensor.device}, but only CPU tensors can be exported")
    if tensor.dtype not in STORED:
        raise ExportError(f"{name} is {tensor.dtype.name}, which cannot be exported")


class Signature:
    """The example's arguments, with a symbol for each `Dim`."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        dynamic_shapes: Any,
        resolved: Mapping[str, Dim | None] | None = None,
    ) -> None:
        """Until `resolved` says what hints stand for, each is a dimension of its own."""
        self.hints: dict[Symbol, Hint] = {}
        self._resolved = resolved
        self.positional, self._variadic = _positional_names(function, args, kwargs)
        given = dict(zip(self.positional, args)) | dict(kwargs)
        tensors: list[tuple[str, Tensor]] = []
        self.arguments = {name: _trees.describe(x, name, tensors) for name, x in given.items()}
        self.dims: dict[Symbol, Dim] = {}
        self._symbols: dict[str, Symbol] = {}
        by_name = self._by_name(dynamic_shapes)
        wishes = [
            each
            for name, tree in self.arguments.items()
            for each in _wishes(tree, by_name.get(name), f"dynamic_shapes[{name!r}]")
        ]
        self.inputs = [self._input(*named, wish) for named, wish in zip(tensors, wishes)]

    @property
    def example(self) -> Point:
        return {symbol: symbol.hint for symbol in self.dims}

    def rebuild(self, tensors: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """The example's `args` and `kwargs`, around other tensors."""
        values = {name: _trees.rebuild(tree, tensors) for name, tree in self.arguments.items()}
        return [values.pop(name) for name in self.positional], values

    def _by_name(self, dynamic_shapes: Any) -> dict[str, Any]:
        names = list(self.arguments)
        if isinstance(dynamic_shapes, (tuple, list)):
            if len(dynamic_shapes) != len(names):  # One item may stand for all of `*args`.
                names = list(dict.fromkeys(self._variadic.get(name, name) for name in names))
            if len(dynamic_shapes) != len(names):
                raise ValueError(f"dynamic_shapes needs an item for each of {names}")
            dynamic_shapes = dict(zip(names, dynamic_shapes))
        if not isinstance(dynamic_shapes, Mapping | None):
            raise TypeError("dynamic_shapes must be a dict by argument name, a tuple or None")
        by_name = dict(dynamic_shapes or {})
        for group in set(self._variadic.values()):
            by_name.update(zip(self._variadic, by_name.pop(group, None) or ()))
        if unknown := [name for name in by_name if name not in self.arguments]:
            raise ValueError(f"dynamic_shapes names {unknown}, but the arguments are {names}")
        return by_name

    def _input(self, name: str, tensor: Tensor, wish: Any) -> Input:
        refuse_unstorable(name, tensor)
        if isinstance(wish, (tuple, list)):
            if len(wish) != tensor.ndim:
                raise ValueError(f"{name} has {tensor.ndim} dimensions, but {len(wish)} are given")
            wish = dict(enumerate(wish))
        if not isinstance(wish, Mapping | None):
            raise TypeError(f"the dynamic shape of {name} must be like {{0: Dim('n')}}, not {wish}")
        shape: list[Index] = list(tensor.shape)
        for at, dim in (wish or {}).items():
            if not (type(at) is int and -tensor.ndim <= at < tensor.ndim):
                raise ValueError(f"{name} has no dimension {at!r}")
            what, size = f"{name}.shape[{at % tensor.ndim}]", tensor.shape[at]
            shape[at] = (self._hinted if isinstance(dim, Hint) else self._size)(what, size, dim)
        return Input(name, tuple(shape), tensor.dtype)

    def _hinted(self, what: str, size: int, hint: Hint) -> Index:
        if hint is Hint.STATIC:
            return size
        name = "_".join(re.findall(r"\w+", what))
        if self._resolved is not None:
            return self._size(what, size, self._resolved[name])
        index = self._size(what, size, Dim(name, min=0))
        self.hints[self._symbols[name]] = hint
        return index

    def _size(self, what: str, size: int, dim: Any) -> Index:
        if dim is None or (type(dim) is int and dim == size):
            return size
        if not isinstance(dim, Dim):
            raise ValueError(f"{what} is {size}, and needs a Dim or None, not {dim!r}")
        root = dim._root or dim
        value, rest = divmod(size - dim._shift, dim._scale)
        if rest or value < root.min or (root.max is not None and value > root.max):
            raise ValueError(f"{what} is {size}, which {dim} does not allow")
        symbol = self._symbols.setdefault(root.__name__, Symbol(root.__name__, value, root.min))
        known = self.dims.setdefault(symbol, root)
        if (known.min, known.max) != (root.min, root.max):
            raise ValueError(f"two dimensions have one name: {known} and {root}")
        if value != symbol.hint:
            raise ValueError(f"{what} is {size}, but elsewhere {symbol.name} is {symbol.hint}")
        return symbol.index * dim._scale + dim._shift


def _positional_names(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[str], dict[str, str]]:
    """A name for each of `args`; and for those that go to a `*name`, that name."""
    signature = inspect.signature(function.forward if isinstance(function, Module) else function)
    signature.bind(*args, **kwargs)
    names, variadic = list[str](), {}
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            variadic = {f"{name}_{at}": name for at in range(len(args) - len(names))}
            break
        names.append(name)
    return [*names, *variadic][: len(args)], variadic


def _wishes(tree: _trees.Tree, wish: Any, path: str) -> Iterator[Any]:
    """What `dynamic_shapes` says of each tensor of an argument."""
    if tree["kind"] == "tensor" or wish is None:
        yield from (wish for _ in _trees.tensor_numbers(tree))
    elif tree["kind"] == "value":
        raise ValueError(f"{path} must be None: only a tensor's sizes can change")
    else:
        for child in _trees.children(tree, wish, path):
            yield from _wishes(*child)
