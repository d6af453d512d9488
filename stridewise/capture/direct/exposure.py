"""Guarding all that code can see of an object when that code is not watched.

C functions and operators look into containers without running an instruction. Into an instance
of a Python class they cannot look, but only call its special methods, and those are watched.
"""

from __future__ import annotations

import contextvars
import enum
import gc
import types
import weakref
from collections.abc import Iterable
from typing import Any

from stridewise.capture.direct import natives
from stridewise.capture.direct.classes import ABSENT, look_up, summary_of
from stridewise.capture.direct.guards import Guards
from stridewise.capture.direct.script import NotProved
from stridewise.eager.capturing.effects import Varying
from stridewise.eager.core.tensor import Tensor
from stridewise.eager.runtime.generator import Generator

MOST_EXPOSED = 2_000_000  # Objects in one call, so that watching it takes seconds at worst.

# With any of these, an object is a sequence, a function or an operand that answers for itself.
_PROTOCOLS = ("__iter__", "__call__", "__radd__", "__rsub__", "__rmul__", "__rmatmul__")
_TESTED_FOR = (type, types.FunctionType, types.ModuleType)  # As in `map(type, items)`.
_SHUT = natives.VALUES | {Tensor, Varying}  # There is nothing more to see in these.


class Viewer(enum.Enum):
    C = enum.auto()
    OPERATOR = enum.auto()  # It might read attributes, so it gets only what it is known to take.
    TRANSFORM = enum.auto()  # It only calls what it is given, or hands it on.
    EQUALITY = enum.auto()  # It only compares and hashes, so it calls nothing that it is given.
    TEXT = enum.auto()  # `repr` and its like, which may show an address.
    HASH = enum.auto()  # So may `hash`.


class Exposure:
    def __init__(self, guards: Guards) -> None:
        self._guards, self._count = guards, 0

    def __call__(self, values: Iterable[Any], viewer: Viewer = Viewer.C) -> None:
        shut = natives.VALUES if viewer is Viewer.HASH else _SHUT
        # An operator's arguments go into the program, variables and all.
        fix = (lambda values: None) if viewer is Viewer.OPERATOR else self._guards.numbers.fix
        fix(values := list(values))
        if shut.issuperset(map(type, values)):
            return
        waiting = [each for each in values if type(each) not in shut]
        seen = set()
        for value in waiting:  # It grows on the way.
            if id(value) not in seen:
                seen.add(id(value))
                inside = self._inside(value, viewer)
                fix(inside)
                self._count += len(inside)
                if self._count > MOST_EXPOSED:
                    raise NotProved("it passes too much Python data about to be watched")
                waiting += [each for each in inside if type(each) not in shut]

    def again(self, iterator: Any) -> None:
        """One that computes in C is about to run. Its lists may have gained variables meanwhile."""
        kind = type(iterator)
        if self._guards.numbers.variables is None:
            return
        if kind in (map, filter) or kind.__module__ == "itertools":
            self([iterator])
        elif kind in (zip, enumerate):
            for part in gc.get_referents(iterator):
                for each in part if type(part) is tuple else [part]:
                    self.again(each)

    def _inside(self, value: Any, viewer: Viewer) -> list[Any]:
        guards, kind = self._guards, type(value)
        guards.require_transparent(value)
        if issubclass(kind, (type, *natives.FIXED)):
            is_option = viewer is Viewer.OPERATOR and _is_our_option(value)
            is_inert = viewer is Viewer.EQUALITY and isinstance(value, type)
            return [] if is_option or is_inert else self._callable(value)
        if _shows_address(kind, viewer):
            guards.guard_address(value)
        if natives.is_tensor(kind):
            return []
        guards.compare(value)
        if viewer is Viewer.OPERATOR and not _suits_operators(kind):
            raise guards.opaque(value, f"a {kind.__name__} that an operator is given")
        if viewer in (Viewer.OPERATOR, Viewer.TRANSFORM):
            guards.handed_over |= _code_of(value)
        if natives.container_of(value):
            guards.open(value)
            guards.guard_order(value)
            return natives.contents_of(value) + guards.read_fields(value)
        if kind is types.GeneratorType:
            return []
        if kind is types.CellType:
            guards.read_field(value, vars(kind)["cell_contents"])
            return gc.get_referents(value)
        if kind in (weakref.ref, super, contextvars.ContextVar):
            raise guards.opaque(value, f"a {kind.__name__} object")
        if natives.is_mutable(kind) or kind in natives.FIELDS:
            return guards.read_fields(value)
        # An iterator, a view or an exception that the call has made.
        return [x for x in gc.get_referents(value) if x is not kind and not _is_frame_like(x)]

    def _callable(self, value: Any) -> list[Any]:
        """C code may call it with anything that it has seen."""
        guards = self._guards
        if isinstance(value, type):
            guards.require_transparent(value)
            is_known = natives.is_pure(value) or value in natives.VALUES or value in _TESTED_FOR
            if not (is_known or (natives.is_mutable(value) and can_be_made(guards, value))):
                raise guards.opaque(value, value.__name__)
            return []
        if not isinstance(value, natives.FUNCTIONS):
            return []
        function, bound = natives.unbound(value)
        if not natives.is_pure(function):
            raise guards.opaque(value, value.__name__)
        return bound


def can_be_made(guards: Guards, cls: type) -> bool:
    """Whether an instance would be transparent, and could be dropped without a trace."""
    return guards.guard_class(cls) and look_up(cls, "__del__") is ABSENT


def _code_of(value: Any) -> frozenset[int]:
    """The code that whoever has the value can run."""
    if type(value) in (types.FunctionType, types.GeneratorType):
        return frozenset({id(getattr(value, "__code__", None) or value.gi_code)})
    # Of a quantized tensor. Operators run the methods that it inherits on its parts too.
    if issubclass(type(value), Tensor):
        return summary_of(type(value)).codes - summary_of(Tensor).codes
    return summary_of(type(value)).codes if natives.is_mutable(type(value)) else frozenset()


def _shows_address(kind: type, viewer: Viewer) -> bool:
    if viewer not in (Viewer.TEXT, Viewer.HASH):
        return False
    method = look_up(kind, "__repr__" if viewer is Viewer.TEXT else "__hash__")
    is_watched = type(method) is types.FunctionType and method is not Tensor.__hash__
    return not (is_watched or issubclass(kind, (*natives.CONTAINERS, slice, BaseException, str)))


def _is_our_option(value: Any) -> bool:
    """A class of ours that an operator takes is a part of that operator."""
    return isinstance(value, type) and value.__module__.startswith("stridewise.")


def _suits_operators(kind: type) -> bool:
    is_known = issubclass(kind, (slice, types.CellType, enum.Enum, Generator, int, float))
    return is_known or any(look_up(kind, name) is not ABSENT for name in _PROTOCOLS)


def _is_frame_like(value: Any) -> bool:
    """What an exception refers to, but shows only through attributes, which are refused."""
    return isinstance(value, (types.TracebackType, types.FrameType))
