"""Which of our functions a compiled call may skip without having read them.

A direct call skips the user's function, so all that the function did must be known. Its code is
watched, instruction by instruction, and so is any of ours that is not declared here. Leaving a
declaration out costs time, and never a result.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Trust(enum.Enum):
    # It follows from its arguments and the thread's modes, and all that it does is record
    # operations. It tells of anything else through `effects`.
    OPERATOR = enum.auto()
    # The same, but it also follows from its closure, and hands any object on to a function.
    TRANSFORM = enum.auto()
    # It follows from the types of its arguments, which may be anything.
    TEST = enum.auto()
    # Part of the machinery, which answers for itself and for whatever it calls.
    INTERNAL = enum.auto()
    # It is watched even when the machinery calls it.
    BORDER = enum.auto()
    # It shows or changes what no guard covers.
    NEVER = enum.auto()


# By the identity of the code, since equal code may have other globals.
_declared: dict[int, tuple[Trust, CodeType]] = {}


def trust_in(code: CodeType) -> Trust | None:
    declared = _declared.get(id(code))
    return declared and declared[0]


def _declaration(trust: Trust) -> Callable[[T], T]:
    def declare(subject: Any) -> Any:
        # The code of a wrapper such as `contextmanager`'s is shared with the user's functions.
        if isinstance(subject, FunctionType) and not _is_standard(subject):
            _declared.setdefault(id(subject.__code__), (trust, subject.__code__))
        elif isinstance(subject, property):
            for accessor in (subject.fget, subject.fset, subject.fdel):
                declare(accessor)
        elif isinstance(subject, staticmethod):
            declare(subject.__func__)
        elif isinstance(subject, type):
            for member in vars(subject).values():
                declare(member)
        return subject

    return declare


def _is_standard(function: FunctionType) -> bool:
    return function.__globals__["__name__"].partition(".")[0] in sys.stdlib_module_names


def trusted(subject: T) -> T:
    """Declare a function, a property or all of a class's to be as good as operators."""
    return _declaration(Trust.OPERATOR)(subject)


def trusted_transform(function: T) -> T:
    return _declaration(Trust.TRANSFORM)(function)


def trusted_test(function: T) -> T:
    return _declaration(Trust.TEST)(function)


def internal(subject: T) -> T:
    return _declaration(Trust.INTERNAL)(subject)


def never_trusted(function: T) -> T:
    """On an operator, it goes below the declaration, and overrules that."""
    return _declaration(Trust.NEVER)(function)


def watched(function: T) -> T:
    """The same, for an operator that makes or reads objects that guards must see into."""
    return _declaration(Trust.BORDER)(function)


def call_user(function: Callable[..., R], args: Any, kwargs: Any) -> R:
    """How the machinery calls a function of the user's."""
    return function(*args, **kwargs)


_declaration(Trust.BORDER)(call_user)
