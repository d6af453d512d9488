"""Python's rules for attributes, followed only to say which places an access touches."""

from __future__ import annotations

import types
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from stridewise.capture.direct import natives
from stridewise.capture.direct.classes import ABSENT, look_up
from stridewise.capture.direct.guards import Guards
from stridewise.capture.direct.script import NotProved
from stridewise.capture.direct.stores import CHANGES_OBJECTS
from stridewise.eager.core.tensor import Tensor

if TYPE_CHECKING:
    from stridewise.capture.direct.calls import Calls

# What a class shows of itself. The others lead past the guards, as `__dict__` does.
CLASS_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__mro__", "__bases__")
HARMLESS_FIELDS = ("__class__", "__name__", "__qualname__", "__doc__", "args", "value")
_TYPE_EXPRESSIONS = (types.UnionType, types.GenericAlias)


class Member(NamedTuple):
    """What a class has under a name."""

    value: Any
    is_data_descriptor: bool


class Attributes:
    """The C methods `__getattribute__`, `__setattr__` and `__delattr__`.

    Those that a class has in Python are watched as they run, and end up here.
    """

    def __init__(self, guards: Guards, calls: Calls) -> None:
        self._guards, self._calls = guards, weakref.proxy(calls)  # A cycle would keep tensors.
        # A call that changes a class is refused, and no entry outlives a change by anyone else.
        self._members: dict[tuple[int, str], Member] = {}
        self._found: set[tuple[int, str, int]] = set()

    def member_of(self, cls: type, name: str) -> Member:
        if (member := self._members.get((id(cls), name))) is None:
            self._guards.guard_class(cls)  # First, so that its version is no newer than this.
            value = look_up(cls, name)
            member = self._members[id(cls), name] = Member(value, _is_data_descriptor(value))
        return member

    def load(self, owner: Any, name: str) -> None:
        guards, kind = self._guards, type(owner)
        if kind is super:
            return self._load_from_super(owner, name)
        member, is_data_descriptor = self.member_of(kind, name)
        if is_data_descriptor:
            return self._use_descriptor(member, owner, name, "fget")
        if issubclass(kind, type):
            guards.guard_class(owner)
            self._find(owner, look_up(owner, name), name)
        elif kind is types.MethodType and member is ABSENT:
            self._calls.call(getattr, [owner.__func__, name])
        elif (table := self.table_of(owner)) is not None:
            guards.read_item(table, name)
            if dict.__contains__(table, name):
                return
            if issubclass(kind, types.ModuleType):
                guards.read_item(table, "__getattr__")
                if "__getattr__" in table:
                    self._calls.call(table["__getattr__"], [name])
        self._find(kind, member, name)

    def store(self, owner: Any, name: str, *value: Any) -> None:
        """With no value, it deletes."""
        guards, member = self._guards, look_up(type(owner), name)
        if issubclass(type(owner), type):
            raise NotProved(f"{CHANGES_OBJECTS}: the class {owner.__name__}")
        if not _is_data_descriptor(member):
            if (table := self.table_of(owner)) is not None:
                guards.write_item(table, name) if value else guards.open(table)
        elif isinstance(member, natives.SLOTS):
            _refuse_internals(member, name)
            is_slot = isinstance(member, types.MemberDescriptorType) or name == "cell_contents"
            if id(owner) in guards.sources and not is_slot:
                raise NotProved(f"{CHANGES_OBJECTS}: `{name}`")
            guards.write_field(owner, member)
        else:
            self._use_descriptor(member, owner, name, "fset" if value else "fdel", *value)

    def table_of(self, owner: Any) -> dict[str, Any] | None:
        """An object's own attributes, if it can have any."""
        kind = type(owner)
        if not kind.__dictoffset__:
            return None
        descriptor = self.member_of(kind, "__dict__").value
        if not isinstance(descriptor, natives.SLOTS):
            raise self._guards.opaque(owner, f"a {kind.__name__} whose `__dict__` is computed")
        table: dict[str, Any] = descriptor.__get__(owner)
        if id(owner) in self._guards.sources:
            if issubclass(kind, types.ModuleType):  # It cannot be given another.
                self._guards.pin(table, f"the module {owner.__name__}")
            elif not (id(table) in self._guards.sources and natives.is_tensor(kind)):
                self._guards.read_field(owner, descriptor)
        return table

    def _use_descriptor(self, member: Any, owner: Any, name: str, role: str, *value: Any) -> None:
        kind = type(owner)
        if type(member) is property:
            if (accessor := getattr(member, role)) is not None:
                self._pin(accessor, name)
                self._calls.call(accessor, [owner, *value])
        elif not isinstance(member, natives.SLOTS):
            self._pin(member, name)
        elif name == "__dict__" and not issubclass(kind, type):
            self.table_of(owner)
        elif name != "__class__" and kind is not types.CodeType:  # These are guarded already.
            _refuse_internals(member, name)
            home = member.__objclass__
            if issubclass(kind, type) and name in CLASS_FIELDS:
                self._guards.guard_class(owner)
            elif (
                natives.is_mutable(home)
                or home in _TYPE_EXPRESSIONS
                or home in natives.FIELDS
                or home in natives.SCALARS
            ):
                self._guards.read_field(owner, member)
            elif name not in HARMLESS_FIELDS:
                raise NotProved(f"no guard covers what `.{name}` shows")

    def _load_from_super(self, proxy: Any, name: str) -> None:
        kind = proxy.__self_class__
        self._guards.guard_class(kind)
        member = look_up(kind, name, after=proxy.__thisclass__)
        if _is_data_descriptor(member):
            self._use_descriptor(member, proxy.__self__, name, "fget")
        else:
            self._find(kind, member, name)

    def _find(self, cls: type, member: Any, name: str) -> None:
        """Data is read from its class each time, so that no entry keeps what a class once held."""
        if (key := (id(cls), name, id(member))) in self._found:
            return
        self._found.add(key)
        is_data = member is not ABSENT and look_up(type(member), "__get__") is ABSENT
        if is_data and not natives.is_plain(member):
            home = next(base for base in cls.__mro__ if vars(base).get(name, ABSENT) is member)
            table, item = map(self._guards.script.constant, (home, name))
            self._guards.find(f"vars({table})[{item}]", member, f"`{name}`")
        else:
            self._pin(member, name)

    def _pin(self, member: Any, name: str) -> None:
        """A class's version guards which objects it holds."""
        if member is ABSENT or type(member) is natives.NAMED_FIELD:
            return
        self._guards.pin(member, f"`{name}`")
        if type(member) is types.FunctionType:
            return
        if look_up(type(member), "__get__") is not ABSENT and not natives.is_plain(member):
            if type(member) is not natives.MEMOISED:  # It binds as a function does.
                self._guards.require_transparent(member)
            if type(member) in (staticmethod, classmethod):
                self._guards.pin(member.__func__, f"`{name}`")


def _is_data_descriptor(member: Any) -> bool:
    kind = type(member)
    return look_up(kind, "__set__") is not ABSENT or look_up(kind, "__delete__") is not ABSENT


def _refuse_internals(descriptor: Any, name: str) -> None:
    if descriptor.__objclass__ is Tensor:
        raise NotProved(f"no guard covers a tensor's `{name}`")
