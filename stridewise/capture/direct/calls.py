"""What a call reads and writes when it goes to C. A call to Python is watched as it runs."""

from __future__ import annotations

import abc
import collections
import copyreg
import functools
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from operator import itemgetter
from typing import Any

import numpy as np

from stridewise.capture.direct import natives
from stridewise.capture.direct.attributes import Attributes
from stridewise.capture.direct.classes import ABSENT
from stridewise.capture.direct.exposure import Exposure, Viewer, can_be_made
from stridewise.capture.direct.guards import Guards
from stridewise.capture.direct.outside import follow_context_variable, follow_memoised
from stridewise.capture.direct.script import NotProved

# These take items out of a container, and do not look into them.
ITERATING = (list, tuple, enumerate, zip, reversed, next)
SHOWING = (repr, str, ascii, format, str.format, str.__mod__)
MOVING_METHODS = (
    "append", "appendleft", "insert", "copy", "clear", "reverse", "popleft", "popitem", "keys",
    "values", "items", "__iter__", "__reversed__",
)  # fmt: skip
KEYED_METHODS = ("add", "discard", "pop", "__contains__", "__delitem__", "move_to_end")

# These look at so many of their arguments, and only move the others.
LOOKED_AT = {
    "append": 1, "appendleft": 1, "__call__": 1, "get": 2, "__setitem__": 2, "__setattr__": 2,
}  # fmt: skip

_GETTERS = ("__getattribute__", "__getattr__")


class Calls:
    """Each public method returns whether Python's answers reach the instruction unexamined."""

    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self.expose, self._attributes = Exposure(guards), Attributes(guards, self)
        # The classes whose attributes C finds by Python's usual rules, and nothing else.
        self._ordinary: set[int] = set()
        self.is_in_deepcopy = False  # It only uses addresses to tell objects apart.

    def call(self, callee: Any, args: list[Any], keywords: Sequence[str] = ()) -> bool:
        """The last of `args` are the values of the keywords."""
        kind = type(callee)
        if kind is types.FunctionType:
            self._guards.guard_function(callee)  # If the arguments do not fit, no frame starts.
            return True
        if kind is types.MethodType:
            return self.call(callee.__func__, [callee.__self__, *args], keywords)
        if kind is functools.partial:
            function, first, given = self._guards.read_fields(callee)
            self._guards.open(given)
            return self.call(function, [*first, *args, *given.values()], [*keywords, *given])
        if kind is natives.MEMOISED:
            follow_memoised(self._guards, callee, args, keywords)
            return True
        if kind is types.GenericAlias and callee.__origin__ in natives.CONTAINERS:
            return self.call(callee.__origin__, args)  # As in `dict[str, int]()`.
        if kind is weakref.ref:
            if id(callee) in self._guards.sources:  # Or the call has made it, and its referent.
                self._guards.read_answer(weakref.ref.__call__, [callee], callee())
            return True
        if kind in natives.FUNCTIONS or (kind is type and not natives.is_mutable(callee)):
            function, bound = natives.unbound(callee)
            return self._call_native(function, bound + args, callee)
        return self.special("__call__", callee, *args)

    def special(self, name: str, owner: Any, *args: Any) -> bool:
        """Call a special method, as C does: it is looked up in the class alone."""
        self._guards.require_transparent(owner)
        method = self._attributes.member_of(type(owner), name).value
        if type(method) is types.FunctionType:
            return True
        if isinstance(method, natives.METHODS):
            return self._call_native(method, [owner, *args], method)
        self.expose([owner, *args])  # C has another way, or it calls a descriptor.
        return False

    def load_attribute(self, owner: Any, name: str) -> bool:
        kind = type(owner)
        if id(kind) in self._ordinary and type(name) is str:
            self._attributes.load(owner, name)
        elif kind in natives.VALUES:
            self._guards.numbers.fix(_numbers([owner]))
        else:
            self.special("__getattribute__", owner, name)
            first, last = (self._attributes.member_of(kind, x).value for x in _GETTERS)
            if isinstance(last, natives.METHODS):
                self.special("__getattr__", owner, name)  # As in `__getattr__ = dict.get`.
            elif isinstance(first, natives.METHODS) and first.__name__ == _GETTERS[0]:
                self._note_ordinary(kind)
        return True

    def _note_ordinary(self, cls: type) -> None:
        """Unless `require_transparent` would judge its instances one by one."""
        if self._guards.guard_class(cls) and not issubclass(cls, BaseException):
            self._ordinary.add(id(cls))

    def test(self, value: Any) -> bool:
        """Take the truth of a value."""
        if type(value) not in natives.VALUES:
            self._guards.require_transparent(value)
            for name in ("__bool__", "__len__"):
                method = self._attributes.member_of(type(value), name).value
                if method is dict.__len__:  # Each call of a module tests four tables of hooks.
                    self._guards.read_length(value)
                    return False
                if method is not ABSENT:
                    return self.special(name, value)
        return True

    def iterate(self, *iterables: Any) -> bool:
        for each in iterables:
            if type(each) not in natives.VALUES:
                self._guards.require_transparent(each)
                self._guards.open(each)
                self._guards.guard_order(each)
                self.expose.again(each)
        return False

    def compute_with_numpy(self, function: Callable[..., Any], args: list[Any]) -> bool:
        """NumPy is pure on scalars, but for its warnings."""
        self._guards.numbers.fix(args)
        try:
            with np.errstate(all="raise"):
                function(*args)
        except FloatingPointError:
            raise NotProved("NumPy may warn of what it computes") from None
        return False

    def _call_native(self, function: Any, args: list[Any], callee: Any) -> bool:
        if model := _MODELS.get(function):
            try:
                model(self, *args)
            except TypeError:
                raise self._guards.opaque(callee, f"this use of {function.__name__}") from None
            return function is not iter
        name = function.__name__ if isinstance(function, natives.METHODS) else ""
        self._guards.numbers.fix(_numbers(args[: LOOKED_AT.get(name)]))
        if isinstance(function, natives.METHODS) and self._call_method(function, args):
            return _passes_answers_on(function, args[0])
        if function in ITERATING:
            return self.iterate(*args)
        is_numpy = type(function) is np.ufunc or function in natives.NUMPY_SCALARS
        is_numpy |= getattr(function, "__objclass__", None) in (np.generic, *natives.NUMPY_SCALARS)
        if is_numpy and all(type(each) in natives.VALUES for each in args):
            return self.compute_with_numpy(function, args)
        is_template = function is str.format and all(map(natives.is_plain, args))
        if not (natives.is_pure(function) or is_template):
            raise self._guards.opaque(callee, function.__name__)
        self.expose(args, Viewer.TEXT if function in SHOWING else Viewer.C)
        return False

    def _call_method(self, method: Any, args: list[Any]) -> bool:
        """Returns whether more is known of the method than that it is pure."""
        name, home, (owner, *rest) = method.__name__, method.__objclass__, args
        if name in ("__getattribute__", "__setattr__", "__delattr__"):
            self._guards.require_transparent(owner)
            if type(rest[0]) is not str:
                raise NotProved("it names an attribute by something other than a plain string")
            attributes = self._attributes
            (attributes.load if name == "__getattribute__" else attributes.store)(*args)
        elif name == "__call__" and home is type:
            self._construct(owner, rest)
        elif name == "__call__" and home in (functools.partial, types.FunctionType, itemgetter):
            self.expose(args)
        elif home in natives.CONTAINERS:
            self._guards.require_transparent(owner)
            return self._call_container(home, name, owner, rest)
        else:
            return False
        return True

    def _call_container(self, home: type, name: str, owner: Any, rest: list[Any]) -> bool:
        guards = self._guards
        if name == "__len__":
            guards.read_length(owner)
        elif home in natives.MAPPINGS and name in ("__getitem__", "get", "__contains__"):
            self.expose(rest[:1], Viewer.EQUALITY)
            guards.read_item(owner, rest[0], only_presence=name == "__contains__")
            may_grow = name == "__getitem__" and isinstance(owner, collections.defaultdict)
            if may_grow and not (guards.is_key(rest[0]) and dict.__contains__(owner, rest[0])):
                guards.open(owner)
                self.expose(guards.read_fields(owner))
        elif home in natives.MAPPINGS and name == "__setitem__":
            self.expose(rest[:1], Viewer.EQUALITY)
            guards.write_item(owner, rest[0])
        elif home is list and name == "__getitem__" and type(rest[0]) is int:
            guards.read_element(owner, rest[0])
        elif home is list and name == "append":
            guards.append_to(owner)
        elif home is list and name == "__setitem__" and type(rest[0]) is int:
            guards.open(owner)
        elif name in MOVING_METHODS:
            guards.open(owner)
            guards.read_fields(owner)
        elif name == "pop" and home is set:
            self.iterate(owner)
        elif name == "__getitem__" or (name in KEYED_METHODS and home in natives.HASHED):
            guards.open(owner)
            self.expose(rest[:1], Viewer.EQUALITY)
        elif name == "__contains__":
            self.expose([owner, *rest], Viewer.EQUALITY)
        elif name == "extend":
            guards.read_fields(owner)
            self.iterate(owner, *rest)
        else:
            return False
        return True

    def _construct(self, cls: type, args: list[Any]) -> None:
        if not natives.is_mutable(cls):
            self._call_native(cls, args, cls)
        elif not can_be_made(self._guards, cls) or issubclass(cls, type):
            raise self._guards.opaque(cls, cls.__name__)
        elif any(not natives.is_mutable(base) for base in cls.__mro__[:-1]):
            self.expose(args)

    def _exc_info(self) -> None:
        if sys.exception() is None:
            self._guards.read_answer(sys.exception, [], None)
        elif sys.exception() is self._guards.outer_exception:
            raise NotProved("it looks at an exception that its caller is handling")

    def _weak_reference(self, referent: Any, *callback: Any) -> None:
        """A new module makes some, for its tables of members."""
        if callback or id(referent) in self._guards.sources:
            raise NotProved("it makes a weak reference with a callback, or to an older object")

    def _getattr(self, owner: Any, name: str, default: Any = None) -> None:
        self.load_attribute(owner, name)

    def _hasattr(self, owner: Any, name: str) -> None:
        self.load_attribute(owner, name)
        if self._guards.numbers.variables is not None:
            self._guards.numbers.variables.ignores_results = True

    def _id(self, value: Any) -> None:
        if self.is_in_deepcopy:
            self._guards.compare(value)
        else:
            self._guards.guard_address(value)

    def _reduce(self, value: Any, protocol: int) -> None:
        """How `copy` takes apart an instance that is only its attributes."""
        guards, kind = self._guards, type(value)
        guards.require_transparent(value)
        own = kind.__mro__[:-1]
        is_plain = all(natives.is_mutable(x) and not vars(x).get("__slots__") for x in own)
        if not (is_plain and own and vars(kind).get("__slotnames__") == []):
            raise guards.opaque(value, f"a copy of a {kind.__name__}")
        guards.pin(copyreg.__newobj__, "`copy`")  # type: ignore[attr-defined]
        guards.open(self._attributes.table_of(value))

    def _context_variable(self, *args: Any) -> None:
        follow_context_variable(self._guards, *args)

    def _issubclass(self, cls: Any, kinds: Any) -> None:
        if isinstance(cls, type):
            self._guards.guard_class(cls)
        options = kinds.__args__ if isinstance(kinds, types.UnionType) else kinds
        for kind in options if isinstance(options, tuple) else [kinds]:
            if isinstance(kind, (tuple, types.UnionType)):
                self._issubclass(cls, kind)
            elif type(kind) is not type:
                self._guards.require_transparent(kind)
                if isinstance(kind, abc.ABCMeta):  # It changes when a class is registered.
                    self._guards.read_answer(abc.get_cache_token, [], abc.get_cache_token())


def _passes_answers_on(method: Any, owner: Any) -> bool:
    """Whether all that Python code returns to a C method is only handed to its caller."""
    if method.__name__ == "__call__":  # A built-in base would hash or convert what it iterates.
        return isinstance(owner, type) and all(map(natives.is_mutable, owner.__mro__[:-1]))
    if method.__name__ == "__getitem__":  # As `__missing__` answers. A factory's answer is kept.
        return isinstance(owner, dict) and not isinstance(owner, collections.defaultdict)
    return method.__objclass__ not in natives.CONTAINERS or method.__name__ == "__getattribute__"


def _numbers(values: list[Any]) -> list[Any]:
    return [each for each in values if type(each) in (int, float)]


# The built-in functions that look past special methods, or at less than all of their arguments.
_MODELS: dict[Any, Callable[..., object]] = {
    getattr: Calls._getattr,
    hasattr: Calls._hasattr,
    setattr: lambda calls, *args: calls.special("__setattr__", *args),
    delattr: lambda calls, *args: calls.special("__delattr__", *args),
    vars: lambda calls, owner: calls.load_attribute(owner, "__dict__"),
    len: lambda calls, value: calls.special("__len__", value),
    iter: lambda calls, *args: calls.iterate(*args) if len(args) == 1 else calls.expose(args),
    isinstance: lambda calls, value, kinds: calls._issubclass(type(value), kinds),
    issubclass: Calls._issubclass,
    id: Calls._id,
    object.__reduce_ex__: Calls._reduce,
    hash: lambda calls, value: calls.expose([value], Viewer.HASH),
    weakref.ref: Calls._weak_reference,
    **dict.fromkeys((ContextVar.get, ContextVar.set, ContextVar.reset), Calls._context_variable),
    sys.exc_info: Calls._exc_info,
    sys.exception: Calls._exc_info,
    # All that these look at is a type.
    type: lambda calls, value: None,
    callable: lambda calls, value: None,
    super: lambda calls, *args: None,
}
