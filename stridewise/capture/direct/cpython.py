"""Two things that CPython knows and does not show: a frame's stack, and a class's version.

Where they lie in memory differs between releases, so it is found by experiment when this module
is imported. If an experiment fails, `LAYOUT` is None, and every call is replayed.
"""

from __future__ import annotations

import _ctypes
import ctypes
import operator
import sys
import sysconfig
from types import FrameType, FunctionType
from typing import Any, NamedTuple

RELEASES = ((3, 11), (3, 12), (3, 13), (3, 14))  # Those whose bytecode has been read.
WORD = ctypes.sizeof(ctypes.c_size_t)
HEADER_WORDS = 16  # No frame has more before its first variable.
TAG_BITS = 3  # Python 3.14 marks borrowed references in these.

NULL = object()  # A slot that holds nothing.

# Every word of memory, by its address over `WORD`. Making a pointer costs as much as ten reads.
_MEMORY: Any = (ctypes.c_size_t * (sys.maxsize // WORD)).from_address(0)
_FRAME_DATA = object.__basicsize__ // WORD + 1  # After its header and the link to its caller.
_object_at = _ctypes.PyObj_FromPtr


class Layout(NamedTuple):
    function: int  # In words from the start of a frame's data.
    variables: int
    version: int  # In bytes from the start of a class.


class Slots:
    """A running frame's variables and, after them, its stack. Valid until it returns or yields."""

    __slots__ = ("_function", "_start")

    def __init__(self, frame: FrameType) -> None:
        assert LAYOUT is not None
        data = _data_of(frame)
        self._function, self._start = data + LAYOUT.function, data + LAYOUT.variables

    def function(self) -> FunctionType:
        function: FunctionType = _object_at(_MEMORY[self._function] & ~TAG_BITS)
        return function

    def read(self, start: int, count: int) -> list[Any]:
        """They must all be in use: what lies above the top of the stack may have been freed."""
        start += self._start
        words = _MEMORY[start : start + count]
        return [_object_at(word & ~TAG_BITS) if word > TAG_BITS else NULL for word in words]

    def at(self, slot: int) -> Any:
        """`read`, for just one."""
        word = _MEMORY[self._start + slot]
        return _object_at(word & ~TAG_BITS) if word > TAG_BITS else NULL

    def write(self, at: int, value: object) -> None:
        """Replace what a slot that is in use holds."""
        at += self._start
        old = _MEMORY[at]
        _ctypes.Py_INCREF(value)
        _MEMORY[at] = id(value)
        if not old & TAG_BITS:
            _ctypes.Py_DECREF(_object_at(old))


class _Uncached(int):
    __slots__ = ()


def distinct(number: Any) -> Any:
    """An equal int or float that is a new object, though CPython keeps one of each small int."""
    if type(number) is float or not -1024 < number < 1024:
        return -operator.neg(number)
    fresh, model = int("1024"), _Uncached(number)
    start, size = object.__basicsize__, int.__basicsize__ + int.__itemsize__
    ctypes.memmove(id(fresh) + start, id(model) + start, size - start)
    return fresh


def version_of(cls: type) -> ctypes.c_uint:
    """A number that changes whenever the class or one of its bases does. Zero means none.

    It is what CPython's own caches of attributes rely on, and no two states share one.
    """
    assert LAYOUT is not None
    _assign_version(cls)
    return ctypes.c_uint.from_address(id(cls) + LAYOUT.version)


def _assign_version(cls: type) -> None:
    """A class gets its version when a name is first looked up in it."""
    type.__getattribute__(cls, "__eq__")


def _data_of(frame: FrameType) -> int:
    """Where in `_MEMORY` it is."""
    address: int = _MEMORY[id(frame) // WORD + _FRAME_DATA]
    return address // WORD


def _probe_frame(first: object, second: object) -> tuple[int, int]:
    data = _data_of(sys._getframe())
    words = [word & ~TAG_BITS for word in _MEMORY[data : data + HEADER_WORDS]]
    variables = words.index(id(first))
    if words[variables + 1] != id(second):
        raise ValueError("variables are not side by side")
    return words.index(id(_probe_frame), 0, variables), variables


def _probe_version() -> int:
    """The one field that is cleared when a base changes, and is greater after the next look-up."""
    base = type("Base", (), {})
    child = type("Child", (base,), {})
    fields = (ctypes.c_uint * (type.__basicsize__ // 4)).from_address(id(child))
    states = []
    for _ in range(2):
        _assign_version(child)
        states.append(list(fields))
        base.changed = True  # type: ignore[attr-defined]
        states.append(list(fields))
    (found,) = [at for at, (a, b, c, d) in enumerate(zip(*states)) if b == d == 0 < a < c]
    return 4 * found


def _find_layout() -> Layout | None:
    is_known = sys.implementation.name == "cpython" and sys.version_info[:2] in RELEASES
    if not is_known or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return None
    try:
        return Layout(*_probe_frame(object(), object()), _probe_version())
    except ValueError:
        return None


LAYOUT = _find_layout()
