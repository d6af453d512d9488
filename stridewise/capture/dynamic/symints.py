"""Numbers that stand for whatever a later call may have in their place.

Each has the value that it had in the watched call, so it can always answer. Every answer that
does not follow from its expression is noted as an assumption, which a later call must meet.
They are not ints or floats, because C reads those without telling anyone.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from stridewise.capture.direct import natives
from stridewise.capture.direct.script import NotProved, Script, listed
from stridewise.eager.capturing.source import SourceLine
from stridewise.eager.capturing.symbols import Symbolic
from stridewise.eager.core import overrides
from stridewise.ir import symbolic
from stridewise.ir.symbolic import Index, Polynomial, Symbol


class Solved(BaseException):
    """A symbol has turned out to follow from the others, so the work starts again without it."""


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]


@dataclasses.dataclass
class Interval:
    """What a polynomial without a constant term is assumed to be."""

    least: float = -math.inf
    most: float = math.inf
    excluded: set[int] = dataclasses.field(default_factory=set)


class Assumptions:
    """The symbols of one attempt at an entry, and all that has been assumed of them."""

    def __init__(self, earlier: Assumptions | None = None) -> None:
        self._symbols: dict[tuple[str, int], Symbol] = earlier._symbols if earlier else {}
        self._solutions: dict[Any, Index] = earlier._solutions if earlier else {}
        self._inputs: dict[Symbol, int] = {}  # Those that are read from a call, with their values.
        self._numbers: dict[Any, Any] = {}  # Equal expressions are one object.
        self._intervals: dict[Polynomial, Interval] = {}
        self.results: dict[tuple[Any, ...], Any] = {}  # Of operators on integers.
        self._assumed: set[Index] = set()  # Those whose sign is settled.
        self.reads: dict[str, str] = {}  # By the name of each input, where a call has it.
        self.input_values: tuple[Any, ...] = ()
        # The names that are known only once some graphs have run, each with how many.
        self.late: dict[str, int] = {}
        # What an entry does to test the symbols, in order.
        self._lines: list[Callable[[Script], Iterator[str]]] = []
        self.may_solve, self.is_closed = True, False
        self.line: SourceLine | None = None  # Where the user's code is.
        self.fixed_at: SourceLine | None = earlier.fixed_at if earlier else None

    # Making symbols.

    def size(self, expression: str, value: int) -> Any:
        """Equal sizes are taken to stay equal. Sizes 0 and 1 are constants."""
        if value > 1 and ("size", value) not in self._numbers:
            self._numbers["size", value] = self._input(expression, value, least=2)
        return self._numbers.get(("size", value), value)

    def late_size(self, variable: str, value: int, graphs: int) -> Any:
        """A size that an entry finds in a variable, once so many graphs have run."""
        self.late |= dict.fromkeys((variable, self._symbol(variable, 2).name), graphs)
        return self._input(variable, value, least=2)

    def late_in(self, *texts: str) -> frozenset[str]:
        return frozenset(self.late).intersection(re.findall(r"\w+", " ".join(texts)))

    def number(self, expression: str, value: int | float) -> Any:
        if isinstance(value, float):
            self._read(name := f"f{len(self.reads)}", expression, value)
            return SymFloat(value, name, self)
        return (
            self._input(expression, value, 0)
            if value >= 0
            else -self._input(f"-{expression}", -value, 1)
        )

    def _input(self, expression: str, value: int, least: int) -> Any:
        symbol = self._symbol(expression, least)
        index = self._solutions.get(symbol, symbol.index)
        self._inputs[symbol] = value
        self._read(symbol.name, expression, value)
        self._require(lambda script: f"{symbol.name} >= {least}")
        if symbol in self._solutions:
            self._require(lambda script: f"{symbol.name} == {symbolic.text(index, {})}")
        return self.integer(index, value)

    def _read(self, name: str, expression: str, value: int | float) -> None:
        self.reads[name] = expression
        self.input_values += (value,)

    @property
    def has_changing_floats(self) -> bool:
        return float in map(type, self.input_values)

    def _symbol(self, origin: str, least: int) -> Symbol:
        new = Symbol(f"s{len(self._symbols)}", 32, least)
        return self._symbols.setdefault((origin, least), new)

    def integer(self, index: Index, value: int) -> Any:
        if isinstance(index, int):
            return index
        if index not in self._numbers:
            self._numbers[index] = SymInt(value, index, self)
        return self._numbers[index]

    def call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """A result that is no polynomial gets a name of its own."""
        self.refuse_if_closed()
        key = function, *[id(x) if isinstance(x, SymNumber) else natives.key_of(x) for x in args]
        if key not in self._numbers:
            self._numbers[key] = self._define(function, args), args
        return self._numbers[key][0]

    def _define(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        value, name = function(*map(value_of, args)), f"d{len(self._numbers)}"

        def text(script: Script) -> str:
            return script.call(function, *[text_of(each, script) for each in args])

        if type(value) not in (int, float):
            self._require(lambda script: script.equality(f"({text(script)})", value))
            return value
        self._lines.append(lambda script: iter([f"{name} = {text(script)}"]))
        if late := self.late_in(*[each.text for each in args if isinstance(each, SymNumber)]):
            self.late[name] = max(map(self.late.__getitem__, late))
        self._require(lambda script: f"type({name}) is {type(value).__name__}")
        if type(value) is float:
            return SymFloat(value, name, self)
        sign = -1 if value < 0 else 1
        symbol = Symbol(name if sign > 0 else f"(-{name})", 32, min(abs(value), 2))
        self._require(lambda script: f"{symbol.name} >= {symbol.least}")
        return self.integer(symbol.index * sign, value)

    # Assuming.

    def is_nonnegative(self, index: Index, value: int) -> bool:
        self.refuse_if_closed()
        if isinstance(index, Polynomial) and index not in self._assumed:
            holds = index if value >= 0 else -index - 1
            assert isinstance(holds, Polynomial)
            if not symbolic.is_nonnegative(holds):
                base, factor, constant = _normal_form(holds)
                interval = self._interval(base)
                if factor > 0:
                    interval.least = max(interval.least, -(constant // factor))
                else:
                    interval.most = min(interval.most, constant // -factor)
            self._assumed.add(index)
        return value >= 0

    def is_zero(self, index: Index, value: int) -> bool:
        self.refuse_if_closed()
        if isinstance(index, int):
            return not value
        if not value:
            self._solve(index)
            self.is_nonnegative(index, 0), self.is_nonnegative(-index, 0)
        elif not symbolic.is_nonnegative(index * (1 if value > 0 else -1) - 1):
            base, factor, constant = _normal_form(index)
            if constant % factor == 0:
                self._interval(base).excluded.add(-constant // factor)
        return not value

    def _solve(self, zero: Polynomial) -> None:
        """Sizes that are equal must be one expression, or no pass would see that they are."""
        base, factor, constant = _normal_form(zero)
        if len(base.terms) == 1:
            self.fixed_at = self.fixed_at or self.line
        equation = base + constant // factor
        symbols = symbolic.symbols_in([equation])
        if not (self.may_solve and all(map(self._inputs.__contains__, symbols))):
            return
        last = max([self.late.get(each.name, -1) for each in symbols], default=-1)
        latest = [each for each in symbols if self.late.get(each.name, -1) == last]
        for symbol in sorted(latest, key=lambda each: (each.least, -self._inputs[each])):
            sign = base.terms.get((symbol,), 0)
            solution = symbol.index - equation * sign
            if abs(sign) == 1 and symbol not in symbolic.symbols_in([solution]):
                for other, earlier in self._solutions.items():
                    self._solutions[other] = symbolic.substitute(earlier, {symbol: solution})
                self._solutions[symbol] = solution
                raise Solved

    def _interval(self, base: Polynomial) -> Interval:
        if base not in self._intervals:
            self._intervals[base] = interval = Interval()
            self._lines.append(lambda script: map(script.miss_unless, _conditions(base, interval)))
        return self._intervals[base]

    def _require(self, condition: Callable[[Script], str]) -> None:
        self._lines.append(lambda script: iter([script.miss_unless(condition(script))]))

    def refuse_if_closed(self) -> None:
        if self.is_closed:
            raise NotProved("a symbolic size has outlived the guards that it belongs to")

    def guards(self, script: Script) -> list[str]:
        """They need the inputs under their names. Nothing more may be assumed after this."""
        self.is_closed = True
        return [each for line in self._lines for each in line(script)]

    @property
    def input_names(self) -> str:
        return listed(self.reads)

    @contextlib.contextmanager
    def reopened(self) -> Iterator[None]:
        """For one more entry. It keeps all the earlier guards, since caches hide their causes."""
        self.is_closed = False
        try:
            yield
        finally:
            self.is_closed = True


def _normal_form(index: Polynomial) -> tuple[Polynomial, int, int]:
    """`factor * base + constant`, with the same base for all multiples."""
    terms = {term: factor for term, factor in index.terms.items() if term}
    leading = max(terms, key=lambda term: (len(term), [atom.text({}) for atom in term]))
    factor = math.gcd(*terms.values()) * (1 if terms[leading] > 0 else -1)
    base = Polynomial({term: each // factor for term, each in terms.items()})
    return base, factor, index.terms.get((), 0)


def _conditions(base: Polynomial, interval: Interval) -> Iterator[str]:
    text, least, most = symbolic.text(base, {}), interval.least, interval.most
    if least > -math.inf or most < math.inf:
        yield f"{least} <= " * (least > -math.inf) + text + f" <= {most}" * (most < math.inf)
    if excluded := sorted(each for each in interval.excluded if least <= each <= most):
        yield f"{text} not in {tuple(excluded)}"


def value_of(number: Any) -> Any:
    return number.value if isinstance(number, SymNumber) else number


def text_of(number: Any, script: Script) -> str:
    return number.text if isinstance(number, SymNumber) else script.constant(number)


class SymNumber(Symbolic):
    """It hashes by identity, so caches keep it apart from the number that it stands for."""

    __slots__ = ("value", "assumptions")
    __hash__ = object.__hash__
    __array_ufunc__ = None

    value: Any
    assumptions: Assumptions
    text: str

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        return self.assumptions.call(function, args)

    def binary(self, function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        return self.apply(function, (a, b))

    def fixed(self) -> Any:
        """The plain number. The entry is then good only for that."""
        self.assumptions.fixed_at = self.assumptions.fixed_at or self.assumptions.line
        self.apply(natives.is_same, (self, self.value))
        return self.value

    @property
    def real(self) -> SymNumber:
        return self

    imag = 0

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # Asking for what no number has assumes nothing.
        return getattr(self.fixed(), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.fixed(), dtype)

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return self.apply(operator.neg, (self,))

    def __abs__(self) -> Any:
        return self.apply(abs, (self,))

    def __round__(self, *digits: Any) -> Any:
        return self.apply(round, (self, *digits))

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self


class SymFloat(SymNumber):
    __slots__ = ("text",)
    __class__ = float  # type: ignore[assignment]

    def __init__(self, value: float, text: str, assumptions: Assumptions) -> None:
        self.value, self.text, self.assumptions = value, text, assumptions

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        return self if function is float else super().apply(function, args)


class SymInt(SymNumber):
    __slots__ = ("index",)
    __class__ = int  # type: ignore[assignment]

    def __init__(self, value: int, index: Polynomial, assumptions: Assumptions) -> None:
        self.value, self.index, self.assumptions = value, index, assumptions

    @property
    def text(self) -> str:  # type: ignore[override]
        return f"({symbolic.text(self.index, {})})"

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if len(args) == 1 and function in (int, round, math.floor, math.ceil, math.trunc):
            return self
        return super().apply(function, args)

    def binary(self, function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        other, known = b if a is self else a, self.assumptions.results
        if type(other) in (int, SymInt):  # A model asks the same of each of its layers.
            self.assumptions.refuse_if_closed()
            key = function, a is self, id(self), other if type(other) is int else (id(other),)
            if key not in known:
                known[key] = self._of_integers(function, a, b)
            return known[key]
        is_decided = function in _COMPARISONS and type(other) is float and math.isinf(other)
        return function(value_of(a), value_of(b)) if is_decided else self.apply(function, (a, b))

    def _of_integers(self, function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        x, y, assumptions = value_of(a), value_of(b), self.assumptions
        p, q = getattr(a, "index", a), getattr(b, "index", b)
        if function in _COMPARISONS:
            return _COMPARISONS[function](assumptions, p - q, x - y)
        is_division = function in (operator.floordiv, operator.mod)
        if function in (operator.add, operator.sub, operator.mul) or (is_division and b > 0):
            return assumptions.integer(function(p, q), function(x, y))
        if function is operator.pow and type(b) is int and 0 <= b < 8:
            return assumptions.integer(symbolic.product([p] * b), x**b)
        return self.apply(function, (a, b))

    def fixed(self) -> Any:
        self.assumptions.fixed_at = self.assumptions.fixed_at or self.assumptions.line
        self.assumptions.is_zero(self.index - self.value, 0)
        return self.value

    __index__ = fixed

    def __neg__(self) -> Any:
        return self.assumptions.integer(-self.index, -self.value)

    def __abs__(self) -> Any:
        return self if self.assumptions.is_nonnegative(self.index, self.value) else -self

    def __invert__(self) -> Any:
        return -self - 1


_COMPARISONS: dict[Any, Callable[[Assumptions, Index, int], bool]] = {
    operator.eq: Assumptions.is_zero,
    operator.ne: lambda assumptions, index, value: not assumptions.is_zero(index, value),
    operator.ge: Assumptions.is_nonnegative,
    operator.lt: lambda assumptions, index, value: not assumptions.is_nonnegative(index, value),
    operator.le: lambda assumptions, index, value: assumptions.is_nonnegative(-index, -value),
    operator.gt: lambda assumptions, index, value: not assumptions.is_nonnegative(-index, -value),
}


def _binary(function: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[..., Any]:
    def method(self: SymNumber, other: Any) -> Any:
        if not (type(other) in natives.NUMBERS or isinstance(other, SymNumber)):
            return NotImplemented
        return self.binary(function, *((other, self) if is_reflected else (self, other)))

    return method


def _conversion(convert: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: convert(self.fixed(), *others)


def _rounding(function: Callable[[Any], int]) -> Callable[..., Any]:
    return lambda self: self.apply(function, (self,))


for _function in _COMPARISONS:
    setattr(SymNumber, f"__{_function.__name__}__", _binary(_function, False))
for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    setattr(SymNumber, f"__{_name}__", _binary(getattr(operator, f"__{_name}__"), False))
    setattr(SymNumber, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), True))
for _convert in (int, float, complex, repr, format):
    setattr(SymNumber, f"__{_convert.__name__}__", _conversion(_convert))
for _round in (math.floor, math.ceil, math.trunc):
    setattr(SymNumber, f"__{_round.__name__}__", _rounding(_round))
overrides.PLAIN_TYPES |= {SymInt, SymFloat}
