"""Following sizes and changing numbers through the user's Python, as it is watched.

Each is replaced, on CPython's stack or where it is stored, by an equal number that is a new
object. So it can be moved about in any way, and is still known by its identity. What computes with
one becomes a statement of the program. Any other use of its value fixes it to that value.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from types import CellType, FrameType
from typing import Any, NamedTuple

from stridewise.capture.direct import bytecode, cpython, natives
from stridewise.capture.direct.bytecode import ARITHMETIC, COMPARISONS, Instruction
from stridewise.capture.dynamic.program import (
    Name,
    NeedsConstants,
    Program,
    Statement,
    Unknown,
    leaves_of,
    mapped,
)
from stridewise.eager.capturing.source import SourceLine
from stridewise.eager.capturing.symbols import computed
from stridewise.eager.core.spec import Size
from stridewise.eager.core.tensor import Tensor

UNARY: dict[str, Any] = {"UNARY_NEGATIVE": operator.neg, "UNARY_INVERT": operator.invert}
# These reach a number only through its special methods, which a symbolic one has.
TRANSPARENT = (min, max, abs, sum, divmod, round, bool, math.prod, operator.mul, operator.add, Size)
# These want plain numbers, so an entry calls them itself.
OPAQUE = (
    int, float, pow, math.ceil, math.floor, math.sqrt, math.log, math.log2, math.exp, math.pow,
    math.cos, math.sin, math.isfinite, math.isinf, math.isnan,
)  # fmt: skip
# After these, their result is on top of the stack.
DELIVERING = (
    "LOAD_ATTR", "LOAD_SUPER_ATTR", "CALL", "CALL_KW", "CALL_FUNCTION_EX", "BINARY_SUBSCR",
    "BINARY_SLICE", "BINARY_OP", "FOR_ITER", *UNARY,
)  # fmt: skip
FOLLOWED = (int, float)
LONGEST_SEQUENCE = 64
_SEQUENCES = (tuple, list, Size)
_OPERATORS = frozenset({"BINARY_OP", "COMPARE_OP", "CONTAINS_OP", "IS_OP", *UNARY})
_CALLEES = frozenset(map(id, (slice, range, *TRANSPARENT, *OPAQUE)))


class Awaited(NamedTuple):
    """A value that is about to reach a frame's stack, unless C code takes it first."""

    value: Any
    statement: Statement | None  # If it is that one's result, and has yet to get variables.
    is_copied: bool  # Whether an equal one will arrive, and not the very same.


class Variables:
    def __init__(self, program: Program, open_list: Callable[[Any], None]) -> None:
        self.program, self._open_list = program, open_list
        self.line: SourceLine | None = None
        self.is_accounted_for = False  # Whether this instruction's use of variables is.
        self.ignores_results = False  # As `hasattr` does.
        self.awaited: Awaited | None = None

    # Instructions.

    def examine(self, slots: cpython.Slots, instruction: Instruction) -> None:
        """Before the instruction's rule, which fixes the variables that it shows to C."""
        name, self.is_accounted_for, self.ignores_results = instruction.name, False, False
        self.line = instruction.line or self.line
        if name == "CALL":
            if not instruction.keywords:
                self._call(slots, instruction)
        elif name in bytecode.TESTS:
            if id(value := slots.at(instruction.top - 1)) in self.program.variables:
                self._compute(bool, [value])
        elif name in _OPERATORS:
            self._examine_operator(slots, instruction)

    def _examine_operator(self, slots: cpython.Slots, instruction: Instruction) -> None:
        name = instruction.name

        def operands(count: int) -> list[Any]:
            return slots.read(instruction.top - count, count)

        if name == "BINARY_OP" and instruction.meaning != "[]":
            self._binary(ARITHMETIC.get(str(instruction.meaning).removesuffix("=")), *operands(2))
        elif name == "COMPARE_OP":
            symbol = str(instruction.meaning).removeprefix("bool(").removesuffix(")")
            if not self._compute(COMPARISONS[symbol], operands(2)):
                self._binary(None, *operands(2))
        elif name == "CONTAINS_OP" and type(operands(1)[0]) in _SEQUENCES:
            self._compute(operator.contains, operands(2)[::-1])
        elif name in UNARY:
            self._compute(UNARY[name], operands(1))
        elif name == "IS_OP" and self._may_be_one_object(*operands(2)):
            for at, each in enumerate(operands(2), instruction.top - 2):
                slots.write(at, self.program.original_of(each))
            raise NeedsConstants("it asks whether two numbers are one object")

    def _may_be_one_object(self, a: Any, b: Any) -> bool:
        is_replaced = id(a) in self.program.originals or id(b) in self.program.originals
        return is_replaced and type(a) is type(b) and a is not b

    def _binary(self, function: Callable[..., Any] | None, a: Any, b: Any) -> None:
        kinds = type(a), type(b)
        if kinds[0] in _SEQUENCES and kinds[1] in _SEQUENCES and function is operator.add:
            self.is_accounted_for = True  # The items are only moved.
        elif function is operator.mul and int in kinds and {*kinds} & {*_SEQUENCES}:
            self.fix([each for each in (a, b) if type(each) is int])
            self.is_accounted_for = True
        elif any(issubclass(kind, Tensor) for kind in kinds) and {*kinds} & {*FOLLOWED}:
            self.is_accounted_for = True  # It will be an operator's argument.
        elif not (function and {*kinds} <= {*FOLLOWED, bool} and self._compute(function, [a, b])):
            self.fix([a, b])

    def _call(self, slots: cpython.Slots, instruction: Instruction) -> None:
        start, top = instruction.top + instruction.effect - 1, instruction.top
        callee = slots.at(start + (slots.at(start) is cpython.NULL))
        if id(callee) not in _CALLEES:
            return
        args = [each for each in slots.read(start, top - start) if each is not cpython.NULL][1:]
        if callee is slice:
            self.is_accounted_for = True
        elif callee is range:
            if instruction.is_iterated and [*map(type, args)] == [int] * 3:
                self._loop_over(*args)
        elif callee in TRANSPARENT:
            self._compute(callee, args)
        elif all(type(x) in FOLLOWED for x in args):
            self._compute(computed, [callee, *args])

    def _loop_over(self, start: int, stop: int, step: int) -> None:
        """A loop over chunks sees of its end only how many trips it makes."""
        if abs(step) > 1 and id(stop) in self.program.variables:
            self.fix([start, step])
            self._compute(computed, [_has_trips, start, stop, step, -((start - stop) // step)])

    def _compute(self, function: Callable[..., Any], args: Sequence[Any]) -> bool:
        """Returns whether it has become a statement."""
        for each in args:
            if type(each) is list:  # Its numbers may become variables only now.
                self._open_list(each)
        leaves = _leaves(args)
        numbers = leaves[1:] if function is computed else leaves
        is_plain = all(type(each) in (*FOLLOWED, bool, type(None)) for each in numbers)
        if not (is_plain and any(id(each) in self.program.variables for each in numbers)):
            return False
        if function is sum and float in map(type, numbers):  # It rounds less often than `+` does.
            return False
        try:
            result = function(*args)
        except (ArithmeticError, TypeError, ValueError):
            return False  # So will the instruction.
        statement = self.program.add(function, args, {}, self.line)
        self.program.set_result(statement, result)
        self.expect(result, statement)
        self.is_accounted_for = True
        return True

    def fix(self, values: Iterable[Any]) -> None:
        """Something that is not followed is about to depend on these values."""
        for value in values:
            if type(value) is Size:
                self.fix(value)
            elif id(value) in self.program.variables:
                self.program.add(fixed, [value], {}, self.line).result = value

    # Results.

    def expect(
        self, value: Any, statement: Statement | None = None, is_copied: bool = True
    ) -> None:
        """A frame has returned it to an instruction, or the instruction will compute it."""
        self.lose_result()
        has_numbers = type(value) in FOLLOWED or (
            type(value) in (tuple, Size) and value and all(type(x) in FOLLOWED for x in value)
        )
        if has_numbers and (statement is not None or id(value) in self.program.variables):
            self.awaited = Awaited(value, statement, is_copied)

    def expect_from(self, function: str, value: Any) -> None:
        """A watched function has returned it. C copies a length, and refuses a negative one."""
        is_length = function == "__len__"
        if is_length and id(value) in self.program.variables:
            self.program.add(operator.ge, [value, 0], {}, self.line).result = value >= 0
        self.expect(value, is_copied=is_length)

    def lose_result(self) -> None:
        """A statement's result stays what it must be. Any other is fixed."""
        awaited, self.awaited = self.awaited, None
        if awaited is not None and awaited.statement is None:
            self.fix([awaited.value])

    def receive(self, slots: cpython.Slots, instruction: Instruction | None, offset: int) -> None:
        """The instruction is over, and the frame has come to `offset`."""
        assert self.awaited is not None
        value, statement, is_copied = self.awaited
        if instruction is None or instruction.name not in DELIVERING or offset != instruction.next:
            return self.lose_result()
        slot = instruction.top + instruction.effect - 1
        found = slots.at(slot)
        if not (natives.is_same_plain(found, value) if is_copied else found is value):
            return self.lose_result()
        self.awaited = None
        if statement is not None:
            value = mapped(self._as_variable, value)
            self.program.set_result(statement, value)
            self.program.originals[id(value)] = value, self.program.original_of(found)
        slots.write(slot, value)

    def _as_variable(self, number: Any) -> Any:
        is_variable = id(number) in self.program.variables
        return number if is_variable else self.program.variable(number)

    # Operators.

    def call_operator(self, frame: FrameType, modes: tuple[Any, ...], effects: int) -> Statement:
        slots = cpython.Slots(frame)
        statement = self.program.add(slots.function(), *_arguments(frame, slots), self.line)
        statement.modes, statement.effects_before = modes, effects
        return statement

    def leave_operator(
        self, statement: Statement, result: Any, has_returned: bool, is_delivered: bool
    ) -> None:
        function = statement.function
        self.program.set_result(statement, result)
        leaves = leaves_of((*statement.args, *statement.kwargs.values(), statement.result))
        kinds = [each.kind for each in leaves if type(each) is Unknown]
        unknown = kinds[0] if kinds else None
        may_hide_variables = any(issubclass(kind, Iterable) for kind in kinds)
        if function is Tensor.__hash__ or not (may_hide_variables or Name in map(type, leaves)):
            statement.function, statement.result = nothing, None
        elif unknown or not has_returned or function.__module__.startswith(_ELSEWHERE):
            what = function.__name__ + (f" with a {unknown.__name__}" if unknown else "")
            raise NeedsConstants(f"{what} cannot be followed with symbols")
        elif self.ignores_results and function is Tensor.shape.fget:  # type: ignore[attr-defined]
            statement.function = nothing
        elif is_delivered:
            self.expect(result, statement)
        else:  # C code has it, and any variable that the operator has only passed on.
            self.fix(self.program.variables_in(result))


_ELSEWHERE = ("stridewise.distributed",)  # Running them again would reach other processes.


def fixed(number: Any) -> Any:
    return number.fixed() if hasattr(type(number), "fixed") else number


def _has_trips(start: int, stop: int, step: int, count: int) -> bool:
    return -((start - stop) // step) == count


def nothing(*args: Any, **kwargs: Any) -> None:
    """In place of a statement that depends on no tensor and no variable."""


def _leaves(values: Iterable[Any]) -> list[Any]:
    """One level deep, and only in what is short, since a list may be huge or contain itself."""
    short = [x if type(x) in _SEQUENCES and len(x) <= LONGEST_SEQUENCE else [x] for x in values]
    return [leaf for each in short for leaf in each]


def _arguments(frame: FrameType, slots: cpython.Slots) -> tuple[list[Any], dict[str, Any]]:
    """Those of a frame that has just started."""
    code = frame.f_code
    names = code.co_varnames[: bytecode.count_parameters(code)]
    values = slots.read(0, len(names))
    if code.co_cellvars:
        values = [
            each.cell_contents if name in code.co_cellvars and type(each) is CellType else each
            for name, each in zip(names, values)
        ]
    named = code.co_argcount + code.co_kwonlyargcount
    args, kwargs = values[: code.co_argcount], dict([*zip(names, values)][code.co_argcount : named])
    if code.co_flags & inspect.CO_VARARGS:
        args += values[named]
    if code.co_flags & inspect.CO_VARKEYWORDS:
        kwargs |= values[-1]
    return args, kwargs
