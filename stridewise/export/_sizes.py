"""Sizes that depend on a program's dimensions, and proofs about all their allowed values.

A size is a polynomial over dimensions, and over quotients of sizes by positive integers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.eager.runtime.memory import Array
from stridewise.ir import symbolic
from stridewise.ir.fitting import quotient as quotient
from stridewise.ir.symbolic import Atom, Index, Quotient, Symbol

Point = dict[Symbol, int]  # A value for each dimension.
Region = Mapping[Symbol, range]  # The values that each dimension may have.

MOST_POINTS = 1 << 20  # A proof evaluates a size at no more points than this.
MOST_DEGREE = 16


class Undecided(Exception):
    """There is neither a proof nor a counterexample."""


def quotients_in(size: Index) -> list[Quotient]:
    return [atom for atom in symbolic.atoms_of(size) if isinstance(atom, Quotient)]


def symbols_in(size: Index) -> list[Symbol]:
    return sorted(symbolic.symbols_in([size]))


def lowest(region: Region) -> Point:
    return {symbol: values[0] for symbol, values in region.items()}


def nearest(region: Region, point: Point) -> Point:
    return {s: min(max(point[s], values[0]), values[-1]) for s, values in region.items()}


def volume(region: Region) -> int:
    return math.prod(map(len, region.values()))


def points_of(region: Region) -> Iterator[Point]:
    return (dict(zip(region, values)) for values in itertools.product(*region.values()))


def point_text(point: Point) -> str:
    return ", ".join(f"{symbol.name}={value}" for symbol, value in point.items())


def magnitude(size: Index, region: Region) -> int:
    """A number that no step of computing the size exceeds."""

    def most(atom: Atom) -> int:
        if isinstance(atom, Quotient):
            return magnitude(atom.dividend, region) // symbolic.hint(atom.divisor) + 1
        assert isinstance(atom, Symbol)
        return max(region[atom][-1], 1)

    terms = symbolic.terms_of(size).items()
    total = sum(abs(factor) * math.prod(map(most, term)) for term, factor in terms)
    return max([total, *[magnitude(each.dividend, region) for each in quotients_in(size)]])


def where_negative(size: Index, region: Region) -> Point | None:
    """A point of the region at which the size is negative, or None if there is none.

    Among the values of a dimension that lie a whole period of its quotients apart, the size is a
    polynomial. If that is linear, its two ends decide. If not, it is enough that its value and
    all its differences are nonnegative at one end.
    """
    if isinstance(size, int):
        return lowest(region) if size < 0 else None
    axes = [_Axis(size, symbol, region[symbol]) for symbol in symbols_in(size)]
    for end in ("low", "high", None):
        grid = [axis.values_from(end) for axis in axes]
        if math.prod(map(len, grid)) > MOST_POINTS:
            break
        arrays = np.ix_(*[np.array(list(values), object) for values in grid])
        table = symbolic.evaluate(size, {axis.symbol: x for axis, x in zip(axes, arrays)})
        for place in np.argwhere(table < 0)[:1]:
            found = {axis.symbol: values[at] for axis, values, at in zip(axes, grid, place)}
            return lowest(region) | found
        for dim, axis in enumerate(axes):
            table = axis.differences(table, dim) if end else table
        if (table >= 0).all():
            return None
    raise Undecided


class _Axis:
    """How a size depends on one dimension."""

    def __init__(self, size: Index, symbol: Symbol, values: range) -> None:
        self.symbol, self.values = symbol, values
        self.degree, self.period = self._shape_of(size)
        if self.degree > MOST_DEGREE or min(self.period, len(values)) > MOST_POINTS:
            raise Undecided
        self.is_short = len(values) <= (self.degree + 1) * self.period

    def values_from(self, end: str | None) -> Sequence[int]:
        """Those that decide, counting from one end; with None, all of them."""
        values, period = self.values, self.period
        if end is None or self.is_short:
            return values
        if self.degree == 1:
            return [*values[:period], *values[-period:]]
        return values[:: 1 if end == "low" else -1][: (self.degree + 1) * period]

    def differences(self, table: Array, dim: int) -> Array:
        """Turn the values at `values_from` an end into the coefficients of Newton's series."""
        if self.is_short or self.degree == 1:
            return table
        series: Any = np.moveaxis(table, dim, 0).copy()
        for start in range(self.period, len(series), self.period):
            series[start:] = series[start:] - series[start - self.period : -self.period]
        return np.moveaxis(series, 0, dim)

    def _shape_of(self, size: Index) -> tuple[int, int]:
        """The degree and the period."""
        degree, period = 0, 1
        for term in symbolic.terms_of(size):
            shapes = [self._shape_of_atom(atom) for atom in term]
            degree = max(degree, sum(each for each, _ in shapes))
            period = math.lcm(period, *[each for _, each in shapes])
        return degree, period

    def _shape_of_atom(self, atom: Atom) -> tuple[int, int]:
        if not isinstance(atom, Quotient):
            return int(atom is self.symbol), 1
        degree, period = self._shape_of(atom.dividend)
        return degree, period * symbolic.hint(atom.divisor) if degree else 1
