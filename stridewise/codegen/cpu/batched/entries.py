"""The entries of matrices, real or complex, with a number in each lane."""

from __future__ import annotations

from stridewise.codegen.cpu.llvm import Value, Variable
from stridewise.codegen.cpu.vector_math import FUNCTIONS


class Entry:
    """It has one part, or two. A real one may meet a complex one as its factor or divisor."""

    def __init__(self, *parts: Value) -> None:
        self.parts = parts

    def __sub__(self, other: Entry) -> Entry:
        return Entry(*[a - b for a, b in zip(self.parts, other.parts, strict=True)])

    def __mul__(self, other: Entry) -> Entry:
        if len(other.parts) == 1:
            return Entry(*[part * other.parts[0] for part in self.parts])
        (a, b), (c, d) = self.parts, other.parts
        return Entry(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Entry) -> Entry:
        if len(other.parts) == 1:
            return Entry(*[part / other.parts[0] for part in self.parts])
        size = Entry(other.size())  # Scaled by this, the divisor has a square that is in range.
        scaled = other / size
        return self / size * scaled.conjugate() / Entry((scaled * scaled.conjugate()).parts[0])

    def conjugate(self) -> Entry:
        return Entry(self.parts[0], *[-part for part in self.parts[1:]])

    def size(self) -> Value:
        """What LAPACK chooses pivots by."""
        first, *others = [part.intrinsic("fabs") for part in self.parts]
        return first + others[0] if others else first

    def modulus(self) -> Value:
        return FUNCTIONS["hypot"](*self.parts) if len(self.parts) == 2 else self.size()

    def where(self, condition: Value, other: Entry) -> Entry:
        """Itself where a condition holds, and the other elsewhere."""
        return Entry(*map(condition.select, self.parts, other.parts))

    def like(self, real: Value | float) -> Entry:
        """A real number, in as many parts."""
        first = real if isinstance(real, Value) else self.parts[0].like(real)
        return Entry(first, *[part.like(0) for part in self.parts[1:]])


class Running:
    """An entry that changes."""

    def __init__(self, initial: Entry) -> None:
        self._parts = list(map(Variable, initial.parts))

    def get(self) -> Entry:
        return Entry(*[part.get() for part in self._parts])

    def set(self, entry: Entry) -> None:
        for variable, value in zip(self._parts, entry.parts):
            variable.set(value)


class Table:
    """A matrix of entries on the stack."""

    def __init__(self, zero: Entry, rows: int, columns: int) -> None:
        self.zero, self.rows, self.columns = zero, rows, columns
        self._type, self._function = zero.parts[0].type, zero.parts[0].function
        self._start = self._function.stack(self._type, rows * columns * len(zero.parts))

    def __getitem__(self, place: tuple[Value, Value | int]) -> Entry:
        return Entry(*[part.load(self._type) for part in self.addresses(*place)])

    def __setitem__(self, place: tuple[Value, Value | int], entry: Entry) -> None:
        for address, part in zip(self.addresses(*place), entry.parts, strict=True):
            address.store(part)

    def addresses(self, row: Value, column: Value | int, lane: Value | int = 0) -> list[Value]:
        """Of each part."""
        count, lanes = len(self.zero.parts), self._type.lanes
        first = (row * self.columns + column) * (count * lanes) + lane
        return [self._start.offset(first + part * lanes, self._type) for part in range(count)]

    def clear(self) -> None:
        with self._function.loop(0, self.rows) as i, self._function.loop(0, self.columns) as j:
            self[i, j] = self.zero
