"""A module's parameters, buffers and children: registering them, and finding them again.

A member is in two places. Its table keeps the order and tells its kind. The module's `__dict__`
makes `self.weight` an ordinary attribute, which is quick and which the compiler can follow.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.wrappers import Wrapper
from stridewise.nn.modules.base.global_hooks import on_registration
from stridewise.nn.parameter import Buffer, Parameter

if TYPE_CHECKING:
    from stridewise.nn.modules.module import Module

Member = TypeVar("Member")
TABLES = ("_parameters", "_buffers", "_modules")


@trusted
def _note_weight(member: object) -> None:
    """It is only a hint to the compiler, so a direct call may leave it out."""
    if isinstance(member, Tensor) and not isinstance(member, Wrapper):
        member._storage.mark_as_weight()


class Table(dict[str, Member]):
    """A dict whose every change is repeated in its owner's attributes."""

    __slots__ = ("_owner",)

    def __init__(self, owner: object, members: Mapping[str, Member]) -> None:
        self._owner = weakref.ref(owner)  # A cycle would keep a dropped model's memory alive.
        self.update(members)

    def _attributes(self) -> dict[str, Any]:
        return getattr(self._owner(), "__dict__", {})

    def __setitem__(self, name: str, member: Member) -> None:
        super().__setitem__(name, member)
        self._attributes()[name] = member
        _note_weight(member)

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        self._attributes().pop(name, None)

    def update(self, *others: Any, **members: Member) -> None:
        for name, member in dict(*others, **members).items():
            self[name] = member

    def __ior__(self, other: Any) -> Self:  # type: ignore[override, misc]
        self.update(other)
        return self

    def setdefault(self, name: str, default: Any = None) -> Member:
        self[name] = self.get(name, default)
        return self[name]

    def pop(self, name: str, *default: Any) -> Any:
        if name in self:
            self._attributes().pop(name, None)
        return super().pop(name, *default)

    def popitem(self) -> tuple[str, Member]:
        name, member = super().popitem()
        self._attributes().pop(name, None)
        return name, member

    def clear(self) -> None:
        while self:
            self.popitem()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())  # A copy belongs to no module.


class Members:
    """The part of `Module` that makes it a tree of named tensors."""

    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Any]  # Modules, or None for a child that is left out.
    _non_persistent_buffers_set: set[str]

    def __init__(self) -> None:
        for table in TABLES:
            self._replace_table(table, {})
        self._non_persistent_buffers_set = set()

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._check_member("parameter", name, param, Parameter)
        if param is not None and not param.is_leaf:
            raise ValueError(f"cannot register '{name}' as a parameter: it is not a leaf")
        self._parameters[name] = None if param is None else self._announce("parameter", name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add state that is not trained. Unless `persistent`, it is not in the state dict."""
        self._check_member("buffer", name, tensor, Tensor)
        self._buffers[name] = self._announce("buffer", name, tensor)
        if persistent:
            self._non_persistent_buffers_set.discard(name)
        else:
            self._non_persistent_buffers_set.add(name)

    def add_module(self, name: str, module: Module | None) -> None:
        self._check_member("module", name, module, Members)
        self._modules[name] = self._announce("module", name, module)

    def register_module(self, name: str, module: Module | None) -> None:
        self.add_module(name, module)

    def __setattr__(self, name: str, value: Any) -> None:
        attributes = self.__dict__
        if name in TABLES:
            self._replace_table(name, value)
        elif isinstance(value, Parameter) or name in attributes.get("_parameters", ()):
            self._make_room("parameter", name, value, Parameter)
            self.register_parameter(name, value)
        elif isinstance(value, Members) or name in attributes.get("_modules", ()):
            self._make_room("module", name, value, Members)
            self._modules[name] = self._announce("module", name, value)
        elif isinstance(value, Buffer):
            self._make_room("buffer", name, value, Tensor)
            self.register_buffer(name, value, value.persistent)
        elif name in attributes.get("_buffers", ()):
            self.register_buffer(name, value, name not in self._non_persistent_buffers_set)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        for table in TABLES:
            if name in self.__dict__.get(table, ()):
                del self.__dict__[table][name]
                self._non_persistent_buffers_set.discard(name)
                return
        super().__delattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__.copy()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for table in TABLES:
            self.__dict__[table] = Table(self, state[table])

    def _announce(self, kind: str, name: str, member: Member) -> Member:
        """The member to register, once the global hooks have seen it."""
        for hook in list(on_registration[kind].values()):
            if (replacement := hook(self, name, member)) is not None:
                member = replacement
        return member

    def _replace_table(self, table: str, members: Mapping[str, Any]) -> None:
        members = dict(members)
        for name in self.__dict__.get(table, ()):
            self.__dict__.pop(name, None)
        self.__dict__[table] = Table(self, members)

    def _table_for(self, kind: str, name: str, value: object, expected: type) -> dict[str, Any]:
        """The table that a member belongs in, provided that it may go there."""
        table: dict[str, Any] | None = self.__dict__.get(f"_{kind}s")
        if table is None:
            raise AttributeError(f"cannot assign a {kind} before Module.__init__() is called")
        if value is not None and not isinstance(value, expected):
            wanted = "Tensor" if kind == "buffer" else f"nn.{kind.title()}"
            raise TypeError(
                f"cannot assign '{type(value).__name__}' as {kind} '{name}' "
                f"({wanted} or None expected)"
            )
        return table

    def _make_room(self, kind: str, name: str, value: object, expected: type) -> None:
        """An assignment replaces an attribute of any other kind."""
        if name not in self._table_for(kind, name, value, expected) and name in self.__dict__:
            delattr(self, name)

    def _check_member(self, kind: str, name: str, value: object, expected: type) -> None:
        table = self._table_for(kind, name, value, expected)
        if not isinstance(name, str):
            raise TypeError(f"a {kind} name must be a string, not {type(name).__name__}")
        if not name or "." in name:
            raise KeyError(f"a {kind} name cannot be empty or contain '.', but got {name!r}")
        if name not in table and hasattr(self, name):
            raise KeyError(f"attribute '{name}' already exists")

    def get_submodule(self, target: str) -> Module:
        """The descendant at a dotted path."""
        module: Any = self
        for name in target.split(".") if target else ():
            module = getattr(module, name)
            if not isinstance(module, Members):
                raise AttributeError(f"`{name}` is not an nn.Module")
        return cast("Module", module)

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Put a module at a dotted path. With `strict`, one must be there already."""
        if not target or not isinstance(module, Members):
            raise ValueError("set_submodule needs a non-empty path and an nn.Module")
        path, _, name = target.rpartition(".")
        parent = self.get_submodule(path)
        if strict or hasattr(parent, name):
            parent.get_submodule(name)
        setattr(parent, name, module)

    def get_parameter(self, target: str) -> Parameter:
        path, _, name = target.rpartition(".")
        parameter = getattr(self.get_submodule(path), name)
        if not isinstance(parameter, Parameter):
            raise AttributeError(f"`{name}` is not an nn.Parameter")
        return parameter

    def get_buffer(self, target: str) -> Tensor:
        path, _, name = target.rpartition(".")
        buffers = self.get_submodule(path)._buffers
        if name not in buffers:
            raise AttributeError(f"`{name}` is not a buffer")
        return cast(Tensor, buffers[name])

    def named_children(self) -> Iterator[tuple[str, Module]]:
        seen = set()
        for name, child in self._modules.items():
            if child is not None and child not in seen:
                seen.add(child)
                yield name, child

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all its descendants, parents first."""
        module, memo = cast("Module", self), set() if memo is None else memo
        if module in memo:
            return
        if remove_duplicate:
            memo.add(module)
        yield prefix, module
        for name, child in self._modules.items():
            if child is not None:
                yield from child.named_modules(memo, _joined(prefix, name), remove_duplicate)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self._named_tensors("_parameters", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named_tensors("_buffers", prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        return (module for _, module in self.named_modules(remove_duplicate=remove_duplicate))

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _named_tensors(
        self, table: str, prefix: str, recurse: bool, remove_duplicate: bool
    ) -> Iterator[tuple[str, Any]]:
        seen = set()
        owners = self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]
        for path, owner in owners:
            for name, tensor in owner.__dict__[table].items():
                if tensor is not None and tensor not in seen:
                    if remove_duplicate:
                        seen.add(tensor)
                    yield _joined(path, name), tensor


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
