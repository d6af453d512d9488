"""Modules that hold other modules, or parameters, as a list or a dict does."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self, cast

from stridewise.eager.core.tensor import Tensor
from stridewise.nn.modules.module import Module
from stridewise.nn.parameter import Parameter

__all__ = ["Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict"]


class _Container(Module):
    """Holds modules. `_entries` is the table of what it holds, and `_put` adds to it."""

    @property
    def _entries(self) -> dict[str, Any]:
        return self._modules

    def _put(self, name: str, entry: Any) -> None:
        self.add_module(name, entry)

    def __len__(self) -> int:
        return len(self._entries)


class _OfParameters(_Container):
    """Holds parameters instead. Plain tensors become parameters, and other values are kept."""

    def __init__(self) -> None:
        super().__init__()
        self._names: dict[str, None] = {}

    @property
    def _entries(self) -> dict[str, Any]:
        own = self.__dict__  # It lacks an entry that is parametrized.
        return {name: own[name] if name in own else getattr(self, name) for name in self._names}

    def _put(self, name: str, entry: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a key must be a string, not {type(name).__name__}")
        is_plain = isinstance(entry, Tensor) and not isinstance(entry, Parameter)
        setattr(self, name, Parameter(entry) if is_plain else entry)
        self._names[name] = None

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name not in self._modules.get("parametrizations", ()):
            self._names.pop(name, None)

    def _describe(self, entry: Any) -> str:
        if not isinstance(entry, Tensor):
            return f"Object of type: {type(entry).__name__}"
        size = "x".join(map(str, entry.shape))
        return f"Parameter containing: [{entry.dtype} of size {size}]"

    def extra_repr(self) -> str:
        entries = self._entries.items()
        return "\n".join(f"  ({name}): {self._describe(entry)}" for name, entry in entries)


class _List(_Container):
    """Entries are named by their positions."""

    def _like(self, entries: dict[str, Any]) -> Any:
        return cast(Any, type(self))(list(entries.values()))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries.values())

    def __getitem__(self, idx: int | slice) -> Any:
        if isinstance(idx, slice):
            return self._like(dict(list(self._entries.items())[idx]))
        return list(self._entries.values())[idx]

    def __setitem__(self, idx: int, entry: Any) -> None:
        self._put(list(self._entries)[idx], entry)

    def __delitem__(self, idx: int | slice) -> None:
        entries = list(self)
        del entries[idx]
        self._renumber(entries)

    def __iadd__(self, entries: Iterable[Any]) -> Self:
        return self.extend(entries)

    def append(self, module: Any) -> Self:
        self._put(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Any]) -> Self:
        if isinstance(modules, Tensor):
            raise TypeError(f"{type(self).__name__} takes an iterable of entries, not one Tensor")
        for entry in list(modules):
            self.append(entry)
        return self

    def insert(self, index: int, module: Any) -> Self:
        entries = list(self)
        entries.insert(index, module)
        self.append(module)  # Refuses a wrong entry while the list is still whole.
        self._renumber(entries)
        return self

    def pop(self, key: int | slice) -> Any:
        entry = self[key]
        del self[key]
        return entry

    def _renumber(self, entries: list[Any]) -> None:
        for name in list(self._entries):
            delattr(self, name)
        self.extend(entries)


class _Dict(_Container):
    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def __setitem__(self, key: str, entry: Any) -> None:
        self._put(key, entry)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def keys(self) -> KeysView[str]:
        return self._entries.keys()

    def values(self) -> ValuesView[Any]:
        return self._entries.values()

    def items(self) -> ItemsView[str, Any]:
        return self._entries.items()

    def pop(self, key: str) -> Any:
        entry = self[key]
        delattr(self, key)
        return entry

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    def update(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        for key, entry in dict(modules).items():
            self[key] = entry


class Sequential(_List):
    """Passes its input through each module in turn. An ordered dict gives them names."""

    def __init__(self, *args: Module | Mapping[str, Module]) -> None:
        super().__init__()
        if len(args) == 1 and isinstance(args[0], Mapping):
            for name, module in args[0].items():
                self.add_module(name, module)
        else:
            self.extend(args)

    def _like(self, entries: dict[str, Any]) -> Self:
        return type(self)(entries)

    def __add__(self, other: Iterable[Module]) -> Sequential:
        return Sequential(*self, *other)

    def __mul__(self, other: int) -> Sequential:
        if other <= 0:
            raise ValueError(
                f"a Sequential can be repeated a positive number of times, not {other}"
            )
        return Sequential(*list(self) * other)

    __rmul__ = __mul__

    def __imul__(self, other: int) -> Self:
        return self.extend(list(self * other)[len(self) :])

    def forward(self, input: Any) -> Any:
        for module in self._modules.values():
            input = module(input)
        return input


class ModuleList(_List):
    """A list of modules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def __add__(self, other: Iterable[Module]) -> ModuleList:
        return ModuleList([*self, *other])

    def _describe_children(self) -> list[str]:
        lines, start = [], 0
        for text, run in itertools.groupby(map(repr, self)):
            count = len(list(run))
            label = f"({start}):" if count == 1 else f"({start}-{start + count - 1}): {count} x"
            lines.append(f"{label} {text}")
            start += count
        return lines


class ModuleDict(_Dict):
    """A dict of modules."""

    def __init__(
        self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None
    ) -> None:
        super().__init__()
        self.update(modules or {})


class ParameterList(_OfParameters, _List):
    """A list of parameters."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class ParameterDict(_OfParameters, _Dict):
    """A dict of parameters."""

    def __init__(
        self, parameters: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None
    ) -> None:
        super().__init__()
        self.update(parameters or {})

    def update(self, parameters: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        # PyTorch sorts other mappings, and the order decides which optimizer state is whose.
        if isinstance(parameters, Mapping) and not isinstance(parameters, OrderedDict):
            parameters = sorted(parameters.items())
        super().update(parameters)

    def get(self, key: str, default: Any = None) -> Any:
        return self._entries.get(key, default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def copy(self) -> ParameterDict:
        return ParameterDict(self.items())
