"""A function's instructions, with its loops, and the variables that are live at each."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from stridewise.capture.arrays.python import operations
from stridewise.capture.arrays.python.decoding import (
    JUMPS,
    Instruction,
    apply,
    constant,
    decode,
    swap,
)
from stridewise.capture.direct.bytecode import count_parameters
from stridewise.eager.capturing.source import SourceLine

RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# These look at the frame that calls them, and a function that is stepped through has none.
# `resize` counts the references to its array, which stepping adds to.
NEED_A_FRAME = frozenset({
    "locals", "globals", "vars", "dir", "eval", "exec", "super", "breakpoint", "_getframe",
    "currentframe", "evaluate", "query", "resize",
})  # fmt: skip


_EARLY_END = -1  # An offset that no instruction of CPython has.


class Fold(NamedTuple):
    """What takes in a generator's items. With it, the generator is read as a plain function."""

    step: Callable[[Any, Any], Any] | None = None  # From a total and an item to the next total.
    stops_at: bool = False  # With no step, an item that has this truth makes it the result.


class Listing:
    def __init__(self, code: types.CodeType, fold: Fold | None = None) -> None:
        self.code, self.instructions, self.lines = code, list[Instruction](), list[SourceLine]()
        cells = [name for name in code.co_cellvars if name not in code.co_varnames]
        self.names = (*code.co_varnames, *cells, *code.co_freevars)
        self.first_free = len(self.names) - len(code.co_freevars)
        self.total = len(self.names)  # The slot of a fold's.
        original = list(dis.get_instructions(code))
        self._decode(original, fold)
        self._reached = self._reachable()
        self.loops = self._loops()  # For each first position, the last.
        self.live = self._liveness()
        self.obstacle = self._obstacle({x.opname for x in original})  # To stepping through it.

    def _decode(self, original: list[dis.Instruction], fold: Fold | None) -> None:
        positions, line = {}, self.code.co_firstlineno

        def add(offset: int, decoded: list[Instruction]) -> None:
            positions[offset] = len(self.instructions)
            self.instructions += decoded
            self.lines += [SourceLine(self.code.co_filename, line)] * len(decoded)

        for at, each in enumerate(original):
            line = (each.positions and each.positions.lineno) or line
            decoded = decode(original, at, self.code.co_consts)
            add(each.offset, [y for x in decoded for y in self._folded(x, fold)])
        if fold:
            add(_EARLY_END, [constant(fold.stops_at), Instruction("return")])
        self.instructions = [
            each._replace(argument=positions[each.argument]) if each.op in JUMPS else each
            for each in self.instructions
        ]

    def _folded(self, instruction: Instruction, fold: Fold | None) -> list[Instruction]:
        if fold is None:
            return [instruction]
        load, store = Instruction("load", self.total), Instruction("store", self.total)
        match instruction.op, instruction.argument:
            case "unknown", "RETURN_GENERATOR":
                return [constant(None)]
            case "unknown", "YIELD_VALUE" if fold.step:
                return [load, swap(2), apply(fold.step, 2), store, constant(None)]
            case "unknown", "YIELD_VALUE":
                return [Instruction("branch", _EARLY_END, fold.stops_at), constant(None)]
            case "return", _:
                return [load, instruction]
        return [instruction]

    def successors(self, position: int) -> list[int]:
        op, target, _ = self.instructions[position]
        if op in ("return", "unknown"):
            return []
        return [target] * (op in JUMPS) + [position + 1] * (op != "jump")

    @functools.cached_property
    def doomed(self) -> set[int]:
        """The positions from which every way leads to a `raise`."""
        doomed = set[int]()
        for at in reversed(self._reached):
            after, each = self.successors(at), self.instructions[at]
            if each.argument is operations.fail or (after and doomed.issuperset(after)):
                doomed.add(at)
        return doomed

    @functools.cached_property
    def _binder(self) -> types.CodeType:
        """The code of a function with the same parameters, which returns them."""
        code, flags = self.code, self.code.co_flags
        variadic = flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        count = count_parameters(code)
        names = [f"p{at}" for at in range(count)]
        items = ", ".join(f"{at}: {name}" for at, name in enumerate(names))
        plain: types.CodeType = eval(f"lambda {', '.join(names)}: {{{items}}}").__code__
        return plain.replace(
            co_argcount=code.co_argcount,
            co_posonlyargcount=code.co_posonlyargcount,
            co_kwonlyargcount=code.co_kwonlyargcount,
            co_flags=plain.co_flags | variadic,
            co_varnames=code.co_varnames[:count],
        )

    def binder(self, defaults: Any, kwdefaults: Any) -> Callable[..., dict[int, Any]]:
        """What takes a call's arguments, and returns its variables by their slots."""
        binder = types.FunctionType(self._binder, {}, None, defaults)
        binder.__kwdefaults__ = kwdefaults
        return binder

    def _reachable(self) -> list[int]:
        """With no exception."""
        found, waiting = set[int](), [0]
        while waiting:
            if (at := waiting.pop()) not in found:
                found.add(at)
                waiting += self.successors(at)
        return sorted(found)

    def _loops(self) -> dict[int, int]:
        ends = {x: at for at in self._reached for x in self.successors(at) if x <= at}
        for top in sorted(ends, reverse=True):  # `continue` may jump to a test before its loop.
            ends[top] = max(end for other, end in ends.items() if top <= other <= ends[top])
        return ends

    def _liveness(self) -> list[frozenset[int]]:
        live = [frozenset[int]()] * len(self.instructions)
        has_grown = True
        while has_grown:
            has_grown = False
            for at in reversed(self._reached):
                op, slot, _ = self.instructions[at]
                slots = frozenset[int]().union(*[live[each] for each in self.successors(at)])
                if op in ("load", "take", "store"):
                    slots = slots - {slot} if op == "store" else slots | {slot}
                has_grown |= slots != live[at]
                live[at] = slots
        return live

    def _obstacle(self, opnames: set[str]) -> str | None:
        if self.code.co_flags & RESUMABLE:
            return "it is a generator or a coroutine"
        if "PUSH_EXC_INFO" in opnames:
            return "it has a `try` or a `with` block"
        if names := NEED_A_FRAME.intersection(self.code.co_names):
            return f"it uses `{min(names)}`"
        unknown = [
            x.argument for at in self._reached if (x := self.instructions[at]).op == "unknown"
        ]
        return f"it has the instruction {unknown[0]}" if unknown else None


@functools.lru_cache(maxsize=512)
def _listing(code: types.CodeType, file: str, fold: Fold | None) -> Listing:
    return Listing(code, fold)


def listing_of(code: types.CodeType, fold: Fold | None = None) -> Listing:
    return _listing(code, code.co_filename, fold)  # Equal code may come from another file.
