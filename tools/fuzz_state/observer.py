"""All that a program could find out about its own state, as plain data."""

import collections
import enum
import functools
import numbers
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

import stridewise as torch

PROGRAM = "__main__"  # The module that a program's classes and functions belong to.
ATOMS = (str, bytes, type(None), range, slice, torch.dtype, torch.Size, np.generic, numbers.Number)
OPEN = (
    torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler,
    types.SimpleNamespace, functools.partial, types.FunctionType,
)  # fmt: skip
# Of the attributes that begin with an underscore, these are the ones that show from outside.
VISIBLE = {
    "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_last_lr", "_schedulers",
}  # fmt: skip
FIELDS: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__defaults__", "__kwdefaults__", "__closure__"),
    types.CellType: ("cell_contents",),
    types.MethodType: ("__self__",),
    functools.partial: ("args", "keywords"),
    collections.defaultdict: ("default_factory",),
    staticmethod: ("__func__",),
    property: ("fget",),
}


class Values(NamedTuple):
    """Numbers that may differ by rounding."""

    dtype: torch.dtype
    numbers: Any


Facts = dict[str, Any]  # By the expression that leads to each.


class Observer:
    """It keeps no tensor alive and calls no `numpy()`, which would change how code is compiled."""

    def __init__(self) -> None:
        self.opaque: dict[int, object] = {}  # Compiled callables, and what stands for them.
        self._tensors: dict[int, tuple[weakref.ref[torch.Tensor], str]] = {}

    def facts(self, roots: Iterable[tuple[str, Any]]) -> Facts:
        self._facts: Facts = {}
        self._paths: dict[int, str] = {}
        self._earlier, self._tensors = self._tensors, {}
        waiting = list(roots)  # It also keeps identities apart until the walk is over.
        for path, value in waiting:
            if type(value) is float:
                self._facts[path] = Values(torch.float64, value) if value else repr(value)
            elif isinstance(value, ATOMS):
                self._facts[path] = f"{type(value).__name__} {value!r}"
            elif id(value) in self.opaque:
                self._facts[path] = "a compiled callable"
            elif id(value) in self._paths and not isinstance(value, (tuple, frozenset)):
                self._facts[path] = f"the same object as {self._paths[id(value)]}"
            else:
                self._paths[id(value)] = path
                self._facts[path] = f"a {type(value).__name__}"
                waiting += self._contents(path, value)
                waiting += _attributes(path, value)
        return self._facts

    def _contents(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, torch.Tensor):
            self._tensor(path, value)
            if value.is_leaf:
                yield f"{path}.grad", value.grad
        elif isinstance(value, dict):
            for at, (key, item) in enumerate(value.items()):
                if type(key) is str:
                    yield f"{path}[{key!r}]", item
                else:
                    yield f"[*{path}][{at}]", key
                    yield f"[*{path}.values()][{at}]", item
        elif isinstance(value, (list, tuple, collections.deque)):
            yield from [(f"{path}[{at}]", item) for at, item in enumerate(value)]
        elif isinstance(value, (set, frozenset)):
            self._facts[path] += f" of {sorted(map(repr, value))}"
        elif isinstance(value, torch.Generator):
            self._facts[f"{path}.get_state()"] = value.__getstate__()
        elif isinstance(value, enum.Enum):
            yield f"{path}.value", value.value
        elif isinstance(value, type):
            self._facts[path] = value.__name__

    def _tensor(self, path: str, tensor: torch.Tensor) -> None:
        facts = self._facts
        facts[path] += f" of {tensor.dtype}, {tensor.shape}, strides {tensor.stride()}"
        facts[f"{path}.requires_grad, {path}.is_leaf"] = tensor.requires_grad, tensor.is_leaf
        first = self._paths.setdefault(id(tensor.untyped_storage()), path)
        facts[f"{path}.data_ptr()"] = f"at {tensor.storage_offset()} in the memory of {first}"
        reference, where = self._earlier.get(id(tensor), (None, None))
        is_old = reference is not None and reference() is tensor
        facts[f"id({path})"] = f"what {where} was a call ago" if is_old else "a new tensor"
        self._tensors[id(tensor)] = weakref.ref(tensor), path
        if not tensor.is_meta:
            facts[f"{path}.tolist()"] = Values(tensor.dtype, tensor.tolist())


def _attributes(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    # What the library's functions close over is its own affair.
    is_foreign = kind is types.FunctionType and value.__globals__.get("__name__") != PROGRAM
    for name in () if is_foreign else FIELDS.get(kind, ()):
        if (field := getattr(value, name)) is not None:
            yield f"{path}.{name}", field
    if kind is types.ModuleType and value.__spec__ is None:
        is_open = True
    elif isinstance(value, type):
        is_open = value.__module__ == PROGRAM
        if is_open:
            yield f"{path}.__base__", value.__base__
    elif is_open := kind.__module__ == PROGRAM:
        yield f"type({path})", kind
        slots = [name for name in getattr(kind, "__slots__", ()) if hasattr(value, name)]
        yield from [(f"{path}.{name}", getattr(value, name)) for name in slots]
    if is_open or isinstance(value, (torch.Tensor, *OPEN)):
        for name, attribute in getattr(value, "__dict__", {}).items():
            if name[0] != "_" or name in VISIBLE:
                yield f"vars({path})[{name!r}]", attribute
