"""Writing LLVM IR as text, with Python's operators.

There are no phi nodes here: what changes lives in a `Variable`, which LLVM promotes to a
register. Code can therefore be added at any earlier place, control flow included.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.codegen.cpu.target import Target


class Type(NamedTuple):
    """A scalar, or a vector of more than one lane."""

    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def is_float(self) -> bool:
        return self.element in ("half", "float", "double")

    @property
    def bits(self) -> int:
        named = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}
        return named.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """How the names of intrinsics spell this type."""
        element = f"f{self.bits}" if self.is_float else self.element.replace("ptr", "p0")
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def times(self, lanes: int) -> Type:
        return Type(self.element, lanes)


VOID, POINTER = Type("void"), Type("ptr")
I1, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = Type("half"), Type("float"), Type("double")

Lines = list[Any]  # Instructions, and nested lists that hold a place for later ones.


class Value:
    """An SSA value or a constant.

    Operators take numbers too, and broadcast scalars to vectors. Integers are signed and wrap.
    Comparisons of floats are false for NaN, except `ne`.
    """

    __slots__ = ("function", "type", "text", "number")

    def __init__(
        self, function: Function, type: Type, text: str, number: float | None = None
    ) -> None:
        self.function, self.type, self.text = function, type, text
        self.number = number  # Set if this is a constant with one value in every lane.

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only at run time; use Function.when or select")

    def like(self, number: float) -> Value:
        """A constant of this value's type."""
        return self.function.constant(self.type, number)

    def binary(self, instruction: str, other: Operand) -> Value:
        a, b = self.function.unify(self, other)
        return self.function.emit(a.type, f"{instruction} {a}, {b.text}")

    def _arithmetic(self, name: str, other: Operand) -> Value:
        return self.binary(f"f{name}" if self.type.is_float else name, other)

    def __add__(self, other: Operand) -> Value:
        return self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.binary("fdiv", other)

    def __floordiv__(self, other: Operand) -> Value:
        """Of integers that are not negative, as for `%`."""
        return self.binary("udiv", other)

    def __mod__(self, other: Operand) -> Value:
        return self.binary("urem", other)

    def __and__(self, other: Operand) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.binary("xor", other)

    def __lshift__(self, other: Operand) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self.binary("ashr", other)

    def __radd__(self, other: float) -> Value:
        return self + other

    def __rmul__(self, other: float) -> Value:
        return self * other

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.function.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def compare(self, predicate: str, other: Operand) -> Value:
        """Compare with one of LLVM's own predicates, such as `ult` or `uno`."""
        a, b = self.function.unify(self, other)
        instruction = "fcmp" if a.type.is_float else "icmp"
        return self.function.emit(
            I1.times(a.type.lanes), f"{instruction} {predicate} {a}, {b.text}"
        )

    def __lt__(self, other: Operand) -> Value:
        return self.compare("olt" if self.type.is_float else "slt", other)

    def __le__(self, other: Operand) -> Value:
        return self.compare("ole" if self.type.is_float else "sle", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare("ogt" if self.type.is_float else "sgt", other)

    def __ge__(self, other: Operand) -> Value:
        return self.compare("oge" if self.type.is_float else "sge", other)

    def eq(self, other: Operand) -> Value:
        return self.compare("oeq" if self.type.is_float else "eq", other)

    def ne(self, other: Operand) -> Value:
        return self.compare("une" if self.type.is_float else "ne", other)

    def select(self, chosen: Operand, otherwise: Operand) -> Value:
        """`chosen` in the lanes where this condition holds. One of the two must be a Value."""
        a, b = (each.splat(self.type.lanes) for each in self.function.unify(chosen, otherwise))
        return self.function.emit(a.type, f"select {self}, {a}, {b}")

    def cast(self, instruction: str, element: Type) -> Value:
        """Convert each lane with an instruction such as `sitofp` or `bitcast`."""
        type = element.times(self.type.lanes)
        return self.function.emit(type, f"{instruction} {self} to {type}")

    def reinterpreted(self, element: Type) -> Value:
        """The same bits, in as many lanes as they fill."""
        type = element.times(self.type.bits * self.type.lanes // element.bits)
        return self if type == self.type else self.function.emit(type, f"bitcast {self} to {type}")

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """Call an intrinsic whose operands and result have one type, such as `fma` or `smin`."""
        operands = self.function.unify(self, *others)
        type = operands[0].type
        return self.function.call(type, f"llvm.{name}.{type.suffix}", *operands)

    def at_most(self, limit: Operand) -> Value:
        return self.intrinsic("smin", limit)

    def at_least(self, limit: Operand) -> Value:
        return self.intrinsic("smax", limit)

    def splat(self, lanes: int) -> Value:
        """A scalar in every lane. A vector stays as it is."""
        if self.type.lanes > 1 or lanes == 1:
            return self
        type = self.type.times(lanes)
        if self.number is not None:
            return self.function.constant(type, self.number)
        first = self.function.emit(type, f"insertelement {type} poison, {self}, i32 0")
        return self.function.emit(
            type, f"shufflevector {first}, {type} poison, {I32.times(lanes)} zeroinitializer"
        )

    def lane(self, lane: int) -> Value:
        return self.function.emit(self.type.times(1), f"extractelement {self}, i32 {lane}")

    def with_lane(self, lane: int, value: Value) -> Value:
        return self.function.emit(self.type, f"insertelement {self}, {value}, i32 {lane}")

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes; those past this vector's last come from `other`."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        mask = _shuffle_mask(tuple(lanes))
        second = f"{self.type} poison" if other is None else other
        return self.function.emit(
            self.type.times(len(lanes)), f"shufflevector {self}, {second}, {mask}"
        )

    def folded(self, combine: Callable[[Value, Value], Value]) -> Value:
        """All the lanes combined into a scalar, half by half."""
        total = self
        while (lanes := total.type.lanes) > 1:
            total = combine(
                total.shuffle(range(lanes // 2)), total.shuffle(range(lanes // 2, lanes))
            )
        return total

    def any(self) -> Value:
        """Whether a condition holds in some lane."""
        if self.type.lanes == 1:
            return self
        return self.function.call(I1, f"llvm.vector.reduce.or.{self.type.suffix}", self)

    def offset(self, count: Value | int, element: Type = I8) -> Value:
        """This pointer, moved by so many elements. A vector of counts gives a vector."""
        count = self.function.integer(count)
        type = POINTER.times(max(self.type.lanes, count.type.lanes))
        return self.function.emit(type, f"getelementptr {element.element}, {self}, {count}")

    def load(self, type: Type) -> Value:
        return self.function.emit(type, f"load {type}, {self}, align {max(type.bits // 8, 1)}")

    def item(self, at: Value | int, type: Type) -> Value:
        """What lies so many elements behind this pointer: one of them, or a vector."""
        return self.offset(at, type).load(type)

    def prefetch(self, level: int = 1) -> None:
        """Start to bring this address into a level of the cache. It need not be a valid one."""
        options = [self.function.constant(I32, each) for each in (0, 4 - level, 1)]  # Read data.
        self.function.call(VOID, "llvm.prefetch.p0", self, *options)

    def store(self, value: Value) -> None:
        self.function.do(f"store {value}, {self}, align {max(value.type.bits // 8, 1)}")


Operand = Value | float
Number = Value | int


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """`a * b + c`, rounded once if the processor can."""
    return a.intrinsic("fma", b, c) if a.function.module.target.has_fma else a * b + c


class Variable:
    """A value that changes."""

    def __init__(self, initial: Value) -> None:
        self.type = initial.type
        self._slot = initial.function.stack(self.type)
        self.set(initial)

    def get(self) -> Value:
        return self._slot.function.emit(self.type, f"load {self.type}, {self._slot}")

    def set(self, value: Value) -> None:
        self._slot.function.do(f"store {value.splat(self.type.lanes)}, {self._slot}")


class Function:
    """A function that is being written."""

    def __init__(
        self, module: Module, name: str, result: Type, parameters: dict[str, Type]
    ) -> None:
        self.module, self.name, self.result = module, name, result
        self.parameters = [Value(self, type, f"%{name}") for name, type in parameters.items()]
        self.has_unaliased_pointers = False  # What one parameter reaches, nothing else does.
        self._numbers = itertools.count()
        self._body: Lines = []
        self._cursor = self._body
        self._entry = self.mark()

    def __str__(self) -> str:
        parameters = ", ".join(map(str, self.parameters))
        signature = f"{self.name}({parameters})"
        if self.has_unaliased_pointers:
            signature = signature.replace("ptr ", "ptr noalias ") + " noinline"
        header = f"define {self.result} @{signature} #0 {{"
        ending = "  ret void" if self.result == VOID else "  unreachable"
        return "\n".join([header, *_flattened(self._body), ending, "}"])

    def do(self, instruction: str) -> None:
        self._cursor.append(f"  {instruction}")

    def emit(self, type: Type, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self._cursor.append(f"  {name} = {instruction}")
        return Value(self, type, name)

    def constant(self, type: Type, number: float) -> Value:
        text = _literal(type, number)
        return Value(
            self, type, text if type.lanes == 1 else f"splat ({type.element} {text})", number
        )

    def integer(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self.constant(I64, value)

    def vector(self, element: Type, numbers: Sequence[float]) -> Value:
        """A constant with a number for each lane."""
        lanes = ", ".join(f"{element.element} {_literal(element, number)}" for number in numbers)
        return Value(self, element.times(len(numbers)), f"<{lanes}>")

    def unify(self, *operands: Operand) -> list[Value]:
        """Give numbers the type of the values beside them, and scalars their lanes."""
        type = max(
            (each.type for each in operands if isinstance(each, Value)), key=lambda t: t.lanes
        )
        return [
            each.splat(type.lanes) if isinstance(each, Value) else self.constant(type, each)
            for each in operands
        ]

    def call(self, result: Type, callee: str | Value, *arguments: Value) -> Value:
        """Call a function of this module, of the C library or of LLVM, or a pointer to one."""
        if isinstance(callee, str):
            self.module.declare(callee, result, [argument.type for argument in arguments])
        target = f"@{callee}" if isinstance(callee, str) else callee.text
        instruction = f"call {result} {target}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.emit(result, instruction)
        self.do(instruction)
        return Value(self, VOID, "")

    def stack(self, type: Type, count: int = 1) -> Value:
        """A pointer to room on the stack, for the length of the call."""
        with self.at(self._entry):
            return self.emit(POINTER, f"alloca {type}, i64 {count}, align 64")

    def opaque_false(self) -> Value:
        """A condition that is false, though LLVM cannot know it."""
        with self.at(self._entry):
            return self.emit(I32, 'call i32 asm "", "=r,0"(i32 0)').ne(0)

    def mark(self) -> Lines:
        """Hold the present place, for code that `at` adds later."""
        place: Lines = []
        self._cursor.append(place)
        return place

    @contextlib.contextmanager
    def at(self, place: Lines) -> Iterator[None]:
        outer, self._cursor = self._cursor, place
        try:
            yield
        finally:
            self._cursor = outer

    def label(self, hint: str) -> str:
        return f"{hint}{next(self._numbers)}"

    def jump(self, target: str, then: str | None = None) -> None:
        """Go to a label. The code that follows gets the label `then`."""
        self.do(f"br label %{target}")
        self._cursor.append(f"{then or self.label('unreached')}:")

    def leave(self, value: Value | None = None) -> None:
        self.do("ret void" if value is None else f"ret {value}")
        self._cursor.append(f"{self.label('unreached')}:")

    def require(self, condition: Value, otherwise: str) -> None:
        """Go on if a scalar condition holds, and to a label if not."""
        then = self.label("then")
        self.do(f"br {condition}, label %{then}, label %{otherwise}")
        self._cursor.append(f"{then}:")

    @contextlib.contextmanager
    def when(self, condition: Value, rarely: bool = False) -> Iterator[None]:
        """Run the body only if a scalar condition holds."""
        if rarely:
            condition = self.call(I1, "llvm.expect.i1", condition, condition.like(False))
        after = self.label("after")
        self.require(condition, after)
        yield
        self.jump(after, after)

    def either(self, condition: Value) -> Iterator[bool]:
        """Yields True inside the branch in which a condition holds, and then False in the other."""
        with self.when(condition):
            yield True
        with self.when(~condition):
            yield False

    @contextlib.contextmanager
    def forever(self) -> Iterator[str]:
        """Repeat the body. Yields the label that leaves the loop."""
        top, done = self.label("loop"), self.label("done")
        self.jump(top, top)
        yield done
        self.jump(top, done)

    @contextlib.contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """`for i in range(start, stop, step)`."""
        first, limit = self.integer(start), self.integer(stop)
        trips = None
        if first.number is not None and limit.number is not None:
            trips = len(range(int(first.number), int(limit.number), step))
        if trips == 1:
            yield first
            return
        counter, done = Variable(first), self.label("skip")
        if not trips:
            self.require(first < limit, done)
        with self.forever():
            position = counter.get()
            yield position
            following = position.binary("add nsw", step)
            counter.set(following)
            self.require(following < limit, done)
        self.jump(done, done)


class Module:
    """Functions and constant tables that are compiled together."""

    def __init__(self, target: Target) -> None:
        self.functions: dict[str, Function] = {}
        self.target = target
        self._declarations: dict[str, str] = {}
        self._tables: dict[str, str] = {}

    def __str__(self) -> str:
        external = [text for name, text in self._declarations.items() if name not in self.functions]
        parts = [*map(str, self.functions.values()), *self._tables.values(), *external]
        # Without these, LLVM splits 512-bit vectors on processors that it thinks prefer 256.
        widths = ("prefer-vector-width", "min-legal-vector-width")
        attributes = " ".join(f'"{name}"="{self.target.vector_bits}"' for name in widths)
        if not self.target.is_loaded:  # One object holds modules for several targets.
            attributes += f' "target-cpu"="{self.target.baseline.cpu}"'
            attributes += f' "target-features"="{self.target.features}"'
            attributes += f' "tune-cpu"="{self.target.cpu}"'
        return "\n".join([*parts, f"attributes #0 = {{ nounwind {attributes} }}", ""])

    def define(self, name: str, result: Type, /, **parameters: Type) -> Function:
        self.functions[name] = Function(self, name, result, parameters)
        return self.functions[name]

    def adopt(self, function: Function, name: str) -> None:
        """Take over another module's only function."""
        assert self._tables.keys().isdisjoint(function.module._tables)
        function.name, self.functions[name] = name, function
        self._declarations |= function.module._declarations
        self._tables |= function.module._tables

    def declare(self, name: str, result: Type, parameters: Sequence[Type]) -> None:
        self._declarations[name] = f"declare {result} @{name}({', '.join(map(str, parameters))})"

    def table(self, user: Function, name: str, element: Type, numbers: Sequence[float]) -> Value:
        """A pointer to constant numbers."""
        items = ", ".join(f"{element} {_literal(element, number)}" for number in numbers)
        self._tables[name] = (
            f"@{name} = private constant [{len(numbers)} x {element}] [{items}], align 64"
        )
        return Value(user, POINTER, f"@{name}")


@functools.lru_cache(maxsize=256)  # A transposition uses the same two, dozens of times.
def _shuffle_mask(lanes: tuple[int, ...]) -> str:
    return f"{I32.times(len(lanes))} <{', '.join(f'i32 {lane}' for lane in lanes)}>"


def _literal(type: Type, number: float) -> str:
    if type.is_float:
        # LLVM wants the bits of the double that equals the constant exactly.
        with np.errstate(over="ignore"):
            exact = float(np.dtype(f"f{type.bits // 8}").type(number))
        return "0x" + struct.pack(">d", exact).hex().upper()
    if type.element == "ptr":
        return "null"
    if type.bits == 1:
        return "true" if number else "false"
    half = 1 << (type.bits - 1)
    return str((int(number) + half) % (2 * half) - half)


def _flattened(lines: Lines) -> Iterator[str]:
    for line in lines:
        if isinstance(line, list):
            yield from _flattened(line)
        else:
            yield line
