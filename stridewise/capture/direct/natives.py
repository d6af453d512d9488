"""The types and functions, written in C, whose behaviour is known. All others are opaque."""

from __future__ import annotations

import builtins
import collections
import contextvars
import enum
import functools
import itertools
import math
import operator
import types
import typing
import weakref
from typing import Any

import numpy as np

from stridewise.eager.core.devices import Device
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.spec import Size
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.core.wrappers import Wrapper
from stridewise.ir.graph import is_same_number

NUMPY_SCALARS = frozenset(np.dtype(code).type for code in "?efdFD" + np.typecodes["AllInteger"])
NUMBERS = frozenset({bool, int, float, complex})
SCALARS = frozenset({int, float, complex, str, bytes, range, Size}) | NUMPY_SCALARS
SINGLETONS = frozenset({bool, type(None), type(...), type(NotImplemented), DType, Device})
VALUES = SCALARS | SINGLETONS  # They never change, and refer to nothing that does.

MAPPINGS = (collections.OrderedDict, collections.defaultdict, dict)
CONTAINERS = (*MAPPINGS, list, tuple, set, frozenset, collections.deque)
HASHED = (*MAPPINGS, set, frozenset)
# Reading any attribute of these is harmless. Those that are listed, C code reads by itself.
FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    types.SimpleNamespace: ("__dict__",),
    collections.defaultdict: ("default_factory",),
    collections.deque: ("maxlen",),
    types.FunctionType: (),
    types.ModuleType: (),
    types.CellType: (),
    types.CodeType: (),
    weakref.ref: (),
    contextvars.ContextVar: (),
    object: (),
}
# What classes may build on.
TRANSPARENT = frozenset({*CONTAINERS, *FIELDS, int, float, str, typing.Generic})

_ON_HEAP, _SEALED = 1 << 9, 1 << 8  # Among the flags of a class.

MEMOISED = type(functools.cache(id))
METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
FUNCTIONS = (types.BuiltinFunctionType, types.MethodWrapperType, np.ufunc, *METHODS)
SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)
NAMED_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]
# Which one it is says all that there is to say of these.
FIXED = (
    *FUNCTIONS, *SLOTS, NAMED_FIELD, types.ClassMethodDescriptorType, types.UnionType,
    types.GenericAlias, types.CodeType,
)  # fmt: skip

_PURE_BUILTINS = """
    abs all any ascii bin bool bytes callable chr complex dict divmod enumerate filter float format
    frozenset hex int iter len list map max min next object oct ord pow range repr reversed round
    set slice sorted str sum tuple zip
"""
_PURE_OPERATORS = """
    abs add and_ concat contains countOf delitem eq floordiv ge getitem gt iadd iand imul index
    indexOf inv invert ior isub itemgetter itruediv le lshift lt matmul mod mul ne neg not_ or_ pos
    pow rshift setitem sub truediv truth xor
"""
# These reach their arguments only through special methods, and change nothing else.
_PURE = (
    *[getattr(builtins, name) for name in _PURE_BUILTINS.split()],
    *[getattr(operator, name) for name in _PURE_OPERATORS.split()],
    *[x for module in (math, itertools) for name, x in vars(module).items() if name[0] != "_"],
    *(functools.partial, functools.reduce, types.GenericAlias, types.MethodType),
    *(types.SimpleNamespace, *CONTAINERS, collections._count_elements),  # type: ignore[attr-defined]
)
_PURE_IDS = frozenset(id(each) for each in _PURE if callable(each))
_REFLECTIVE = frozenset({
    "__getattribute__", "__setattr__", "__delattr__", "__reduce__", "__reduce_ex__", "__sizeof__",
    "__getstate__", "__dir__", "__hash__", "__repr__", "__str__", "__format__", "__call__",
    "__get__", "__set__", "__delete__", "format", "format_map",
})  # fmt: skip
_VIEWS = [*map(operator.methodcaller, ("keys", "values", "items"))]
_HAVE_PURE_METHODS = frozenset({
    *CONTAINERS, *SCALARS - NUMPY_SCALARS, object, types.SimpleNamespace, types.GeneratorType,
    types.MappingProxyType, itertools.chain, BaseException, Exception,
    *[type(view(kind())) for kind in MAPPINGS for view in _VIEWS],
})  # fmt: skip


def is_pure(function: Any) -> bool:
    """Whether a function or a class uses nothing but its arguments. A method's first is `self`."""
    if id(function) in _PURE_IDS:
        return True
    if isinstance(function, type):
        return is_exception(function)
    if isinstance(function, METHODS):
        owner = function.__objclass__
    elif isinstance(function, types.BuiltinFunctionType) and isinstance(function.__self__, type):
        owner = function.__self__  # As for `dict.fromkeys` and `tuple.__new__`.
    else:
        return False
    is_known = owner in _HAVE_PURE_METHODS or is_exception(owner)
    return is_known and function.__name__ not in _REFLECTIVE


def unbound(function: Any) -> tuple[Any, list[Any]]:
    """A C function as its class has it, and the object that it is bound to, if any."""
    owner = getattr(function, "__self__", None)
    if owner is not None and not issubclass(type(owner), (type, types.ModuleType)):
        for base in type(owner).__mro__:
            method = vars(base).get(function.__name__)
            if isinstance(method, METHODS) and method.__get__(owner) == function:
                return method, [owner]
    return function, []


def is_exception(cls: type) -> bool:
    return issubclass(cls, BaseException) and cls.__module__ == "builtins"


def is_tensor(cls: type) -> bool:
    """A wrapper is not one here: it is an object that holds tensors, and is watched."""
    return issubclass(cls, Tensor) and not issubclass(cls, Wrapper)


def is_mutable(cls: type) -> bool:
    """Whether attributes can be set on the class."""
    return cls.__flags__ & (_ON_HEAP | _SEALED) == _ON_HEAP


def is_written_in_python(cls: type) -> bool:
    is_own = (isinstance(x, METHODS) and x.__objclass__ is cls for x in vars(cls).values())
    return is_mutable(cls) and not any(is_own)


def is_fixed(value: Any) -> bool:
    """Whether a later call must find this very object, and not merely one like it."""
    return issubclass(type(value), (*FIXED, type, types.ModuleType, enum.Enum, int, float, str))


def container_of(value: object) -> Any:
    """The built-in container that a value is, or is an instance of a subclass of; or None."""
    kind = type(value)
    if not issubclass(kind, CONTAINERS):
        return None
    return kind if kind in CONTAINERS else next(x for x in CONTAINERS if issubclass(kind, x))


def contents_of(container: Any) -> list[Any]:
    """Its items, or its keys and then its values, read past any method that a subclass has."""
    base = container_of(container)
    if base in MAPPINGS:
        return [*base.keys(container), *base.values(container)]
    return list(base.__iter__(container))


def is_same(a: Any, b: Any) -> bool:
    """The same object or an equal scalar. 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    if a is b or type(a) is not type(b) or type(a) not in SCALARS:
        return a is b
    if isinstance(a, (complex, np.complexfloating, range)):
        return repr(a) == repr(b)
    return is_same_number(a, b) if isinstance(a, (float, np.floating)) else bool(a == b)


def is_same_plain(a: Any, b: Any) -> bool:
    """The same, for tuples of them too."""
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(is_same_plain, a, b))
    return is_same(a, b)


def is_plain(value: Any) -> bool:
    """Whether it is a value, or a tuple of nothing else."""
    return type(value) in VALUES or (type(value) is tuple and all(map(is_plain, value)))


def key_of(value: Any) -> Any:
    """Equal for plain values that are the same, and otherwise only for one object."""
    kind = type(value)
    if kind is tuple and is_plain(value):
        return kind, *map(key_of, value)
    if kind in SCALARS:
        return kind, value if kind in (int, str, bytes) else repr(value)
    return id(value)
