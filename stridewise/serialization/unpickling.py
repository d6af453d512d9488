"""A reader of pickles that can only build data.

Python's own unpickler, even with a restricted `find_class`, lets a file set attributes on any
object that it may name and allocate as much as it likes. This one calls only what it is given.
"""

from __future__ import annotations

import pickle
import pickletools
from collections.abc import Callable, Mapping
from typing import Any

from stridewise.serialization.storages import CorruptFile

LITERALS = {
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT",
    "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINSTRING", "SHORT_BINSTRING",
    "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8",
}  # fmt: skip
CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
# How many values an opcode takes from the stack, where that is not "all since the last mark".
TAKEN = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
MOST_KEY_PARTS = 1000
MOST_REUSE = 20
SIZED = (str, bytes, bytearray, tuple, list, dict)


class DataUnpickler:
    """`names` are the globals that a pickle may use, as "module.name"."""

    def __init__(
        self,
        names: Mapping[str, Any],
        load_persistent: Callable[[Any], Any],
        set_state: Callable[[Any, Any], None],
    ) -> None:
        self._names, self._load_persistent, self._set_state = names, load_persistent, set_state
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._allowance = 0

    def load(self, data: bytes) -> Any:
        self._allowance = MOST_REUSE * len(data)
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name in LITERALS:
                self._stack.append(argument)
            elif opcode.name in CONSTANTS:
                self._stack.append(CONSTANTS[opcode.name])
            elif opcode.name in EMPTY:
                self._stack.append(EMPTY[opcode.name]())
            else:
                self._run(opcode.name, argument)
        return self._stack.pop()

    def _run(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._marks.append(len(stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "GLOBAL":
                stack.append(self._look_up(argument.split(" ")))
            case "STACK_GLOBAL":
                stack.append(self._look_up(self._take(2)))
            case "REDUCE" | "NEWOBJ":
                function, arguments = self._take(2)  # Only the given names can be callable.
                stack.append(function(*tuple.__iter__(self._charged(arguments))))
            case "BUILD":
                state = self._charged(stack.pop())
                self._set_state(stack[-1], state)
            case "BINPERSID":
                stack.append(self._load_persistent(stack.pop()))
            case _:
                self._collect(opcode)

    def _collect(self, opcode: str) -> None:
        stack = self._stack
        match opcode:
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(TAKEN.get(opcode))))
            case "FROZENSET":
                stack.append(frozenset(map(as_key, self._take(None))))
            case "APPEND" | "APPENDS":
                items = self._take(TAKEN.get(opcode))
                list.extend(stack[-1], items)
            case "ADDITEMS":
                items = self._take(None)
                set.update(stack[-1], map(as_key, items))
            case "SETITEM" | "SETITEMS":
                items = self._take(TAKEN.get(opcode))
                if not isinstance(stack[-1], dict):
                    raise CorruptFile("its pickle sets items of something that is not a dict")
                for key, value in zip(items[::2], items[1::2], strict=True):
                    stack[-1][as_key(key)] = value
            case _:
                raise pickle.UnpicklingError(f"the pickle opcode {opcode} is not allowed")

    def _take(self, count: int | None) -> list[Any]:
        start = self._marks.pop() if count is None else len(self._stack) - count
        if start < 0:
            raise CorruptFile("its pickle takes more values than it has made")
        items, self._stack[start:] = self._stack[start:], []
        return items

    def _charged(self, arguments: Any) -> Any:
        """Constructors copy, so a small pickle could fill memory by passing one value often."""
        parts = (arguments, *arguments) if isinstance(arguments, tuple) else (arguments,)
        self._allowance -= sum(len(part) for part in parts if isinstance(part, SIZED))
        if self._allowance < 0:
            raise CorruptFile("its pickle copies the same values over and over, as a bomb does")
        return arguments

    def _look_up(self, parts: list[str]) -> Any:
        name = ".".join(parts)
        if name not in self._names:
            raise pickle.UnpicklingError(
                f"the file needs `{name}`, but only tensors and plain values are loaded, so that "
                "no code from a file runs; save a state_dict() and plain values instead"
            )
        return self._names[name]


def as_key(key: Any) -> Any:
    """Refuse tuples that repeat each other, whose hash would take for ever or end the stack."""
    parts = [key]
    for part in parts:
        parts += part if isinstance(part, tuple) else ()
        if len(parts) > MOST_KEY_PARTS:
            raise CorruptFile(f"its pickle has a key of over {MOST_KEY_PARTS} parts")
    return key
