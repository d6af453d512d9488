"""The shortest discrete Fourier transforms, written out in registers."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from typing import NamedTuple

from stridewise.codegen.cpu.llvm import Operand, Value, fma


class Point(NamedTuple):
    """A complex number in each lane."""

    real: Value
    imag: Value

    def plus(self, other: Point) -> Point:
        return Point(self.real + other.real, self.imag + other.imag)

    def minus(self, other: Point) -> Point:
        return Point(self.real - other.real, self.imag - other.imag)

    def times(self, cos: Operand, sin: Operand) -> Point:
        return Point(fma(self.real, cos, -(self.imag * sin)), fma(self.imag, cos, self.real * sin))

    def scaled(self, factor: float, onto: Point | None = None) -> Point:
        if onto is None:
            return Point(self.real * factor, self.imag * factor)
        return Point(fma(self.real, factor, onto.real), fma(self.imag, factor, onto.imag))

    def turned(self, sign: int) -> Point:
        """By a quarter turn."""
        return Point(-self.imag, self.real) if sign > 0 else Point(self.imag, -self.real)


def butterfly(points: Sequence[Point], sign: int) -> list[Point]:
    """`sign` is that of the exponent."""
    count = len(points)
    if count % 2:
        return _of_odd_length(points, sign)
    evens, odds = butterfly(points[::2], sign), butterfly(points[1::2], sign)
    for k in range(1, count // 2):
        root = cmath.rect(1, sign * math.tau * k / count)
        odds[k] = odds[k].turned(sign) if 4 * k == count else odds[k].times(root.real, root.imag)
    return [*map(Point.plus, evens, odds), *map(Point.minus, evens, odds)]


def _of_odd_length(points: Sequence[Point], sign: int) -> list[Point]:
    """Opposite points share their cosines, and opposite frequencies both their sums."""
    count, first = len(points), points[0]
    halves = points[1 : count // 2 + 1], points[: count // 2 : -1]
    sums, differences = list(map(Point.plus, *halves)), list(map(Point.minus, *halves))
    results = [first] * count
    for k, term in enumerate(sums, 1):
        results[0], even, odd = results[0].plus(term), first, None
        for n, (total, difference) in enumerate(zip(sums, differences), 1):
            angle = math.tau * (k * n % count) / count
            even, odd = total.scaled(math.cos(angle), even), difference.scaled(math.sin(angle), odd)
        assert odd is not None
        results[k], results[-k] = even.plus(odd.turned(sign)), even.minus(odd.turned(sign))
    return results
