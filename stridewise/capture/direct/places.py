"""The places in an object that can be read and written: the items of a dict, and fields."""

from __future__ import annotations

import collections
import dataclasses
import types
from typing import Any

from stridewise.capture.direct.classes import ABSENT
from stridewise.capture.direct.natives import is_written_in_python
from stridewise.capture.direct.script import Script


@dataclasses.dataclass(eq=False, slots=True)
class Source:
    """An object that is older than the call, and how a later call finds its counterpart."""

    value: Any
    name: str  # The variable, or the constant, of the entry.
    label: str  # What the user's code called it.
    # For a container: what it held before the call, once that may no longer be what it holds.
    original: Any = None
    is_open: bool = False  # All that it held is guarded.
    is_written: bool = False
    appended: int = 0  # How many items a list has gained while it was not open,
    length: int = 0  # and how many it had before.
    is_moved_on: bool = False  # An effect has changed it, as a direct call's will.
    is_told_apart: bool = False  # From all others of its type, by the guards on tensors.
    # The names and the descriptors by which it has been read, so that doing so again adds nothing.
    covered: set[Any] = dataclasses.field(default_factory=set)


class Item:
    """What a dict has under a key. Attributes and globals are items too."""

    __slots__ = ("owner", "key", "expression", "_table", "_key", "_script")

    def __init__(self, script: Script, owner: Source, key: Any, key_name: str) -> None:
        self.owner, self.key, self._script = owner, key, script
        self._table, self._key = owner.name, key_name
        if type(owner.value) in (dict, collections.OrderedDict):
            self.expression = f"{owner.name}[{key_name}]"
        else:  # Neither `__getitem__` nor `__missing__` may run.
            self.expression = script.call(dict.get, owner.name, key_name, script.constant(ABSENT))

    def current(self) -> Any:
        return dict.get(self.owner.value, self.key, ABSENT)

    def original(self) -> Any:
        original = self.owner.original
        return self.current() if original is None else original.get(self.key, ABSENT)

    def presence(self) -> str:
        if type(self.owner.value) in (dict, collections.OrderedDict, collections.defaultdict):
            return f"{self._key} in {self._table}"
        return self._script.call(dict.__contains__, self._table, self._key)

    def assignment(self, value: str) -> str:
        if type(self.owner.value) is dict:
            return f"{self.expression} = {value}"
        is_ordered = isinstance(self.owner.value, collections.OrderedDict)
        base = collections.OrderedDict if is_ordered else dict
        return self._script.call(base.__setitem__, self._table, self._key, value)


class Field:
    """What a descriptor that is written in C gives access to: a slot, or a cell's contents."""

    __slots__ = ("owner", "expression", "_descriptor", "_script")

    def __init__(self, script: Script, owner: Source, descriptor: Any) -> None:
        self.owner, self._descriptor, self._script = owner, descriptor, script
        if self._is_built_in():
            self.expression = f"{owner.name}.{descriptor.__name__}"
        else:
            getter = script.constant(descriptor.__get__, ("get", descriptor))
            self.expression = f"{getter}({owner.name})"

    @property
    def is_variable(self) -> bool:
        """Whether it holds just what is assigned to it, as a cell or a slot does."""
        home = self._descriptor.__objclass__
        is_slot = type(self._descriptor) is types.MemberDescriptorType and is_written_in_python(
            home
        )
        return is_slot or home is types.CellType

    def current(self) -> Any:
        return field_of(self._descriptor, self.owner.value)

    original = current

    def presence(self) -> str:
        value = self._script.call(
            field_of, self._script.constant(self._descriptor), self.owner.name
        )
        return f"{value} is not {self._script.constant(ABSENT)}"

    def assignment(self, value: str) -> str:
        if type(self.owner.value) is types.CellType:
            return f"{self.expression} = {value}"
        return f"{self._script.constant(self._descriptor)}.__set__({self.owner.name}, {value})"

    def _is_built_in(self) -> bool:
        """Then the name is CPython's, and nothing of the user's can stand in front of it."""
        kind = type(self.owner.value)
        return kind in (types.CellType, types.FunctionType, types.MethodType, slice)


class Elements:
    """A stretch of a list. With no stop, it is the empty one at the end."""

    __slots__ = ("owner", "_start", "_stop", "_script")

    def __init__(self, script: Script, owner: Source, start: int, stop: int | None) -> None:
        self.owner, self._start, self._stop, self._script = owner, start, stop, script

    def assignment(self, value: str) -> str:
        if self._stop is None:
            return self._script.call(list.extend, self.owner.name, value)
        stretch = f"slice({self._start}, {self._stop})"
        return self._script.call(list.__setitem__, self.owner.name, stretch, value)


class Removal:
    """A key that leaves a dict."""

    __slots__ = ("_statement",)

    def __init__(self, script: Script, owner: Source, key_name: str) -> None:
        is_ordered = isinstance(owner.value, collections.OrderedDict)
        base = collections.OrderedDict if is_ordered else dict
        self._statement = script.call(base.pop, owner.name, key_name, None)

    def assignment(self, value: str) -> str:
        return self._statement


Place = Item | Field


def field_of(descriptor: Any, owner: object) -> Any:
    try:
        return descriptor.__get__(owner)
    except (AttributeError, ValueError):  # The latter is what an empty cell raises.
        return ABSENT
