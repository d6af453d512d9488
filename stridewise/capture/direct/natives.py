"""Which objects implemented in C may be used by a function that runs directly."""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import itertools
import math
import operator
import types
from typing import Any

import numpy as np

from stridewise.capture.traces import is_same_number
from stridewise.eager.devices import Device
from stridewise.eager.dtypes import DType
from stridewise.eager.spec import Size

_BUILTINS = """
    abs all any callable chr divmod isinstance issubclass iter len max min next ord pow repr round
    sorted sum
"""
_REFLECTIVE = (operator.attrgetter, operator.methodcaller)
CONTAINERS = (tuple, list, dict, collections.OrderedDict, collections.defaultdict)
# Classes whose instances keep nothing but what guards can see.
TRANSPARENT = (object, types.SimpleNamespace, *CONTAINERS)

# What these return depends only on their arguments.
_PURE = {
    id(each): each
    for each in (
        *[getattr(builtins, name) for name in _BUILTINS.split()],
        *[each for each in vars(builtins).values() if isinstance(each, type)],
        *[each for module in (math, operator, itertools) for each in vars(module).values()],
        *TRANSPARENT,
        functools.partial,
        functools.reduce,
        collections.deque,
        tuple.__new__,  # Named tuples are made with it.
        types.GenericAlias,
    )
    if callable(each) and each not in _REFLECTIVE
}
_SINGLETONS = (bool, type(None), type(...), type(NotImplemented), DType, Device)
_SCALARS = (int, float, complex, str, bytes, range, Size)
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_NAMED_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]


def is_singleton(value: object) -> bool:
    """Whether all that matters of a value is which one it is."""
    kind = type(value)
    is_our_option = isinstance(value, enum.Enum) and kind.__module__.startswith("stridewise.")
    return (
        kind in (*_SINGLETONS, *_DESCRIPTORS, _NAMED_FIELD) or is_our_option or id(value) in _PURE
    )


def is_scalar(value: object) -> bool:
    return type(value) in _SCALARS or isinstance(value, (np.integer, np.floating, np.bool_))


def is_same_scalar(a: Any, b: Any) -> bool:
    """1, 1.0 and True differ, and so do 0.0 and -0.0."""
    if type(a) is not type(b):
        return False
    if isinstance(a, (complex, range)):
        return repr(a) == repr(b)
    return is_same_number(a, b) if isinstance(a, (float, np.floating)) else bool(a == b)


def is_written_in_python(cls: type) -> bool:
    is_mutable = cls.__flags__ & (1 << 9) and not cls.__flags__ & (1 << 8)  # Heap, not immutable.
    is_own = (isinstance(x, _C_METHODS) and x.__objclass__ is cls for x in vars(cls).values())
    return bool(is_mutable) and not any(is_own)
