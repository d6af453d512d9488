"""What a class lets C code do with its instances."""

from __future__ import annotations

import types
import weakref
from typing import Any, NamedTuple

from stridewise.capture.direct import cpython, natives
from stridewise.eager.capturing.source import PACKAGE
from stridewise.eager.capturing.trust import Trust, trust_in

ABSENT: Any = object()

_DESCRIPTORS = (*natives.METHODS, *natives.SLOTS, types.ClassMethodDescriptorType)
_NOT_METHODS = ("__wrapped__", "__orig_class__", "__origin__", "__objclass__", "__class__")


class Summary(NamedTuple):
    """It refers to nothing, so it keeps no class alive."""

    version: int
    is_transparent: bool  # Nothing is kept in C but what guards can see, and C calls only Python.
    functions: frozenset[int]  # The identities of its methods, inherited ones too.
    codes: frozenset[int]  # And those of their code.
    callable_objects: tuple[str, ...]  # The special methods that are instances of some class.


_summaries: weakref.WeakKeyDictionary[type, Summary] = weakref.WeakKeyDictionary()


def look_up(cls: type, name: str, after: type | None = None) -> Any:
    """A class's attribute as it is stored, or `ABSENT`. No descriptor is called."""
    bases = cls.__mro__ if after is None else cls.__mro__[cls.__mro__.index(after) + 1 :]
    for base in bases:
        if name in (members := vars(base)):
            return members[name]
    return ABSENT


def summary_of(cls: type) -> Summary:
    summary, version = _summaries.get(cls), cpython.version_of(cls).value
    if summary is None or summary.version != version:
        summary = _summaries[cls] = _summarise(cls, version)
    return summary


def _summarise(cls: type, version: int) -> Summary:
    own = [base for base in cls.__mro__ if natives.is_written_in_python(base)]
    is_transparent = all(
        base in own or base in natives.TRANSPARENT or base is type or natives.is_exception(base)
        for base in cls.__mro__
    )
    functions, codes, objects = set(), set(), []
    for base in own:
        for name, member in vars(base).items():
            for part in _parts_of(member):
                if type(part) is types.FunctionType:
                    functions.add(id(part))
                    codes.add(id(part.__code__))
                elif _is_special(name, part) and not natives.is_pure(part):
                    if part is member and natives.is_written_in_python(type(part)):
                        objects.append(name)
                    else:
                        is_transparent &= isinstance(part, _DESCRIPTORS)
    return Summary(version, is_transparent, frozenset(functions), frozenset(codes), tuple(objects))


def _parts_of(member: Any) -> list[Any]:
    if type(member) in (staticmethod, classmethod, property):
        return [getattr(member, field) for field in natives.FIELDS[type(member)]]
    return [member]


def _is_special(name: object, member: Any) -> bool:
    """Whether C code may call it although no bytecode names it."""
    is_dunder = isinstance(name, str) and name.startswith("__") and name.endswith("__")
    is_active = callable(member) or look_up(type(member), "__get__") is not ABSENT
    return is_dunder and is_active and name not in _NOT_METHODS


def is_fixed(value: Any) -> bool:
    """Any other function may be bound to a model, which an entry must not keep alive."""
    if type(value) in natives.FUNCTIONS:
        return not natives.unbound(value)[1]
    if type(value) is not types.FunctionType:
        return natives.is_fixed(value)
    code = value.__code__
    is_ours = value.__closure__ is None and code.co_filename.startswith(PACKAGE)
    return is_ours or trust_in(code) is Trust.OPERATOR
