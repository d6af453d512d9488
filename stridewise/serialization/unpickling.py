"""A reader of pickles that can only build data, and instances of the classes that it is given.

Python's own unpickler, even with a restricted `find_class`, lets a file set attributes on any
object that it may name and allocate as much as it likes. This one calls only what it is given.
"""

from __future__ import annotations

import pickle
import pickletools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from stridewise.serialization.storages import CorruptFile

LITERALS = {
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT",
    "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINSTRING", "SHORT_BINSTRING",
    "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8",
}  # fmt: skip
CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
PUTS = {"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"}
GETS = {"GET", "BINGET", "LONG_BINGET"}
# How many values an opcode takes from the stack, where that is not "all since the last mark".
TAKEN = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
MOST_KEY_PARTS = 1000
MOST_REUSE = 20
SIZED = (str, bytes, bytearray, tuple, list, dict)


class DataUnpickler:
    """`look_up` gives the globals that a pickle may use, from their modules and names.

    Instances of `classes` are made as Python makes them, and all others get state by `set_state`.
    """

    def __init__(
        self,
        look_up: Callable[[str, str], Any],
        classes: Collection[type],
        load_persistent: Callable[[Any], Any],
        set_state: Callable[[Any, Any], None],
    ) -> None:
        self._look_up, self._classes = look_up, classes
        self._load_persistent, self._set_state = load_persistent, set_state
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._named: dict[int, Any] = {}  # The globals, by identity.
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
            case _ if opcode in PUTS:
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case _ if opcode in GETS:
                stack.append(self._memo[argument])
            case "GLOBAL":
                stack.append(self._global(*argument.split(" ")))
            case "STACK_GLOBAL":
                stack.append(self._global(*map(str.__str__, self._take(2))))
            case "REDUCE" | "NEWOBJ":
                stack.append(self._call(opcode == "NEWOBJ", *self._take(2)))
            case "NEWOBJ_EX":
                kind, arguments, keywords = self._take(3)
                stack.append(self._call(True, kind, arguments, dict.copy(self._charged(keywords))))
            case "BUILD":
                self._build(self._charged(stack.pop()))
            case "BINPERSID":
                stack.append(self._load_persistent(stack.pop()))
            case _:
                self._collect(opcode)

    def _global(self, module: str, name: str) -> Any:
        found = self._look_up(module, name)
        return self._named.setdefault(id(found), found)

    def _call(
        self, is_new: bool, function: Any, arguments: Any, keywords: dict[str, Any] | None = None
    ) -> Any:
        if id(function) not in self._named:  # An instance of an allowed class may be callable.
            raise CorruptFile(f"its pickle calls a {type(function).__name__}")
        arguments = tuple.__iter__(self._charged(arguments))
        if is_new and isinstance(function, type) and function in self._classes:
            return function.__new__(function, *arguments, **keywords or {})
        return function(*arguments)

    def _build(self, state: Any) -> None:
        target = self._stack[-1]
        if self._is_allowed_instance(target):
            restore_state(target, state)
        else:
            self._set_state(target, state)

    def _is_allowed_instance(self, target: object) -> bool:
        """NumPy's arrays and dtypes never count: their state could point anywhere."""
        is_numpy = type(target).__module__.partition(".")[0] == "numpy"
        return type(target) in self._classes and not (is_numpy or id(target) in self._named)

    def _collect(self, opcode: str) -> None:
        stack = self._stack
        match opcode:
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(TAKEN.get(opcode))))
            case "FROZENSET":
                stack.append(frozenset(map(as_key, self._take(None))))
            case "APPEND" | "APPENDS":
                items = self._take(TAKEN.get(opcode))
                is_allowed = self._is_allowed_instance(stack[-1])
                (type(stack[-1]) if is_allowed else list).extend(stack[-1], items)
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


def restore_state(target: Any, state: Any, reserved: Collection[str] = ()) -> None:
    """What `pickle` does with an object's state, except that no slot in `reserved` is set."""
    if hasattr(type(target), "__setstate__"):
        target.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes is not None:
        vars(target).update(dict.items(attributes))
    for name, value in () if slots is None else dict.items(slots):
        if name in reserved:
            raise CorruptFile(f"its pickle sets {name} of a {type(target).__name__}")
        setattr(target, name, value)


def globals_in(data: bytes) -> Iterator[tuple[str, str]]:
    """The modules and names that a pickle refers to; "?" for what only running it would tell."""
    latest: list[Any] = [None, None]  # What the last two opcodes pushed, if it was a literal.
    memo: dict[int, Any] = {}
    argument: Any
    for opcode, argument, _ in pickletools.genops(data):
        name = opcode.name
        if name in ("GLOBAL", "INST"):
            yield argument.partition(" ")[::2]
        elif name == "STACK_GLOBAL" and all(type(each) is str for each in latest):
            yield latest[0], latest[1]
        elif name == "STACK_GLOBAL" or name.startswith("EXT"):
            yield "?", "?"
        if name in PUTS:
            memo[len(memo) if argument is None else argument] = latest[1]
        elif name in LITERALS or name in GETS:
            latest = [latest[1], memo.get(argument) if name in GETS else argument]
        elif name != "FRAME":
            latest = [None, None]


def as_key(key: Any) -> Any:
    """Refuse tuples that repeat each other, whose hash would take for ever or end the stack."""
    parts = [key]
    for part in parts:
        parts += part if isinstance(part, tuple) else ()
        if len(parts) > MOST_KEY_PARTS:
            raise CorruptFile(f"its pickle has a key of over {MOST_KEY_PARTS} parts")
    return key
