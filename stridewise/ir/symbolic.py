"""Integer expressions, for sizes that are known only at run time and for indices.

An `Index` is an int or a polynomial over atoms: symbols, loop axes, quotients and remainders.
Every atom knows its range, which is how `(64 * i + j) // 64` becomes `i`.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, ClassVar, TypeAlias

Monomial = tuple["Atom", ...]
Index: TypeAlias = "int | Polynomial"
Bounds = tuple[Index, Index]
Ranges = Mapping["Atom", Bounds]  # Narrower ranges than the atoms' own.
# Atoms and what replaces them. Substituting also remembers its results here.
Substitution = dict[Any, Any]

NO_AXES: frozenset[Axis] = frozenset()
_serials = itertools.count()


class Atom:
    """A factor of a polynomial. Equal atoms are one object."""

    __slots__ = ("serial", "axes", "__weakref__")

    def __init__(self, axes: frozenset[Axis] = frozenset()) -> None:
        self.serial = next(_serials)
        self.axes = axes  # The loops in which the atom varies.

    def __lt__(self, other: Atom) -> bool:
        return self.serial < other.serial

    @property
    def index(self) -> Polynomial:
        return Polynomial({(self,): 1})

    def bounds(self, ranges: Ranges) -> Bounds:
        """The least and greatest value, in terms of symbols."""
        raise NotImplementedError

    def substituted(self, mapping: Substitution) -> Index:
        return self.index

    def parts(self) -> Iterable[Index]:
        """The indices inside the atom."""
        return ()

    def text(self, names: Mapping[Any, str]) -> str:
        return names.get(self, f"i{self.serial}")


class Symbol(Atom):
    """A size or an offset that is given with each call. Heuristics go by its `hint`."""

    __slots__ = ("name", "hint", "least", "most")

    def __init__(self, name: str, hint: int, least: int = 2, most: int = 2**62) -> None:
        super().__init__()
        self.name, self.hint, self.least, self.most = name, hint, least, most

    def bounds(self, ranges: Ranges) -> Bounds:
        return self.index, self.index

    def text(self, names: Mapping[Any, str]) -> str:
        return self.name


class Axis(Atom):
    """A variable that runs over `range(extent)`."""

    __slots__ = ("extent",)

    def __init__(self, extent: Index) -> None:
        super().__init__()
        self.axes, self.extent = frozenset([self]), extent

    def bounds(self, ranges: Ranges) -> Bounds:
        return ranges.get(self) or (0, self.extent - 1)


class Division(Atom):
    """What is left of `//` or `%` when simplifying cannot remove it. The divisor is positive."""

    __slots__ = ("dividend", "divisor", "is_size")
    _interned: ClassVar[MutableMapping[Any, Division]] = weakref.WeakValueDictionary()
    sign = ""

    def __init__(self, dividend: Index, divisor: Index) -> None:
        super().__init__(axes_of(dividend))
        self.dividend, self.divisor = dividend, divisor
        # It follows from the symbols alone, and from no loop and no data.
        self.is_size = all(isinstance(atom, (Symbol, Division)) for atom in atoms_of(dividend))

    @classmethod
    def of(cls, dividend: Index, divisor: Index) -> Polynomial:
        return cls._interned.setdefault((cls, dividend, divisor), cls(dividend, divisor)).index

    def parts(self) -> Iterable[Index]:
        return self.dividend, self.divisor

    def text(self, names: Mapping[Any, str]) -> str:
        dividend, divisor = (text(part, names) for part in self.parts())
        wrapped = [
            f"({part})" if " " in part or "*" in part else part for part in (dividend, divisor)
        ]
        return f"({wrapped[0]} {self.sign} {wrapped[1]})"


class Quotient(Division):
    __slots__ = ()
    sign = "//"

    def bounds(self, ranges: Ranges) -> Bounds:
        if self.is_size:
            return self.index, self.index
        low, high = bounds(self.dividend, ranges)
        return low // self.divisor, high // self.divisor

    def substituted(self, mapping: Substitution) -> Index:
        return substitute(self.dividend, mapping) // substitute(self.divisor, mapping)


class Remainder(Division):
    __slots__ = ()
    sign = "%"

    def bounds(self, ranges: Ranges) -> Bounds:
        return (self.index, self.index) if self.is_size else (0, self.divisor - 1)

    def substituted(self, mapping: Substitution) -> Index:
        return substitute(self.dividend, mapping) % substitute(self.divisor, mapping)


class Polynomial:
    """A sum of products of atoms, with integer coefficients. It is never just a constant."""

    __slots__ = ("terms", "_axes", "_hash", "_bounds", "_hint")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        # Most polynomials are intermediate results, of which none of these is ever asked.
        self._axes: frozenset[Axis] | None = None
        self._hash: int | None = None
        self._bounds: Bounds | None = None
        self._hint: int | None = None

    @property
    def axes(self) -> frozenset[Axis]:
        if self._axes is None:
            self._axes = NO_AXES.union(*[atom.axes for term in self.terms for atom in term])
        return self._axes

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.terms == other.terms

    def __repr__(self) -> str:
        return text(self, {})

    def __add__(self, other: Index) -> Index:
        return self if type(other) is int and not other else _combined(self, other, 1)

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, int):
            if other in (0, 1):
                return self if other else 0
            return Polynomial({term: c * other for term, c in self.terms.items()})
        product: dict[Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), other.terms.items()):
            term = tuple(sorted(left + right))
            product[term] = product.get(term, 0) + a * b
        return _normal(product)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return _combined(self, other, -1)

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return divide(self, other)[0]

    def __rfloordiv__(self, other: Index) -> Index:
        return divide(other, self)[0]

    def __mod__(self, other: Index) -> Index:
        return divide(self, other)[1]

    def __rmod__(self, other: Index) -> Index:
        return divide(other, self)[1]


def _combined(first: Polynomial, second: Index, sign: int) -> Index:
    terms = first.terms.copy()
    for term, coefficient in terms_of(second).items():
        terms[term] = terms.get(term, 0) + sign * coefficient
    return _normal(terms)


def _normal(terms: dict[Monomial, int]) -> Index:
    if 0 in terms.values():
        terms = {term: coefficient for term, coefficient in terms.items() if coefficient}
    return Polynomial(terms) if any(terms) else terms.get((), 0)


def terms_of(index: Index) -> Mapping[Monomial, int]:
    return index.terms if isinstance(index, Polynomial) else {(): index}


def axes_of(index: Index) -> frozenset[Axis]:
    return index.axes if isinstance(index, Polynomial) else NO_AXES


def atoms_of(index: Index) -> Iterator[Atom]:
    """Every atom, those inside other atoms too."""
    for term in terms_of(index):
        for atom in term:
            yield atom
            for part in atom.parts():
                yield from atoms_of(part)


def symbols_in(indices: Iterable[Index]) -> list[Symbol]:
    atoms = [atom for index in indices for atom in atoms_of(index)]
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Symbol)))


def total(indices: Iterable[Index]) -> Index:
    terms: dict[Monomial, int] = {}
    constant = 0
    for index in indices:
        if isinstance(index, Polynomial):
            for term, coefficient in index.terms.items():
                terms[term] = terms.get(term, 0) + coefficient
        else:
            constant += index
    if not terms:
        return constant
    if constant:
        terms[()] = terms.get((), 0) + constant
    return _normal(terms)


def product(indices: Iterable[Index]) -> Index:
    return math.prod(indices)


def ceiling(size: Index, divisor: int) -> Index:
    """The quotient, rounded up."""
    return size if divisor == 1 else (size + divisor - 1) // divisor


def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def next_power_of_two(count: int) -> int:
    """The least that is not below a count."""
    return 1 << max(count - 1, 0).bit_length()


def substitute(index: Index, mapping: Substitution) -> Index:
    """Replace atoms, all at once, and simplify."""
    if isinstance(index, int):
        return index

    def replacement(atom: Atom) -> Index:
        if atom not in mapping:
            mapping[atom] = atom.substituted(mapping)
        result: Index = mapping[atom]
        return result

    return total([product(map(replacement, term)) * c for term, c in index.terms.items()])


def evaluate(index: Index, values: Mapping[Any, Any]) -> Any:
    """The value, given a number or an array for each symbol and axis."""
    if not isinstance(index, Polynomial):
        return index
    result: Any = 0
    for term, factor in index.terms.items():
        for atom in term:
            if isinstance(atom, Division):
                dividend, divisor = evaluate(atom.dividend, values), evaluate(atom.divisor, values)
                value = dividend // divisor if type(atom) is Quotient else dividend % divisor
            else:
                value = values[atom]
            factor = factor * value
        result = result + factor
    return result


def hint(size: Index) -> int:
    """A typical value of a size."""
    if isinstance(size, int):
        return size
    if size._hint is None:
        hints = {atom: atom.hint for atom in atoms_of(size) if isinstance(atom, Symbol)}
        size._hint = int(evaluate(size, hints))
    return size._hint


def greatest(size: Index) -> int:
    """A number that a size cannot exceed."""

    def most(atom: Atom) -> int:
        return atom.most if isinstance(atom, Symbol) else max(map(greatest, atom.parts()))

    return sum(c * math.prod(map(most, term)) for term, c in terms_of(size).items() if c > 0)


def bounds(index: Index, ranges: Ranges | None = None) -> Bounds:
    """The least and greatest value. A term has at most one factor that varies."""
    if isinstance(index, int):
        return index, index
    if ranges:
        return _bounds_within(index, ranges)
    if index._bounds is None:
        index._bounds = _bounds_within(index, {})
    return index._bounds


def _bounds_within(index: Polynomial, ranges: Ranges) -> Bounds:
    lows: list[Index] = []
    highs: list[Index] = []
    for term, coefficient in index.terms.items():
        low: Index = coefficient
        high: Index = coefficient
        for atom in term:
            least, most = atom.bounds(ranges)
            low, high = low * least, high * most
        lows.append(low if coefficient > 0 else high)
        highs.append(high if coefficient > 0 else low)
    return total(lows), total(highs)


def is_nonnegative(index: Index, ranges: Ranges | None = None) -> bool:
    """Whether it can be proved. False means "perhaps not"."""
    low = bounds(index, ranges)[0]
    if isinstance(low, int):
        return low >= 0
    # Count each symbol from its least value: then no coefficient may be negative.
    least: dict[Atom, int] = {}
    for atom in {atom for term in low.terms for atom in term}:
        if isinstance(atom, Quotient) and not is_nonnegative(atom.dividend):
            return False
        least[atom] = atom.least if isinstance(atom, Symbol) else 0
    if sum(c * math.prod([least[atom] for atom in term]) for term, c in low.terms.items()) < 0:
        return False
    if all(c > 0 for term, c in low.terms.items() if term) and min(least.values()) >= 0:
        return True
    shifted = {atom: atom.index + start for atom, start in least.items()}
    return min(terms_of(substitute(low, shifted)).values()) >= 0


def is_within(index: Index, size: Index) -> bool:
    if isinstance(size, int):
        low, high = bounds(index)
        if isinstance(low, int) and isinstance(high, int):
            return low >= 0 and high < size
    return is_nonnegative(index) and is_nonnegative(size - 1 - index)


def coefficient(index: Index, axis: Axis) -> Index | None:
    """How far the index moves for one step of the axis, or None if that is not fixed."""
    if axis not in axes_of(index):
        return 0
    moving: dict[Monomial, int] = {}
    for term, factor in terms_of(index).items():
        others = tuple([atom for atom in term if atom is not axis])
        if any(axis in atom.axes for atom in others):
            return None
        if len(others) < len(term):
            moving[others] = factor
    return _normal(moving)


@functools.lru_cache(maxsize=4096)  # Bounding a quotient divides, and dividing bounds.
def divide(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """`divmod` by a positive size, without division wherever the ranges allow."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    for greedy in (True, False):
        whole, rest = _take_multiples(dividend, divisor, greedy)
        for periods in (0, -1):
            if is_within(rest - periods * divisor, divisor):
                return whole + periods, rest - periods * divisor
    # (g * high + low) // (g * d) is high // d when low < g.
    for factor in _common_factors(rest, divisor):
        high, low = _take_multiples(rest, factor, greedy=False)
        if is_within(low, factor):
            quotient, remainder = divide(high, _take_multiples(divisor, factor, False)[0])
            return whole + quotient, remainder * factor + low
    inner = _only_atom(rest)
    if isinstance(inner, Quotient):
        return whole + inner.dividend // (inner.divisor * divisor), Remainder.of(rest, divisor)
    if isinstance(inner, Remainder) and inner.divisor % divisor == 0:
        quotient, remainder = divide(inner.dividend, divisor)
        return whole + quotient % (inner.divisor // divisor), remainder
    return whole + Quotient.of(rest, divisor), Remainder.of(rest, divisor)


def _only_atom(index: Index) -> Atom | None:
    (term, factor), *others = terms_of(index).items()
    return term[0] if len(term) == 1 and factor == 1 and not others else None


def _take_multiples(dividend: Index, divisor: Index, greedy: bool) -> tuple[Index, Index]:
    """Split into `whole * divisor + rest`. If greedy, `5 * i` over 4 gives up `4 * i`."""
    atoms, number = max(terms_of(divisor).items(), key=lambda term: len(term[0]))
    whole: dict[Monomial, int] = {}
    for term, factor in terms_of(dividend).items():
        remaining = _without(term, atoms)
        if remaining is not None and (factor % number == 0 or not term or (greedy and factor > 0)):
            whole[remaining] = factor // number
    quotient = _normal(whole)
    return quotient, dividend - quotient * divisor


def _without(term: Monomial, atoms: Monomial) -> Monomial | None:
    remaining = list(term)
    for atom in atoms:
        if atom not in remaining:
            return None
        remaining.remove(atom)
    return tuple(remaining)


def _common_factors(dividend: Index, divisor: Index) -> list[Index]:
    """The factors that the divisor shares with a term of the dividend, largest first."""
    (atoms, number), *others = terms_of(divisor).items()
    if others:
        return []
    factors = dict.fromkeys(
        _normal({tuple(sorted(set(atoms) & set(term))): math.gcd(number, factor)})
        for term, factor in terms_of(dividend).items()
    )
    return sorted((each for each in factors if each not in (1, divisor)), key=hint, reverse=True)


def recombine(index: Index) -> Index:
    """Undo divisions that cancel, as in `4 * (i // 4) + i % 4`."""
    remainders = [atom for term in terms_of(index) for atom in term if isinstance(atom, Remainder)]
    for atom in sorted(remainders, key=lambda atom: -hint(bounds(atom.dividend)[1])):
        expanded = atom.dividend - atom.dividend // atom.divisor * atom.divisor
        candidate = substitute(index, {atom: expanded})
        if _divisions(candidate) < _divisions(index):
            return recombine(candidate)
    return index


def _divisions(index: Index) -> int:
    return sum(isinstance(atom, Division) for term in terms_of(index) for atom in term)


def text(index: Index, names: Mapping[Any, str]) -> str:
    """Terms are ordered by their names, so the text does not depend on which atom is older."""
    terms = [
        ([name for _, name in sorted((bool(atom.axes), atom.text(names)) for atom in term)], factor)
        for term, factor in terms_of(index).items()
    ]
    pieces = []
    for factors, factor in sorted(terms, key=lambda t: (-len(t[0]), -abs(t[1]), t[0])):
        number = [str(abs(factor))] if abs(factor) != 1 or not factors else []
        pieces.append(("- " if factor < 0 else "+ ") + "*".join(number + factors))
    joined = " ".join(pieces)
    return joined[2:] if joined[0] == "+" else "-" + joined[2:]
